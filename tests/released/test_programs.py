"""Programs from the released docs run unchanged."""

import sys

import pytest

from tests.released.project import copy_program, run_pytest, run_with_report


@pytest.mark.parametrize("name", ["repair_across_suspension", "resume_workflow", "registry_1"])
def test_reference_example_runs(project, name):
    copy_program(name, project.path / "example.py")
    result = project.run(sys.executable, "example.py", timeout=300)
    assert result.ret == 0
    assert result.outlines


def test_examples_for_user_tests_pass(project):
    for name in ("machines_1", "machines_2", "strategies_1"):
        copy_program(name, project.path / f"test_{name}.py")
    store_option = "--sema-store=pytest_sema.reference:InMemoryCheckpointStore"
    run_pytest(project, store_option, "-m", "not sema").assert_outcomes(passed=4)


def test_custom_contract_is_checked(project):
    copy_program("counter_contract", project.path / "conftest.py")
    result, report = run_with_report(project, "-k", "counter.bump or counter.read or sema_sequence")
    assert result.ret == 0
    statuses = {clause["id"]: clause["status"] for clause in report["stores"][0]["clauses"]}
    assert statuses["counter.bump.adds-one"] == statuses["counter.read.current"] == "held"
