import sqlite3
from contextlib import closing

import pytest

from docs.examples import exec_journal


def test_failed_open_leaves_no_lock(tmp_path, monkeypatch):
    failing_schema = exec_journal.SCHEMA.replace("COMMIT", "DROP TABLE missing")
    monkeypatch.setattr(exec_journal, "SCHEMA", failing_schema)
    with pytest.raises(sqlite3.OperationalError) as raised:
        exec_journal.Journal({"path": tmp_path, "claimTtlMs": 2000})
    # The traceback in `raised` keeps the connection from being garbage-collected.
    with closing(sqlite3.connect(tmp_path / "db", timeout=0)) as connection:
        connection.execute("BEGIN IMMEDIATE")
    assert "no such table" in str(raised.value)
