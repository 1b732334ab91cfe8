"""Runs the conformance checks that concern one file of the reference, and prints the result.

It is run as a script, with a mutated copy of the package first on the path.
"""

import functools
import os
import resource
import sys
from fnmatch import fnmatch

TIMEOUT_S = 8
# A mutant can compute a power with a trillion digits, which no thread can interrupt.
MAX_CPU_S = {"stores": 100, "runtime": 40}
MAX_MEMORY_BYTES = 6 << 30
JOURNAL, RUNS = "WorkflowJournalStore", "WorkflowRunStore"
CHECKPOINTS, AGENTS, RESULTS = "CheckpointStore", "BackgroundAgentStore", "ToolResultStore"
KINDS = {
    JOURNAL: "journal",
    RUNS: "runs",
    CHECKPOINTS: "checkpoints",
    AGENTS: "agents",
    RESULTS: "tool_results",
}

# The backend and the interfaces that each store module implements.
STORES = {
    "journal.py": ("InMemory", [JOURNAL]),
    "encoding.py": ("Sqlite", [JOURNAL]),
    "runs.py": ("InMemory", [RUNS]),
    "errors.py": ("InMemory", [RUNS]),
    "retention.py": ("InMemory", [RUNS, AGENTS]),
    "checkpoints.py": ("InMemory", [CHECKPOINTS]),
    "agents.py": ("InMemory", [AGENTS]),
    "tool_results.py": ("InMemory", [RESULTS]),
    "disk.py": ("File", [JOURNAL]),
    "files/locking.py": ("File", [JOURNAL]),
    "files/journal.py": ("File", [JOURNAL]),
    "files/runs.py": ("File", [RUNS]),
    "files/directory.py": ("File", [JOURNAL, RUNS]),
    "sql/journal.py": ("Sqlite", [JOURNAL]),
    "sql/runs.py": ("Sqlite", [RUNS]),
    "sql/checkpoints.py": ("Sqlite", [CHECKPOINTS]),
    "sql/agents.py": ("Sqlite", [AGENTS]),
    "sql/tool_results.py": ("Sqlite", [RESULTS]),
    "sql/database.py": ("Sqlite", [JOURNAL, RUNS]),
    "sql/sqlite.py": ("Sqlite", [JOURNAL, RUNS]),
    "sql/postgres.py": ("Postgres", [JOURNAL, RUNS]),
}
# The components whose machines are run for a file of the runtime. Any other file gets them all.
COMPONENTS = {
    "workflow/*": ["workflow_engine"],
    "repair/*": ["repair_loop", "repair_resume", "auto_accept_guard"],
    "retry.py": ["with_retry"],
    "retain/sessions.py": ["session_ledgers"],
    "retain/*": ["retain_ledger", "session_ledgers"],
    "registry/*": ["registry"],
}


def run_checks(file, dsn):
    from pytest_sema import check_runtime, check_store, reference
    from pytest_sema.conformance.machines.catalog import REFERENCE_COMPONENTS

    settings = {"seed": 0, "timeout": TIMEOUT_S}
    if file in STORES:
        backend, interfaces = STORES[file]
        options = {"dsn": dsn} if backend == "Postgres" else {}
        if backend in ("File", "Sqlite") and file != "disk.py":
            options["sync"] = "off"
        for interface in interfaces:
            store, kind = getattr(reference, backend + interface), KINDS[interface]
            yield check_store(store, kind, options=options, fail_fast=True, **settings)
        return
    matches = (names for pattern, names in COMPONENTS.items() if fnmatch(file, pattern))
    for name in next(matches, REFERENCE_COMPONENTS):
        # Wrapped, since the machines skip a component that is the reference itself.
        port = functools.partial(REFERENCE_COMPONENTS[name])
        yield check_runtime(components={name: port}, **settings)


def classify_mutant(file, dsn):
    try:
        for verdict in run_checks(file, dsn):
            if not verdict.passed:
                failures = verdict.failures
                return f"rejected {failures[0].clause if failures else 'as not verified'}"
    except Exception as error:
        return f"unusable {type(error).__name__}"
    return "survived"


if __name__ == "__main__":
    seconds = MAX_CPU_S["stores" if sys.argv[1] in STORES else "runtime"]
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    print(f"\n{classify_mutant(*sys.argv[1:])}", flush=True)
    os._exit(0)  # a mutant may have left a thread spinning
