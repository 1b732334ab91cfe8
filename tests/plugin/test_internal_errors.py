"""A bug in the kit is exit status 3, and a bug in the user's fixture is not."""

import shutil

import pytest

from tests.subjects.correct import unusual

BREAKS_A_HOOK = """
from pytest_sema.conformance.concurrency.escape_analysis import EscapeAnalysis
EscapeAnalysis.enter = lambda self, frame: 1 / 0
"""
BREAKS_THE_CHECKER = """
from pytest_sema.conformance.oracle.sequential import SequentialChecker
SequentialChecker.accept = lambda self, call: 1 / 0
"""


@pytest.fixture(autouse=True)
def _copy_stores(project):
    shutil.copy(unusual.__file__, project.path)


@pytest.mark.parametrize(
    ("conftest", "options"),
    [(BREAKS_A_HOOK, ["-n1"]), (BREAKS_THE_CHECKER, [])],
    ids=["xdist", "one"],
)
def test_a_bug_in_the_kit_is_status_3_with_its_traceback(conftest, options, run, project):
    project.makeconftest(conftest)
    store = "--sema-store=tool_results=unusual:SwallowsErrors"
    result = run(store, "-m", "sema_race", *options, plugins=["xdist"])
    assert result.ret == pytest.ExitCode.INTERNAL_ERROR, result.text
    assert "bug in the kit" in result.text
    assert "ZeroDivisionError" in result.text
    assert "violates" not in result.text


def test_a_bug_in_a_users_fixture_is_not_the_kits(run, project):
    project.makeconftest("import pytest\n@pytest.fixture\ndef sema_with_retry(): 1 / 0")
    result = run("--sema")
    assert result.ret == pytest.ExitCode.TESTS_FAILED, result.text
    assert "bug in the kit" not in result.text


def test_the_store_fixture_sees_the_factorys_context_variables(run, project):
    project.makepyfile(
        test_mine="""
        import asyncio, inspect

        def test_mine(sema_store):
            result = sema_store.get("absent")
            assert (asyncio.run(result) if inspect.iscoroutine(result) else result) is None
        """
    )
    stores = [f"--sema-store=tool_results=unusual:open_{name}facade" for name in ("", "async_")]
    run(*stores, "-k", "test_mine").assert_outcomes(passed=2)
