"""The connection wrapper, SQL dialects and schema management that the SQL stores share."""

import functools
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import attrs

from pytest_sema.reference.errors import DamagedDataError, UnknownFormatError

FORMAT = 1


@attrs.frozen(eq=False)
class Dialect:
    begin: str
    # Serializes the transactions that create or drop tables.
    lock_schema: str
    # Returns a row if the table `:table` exists.
    find_table: str
    # Locks the rows of a SELECT until the transaction ends.
    for_update: str
    # Epoch milliseconds.
    now: str
    # The driver's parameter syntax, as a regex replacement; group 1 is the name.
    placeholder: str


class Database:
    """One connection in autocommit mode, shared between threads under a lock.

    Statements use `:name` parameters. `{ns}` expands to the table prefix, and `{now}` and
    `{for_update}` to the dialect's SQL.

    After any error the connection is discarded, and the next call opens another. A failed statement
    is never retried, because the server may have run it.
    """

    def __init__(
        self, connect: Callable[[], Any], dialect: Dialect, namespace: str, location: str
    ) -> None:
        self.location = location
        self._connect = connect
        self._dialect = dialect
        self._namespace = namespace
        self._lock = threading.RLock()
        self._connection: Any = None
        self._is_in_use = False
        self._is_closed = False

    def execute(self, statement: str, /, **values: object) -> list[Any]:
        """Execute `statement` and return its rows as tuples."""
        text = self._render(statement)
        with self._use_connection() as connection:
            cursor = connection.execute(text, values)
            return cursor.fetchall() if cursor.description else []

    def execute_many(self, statement: str, rows: Iterable[Mapping[str, object]]) -> None:
        with self._use_connection() as connection:
            connection.cursor().executemany(self._render(statement), rows)

    def has_table(self, table: str) -> bool:
        return bool(self.execute(self._dialect.find_table, table=self._render(table)))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._use_connection() as connection:
            self.execute(self._dialect.begin)
            yield
            connection.commit()

    @contextmanager
    def schema_transaction(self) -> Iterator[None]:
        with self.transaction():
            self.execute(self._dialect.lock_schema)
            yield

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._disconnect()

    @contextmanager
    def _use_connection(self) -> Iterator[Any]:
        with self._lock:
            if self._is_in_use:
                # Inside a transaction, which cannot continue on another connection.
                yield self._connection
                return
            if self._is_closed:
                raise ValueError(f"the store in {self.location} is closed")
            try:
                self._is_in_use = True
                if self._connection is None:
                    self._connection = self._connect()
                yield self._connection
            except BaseException:
                self._disconnect()
                raise
            finally:
                self._is_in_use = False

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            # A lost connection fails to roll back, and that error must not replace the first one.
            with suppress(Exception):
                connection.rollback()
            connection.close()

    def _render(self, statement: str) -> str:
        return _translate_statement(statement, self._dialect).replace("{ns}", self._namespace)


@functools.cache
def _translate_statement(statement: str, dialect: Dialect) -> str:
    text = re.sub(r":(\w+)", dialect.placeholder, statement)
    return text.replace("{now}", dialect.now).replace("{for_update}", dialect.for_update)


class SqlStore:
    """Owns its database, and creates its kind's tables there on first use."""

    KIND: ClassVar[str]
    # Column definitions by table name, and index targets by index name, without the prefix.
    TABLES: ClassVar[Mapping[str, str]]
    INDEXES: ClassVar[Mapping[str, str]] = {}

    def __init__(self, database: Database) -> None:
        self._db = database
        try:
            with database.schema_transaction():
                self._create_or_check_tables()
        except BaseException:
            database.close()
            raise

    def close(self) -> None:
        self._db.close()

    @property
    def _format_table(self) -> str:
        return f"{{ns}}_{self.KIND}_format"

    def _decode(self, text: str, value_type: type, key: str) -> Any:
        """Parse a JSON column. `key` identifies its row in the error."""
        try:
            if not isinstance(value := json.loads(text), value_type):
                raise ValueError(f"expected a {value_type.__name__}, not {value!r:.40}")
        except ValueError as error:
            location = f"A {self.KIND} row of {key!r} in {self._db.location}"
            raise DamagedDataError.at(location, error) from error
        return value

    def _create_or_check_tables(self) -> None:
        # CREATE TABLE IF NOT EXISTS needs the CREATE privilege even if the table exists.
        if not self._db.has_table(self._format_table):
            self._db.execute(f"CREATE TABLE {self._format_table} (version INTEGER)")
        stored = self._db.execute(f"SELECT version FROM {self._format_table}")
        if not stored:
            self._create_tables()
        elif (version := stored[0][0]) != FORMAT:
            location = f"The {self.KIND} store in {self._db.location}"
            raise UnknownFormatError.at(location, found=version, supported=FORMAT)

    def _create_tables(self) -> None:
        for table, columns in self.TABLES.items():
            self._db.execute(f"CREATE TABLE {{ns}}_{table} ({columns})")
        for index, target in self.INDEXES.items():
            self._db.execute(f"CREATE INDEX {{ns}}_{index} ON {target}")
        self._db.execute(f"INSERT INTO {self._format_table} VALUES (:version)", version=FORMAT)
