"""SQLite stores whose statements are right, and whose races are in the memory of a handle."""

import json
import sqlite3
import threading

from tests.support.faults import register_store_fault

INSERT = "INSERT OR IGNORE INTO texts VALUES (?, ?)"
SELECT = "SELECT text FROM texts WHERE ref = ?"


class SqliteTexts:
    def __init__(self, path):
        self.lock = threading.Lock()
        self.connection = sqlite3.connect(
            path / "texts.db", timeout=60, autocommit=True, check_same_thread=False
        )
        self.connection.execute("PRAGMA synchronous = OFF")
        self.connection.execute("CREATE TABLE IF NOT EXISTS texts (ref PRIMARY KEY, text)")

    def execute(self, statement, *values):
        with self.lock:
            return self.connection.execute(statement, values).fetchall()

    def put(self, ref, text):
        self.execute(INSERT, ref, json.dumps(text))

    def get(self, ref):
        rows = self.execute(SELECT, ref)
        return json.loads(rows[0][0]) if rows else None

    def close(self):
        self.connection.close()


@register_store_fault("tool_results.race.independent-keys", check="schedules")
class ReadsTheRowIdAfterUnlocking(SqliteTexts):
    def __init__(self, path):
        super().__init__(path)
        self.cursor = self.connection.cursor()
        self.execute("CREATE TABLE IF NOT EXISTS blobs (text)")

    def put(self, ref, text):
        with self.lock:
            self.cursor.execute("INSERT INTO blobs VALUES (?)", [json.dumps(text)])
        row_id = self.cursor.lastrowid
        [(stored,)] = self.execute("SELECT text FROM blobs WHERE rowid = ?", row_id)
        self.execute(INSERT, ref, stored)


@register_store_fault("tool_results.race.independent-keys", check="schedules")
class KeepsItsArgumentsInTheHandle(SqliteTexts):
    """The attribute is reset before each call returns, so no call leaves a change behind."""

    def __init__(self, path):
        super().__init__(path)
        self.pending = None

    def put(self, ref, text):
        self.pending = ref, json.dumps(text)
        values, self.pending = self.pending, None
        if values:
            self.execute(INSERT, *values)


@register_store_fault("tool_results.race.independent-keys", check="schedules")
class KeepsItsArgumentsInAGlobal(SqliteTexts):
    def put(self, ref, text):
        global _last_ref
        _last_ref = ref
        encoded = json.dumps(text)
        self.execute(INSERT, _last_ref, encoded)


@register_store_fault("tool_results.race.whole-reads", check="schedules")
class CachesAMissAfterAPut(SqliteTexts):
    """`data_version` changes when another connection writes, and `put` clears the cache."""

    def __init__(self, path):
        super().__init__(path)
        self.misses = set()

    def put(self, ref, text):
        super().put(ref, text)
        self.misses.clear()

    def get(self, ref):
        key = (ref, *self.execute("PRAGMA data_version"))
        text = None if key in self.misses else super().get(ref)
        if text is None:
            self.misses.add(key)
        return text
