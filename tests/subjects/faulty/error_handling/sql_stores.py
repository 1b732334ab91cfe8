"""SQLite and PostgreSQL stores that mishandle a failed statement or a lost connection."""

import contextlib
import sqlite3

import asyncpg
import psycopg

from pytest_sema.reference import PostgresWorkflowJournalStore
from tests.subjects.correct.drivers import (
    AiosqliteResults,
    AsyncpgPoolResults,
    PooledPostgresResults,
    SqliteResults,
)
from tests.support.faults import register_store_fault

_ASYNCPG_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError)


@register_store_fault("tool_results.fault.success", check="faults")
class AnyErrorMeansDuplicate(SqliteResults):
    def put(self, ref, text):
        with contextlib.suppress(sqlite3.DatabaseError):
            self.execute("INSERT INTO results VALUES (?, ?)", ref, text)


@register_store_fault("tool_results.fault.read", check="faults")
class AnyErrorMeansMissingTable(SqliteResults):
    def get(self, ref):
        with contextlib.suppress(sqlite3.OperationalError):
            return super().get(ref)


@register_store_fault("tool_results.fault.open", check="faults")
class OpenErrorRecreatesTheDatabase(SqliteResults):
    def __init__(self, path):
        try:
            super().__init__(path)
        except sqlite3.DatabaseError:
            self.file.unlink(missing_ok=True)
            super().__init__(path)


@register_store_fault("tool_results.fault.success", check="faults")
class AsyncRetriesEndSilently(AiosqliteResults):
    attempt_count = 1

    async def put(self, ref, text):
        for _ in range(self.attempt_count):
            with contextlib.suppress(sqlite3.OperationalError):
                return await super().put(ref, text)
        return None


@register_store_fault("journal.fault.success", check="faults")
class ConnectionErrorGrantsTheClaim(PostgresWorkflowJournalStore):
    def resume_claim(self, **claim):
        try:
            return super().resume_claim(**claim)
        except psycopg.OperationalError:
            return {"granted": True}


@register_store_fault("tool_results.fault.recovery", check="faults", timeout=1)
class DeadConnectionIsKept(PooledPostgresResults):
    def discard_connection(self, connection):
        self.idle_connections.append(connection)


@register_store_fault("tool_results.fault.recovery", check="faults")
class ReconnectionLosesAutocommit(PooledPostgresResults):
    has_lost_connection = False

    def discard_connection(self, connection):
        self.has_lost_connection = True
        connection.close()

    def connect(self):
        connection = super().connect()
        connection.autocommit = not self.has_lost_connection
        return connection


@register_store_fault("tool_results.fault.read", check="faults")
class AsyncQueryErrorMeansAbsent(AsyncpgPoolResults):
    async def get(self, ref):
        with contextlib.suppress(*_ASYNCPG_ERRORS):
            return await super().get(ref)


@register_store_fault("tool_results.fault.success", check="faults")
class AsyncInsertErrorMeansDuplicate(AsyncpgPoolResults):
    async def put(self, ref, text):
        with contextlib.suppress(*_ASYNCPG_ERRORS):
            await super().put(ref, text)


class UnloggedTable(PooledPostgresResults):
    """Rejected only with a restart command."""

    create_table = PooledPostgresResults.create_table.replace("TABLE", "UNLOGGED TABLE")
