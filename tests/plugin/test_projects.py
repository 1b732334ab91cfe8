"""The kit inside a project that has its own settings, hooks and habits."""

import pytest

STORE = "--sema-store=stores:Journal"
CHECK = "stores:Journal::journal.claim.holder-regranted"
ONE_CHECK = ("-k", "holder-regranted")


def test_a_conftest_files_hooks_reach_the_checks(run, project):
    project.makeconftest(
        """
        import pytest

        def pytest_runtest_setup(item):
            pytest.skip("no server today")
        """
    )
    result = run(STORE, *ONE_CHECK, "-rs")
    assert result.parseoutcomes()["skipped"] == 1, result.text
    assert "no server today" in result.text


def test_native_toml_takes_numbers_and_booleans(run, project):
    project.makepyprojecttoml(
        """
        [tool.pytest]
        sema_store = ["stores:Journal"]
        sema_seed = 0
        sema_timeout = 12.5
        sema_disposable = true
        """
    )
    result = run(*ONE_CHECK)
    assert result.parseoutcomes()["passed"] == 1, result.text
    assert "seed 0" in result.text


def test_commas_separate_stores(run, project):
    project.makeini("[pytest]\nsema_store = stores:Journal, stores:Closable,")
    assert run(*ONE_CHECK).parseoutcomes()["passed"] == 2


def test_an_ini_value_may_end_in_a_comment(run, project):
    project.makeini(
        """
        [pytest]
        sema_store = stores:ReleasesAnyone  # ours
        sema_seed = 7  # any
        sema_xfail =
            journal.release.foreign-ignored  # until the next release
        """
    )
    result = run("-k", "foreign-ignored")
    assert result.parseoutcomes()["xfailed"] == 1, result.text
    assert "seed 7" in result.text


def test_a_requirement_with_no_store_does_not_pass(run, project):
    project.makepyfile(test_own="def test_it(): pass")
    result = run("--sema-require=all")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "found no store" in result.text


@pytest.mark.parametrize(("more", "passed"), [((), 1), (("test_own.py",), 2)])
def test_a_checks_node_id_is_an_argument(run, project, more, passed):
    project.makeini("[pytest]\nsema_store = stores:Journal")
    project.makepyfile(test_own="def test_it(): pass")
    result = run(CHECK, *more)
    assert result.parseoutcomes()["passed"] == passed, result.text


def test_mistyped_node_id_gets_a_suggestion(run):
    result = run(STORE, CHECK[:-1])
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"Did you mean {CHECK}?" in result.text


def test_the_table_fits_a_narrow_terminal(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "52")
    lines = run(STORE, *ONE_CHECK, "-v").outlines
    table = lines[next(n for n, line in enumerate(lines) if line.startswith("held")) : -1]
    assert any(line.startswith("held journal.claim.holder-regranted") for line in table)
    assert max(map(len, table)) <= 52


def test_after_a_violation_the_fix_is_not_just_to_run_more(run):
    result = run("--sema-store=stores:ReleasesAnyone", "-k", "foreign-ignored")
    assert "fix: fix what is violated" in result.text


def test_per_test_timeout_does_not_apply_to_checks(run, project):
    project.makeconftest(
        """
        def pytest_configure(config):
            config.pluginmanager.register(object(), "timeout")  # in place of pytest-timeout
            config.addinivalue_line("markers", "timeout(seconds): a limit")

        def pytest_collection_finish(session):
            print("limits:", {item.get_closest_marker("timeout").args for item in session.items})
        """
    )
    assert "limits: {(0,)}" in run(STORE, "--collect-only", "--strict-markers").text


def test_failure_is_saved_elsewhere_if_the_artifact_directory_is_unwritable(
    run, project, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(elsewhere := project.mkdir("elsewhere")))
    (project.path / ".sema").touch()
    result = run("--sema-store=stores:ReleasesAnyone", "-k", "foreign-ignored")
    assert result.ret == pytest.ExitCode.TESTS_FAILED, result.text
    (saved,) = elsewhere.glob("*/*.json")
    assert f"--sema-replay={saved.relative_to(project.path)}" in result.text
