"""A workflow journal with resume claims, on SQLite.

pytest --sema-store=docs/examples/sqlite_journal.py:SqliteJournal
"""

import json
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def get_epoch_ms() -> int:
    return time.time_ns() // 1_000_000


def to_json(value: object) -> bytes:
    # UTF-8 has no lone surrogates; backslashreplace writes each as its JSON escape.
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "backslashreplace")


class SqliteJournal:
    def __init__(
        self,
        path: Path,
        clock: Callable[[], int] = get_epoch_ms,
        claim_ttl_ms: int = 3_600_000,
        max_result_bytes: int = 1_048_576,
        sync: str = "full",  # "off" is faster, and survives a crash but not power loss
    ) -> None:
        self.clock = clock
        self.claim_ttl_ms = claim_ttl_ms
        self.max_result_bytes = max_result_bytes
        self.lock = threading.Lock()
        self.db = sqlite3.connect(
            Path(path, "journal.db"), timeout=60, isolation_level=None, check_same_thread=False
        )
        try:
            self.db.execute(f"PRAGMA synchronous = {sync}")
            self.create_tables()
        except BaseException:
            self.db.close()
            raise

    def create_tables(self) -> None:
        with self.transaction() as db:
            # If SQLite fails to open the file for writing, it opens it read-only and reports
            # nothing. This write fails then, so no handle is left that can never write.
            db.execute("PRAGMA user_version = 1")
            db.execute(
                "CREATE TABLE IF NOT EXISTS entries (scope TEXT, run_id TEXT, ordinal INTEGER,"
                " entry BLOB, PRIMARY KEY (scope, run_id, ordinal))"
            )
            db.execute(
                "CREATE TABLE IF NOT EXISTS claims (scope TEXT, source_run_id TEXT, holder TEXT,"
                " expires_at INTEGER, PRIMARY KEY (scope, source_run_id))"
            )

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        # The lock excludes this handle's other threads, and IMMEDIATE excludes every other handle.
        with self.lock, self.db:
            self.db.execute("BEGIN IMMEDIATE")
            yield self.db

    def load(self, run_id: str, scope: str) -> list[dict[str, Any]]:
        with self.lock:
            rows = self.db.execute(
                "SELECT entry FROM entries WHERE scope = ? AND run_id = ? ORDER BY ordinal",
                (scope, run_id),
            ).fetchall()
        return [json.loads(entry) for (entry,) in rows]

    def append(self, run_id: str, scope: str, entry: dict[str, Any]) -> None:
        if len(to_json(entry["result"])) > self.max_result_bytes:
            return
        ordinal = int(entry["callKey"].partition(":")[0])
        with self.transaction() as db:
            db.execute(
                "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)",
                (scope, run_id, ordinal, to_json(entry)),
            )

    def resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> dict[str, Any]:
        with self.transaction() as db:
            now = self.clock()
            other_claim = db.execute(
                "SELECT holder FROM claims"
                " WHERE scope = ? AND source_run_id = ? AND holder <> ? AND expires_at > ?",
                (scope, source_run_id, new_run_id, now),
            ).fetchone()
            if other_claim:
                return {"granted": False, "holder": other_claim[0]}
            db.execute(
                "INSERT OR REPLACE INTO claims VALUES (?, ?, ?, ?)",
                (scope, source_run_id, new_run_id, now + self.claim_ttl_ms),
            )
            return {"granted": True}

    def release_resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> None:
        with self.transaction() as db:
            db.execute(
                "DELETE FROM claims WHERE scope = ? AND source_run_id = ? AND holder = ?",
                (scope, source_run_id, new_run_id),
            )

    def close(self) -> None:
        self.db.close()
