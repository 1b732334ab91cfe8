import coverage
import pytest

from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.contracts.journal.entries import append
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.program import Case, ScheduleEntry

KILLED = Case(
    [append("0:a")], [[append("1:a")]], schedule=(ScheduleEntry(0, "*", then="kill"),), remote=(0,)
)


@pytest.mark.parametrize("case", [Case([append("0:a")], remote=(0,)), KILLED], ids=["ends", "dies"])
def test_a_python_child_saves_its_coverage(case, tmp_path, request):
    file = request.config.rootpath / "docs/examples/sqlite_journal.py"
    subject = load_store(Target(f"{file}:SqliteJournal"))
    subject.state.coverage_directory, subject.state.covered_files = str(tmp_path), [str(file)]
    with CaseExecutor(subject) as executor:
        assert executor.run(case).counterexample is None

    [saved] = tmp_path.glob(".coverage.*")
    data = coverage.CoverageData(str(saved))
    data.read()
    source = file.read_text().splitlines()
    assert data.has_arcs()
    assert any("ordinal = int(" in source[line - 1] for line in data.lines(str(file)))
