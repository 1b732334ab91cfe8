"""Stores with faults that show only after a kill or a cancelled request."""

import sqlite3

from tests.subjects.baseline.common import flock_path
from tests.subjects.baseline.rows import FileRows, ToolResults
from tests.subjects.correct.recovery import PidFileResults, SocketResults
from tests.support.faults import register_store_fault


@register_store_fault("tool_results.crash.later-calls-work", check="crashes")
class TableAndVersionInTwoCommits(FileRows, ToolResults):
    """A kill between the commits leaves a table that the next migration tries to create."""

    def __init__(self, path):
        super().__init__(path)
        with flock_path(path):
            connection = sqlite3.connect(path / "schema.db", autocommit=True)
            try:
                connection.execute("PRAGMA synchronous = OFF")
                connection.execute("CREATE TABLE IF NOT EXISTS version (number)")
                if not connection.execute("SELECT * FROM version").fetchall():
                    connection.execute("CREATE TABLE results (ref, text)")
                    connection.execute("INSERT INTO version VALUES (1)")
            finally:
                connection.close()


@register_store_fault("tool_results.crash.later-calls-work", check="crashes")
class FormatFileWrittenInPlace(FileRows, ToolResults):
    def __init__(self, path):
        super().__init__(path)
        with flock_path(path):
            if not (path / "format").exists():
                (path / "format").write_text("1")
            self.format_version = int((path / "format").read_text())


@register_store_fault("tool_results.crash.later-calls-work", check="crashes")
class UnguardedLockTakeover(PidFileResults):
    """Both contenders see the dead holder, and the second removes the first one's new lock."""

    def break_stale_lock(self):
        if self.is_dead(self.read_holder()):
            self.lock_path.unlink(missing_ok=True)


@register_store_fault("tool_results.race.cancel", check="schedules")
class CancelledRequestLeavesItsReply(SocketResults):
    """Its connection returns to the pool with a reply that the next request will read."""

    def discard_connection(self, connection):
        self.idle_connections.append(connection)
