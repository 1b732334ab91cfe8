"""Replay, rendering and process guarantees of scheduled executions."""

import inspect
import json
import os
import re
import select
import subprocess
import sys
import textwrap

import cattrs
import pytest

from pytest_sema import Target, check_store
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.failures.rendering import render_failure
from pytest_sema.conformance.program import Case
from tests.subjects.baseline.files import FlockRuns
from tests.subjects.faulty.journal.async_stores import (
    AwaitBetweenCheckAndSet,
    CancelledBetweenTwoWrites,
)
from tests.subjects.faulty.journal.file_stores import (
    EmptyClaimTakenForDead,
    TornLineSwallowsTheNext,
)
from tests.subjects.faulty.journal.memory_stores import (
    CheckThenSetWithoutCalls,
    RaceInsideOneLine,
    ReleaseComparesThenDeletes,
)
from tests.subjects.faulty.runs.async_stores import UpdateRacesInAThread
from tests.subjects.faulty.runs.file_stores import RunsWithAThreadLock
from tests.subjects.faulty.runs.sql_stores import SqliteUpdateInAutocommit
from tests.support.catalog import STORE_FAULTS
from tests.support.paths import ROOT

TIMEOUT_S = 60
RACY_PUT = """
from pytest_sema.reference import InMemoryWorkflowRunStore, WorkflowRunStoreError

class Store(InMemoryWorkflowRunStore):
    def put(self, run_id, run):
        if run_id in self._runs:
            raise WorkflowRunStoreError.already_exists(run_id)
        self._runs[run_id] = run

    def never_called(self):
        return None
"""
IMPORT_SPY = """
import os, sys, time
from tests.subjects.baseline.files import FlockJournal

def open_with_clock(path, clock):
    with open(f"{os.getpid()}.modules", "w") as file:
        print(*sys.modules, file=file)
    return FlockJournal(path, clock, 600_000, 10**6)

def open_with_process_clock(path):
    return open_with_clock(path, lambda: int(time.time() * 1000))
"""
HANGS_IN_CHILD = """
import os, sys, time
from tests.subjects.baseline.files import FlockRuns

fifo = os.open("fifo", os.O_WRONLY)

class Store(FlockRuns):
    def put(self, run_id, run):
        if sys.argv != ["-c"]:
            os.write(fifo, b"stuck")
            time.sleep(120)
        super().put(run_id, run)
"""


def get_failure(factory, request):
    [fault] = [fault for fault in STORE_FAULTS if fault.factory is factory]
    [failure] = fault.run_check(request.getfixturevalue).failures
    return failure


def start_python(*arguments, directory, path=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path]))}
    command = [sys.executable, *arguments]
    return subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True
    )


def run_python(*arguments, **options):
    with start_python(*arguments, **options) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    return output


def make_check_script(store):
    return f"import pytest_sema\nprint(pytest_sema.check_store({store!r}, only='runs.put.atomic'))"


@pytest.mark.parametrize(
    "factory",
    [
        CheckThenSetWithoutCalls,
        RaceInsideOneLine,
        ReleaseComparesThenDeletes,
        EmptyClaimTakenForDead,
        SqliteUpdateInAutocommit,
        AwaitBetweenCheckAndSet,
        UpdateRacesInAThread,
        CancelledBetweenTwoWrites,
        RunsWithAThreadLock,
        TornLineSwallowsTheNext,
    ],
)
def test_a_failure_found_by_schedule_replays_every_time(factory, request):
    failure = get_failure(factory, request)
    case = cattrs.structure(json.loads(json.dumps(failure.case)), Case)
    assert case.schedule
    with CaseExecutor(load_store(Target(factory))) as executor:
        assert [executor.run(case).counterexample is not None for _ in range(20)] == [True] * 20


def test_a_race_is_a_table_with_a_column_for_each_actor(request):
    factory = CheckThenSetWithoutCalls
    report = render_failure(get_failure(factory, request), width=240)
    rows = [[cell.strip() for cell in row.split("|")] for row in report.splitlines() if " |" in row]
    assert rows[0] == ["A", "B"]
    assert all(map(any, rows)) and not any(map(all, rows[1:]))  # noqa: PT018
    paused, other = ("\n".join(column) for column in zip(*rows, strict=True))
    assert "-> {'granted': True}" in paused
    assert "-> {'granted': True}" in other
    assert "paused" not in other

    line_number, source_line = re.search(
        r"paused at memory_stores\.py:(\d+)\n(.+)", paused
    ).groups()
    lines, first_line_number = inspect.getsourcelines(factory)
    assert source_line == dict(enumerate(lines, first_line_number))[int(line_number)].strip()
    assert "No order of the calls explains" in report


def test_a_store_in_site_packages_is_paused(tmp_path):
    package = tmp_path / "site-packages" / "vendor"
    package.mkdir(parents=True)
    (package / "base.py").write_text(RACY_PUT)
    (package / "__init__.py").write_text("from vendor import base\nclass Store(base.Store): pass")
    report = run_python(
        "-c", make_check_script("vendor:Store"), directory=tmp_path, path=[package.parent]
    )
    assert "paused at base.py:" in report


def test_the_scheduler_works_under_coverage(tmp_path):
    (tmp_path / "store.py").write_text(RACY_PUT)
    (tmp_path / "check.py").write_text(make_check_script("store:Store"))
    report = run_python(
        "-m", "coverage", "run", "--include=store.py", "check.py", directory=tmp_path
    )
    assert "paused at store.py:" in report
    measured = json.loads(run_python("-m", "coverage", "json", "-qo", "-", directory=tmp_path))
    assert measured["files"]["store.py"]["missing_lines"] == [len(RACY_PUT.splitlines())]


@pytest.mark.parametrize("factory", ["open_with_clock", "open_with_process_clock"])
@pytest.mark.parametrize("clause", ["journal.process.visible", "journal.crash.rows-whole"])
def test_a_child_imports_neither_pytest_nor_hypothesis(factory, clause, tmp_path):
    (tmp_path / "spy.py").write_text(IMPORT_SPY)
    check = f"""
        import os, pytest, hypothesis, pytest_sema
        assert pytest_sema.check_store("spy:{factory}", only="{clause}", profile="quick")
        os.remove(f"{{os.getpid()}}.modules")
    """
    run_python("-c", textwrap.dedent(check), directory=tmp_path)
    children = [set(path.read_text().split()) for path in tmp_path.glob("*.modules")]
    assert children
    for modules in children:
        assert "spy" in modules
        assert not modules & {"pytest", "_pytest", "hypothesis"}


@pytest.mark.parametrize("clause", ["runs.process.atomic", "runs.crash.rows-whole"])
def test_no_child_outlives_a_killed_parent(clause, tmp_path):
    (tmp_path / "stuck.py").write_text(HANGS_IN_CHILD)
    os.mkfifo(tmp_path / "fifo")
    check = f"import pytest_sema; pytest_sema.check_store('stuck:Store', only='{clause}')"
    with open(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as fifo:

        def read_fifo():
            assert select.select([fifo], [], [], TIMEOUT_S)[0], "timed out reading the FIFO"
            return fifo.read()

        with start_python("-c", check, directory=tmp_path) as parent:
            try:
                assert read_fifo().startswith(b"stuck")
            finally:
                parent.kill()
        # The FIFO reaches EOF when the last process that imported the store has exited.
        while read_fifo() != b"":
            pass


def test_an_unimportable_factory_leaves_the_process_clauses_not_verified():
    class Local(FlockRuns):
        pass

    verdict = check_store(Local, only=["sema_process", "sema_crash"], profile="quick")
    assert verdict.passed
    markers = ("sema_process", "sema_crash")
    results = [result for result in verdict.clauses.values() if result.clause.marker in markers]
    assert {result.status for result in results} == {"not verified"}
    [unverified_reason] = {result.unverified_reason for result in results}
    assert "cannot be imported by name" in unverified_reason.reason
    assert "top of a module" in unverified_reason.fix


def test_a_module_that_fails_only_in_a_child_gives_its_error_as_the_reason(tmp_path):
    (tmp_path / "needs_setting.py").write_text(
        "import os; os.environ.pop('SETTING')\n"
        "from tests.subjects.baseline.files import FlockRuns as Store"
    )
    check = """
        import os, pytest_sema
        os.environ["SETTING"] = "used up by the first import"
        verdict = pytest_sema.check_store("needs_setting:Store", only="sema_process")
        print(verdict.clauses["runs.process.atomic"].unverified_reason.reason)
    """
    assert "KeyError: 'SETTING'" in run_python("-c", textwrap.dedent(check), directory=tmp_path)
