"""The SQL stores on PostgreSQL. `namespace` is the prefix of their tables."""

import re
from typing import Any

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

# The namespace is interpolated into SQL, and PostgreSQL silently truncates names at 63 bytes.
_NAMESPACE = re.compile(r"[a-z_][a-z0-9_]{0,39}")

_POSTGRES = Dialect(
    begin="BEGIN",
    # Two handles that open at once could both find a table missing, and one would then fail.
    lock_schema="SELECT pg_advisory_xact_lock(hashtext('pytest-sema {ns}'))",
    find_table="SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = :table",
    for_update="FOR UPDATE",
    now="CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)",
    placeholder=r"%(\1)s",
)

# At a stricter isolation level, the loser of a race would get a serialization error. The timeout
# releases the row locks of a client whose host fails inside a transaction.
_SESSION_SETTINGS = """
    SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = '60s'
"""


def _open_database(dsn: str, namespace: str) -> Database:
    if not _NAMESPACE.fullmatch(namespace):
        raise ValueError(
            f"namespace {namespace!r} cannot prefix a table: use 1 to 40 lower-case letters, "
            "digits and underscores, and do not start with a digit"
        )
    return Database(lambda: _connect(dsn), _POSTGRES, namespace, f"namespace {namespace!r}")


def _connect(dsn: str) -> Any:
    try:
        import psycopg
    except ImportError as error:
        raise ImportError(
            "The PostgreSQL stores need psycopg 3, which comes with the `postgres` extra: "
            "pip install 'pytest-sema[postgres]'"
        ) from error
    connection = psycopg.connect(dsn, autocommit=True, client_encoding="utf8")
    try:
        connection.execute(_SESSION_SETTINGS)
    except BaseException:
        connection.close()
        raise
    return connection


class PostgresStore(SqlStore):
    def __init__(self, dsn: str, namespace: str) -> None:
        super().__init__(_open_database(dsn, namespace))

    def destroy(self) -> None:
        """Drop this kind's tables, and no other kind's, from the namespace."""
        tables = [self._format_table, *(f"{{ns}}_{table}" for table in self.TABLES)]
        with self._db.schema_transaction():
            self._db.execute(f"DROP TABLE IF EXISTS {', '.join(tables)}")


class PostgresWorkflowJournalStore(PostgresStore, SqlWorkflowJournalStore):
    """Claims expire by the server's clock, the only one on which all replicas agree."""

    def __init__(
        self,
        dsn: str,
        namespace: str,
        claim_ttl_ms: int = IN_MEMORY_RESUME_CLAIM_TTL_MS,
        max_result_bytes: int = MAX_JOURNAL_RESULT_BYTES,
    ) -> None:
        JournalLimits.__init__(self, claim_ttl_ms, max_result_bytes)
        PostgresStore.__init__(self, dsn, namespace)


class PostgresWorkflowRunStore(PostgresStore, SqlWorkflowRunStore):
    pass


class PostgresCheckpointStore(PostgresStore, SqlCheckpointStore):
    pass


class PostgresBackgroundAgentStore(PostgresStore, SqlBackgroundAgentStore):
    pass


class PostgresToolResultStore(PostgresStore, SqlToolResultStore):
    pass
