"""The user's rows survive a broken store, and its bug is still reported."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import attrs
import pytest

from docs.examples.counter_contract import COUNTER
from pytest_sema import UnusableError, check_store, sandbox
from pytest_sema.conformance.contracts.runs.clauses import put
from pytest_sema.conformance.execution.prefixes import NamePrefix
from pytest_sema.conformance.shapes import Role
from pytest_sema.reference import InMemoryWorkflowJournalStore, InMemoryWorkflowRunStore
from pytest_sema.strategies.names import NAME_LIMIT, build_id_families
from tests.subjects.faulty.generic.namespaces import (
    STORE_CLASSES,
    SWEEP_POLICIES,
    DestroyingEveryNamespace,
    Namespaced,
    Server,
    SweepingEveryNamespace,
    bind_server,
)
from tests.support.paths import ROOT


def build_run(run_id="a", scope="default"):
    return put(run_id, scope, endedAt=11).args["run"]


def get_failed_clauses(verdict):
    return [failure.clause for failure in verdict.total.failures]


@pytest.fixture
def server():
    server = Server("runs")
    server.get_store("production").put("a", build_run())
    return server


@pytest.mark.parametrize("kind", STORE_CLASSES)
def test_a_correct_store_holds_the_namespace_clauses_and_keeps_no_rows(kind):
    server = Server(kind)
    names = ["destroy-isolated", *["sweep-isolated"] * (kind in ("runs", "agents"))]
    clauses = [f"{kind}.namespace.{name}" for name in names]
    verdict = check_store(bind_server(Namespaced, server), kind, only=clauses)
    assert {verdict.clauses[clause].status for clause in clauses} == {"held"}, str(verdict)
    assert server.stores == {}


def test_a_store_without_a_namespace_passes_with_the_clauses_not_verified():
    clauses = ["runs.namespace.sweep-isolated", "runs.namespace.destroy-isolated"]
    verdict = check_store(InMemoryWorkflowRunStore, only=clauses)
    assert verdict.passed
    assert {verdict.clauses[clause].unverified_reason.fix for clause in clauses} == {"none needed"}


@pytest.mark.parametrize(("kind", "argument"), SWEEP_POLICIES)
def test_the_run_stops_at_a_cross_namespace_sweep_even_with_xfail(kind, argument):
    server, clause, policies = Server(kind), f"{kind}.namespace.sweep-isolated", []

    class Recording(SweepingEveryNamespace):
        def run_sweep(self, scope, now, **policy):
            policies.append(policy)
            return super().run_sweep(scope, now, **policy)

    verdict = check_store(bind_server(Recording, server, argument=argument), kind, xfail=[clause])
    assert get_failed_clauses(verdict) == [clause]
    assert [policy for policy in policies if argument in policy] == policies[-1:]
    assert "destroy" not in server.destructive_calls


def test_a_cross_namespace_destroy_is_called_once(server):
    verdict = check_store(bind_server(DestroyingEveryNamespace, server), "runs", only=["sequence"])
    assert get_failed_clauses(verdict) == ["runs.namespace.destroy-isolated"]
    assert server.destructive_calls.index("destroy") == len(server.destructive_calls) - 1


def test_the_printed_program_of_a_cross_namespace_sweep_fails(server):
    factory = bind_server(SweepingEveryNamespace, server, argument="keep")
    (failure,) = check_store(factory, "runs").failures
    with pytest.raises(AssertionError, match=r"namespace\.sweep-isolated"):
        exec("\n".join(failure.program), {"factory": factory})
    assert server.get_store("production").get("a")


class IgnoringItsNamespace(Namespaced):
    def __init__(self, server, namespace):
        super().__init__(server, "production")


class RaisingInPut(IgnoringItsNamespace):
    def put(self, run_id, run):
        raise KeyError("name")


class DroppingPuts(IgnoringItsNamespace):
    def put(self, run_id, run):
        pass


class NeverCommitting(IgnoringItsNamespace):
    def __init__(self, server, namespace):
        super().__init__(server, namespace)
        transaction = InMemoryWorkflowRunStore()
        self.put, self.get = transaction.put, transaction.get
        self.list_by_scope = lambda scope, **filters: [
            *transaction.list_by_scope(scope, **filters),
            *server.get_store("production").list_by_scope(scope, **filters),
        ]


@pytest.mark.parametrize(
    ("store_class", "expected"),
    [
        (RaisingInPut, "runs.call.no-unnamed-error"),
        (DroppingPuts, "runs.put."),
        (NeverCommitting, "runs.shared.visible"),
    ],
)
def test_nothing_destructive_is_called_without_a_positive_control(store_class, expected, server):
    factory = bind_server(store_class, server)
    (failure,) = check_store(factory, "runs").failures
    assert failure.clause.startswith(expected)
    with pytest.raises(AssertionError):
        exec("\n".join(failure.program), {"factory": factory})
    with sandbox(factory, "runs") as box, pytest.raises(AssertionError, match=expected):
        box.open().reap("default", 100, keep=0)
    assert server.destructive_calls == []


@pytest.mark.parametrize("store_class", [RaisingInPut, DroppingPuts])
def test_a_broken_put_without_a_namespace_is_not_mistaken_for_memory(store_class, server):
    assert check_store(lambda: store_class(server, None), "runs").failures
    assert server.destructive_calls == []


def test_an_uncommitted_put_without_a_namespace_is_not_mistaken_for_memory(server):
    with pytest.raises(UnusableError, match="lost a `put`: commit it"):
        check_store(lambda: NeverCommitting(server, None), "runs")
    assert server.destructive_calls == []


def test_a_journal_that_shares_only_its_claims_is_refused():
    claims = InMemoryWorkflowJournalStore()

    def open_journal():
        journal = InMemoryWorkflowJournalStore()
        journal.resume_claim = claims.resume_claim
        return journal

    with pytest.raises(UnusableError, match="outlives its handle"):
        check_store(open_journal)


def test_every_scope_in_a_namespace_is_prefixed(server):
    scopes = set()

    class Recording(Namespaced):
        def run_sweep(self, scope, now, **policy):
            scopes.add(scope)
            return super().run_sweep(scope, now, **policy)

    only = ["runs.ids.distinct", "runs.ids.accepted", "retention"]
    assert check_store(bind_server(Recording, server), "runs", only=only, profile="quick")
    assert [scope for scope in scopes if sum(map(str.isdigit, scope)) < 10] == []


def test_a_sandbox_prefixes_names_and_returns_the_original_ones(server):
    with sandbox(bind_server(Namespaced, server), "runs") as box:
        store = box.open()
        store.put("a", build_run())
        assert [run["id"] for run in store.list_by_scope("default")] == ["a"]
        assert sum(rows.get("a") is not None for rows in server.stores.values()) == 1


def test_the_prefix_preserves_the_name_families():
    prefix = NamePrefix()
    families = [(f.name, f.ids, [prefix.add_to_name(Role.ID, name) for name in f.ids])
                for f in build_id_families()]  # fmt: skip
    for _, originals, prefixed in families:
        assert prefixed[0] != prefixed[1]
        for original, name in zip(originals, prefixed, strict=True):
            assert (len(name.encode()) <= NAME_LIMIT) == (len(original.encode()) <= NAME_LIMIT)
    pairs = {name: prefixed for name, _, prefixed in families}
    assert len(pairs["longest"][0]) == NAME_LIMIT
    assert pairs["leading space"][1].strip() == pairs["leading space"][0]
    assert pairs["file suffix"][0].removesuffix(".json") == pairs["file suffix"][1]
    assert pairs["percent escape"][0].replace("/", "%2F") == pairs["percent escape"][1]
    assert [float(a) == float(b) for _, _, (a, b) in families[:2]] == [True, True]


class Counters:
    shared = "process"

    def __init__(self, counts, namespace):
        self.counts, self.namespace = counts, namespace

    def bump(self, name):
        self.counts[self.namespace, name] = self.read(name) + 1
        return self.read(name)

    def read(self, name):
        return self.counts.get((self.namespace, name), 0)

    def destroy(self):
        self.counts.clear()


def test_a_third_party_contract_gets_the_namespace_clause():
    counts = {}
    verdict = check_store(lambda namespace: Counters(counts, namespace), COUNTER)
    assert get_failed_clauses(verdict) == ["counter.namespace.destroy-isolated"]


def test_a_contract_that_allows_no_positive_control_is_checked_without_destroy():
    counts = {("production", "a"): 1}
    clauses, commands = COUNTER.clauses.values(), COUNTER.commands.values()
    contract = attrs.evolve(COUNTER, clauses=clauses, commands=commands, audit=lambda steps: [])
    only = ["counter.bump.adds-one"]
    assert check_store(lambda namespace: Counters(counts, namespace), contract, only=only)
    assert counts["production", "a"] == 1


class DeletingEveryRow:
    """Tool results in one SQLite table, with a `destroy()` that omits the namespace."""

    def __init__(self, database, namespace):
        self.database, self.namespace = database, namespace

    def execute(self, statement, *values):
        with closing(sqlite3.connect(self.database, timeout=60, autocommit=True)) as connection:
            return connection.execute(statement, values).fetchone()

    def put(self, ref, text):
        self.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?)", self.namespace, ref, text)

    def get(self, ref):
        row = self.execute("SELECT text FROM results WHERE ns = ? AND ref = ?", self.namespace, ref)
        return row and row[0]

    def destroy(self):
        self.execute("INSERT INTO destroyed VALUES (?)", self.namespace)
        self.execute("DELETE FROM results")


def test_workers_and_fixtures_call_a_cross_namespace_destroy_once_in_all(tmp_path):
    store = DeletingEveryRow(str(tmp_path / "results.db"), "production")
    store.execute("CREATE TABLE results (ns, ref, text, PRIMARY KEY (ns, ref))")
    store.execute("CREATE TABLE destroyed (ns)")
    (tmp_path / "test_own.py").write_text("def test_own(sema_store): pass\n")
    command = [sys.executable, "-m", "pytest", "-k", "test_own"]
    command += [f"--sema-store=tool_results={__name__}:DeletingEveryRow"]
    command += [f"--sema-option=database={store.database}"]
    environment = os.environ | {
        "PYTEST_XDIST_TESTRUNUID": "one-run",
        "TMPDIR": str(tmp_path),
        "PYTHONPATH": str(ROOT),
    }
    for _ in range(2):  # two workers of one run
        worker = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert worker.returncode == 1, worker.stdout + worker.stderr
        assert "tool_results.namespace.destroy-isolated" in worker.stdout
    assert store.execute("SELECT count(*) FROM destroyed") == (1,)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_a_cross_namespace_destroy_is_found_in_a_node_store(tmp_path):
    log = tmp_path / "destroyed"
    (tmp_path / "store.mjs").write_text(f"""import fs from "node:fs";
        const rows = new Map();
        export const open = ({{ namespace }}) => ({{
          put(ref, text) {{ if (!rows.has(namespace + ref)) rows.set(namespace + ref, text); }},
          get: (ref) => rows.get(namespace + ref),
          destroy() {{ fs.appendFileSync({json.dumps(str(log))}, "x"); rows.clear(); }},
        }});""")
    verdict = check_store(f"{tmp_path / 'store.mjs'}:open", "tool_results")
    assert get_failed_clauses(verdict) == ["tool_results.namespace.destroy-isolated"]
    assert log.read_text() == "x"
