"""Data that the released reference stores wrote gives the same results, and accepts writes.

The SQL tables are also pinned on PostgreSQL, by the reference's `format_1.sql`.
"""

import gzip
import shutil

import pytest

from pytest_sema import reference
from tests.released.project import DATA_DIRECTORY, load_json

STORE_CALLS = load_json("store_calls.json")


def call_store(store, method, args, kwargs):
    try:
        return getattr(store, method)(*args, **kwargs)
    except (
        reference.WorkflowRunStoreError,
        reference.CheckpointError,
        reference.BackgroundAgentStoreError,
    ) as error:
        return {"error_code": error.code}


def open_store(backend, kind, path):
    options = {"clock": lambda: 1000} if kind == "journal" else {}
    return getattr(reference, f"{backend}{STORE_CALLS[kind]['interface']}Store")(path, **options)


@pytest.mark.parametrize("kind", ["journal", "runs"])
def test_file_store_opens(tmp_path, kind):
    shutil.copytree(DATA_DIRECTORY / "file_stores", tmp_path, dirs_exist_ok=True)
    store = open_store("File", kind, tmp_path)
    results = [call_store(store, *call) for call in STORE_CALLS[kind]["calls"]]
    assert results == STORE_CALLS[kind]["file_results"]


@pytest.mark.parametrize("kind", STORE_CALLS)
def test_sqlite_store_opens(request, tmp_path, kind):
    database = gzip.decompress((DATA_DIRECTORY / "sema.sqlite3.gz").read_bytes())
    (tmp_path / "sema.sqlite3").write_bytes(database)
    store = open_store("Sqlite", kind, tmp_path)
    request.addfinalizer(store.close)
    results = [call_store(store, *call) for call in STORE_CALLS[kind]["calls"]]
    assert results == STORE_CALLS[kind]["sqlite_results"]
