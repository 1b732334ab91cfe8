"""`--sema-store` with a backend, and `--sema-setup`."""

import shutil

import pytest

from tests.subjects.backends import sqlite


@pytest.fixture(autouse=True)
def _copy_backends(project):
    shutil.copy(sqlite.__file__, project.path / "backends.py")


@pytest.mark.parametrize("factory", ["MemoryBackend", "connect_memory"])
def test_each_store_of_a_backend_is_collected_with_its_kind(project, run, factory):
    project.makeconftest("import pytest\n@pytest.fixture\ndef token(): return 1")
    name = f"backends:{factory}"
    result = run(f"--sema-store={name}", "--collect-only", "-q")
    assert f"{name}.runs::runs.reap.keep" in result.outlines
    assert f"{name}.journal::timelines" in result.outlines
    assert f"runtime on {name}.journal + {name}.runs + tool_results={name}." in result.text
    assert "_cache" not in result.text


def test_stores_of_unknown_kind_are_used_together_and_selected_by_clause(project, run):
    project.makeconftest("import pytest\n@pytest.fixture\ndef token(): return 1")
    project.makepyfile(
        factories="""
        from backends import MemoryBackend
        def journal(clock, token): return MemoryBackend(clock).journal
        def runs(clock, token): return MemoryBackend(clock).runs
        """
    )
    stores = ["--sema-store=factories:journal", "--sema-store=factories:runs"]
    result = run(*stores, "--collect-only", "-q", "-k", "sema_runtime or runs.reap.keep")
    assert "runtime on factories:journal + factories:runs::" in result.text
    assert "factories:runs::examples" in result.outlines


def test_cleanup_runs_before_the_fixture_of_its_server_ends(project, run):
    project.makeini("[pytest]\nsema_store = backends:Backend\nsema_setup = backends:migrate")
    project.makeconftest(
        """
        import pytest

        @pytest.fixture(scope="session")
        def directory(tmp_path_factory):
            yield (path := tmp_path_factory.mktemp("server"))
            assert (path / "events.log").exists() and not list(path.glob("sema_*"))
        """
    )
    project.makepyfile(
        """
        import pytest

        @pytest.mark.parametrize("repeat", range(2))
        def test_fresh_data(sema_store, repeat):
            if hasattr(sema_store, "load"):
                assert sema_store.load("a", "s") == []
                sema_store.append("a", "s", {"callKey": "0:h", "result": {}})
        """
    )
    result = run("--sema", "--sema-require=none", "-k", "shared.reopen or fresh_data")
    result.assert_outcomes(passed=6)


def test_workers_share_a_setup_of_fixed_tables(project, run):
    result = run(
        "--sema-store=backends:open_fixed_runs",
        "--sema-setup=backends:migrate_fixed",
        f"--sema-option=directory={project.path}",
        "--sema-disposable",
        *("-n2", "-k", "runs.reap"),
        plugins=["xdist"],
    )
    assert result.ret == 0, result.text
    assert sqlite.read_events(project.path) == ["setup fixed", "cleanup fixed"]
