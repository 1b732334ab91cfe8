import re
import sys

import pytest

SQLITE_STORE = """
import sqlite3

class Store:
    thread_safe = False

    def __init__(self):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("CREATE TABLE texts (ref TEXT PRIMARY KEY, text TEXT)")

    def put(self, ref, text):
        self.db.execute("REPLACE INTO texts VALUES (?, ?)", (ref, text))

    def get(self, ref):
        rows = self.db.execute("SELECT text FROM texts WHERE ref = ?", (ref,)).fetchall()
        return rows[0][0] if rows else None

    def close(self):
        self.db.close()

class AsyncStore:
    def __init__(self):
        self.texts = {}

    async def put(self, ref, text):
        self.texts[ref] = text

    async def get(self, ref):
        return self.texts.get(ref)
"""


@pytest.mark.parametrize(
    ("name", "expression"),
    [
        ("Store", "failing_call() == store.db.execute('SELECT text FROM texts').fetchone()[0]"),
        ("AsyncStore", "[run_async(failing_call())] == list(store.texts.values())"),
    ],
)
def test_pdb_stops_before_the_failing_call_with_the_store_open(project, name, expression):
    project.makepyfile(overwriting=SQLITE_STORE)
    result = project.run(
        *(sys.executable, "-mpytest", f"--sema-store=tool_results=overwriting:{name}"),
        *("--sema-profile=quick", "-kwrite-once", "--pdb"),
        stdin=f"p 'observed', failing_call.func.__name__, {expression}\nc\n".encode(),
    )
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*<- wrong*", "*('observed', 'get', True)"])


def observe_in_pdb(project, expression, *options):
    """Returns the `repr` of `expression` at the debugger's first stop."""
    result = project.run(
        *(sys.executable, "-mpytest", "--sema-profile=quick", "--sema-seed=0", "-x", "--pdb"),
        *options,
        stdin=f"p 'observed', {expression}\nc\n".encode(),
        timeout=120,
    )
    assert result.parseoutcomes().keys() <= {"failed", "passed", "skipped", "deselected"}
    assert result.ret == 1
    match = re.search(r"\('observed', (.*)\)", result.stdout.str())
    assert match, result.stdout.str()
    return match[1]


RACING_STORES = """
from pytest_sema.reference import InMemoryWorkflowJournalStore

class Texts:
    def __init__(self):
        self.texts = {}

    def put(self, ref, text):
        if ref not in self.texts:
            self.texts[ref] = text

    def get(self, ref):
        return self.texts.get(ref)

class Claims(InMemoryWorkflowJournalStore):
    def __init__(self):
        super().__init__()
        self.holders = {}

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        if self.holders.get((scope, source_run_id), new_run_id) != new_run_id:
            return {"granted": False}
        self.holders[scope, source_run_id] = new_run_id
        return {"granted": True}
"""


def test_pdb_stops_at_the_read_that_follows_a_race(project):
    project.makepyfile(racing=RACING_STORES)
    expression = "calls[-1].actor is not None, failing_call() == store.texts['a']"
    options = ("--sema-store=tool_results=racing:Texts", "-k", "put.atomic")
    assert observe_in_pdb(project, expression, *options) == "True, True"


def test_pdb_stops_inside_a_race_with_one_call_paused(project):
    project.makepyfile(racing=RACING_STORES)
    expression = "[c.op for c in calls if c.end_time == float('inf')], failing_call()"
    options = ("--sema-store=racing:Claims", "-k", "claim.atomic")
    assert observe_in_pdb(project, expression, *options) == "['resume_claim'], {'granted': True}"


def test_pdb_stops_at_the_failing_round_of_a_loop(project):
    project.makepyfile(
        limited="""
        from pytest_sema.reference import InMemoryWorkflowRunStore

        class Store(InMemoryWorkflowRunStore):
            put_count = 0

            def put(self, run_id, run):
                if self.put_count == 70:
                    raise RuntimeError("full")
                super().put(run_id, run)
                self.put_count += 1
        """
    )
    expression = "store.put_count, failing_call.func.__name__, failing_call.args[0][-2:]"
    options = ("--sema-store=limited:Store", "-k", "volume")
    assert observe_in_pdb(project, expression, *options) == "70, 'put', '70'"


def test_pdb_stops_at_the_failing_rule_of_a_machine(project):
    project.makepyfile(
        forgetful="""
        import stores

        class Store(stores.Journal):
            def load(self, run_id, scope):
                return super().load(run_id, scope)[:1]
        """
    )
    expression = "type(store).__name__, failing_call.func.__self__ is state, len(calls) > 1"
    options = ("--sema-store=forgetful:Store", "-k", "workflow-resume")
    assert observe_in_pdb(project, expression, *options) == "'Store', True, True"


def test_sema_kind_limits_a_test_to_stores_of_those_kinds(run, project):
    project.makepyfile(
        test_kinds="""
        import pytest

        @pytest.mark.sema_kind("journal")
        def test_journal(sema_store):
            assert sema_store.load("a", "s") == []

        @pytest.mark.sema_kind("agents", "checkpoints")
        def test_unconfigured(sema_store):
            assert False
        """
    )
    runs = "--sema-store=pytest_sema.reference:InMemoryWorkflowRunStore"
    result = run("--sema-store=stores:Journal", runs, "-m", "not sema", "-rs")
    result.assert_outcomes(passed=1, skipped=1)
    assert "no store of kind agents or checkpoints" in result.text


def test_sema_kind_applies_to_a_store_from_a_fixture_and_rejects_an_unknown_kind(run, project):
    project.makepyfile(
        test_kinds="""
        import pytest, stores

        @pytest.fixture
        def sema_store_factory():
            return stores.Journal

        @pytest.mark.sema_kind("journal")
        def test_journal(sema_store): pass

        @pytest.mark.sema_kind("runs")
        def test_runs(sema_store): pass

        @pytest.mark.sema_kind("jornal")
        def test_misspelled(sema_store): pass
        """
    )
    result = run()
    result.assert_outcomes(passed=1, skipped=1, errors=1)
    assert "sema_kind got ('jornal',)" in result.text
