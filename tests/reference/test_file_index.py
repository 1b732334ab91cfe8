"""The file run store's index of the runs in each scope."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from pytest_sema.reference import FileWorkflowRunStore, create_workflow_run
from pytest_sema.reference.files.directory import hash_ids


def get_row_path(path, run_id):
    return path / "runs/rows" / f"{hash_ids(run_id)}.json"


def put_without_index(path, run_id, scope):
    """Write a row with the file operations of a format 1 writer that has no index."""
    row_path = get_row_path(path, run_id)
    row_path.parent.mkdir(parents=True, exist_ok=True)
    (path / "runs/format.json").write_text("1")
    temporary_path = path / "runs/draft.tmp"
    temporary_path.write_text(json.dumps(create_workflow_run(id=run_id, scope=scope)))
    temporary_path.replace(row_path)


def list_ids(store, scope):
    return sorted(summary["id"] for summary in store.list_by_scope(scope))


@pytest.mark.parametrize("other_row_count", [20, 200])
def test_files_read_do_not_depend_on_other_scopes(tmp_path, monkeypatch, other_row_count):
    for number in range(other_row_count):
        put_without_index(tmp_path, str(number), f"other-{number % 5}")
    store = FileWorkflowRunStore(tmp_path)
    for run_id in "abc":
        store.put(run_id, create_workflow_run(scope="s"))
    read_paths, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read_paths.append(p) or read_bytes(p))

    assert list_ids(FileWorkflowRunStore(tmp_path), "s") == ["a", "b", "c"]
    assert store.reap("s", 0, keep=1) == 2
    assert sum(path.parent.name == "rows" for path in read_paths) == 6
    assert len(list((tmp_path / "runs/scopes" / hash_ids("s")).iterdir())) == 1


def test_open_handle_sees_the_changes_of_a_writer_without_an_index(tmp_path):
    store = FileWorkflowRunStore(tmp_path)
    for run_id in "deleted", "moved":
        store.put(run_id, create_workflow_run(scope="s"))
        get_row_path(tmp_path, run_id).unlink()
    put_without_index(tmp_path, "moved", "other")
    put_without_index(tmp_path, "added", "s")
    store.put("own", create_workflow_run(scope="s"))
    assert list_ids(store, "s") == ["added", "own"]
    assert store.reap("s", 0, keep=0) == 2
    assert list_ids(store, "other") == ["moved"]
    assert (tmp_path / "runs/format.json").read_text() == "1"


def test_deleted_index_is_rebuilt(tmp_path):
    store = FileWorkflowRunStore(tmp_path)
    for run_id in "ab":
        store.put(run_id, create_workflow_run(scope="s"))
        shutil.rmtree(tmp_path / "runs/scopes")
    assert list_ids(store, "s") == ["a", "b"]
    shutil.rmtree(tmp_path / "runs/scopes")
    store.put("c", create_workflow_run(scope="s"))
    assert list_ids(store, "s") == ["a", "b", "c"]


def test_damaged_row_does_not_affect_other_scopes(tmp_path):
    store = FileWorkflowRunStore(tmp_path)
    for scope in "ab":
        store.put(scope, create_workflow_run(scope=scope))
    get_row_path(tmp_path, "a").write_text("{")
    put_without_index(tmp_path, "c", "b")
    assert list_ids(store, "b") == ["b", "c"]
    assert store.reap("b", 0, keep=0) == 2
    with pytest.raises(ValueError, match="is damaged"):
        store.list_by_scope("a")


def test_row_damaged_before_indexing_is_logged_and_listed_once_repaired(tmp_path, caplog):
    for run_id in "ab":
        put_without_index(tmp_path, run_id, "s")
    row_path = get_row_path(tmp_path, "a")
    content = row_path.read_bytes()
    row_path.write_text("null")
    store = FileWorkflowRunStore(tmp_path)
    assert list_ids(store, "s") == ["b"]
    assert f"{row_path} is damaged" in caplog.text
    row_path.write_bytes(content)
    assert list_ids(store, "s") == ["a", "b"]


class SimulatedKill(BaseException):
    """No handler in the store changes a file, so this leaves the files that a kill would."""


def test_kill_at_any_step_leaves_every_row_listed(tmp_path, monkeypatch):
    def kill_before(function):
        def call(*args, **kwargs):
            if next(steps) == kill_step:
                raise SimulatedKill
            return function(*args, **kwargs)

        return call

    for kill_step in itertools.count():
        path, steps = tmp_path / str(kill_step), itertools.count()
        for run_id in "ab":
            put_without_index(path, run_id, "s")
        with monkeypatch.context() as patch:
            for name in "mkdir", "open", "fsync", "replace", "unlink":
                patch.setattr(os, name, kill_before(getattr(os, name)))
            try:
                store = FileWorkflowRunStore(path)
                store.put("c", create_workflow_run(scope="s"))
                store.reap("s", 0, keep=1)
                break
            except SimulatedKill:
                pass
        store = FileWorkflowRunStore(path)
        assert list_ids(store, "s") == [run_id for run_id in "abc" if store.get(run_id)]
    assert kill_step > 20
