"""Every correct and faulty subject. The detection tests and the benchmarks read these lists."""

import importlib
import pkgutil
from collections.abc import Callable

import attrs

from docs.examples.asyncpg_runs import open_runs
from docs.examples.redis_journal import RedisJournal
from docs.examples.sqlite_journal import SqliteJournal
from pytest_sema import reference
from pytest_sema.reference.sql import postgres, sqlite
from tests.subjects import faulty
from tests.subjects.baseline import asynchronous, files, memory, redis, rows, sql
from tests.subjects.correct import agents, checkpoints, engines, journals, ports, runs, tool_results
from tests.support.faults import REGISTERED_FAULTS, ComponentFault, JavaScriptFault, StoreFault
from tests.support.paths import BASELINE_JAVASCRIPT, TYPESCRIPT, UNUSUAL_JAVASCRIPT


def _load_faults(fault_type):
    for module in pkgutil.walk_packages(faulty.__path__, f"{faulty.__name__}."):
        importlib.import_module(module.name)
    faults = [fault for fault in REGISTERED_FAULTS if type(fault) is fault_type]
    return sorted(faults, key=lambda fault: fault.name)


STORE_FAULTS = _load_faults(StoreFault)
JAVASCRIPT_FAULTS = _load_faults(JavaScriptFault)
COMPONENT_FAULTS = _load_faults(ComponentFault)


@attrs.frozen
class CorrectStore:
    """`factory` is a callable or a JavaScript target. The kit infers `kind` if it is None.

    `unmet_needs` are the capabilities that the store lacks. `unverified_clauses` cannot be
    verified on it, and `held_clauses` must be; both omit the kind prefix.
    """

    factory: Callable | str
    kind: str | None = None
    unmet_needs: frozenset[str] = attrs.field(default=(), converter=frozenset)
    unverified_clauses: frozenset[str] = attrs.field(default=(), converter=frozenset)
    held_clauses: tuple[str, ...] = ()

    @property
    def name(self):
        return self.factory.__name__ if callable(self.factory) else self.factory.rpartition(":")[2]


BASELINE_STORES = [
    memory.LockedJournal,
    memory.LockedRuns,
    memory.LockTimeoutJournal,
    memory.TryLockJournal,
    memory.OptimisticRuns,
    memory.RowByRowRuns,
    asynchronous.AsyncLockJournal,
    asynchronous.ToThreadJournal,
    asynchronous.ToThreadRuns,
    asynchronous.AiosqliteRuns,
    files.FlockJournal,
    files.FlockRuns,
    files.LinkJournal,
    sql.ImmediateJournal,
    sql.ImmediateRuns,
    sql.ForUpdateJournal,
    sql.ForUpdateRuns,
    redis.WatchRuns,
]
BASELINE_ROW_STORES = [rows.Checkpoints, rows.Agents, rows.ToolResults]
SHIPPED_STORES = [
    reference.FileWorkflowJournalStore,
    reference.FileWorkflowRunStore,
    reference.SqliteWorkflowJournalStore,
    reference.SqliteWorkflowRunStore,
    reference.PostgresWorkflowJournalStore,
    reference.PostgresWorkflowRunStore,
    SqliteJournal,
    RedisJournal,
    open_runs,
]

_CLAIM, _RELEASE = "resume_claim", "release_resume_claim"
_EXTRAS = {"locator", "size cap"}
_CONCURRENCY = {"shared", "overlap", "overlap on one handle", "async"}
JOURNAL_AND_RUN_STORES = [
    CorrectStore(journals.Bare, unmet_needs={_CLAIM, _RELEASE, *_EXTRAS, *_CONCURRENCY}),
    CorrectStore(journals.Strict, unmet_needs={"async", "shared"}),
    CorrectStore(journals.open_lenient, unmet_needs={_RELEASE, "shared"}),
    CorrectStore(journals.PlainSqlite, unmet_needs={*_EXTRAS, "overlap on one handle", "async"}),
    CorrectStore(journals.open_real_time, unmet_needs={_RELEASE, *_EXTRAS, *_CONCURRENCY}),
    CorrectStore(
        journals.open_file_per_entry, unmet_needs={_CLAIM, _RELEASE, *_EXTRAS, "async", "shared"}
    ),
    CorrectStore(runs.Minimal, unmet_needs={"async", "shared"}),
    CorrectStore(runs.Doubles, unmet_needs={"async", "shared"}),
    CorrectStore(runs.OneProcess, unmet_needs={"async"}),
    CorrectStore(runs.open_mixed, unmet_needs={"shared"}),
    CorrectStore(runs.open_async_sqlite),
]

_CANCEL = {"race.cancel"}
_SHARING = {
    *("shared.visible", "shared.reopen", "shared.open-race", "process.visible", "process.atomic"),
    *("crash.rows-whole", "crash.later-calls-work"),
}
RUNTIME_KIND_STORES = [
    CorrectStore(factory, kind, unverified_clauses=unverified_clauses)
    for factory, kind, unverified_clauses in [
        (reference.InMemoryCheckpointStore, "checkpoints", _SHARING | _CANCEL),
        (sqlite.SqliteCheckpointStore, "checkpoints", _CANCEL),
        (postgres.PostgresCheckpointStore, "checkpoints", _CANCEL),
        (checkpoints.LinkedCheckpoints, "checkpoints", _CANCEL),
        (checkpoints.AsyncCheckpoints, "checkpoints", _SHARING),
        (reference.InMemoryBackgroundAgentStore, "agents", _SHARING | _CANCEL),
        (sqlite.SqliteBackgroundAgentStore, "agents", _CANCEL),
        (postgres.PostgresBackgroundAgentStore, "agents", _CANCEL),
        (agents.RowByRowAgentFiles, "agents", _CANCEL),
        (agents.AsyncAgents, "agents", _SHARING),
        (reference.InMemoryToolResultStore, "tool_results", _SHARING | _CANCEL),
        (sqlite.SqliteToolResultStore, "tool_results", _CANCEL),
        (postgres.PostgresToolResultStore, "tool_results", _CANCEL),
        (tool_results.LinkedToolResults, "tool_results", _CANCEL),
        (tool_results.AsyncChunkedToolResults, "tool_results", _SHARING),
    ]
]

# The Python stores that can run the whole kit.
CORRECT_STORES = [
    *map(CorrectStore, BASELINE_STORES + SHIPPED_STORES),
    *JOURNAL_AND_RUN_STORES,
    *RUNTIME_KIND_STORES,
]

BASELINE_JAVASCRIPT_STORES = [
    CorrectStore(f"{BASELINE_JAVASCRIPT}:Journal", "journal"),
    CorrectStore(f"{BASELINE_JAVASCRIPT}:Runs", "runs"),
    CorrectStore(f"{BASELINE_JAVASCRIPT}:Checkpoints", "checkpoints"),
    CorrectStore(f"{BASELINE_JAVASCRIPT}:agents", "agents"),
    CorrectStore(f"{BASELINE_JAVASCRIPT}:ToolResults", "tool_results"),
]
UNUSUAL_JAVASCRIPT_STORES = [
    CorrectStore(f"{UNUSUAL_JAVASCRIPT}:{export}", kind, held_clauses=(clause,))
    for export, kind, clause in [
        ("ignoresTheLifetime", "journal", "claim.expires"),
        ("ignoresEverything", "journal", "claim.expires"),
        ("statesItsOwnLimits", "journal", "oversize.skipped"),
        ("AwaitsWithinOneMacrotask", "journal", "claim.atomic"),
        ("QueuesItsClaims", "journal", "claim.atomic"),
        ("ReturnsFrozenRows", "runs", "alias.results"),
        ("WritesAtAPosition", "tool_results", "crash.later-calls-work"),
        ("WritesToStdout", "tool_results", "call.result-type"),
        ("sharedWithinTheProcess", "tool_results", "shared.visible"),
    ]
]
TYPESCRIPT_STORES = [
    CorrectStore(
        f"{TYPESCRIPT}:FileJournal",
        "journal",
        held_clauses=("claim.atomic", "claim.expires", "shared.reopen", "crash.claim-expires"),
    ),
    CorrectStore(
        f"{TYPESCRIPT}:FileRuns",
        "runs",
        held_clauses=("list.summary", "update.atomic", "reap.atomic", "process.atomic"),
    ),
]

CORRECT_COMPONENTS = {
    "retain_ledger": ports.ScanningLedger,
    "repair_loop": ports.run_flat_repair_loop,
    "workflow_engine": engines.InlineEngine,
    "with_retry": ports.retry_recursively,
    "session_ledgers": ports.StampedSessions,
}
