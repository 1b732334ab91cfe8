"""The SQL stores on SQLite. Every kind given the same `path` shares one database file."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, override

from pytest_sema.reference.clock import get_epoch_ms
from pytest_sema.reference.disk import Disk
from pytest_sema.reference.errors import DamagedDataError
from pytest_sema.reference.journal import (
    IN_MEMORY_RESUME_CLAIM_TTL_MS,
    MAX_JOURNAL_RESULT_BYTES,
    JournalLimits,
)
from pytest_sema.reference.sql.agents import SqlBackgroundAgentStore
from pytest_sema.reference.sql.checkpoints import SqlCheckpointStore
from pytest_sema.reference.sql.database import Database, Dialect, SqlStore
from pytest_sema.reference.sql.journal import SqlWorkflowJournalStore
from pytest_sema.reference.sql.runs import SqlWorkflowRunStore
from pytest_sema.reference.sql.tool_results import SqlToolResultStore

_BUSY_TIMEOUT_S = 60
_MIN_PAGE_BYTES = 512

# BEGIN IMMEDIATE already excludes every other writer, so no further lock is needed.
_SQLITE = Dialect(
    begin="BEGIN IMMEDIATE",
    lock_schema="",
    find_table="SELECT 1 FROM sqlite_schema WHERE name = :table",
    for_update="",
    now="clock_ms()",
    placeholder=r":\1",
)


class SqliteDatabase(Database):
    def __init__(
        self, path: str | Path, disk: Disk, clock: Callable[[], int] = get_epoch_ms
    ) -> None:
        self._file = Path(path, "sema.sqlite3").absolute()
        self._disk = disk
        self._clock = clock
        disk.create_directory(self._file.parent)
        super().__init__(self._open_file, _SQLITE, namespace="sema", location=str(self._file))

    @override
    @contextmanager
    def _use_connection(self) -> Iterator[Any]:
        try:
            with super()._use_connection() as connection:
                yield connection
        except sqlite3.DatabaseError as error:
            # The base class is raised for corruption only, and does not name the file.
            if type(error) is sqlite3.DatabaseError and self.location not in str(error):
                error.args = (f"{self.location} is damaged: {error}",)
            raise

    def _open_file(self) -> sqlite3.Connection:
        # SQLite takes an empty file for a new database. The marker distinguishes the two.
        marker = self._file.with_suffix(".created")
        was_created = marker.exists()
        if was_created and _get_file_size(self._file) < _MIN_PAGE_BYTES:
            reason = f"it is missing or truncated. Restore it, or delete it and {marker.name}"
            raise DamagedDataError.at(self._file, reason)
        connection = sqlite3.connect(
            self._file, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
        )
        try:
            connection.execute(f"PRAGMA synchronous = {'EXTRA' if self._disk.sync else 'OFF'}")
            _set_journal_mode(connection, _select_journal_mode(sqlite3.sqlite_version_info))
            connection.create_function("clock_ms", 0, self._clock)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                self._check_file_size(connection)
            if not was_created and _get_file_size(self._file) >= _MIN_PAGE_BYTES:
                marker.touch()
                self._disk.sync_directory(marker.parent)
        except BaseException:
            connection.close()
            raise
        return connection

    def _check_file_size(self, connection: sqlite3.Connection) -> None:
        """SQLite pads a truncated last page with zeros. With no WAL, every page is in the file."""
        [(expected_size,)] = connection.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        )
        size = _get_file_size(self._file)
        if 0 < size < expected_size and not _get_file_size(Path(f"{self._file}-wal")):
            raise DamagedDataError.at(self._file, f"it has {size} of {expected_size} bytes")


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _select_journal_mode(version: tuple[int, int, int]) -> str:
    """Avoid WAL mode where the WAL-reset bug can corrupt a database that has two connections."""
    if version < (3, 35):
        found = ".".join(map(str, version))
        raise RuntimeError(f"The SQLite stores need SQLite 3.35 or later, not {found}")
    has_backport = (3, 44, 6) <= version < (3, 45) or (3, 50, 7) <= version < (3, 51)
    return "WAL" if version >= (3, 51, 3) or has_backport else "DELETE"


def _set_journal_mode(connection: sqlite3.Connection, mode: str) -> None:
    """Retry, because SQLite fails one of two concurrent switches without its busy timeout."""
    deadline = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            connection.execute(f"PRAGMA journal_mode = {mode}").fetchall()
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                error.add_note(f"while setting journal_mode = {mode}")
                raise
            time.sleep(0.001)


class SqliteStore(SqlStore):
    def __init__(self, path: str | Path, *, sync: bool = True) -> None:
        super().__init__(SqliteDatabase(path, Disk(sync)))


class SqliteWorkflowJournalStore(SqlWorkflowJournalStore):
    def __init__(
        self,
        path: str | Path,
        clock: Callable[[], int] = get_epoch_ms,
        claim_ttl_ms: int = IN_MEMORY_RESUME_CLAIM_TTL_MS,
        max_result_bytes: int = MAX_JOURNAL_RESULT_BYTES,
        *,
        sync: bool = True,
    ) -> None:
        JournalLimits.__init__(self, claim_ttl_ms, max_result_bytes)
        SqlStore.__init__(self, SqliteDatabase(path, Disk(sync), clock))


class SqliteWorkflowRunStore(SqliteStore, SqlWorkflowRunStore):
    pass


class SqliteCheckpointStore(SqliteStore, SqlCheckpointStore):
    pass


class SqliteBackgroundAgentStore(SqliteStore, SqlBackgroundAgentStore):
    pass


class SqliteToolResultStore(SqliteStore, SqlToolResultStore):
    pass
