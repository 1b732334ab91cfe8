"""A backend with several stores, and the setup that migrates its namespaces."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_sema import Target, UnusableError, check_store, sandbox
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.execution.storage_pool import NAMESPACE_PREFIX, get_storage_pool
from pytest_sema.conformance.execution.teardown import LeftoverDataWarning, tear_down_store
from tests.subjects.backends import sqlite
from tests.subjects.backends.sqlite import read_events
from tests.subjects.faulty.journal.peers import FileJournal

PYTHON = "tests.subjects.backends.sqlite"
NODE = "tests/subjects/backends/backend.mjs"
FEW_CHECKS = ["runs.reap.keep", "runs.shared.reopen", "runs.namespace.destroy-isolated"]


def check_runs(factory, setup, directory, only=FEW_CHECKS, **settings):
    options = {"directory": str(directory)}
    return check_store(
        factory, setup=setup, options=options, only=only, profile="quick", **settings
    )


def list_namespaces(directory, event):
    return [line.split()[1] for line in read_events(directory) if line.startswith(event)]


@pytest.mark.parametrize("module", [PYTHON, NODE])
def test_backend_store_is_selected_by_attribute_or_by_kind(module):
    only = ["runs.reap.keep"]
    for verdict in (
        check_store(f"{module}:MemoryBackend.runs", only=only),
        check_store(f"{module}:MemoryBackend", attribute="runs", only=only),
        check_store(f"{module}:MemoryBackend", "runs", only=only),
    ):
        assert verdict.store == f"{module}:MemoryBackend.runs"
        assert verdict.clauses["runs.reap.keep"].status == "held"
    with pytest.raises(UnusableError, match=r"the stores journal, runs.*MemoryBackend\.journal"):
        check_store(f"{module}:MemoryBackend")
    with pytest.raises(UnusableError, match=r"has no attribute '?rnus"):
        check_store(f"{module}:MemoryBackend.rnus")


@pytest.mark.parametrize(
    ("factory", "setup"),
    [
        (f"{PYTHON}:Backend.runs", sqlite.migrate),
        (f"{PYTHON}:Backend.runs", f"{NODE}:migrate"),
        (f"{NODE}:connect.runs", sqlite.migrate_async),
    ],
)
def test_setup_runs_once_for_each_of_a_few_namespaces(factory, setup, tmp_path):
    only = [*FEW_CHECKS, "runs.process.visible", "runs.ids.distinct"]
    verdict = check_runs(factory, setup, tmp_path, only)
    assert {verdict.clauses[clause].status for clause in only} == {"held"}, str(verdict)
    migrated = list_namespaces(tmp_path, "setup")
    assert len(set(migrated)) == len(migrated) <= 5
    assert sorted(list_namespaces(tmp_path, "cleanup")) == sorted(migrated)
    assert not list(tmp_path.glob("sema_*"))


@pytest.mark.parametrize("setup", [sqlite.migrate_fixed, f"{NODE}:migrateFixed"])
def test_fixed_tables_are_set_up_once_and_need_disposable(setup, tmp_path):
    check_runs(sqlite.open_fixed_runs, setup, tmp_path, disposable=True)
    shutil.rmtree(tmp_path / "fixed", ignore_errors=True)
    assert read_events(tmp_path) == ["setup fixed", "cleanup fixed"]
    with (
        pytest.warns(LeftoverDataWarning, match="clean-up was not run.*--sema-disposable"),
        pytest.raises(UnusableError, match="may be someone's"),
    ):
        check_runs(sqlite.open_fixed_runs, setup, tmp_path)
    gc.collect()
    assert read_events(tmp_path)[2:] == ["setup fixed"]


@pytest.mark.parametrize("setup", [sqlite.migrate, sqlite.migrate_async])
def test_cleanup_is_skipped_unless_the_namespace_isolates(setup, tmp_path):
    with (
        pytest.warns(LeftoverDataWarning, match=f"left the namespace {NAMESPACE_PREFIX}"),
        pytest.raises(UnusableError, match="may be someone's"),
    ):
        check_runs(sqlite.open_runs_ignoring_namespace, setup, tmp_path)
    gc.collect()
    assert not list_namespaces(tmp_path, "cleanup")


def test_cleanup_that_empties_another_namespace_runs_only_once(tmp_path):
    setup = sqlite.migrate_and_empty_every_namespace
    with pytest.warns(LeftoverDataWarning):
        verdict = check_runs(f"{PYTHON}:Backend.runs", setup, tmp_path, disposable=True)
    [failure] = verdict.failures
    assert failure.clause == "runs.namespace.destroy-isolated"
    assert f"setup='{PYTHON}:{setup.__name__}'" in "\n".join(failure.program)
    assert len(read_events(tmp_path)) == 1


def test_run_reports_the_namespaces_that_it_left(tmp_path):
    verdict = check_runs(f"{PYTHON}:Backend.runs", sqlite.migrate_without_cleanup, tmp_path)
    assert any(f"start with {NAMESPACE_PREFIX}" in note for note in verdict.notes)
    assert all(path.name.startswith(NAMESPACE_PREFIX) for path in tmp_path.iterdir())
    with pytest.warns(LeftoverDataWarning, match="raised PermissionError: cannot drop"):
        check_runs(f"{PYTHON}:Backend.runs", sqlite.migrate_with_failing_cleanup, tmp_path)


def test_failing_setup_is_reported_without_its_password():
    with pytest.raises(UnusableError, match="fail_to_migrate raised ConnectionError") as raised:
        check_store(
            f"{PYTHON}:MemoryBackend.runs",
            setup=sqlite.fail_to_migrate,
            options={"password": "correct-horse-71"},
        )
    assert "correct-horse-71" not in str(raised.value)


def test_sandbox_runs_the_setup(tmp_path):
    with sandbox(f"{PYTHON}:Backend.runs", setup=f"{PYTHON}:migrate", directory=tmp_path) as box:
        assert box.open().get("a") is None
    assert not list(tmp_path.glob("sema_*"))


def test_pool_never_lends_a_namespace_to_two_threads(tmp_path):
    options = {"directory": tmp_path}
    subject = load_store(Target(sqlite.Backend, "runs", options, setup=sqlite.migrate))
    pool, owners = get_storage_pool(subject), {}

    def borrow_namespace(index):
        storage = pool.acquire(subject, {})
        assert owners.setdefault(storage.namespace, index) == index
        read_events(tmp_path)  # releases the GIL
        del owners[storage.namespace]
        assert pool.try_keep(subject, storage, is_reusable=True)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(borrow_namespace, range(200)))
    tear_down_store(subject)
    assert len(list_namespaces(tmp_path, "setup")) <= 8
    assert not list(tmp_path.glob("sema_*"))


def test_open_race_failure_suggests_a_setup():
    def open_store(path):
        if not (path / "migrated").exists():
            (path / "migrated").mkdir()
        return FileJournal(path)

    def check_open_race(**settings):
        return check_store(open_store, only="journal.shared.open-race", seed=0, **settings)

    [failure] = check_open_race().failures
    assert "move it to --sema-setup" in failure.remark
    verdict = check_open_race(setup=lambda path: (path / "migrated").mkdir())
    assert verdict.clauses[failure.clause].status == "held", str(verdict)


def test_store_with_no_tables_is_told_of_the_setup_option():
    def open_store(path):
        return FileJournal(path / "migrated")

    with pytest.raises(UnusableError, match=r"(?s)every call fails.*pass that as --sema-setup"):
        check_store(open_store)
