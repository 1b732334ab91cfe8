"""Correct stores whose drivers use pools, retries, backoff and background threads."""

import contextlib
import json
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import aiosqlite
import asyncpg
import psycopg
import redis
import redis.asyncio

from tests.subjects.baseline.rows import FileRows, ToolResults

_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS results (ref TEXT PRIMARY KEY, text TEXT)"


def decode_row(row):
    return None if row is None else json.loads(row[0])


class FileResults(FileRows, ToolResults):
    pass


class BackgroundWriterResults(FileResults):
    """One background thread does every write, and the caller waits for its outcome."""

    def __init__(self, path):
        super().__init__(path)
        self.writer = ThreadPoolExecutor(1)

    def submit_put(self, ref, text):
        return self.writer.submit(super().put, ref, text)

    def put(self, ref, text):
        self.submit_put(ref, text).result()

    def close(self):
        self.writer.shutdown()


class SqliteResults:
    """Each call has a connection of its own."""

    def __init__(self, path):
        self.file = path / "results.db"
        self.execute(_CREATE_TABLE)

    def execute(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self.file, timeout=60, autocommit=True)) as db:
            db.execute("PRAGMA synchronous = OFF")
            return db.execute(statement, list(map(json.dumps, values))).fetchone()

    def put(self, ref, text):
        self.execute("INSERT OR IGNORE INTO results VALUES (?, ?)", ref, text)

    def get(self, ref):
        return decode_row(self.execute("SELECT text FROM results WHERE ref = ?", ref))


class AiosqliteResults:
    def __init__(self, path):
        self.file = SqliteResults(path).file

    async def execute(self, statement, *values):
        async with aiosqlite.connect(self.file, timeout=60, autocommit=True) as db:
            await db.execute("PRAGMA synchronous = OFF")
            rows = await db.execute_fetchall(statement, list(map(json.dumps, values)))
            return rows[0] if rows else None

    async def put(self, ref, text):
        await self.execute("INSERT OR IGNORE INTO results VALUES (?, ?)", ref, text)

    async def get(self, ref):
        return decode_row(await self.execute("SELECT text FROM results WHERE ref = ?", ref))


class PooledPostgresResults:
    """A bounded pool. A statement that loses its connection is retried with backoff."""

    create_table = _CREATE_TABLE
    pool_size = 2
    retry_delays_s = (0.001, 0.004)

    def __init__(self, dsn, namespace):
        self.dsn, self.namespace = dsn, namespace
        self.slots = threading.Semaphore(self.pool_size)
        self.idle_connections = []
        self.execute(
            f"SELECT pg_advisory_xact_lock(hashtext('{namespace}'));"
            f"CREATE SCHEMA IF NOT EXISTS {namespace}; {self.create_table}"
        )

    def connect(self):
        return psycopg.connect(
            self.dsn,
            autocommit=True,
            options=f"-c search_path={self.namespace} -c synchronous_commit=on",
        )

    def discard_connection(self, connection):
        connection.close()

    def execute_once(self, statement, values):
        with self.slots:
            try:
                connection = self.idle_connections.pop()
            except IndexError:
                connection = self.connect()
            try:
                cursor = connection.execute(statement, list(map(json.dumps, values)) or None)
                row = cursor.fetchone() if cursor.description else None
            except BaseException:
                self.discard_connection(connection)
                raise
            self.idle_connections.append(connection)
            return row

    def execute(self, statement, *values):
        for delay_s in self.retry_delays_s:
            with contextlib.suppress(psycopg.OperationalError):
                return self.execute_once(statement, values)
            time.sleep(delay_s)
        return self.execute_once(statement, values)

    def put(self, ref, text):
        self.execute("INSERT INTO results VALUES (%s, %s) ON CONFLICT DO NOTHING", ref, text)

    def get(self, ref):
        return decode_row(self.execute("SELECT text FROM results WHERE ref = %s", ref))

    def destroy(self):
        self.execute(f"DROP SCHEMA {self.namespace} CASCADE")

    def close(self):
        for connection in self.idle_connections:
            connection.close()


class AsyncpgPoolResults:
    """Awaiting an instance opens it."""

    def __init__(self, dsn, namespace):
        self.dsn, self.table = dsn, f"{namespace}_results"

    def __await__(self):
        return self.open_pool().__await__()

    async def open_pool(self):
        self.pool = await asyncpg.create_pool(self.dsn, min_size=0, max_size=2)
        try:
            await self.pool.execute(
                f"SELECT pg_advisory_xact_lock(hashtext('{self.table}'));"
                + _CREATE_TABLE.replace("results", self.table)
            )
        except BaseException:
            self.pool.terminate()
            raise
        return self

    async def put(self, ref, text):
        statement = f"INSERT INTO {self.table} VALUES ($1, $2) ON CONFLICT DO NOTHING"
        await self.pool.execute(statement, json.dumps(ref), json.dumps(text))

    async def get(self, ref):
        statement = f"SELECT text FROM {self.table} WHERE ref = $1"
        return decode_row(await self.pool.fetchrow(statement, json.dumps(ref)))

    async def destroy(self):
        await self.pool.execute(f"DROP TABLE {self.table}")

    def close(self):
        self.pool.terminate()


def get_client_arguments(url):
    """Unlike `from_url`, a client's constructor enables the driver's default retries."""
    arguments = redis.connection.parse_url(url)
    is_tls = arguments.pop("connection_class", None) is redis.SSLConnection
    return {"unix_socket_path": arguments.pop("path", None), "ssl": is_tls, **arguments}


class RetryingRedisResults:
    """`url` may name a TCP, TLS or Unix socket."""

    def __init__(self, url, namespace):
        self.redis, self.key = redis.Redis(**get_client_arguments(url)), namespace

    def put(self, ref, text):
        self.redis.hsetnx(self.key, json.dumps(ref), json.dumps(text))

    def get(self, ref):
        return json.loads(self.redis.hget(self.key, json.dumps(ref)) or "null")

    def destroy(self):
        self.redis.delete(self.key)

    def close(self):
        self.redis.close()


class AsyncRedisResults:
    """Has a pool, and no retries."""

    def __init__(self, url, namespace):
        self.redis, self.key = redis.asyncio.Redis.from_url(url), namespace

    async def put(self, ref, text):
        await self.redis.hsetnx(self.key, json.dumps(ref), json.dumps(text))

    async def get(self, ref):
        return json.loads(await self.redis.hget(self.key, json.dumps(ref)) or "null")

    async def destroy(self):
        await self.redis.delete(self.key)

    async def aclose(self):
        await self.redis.aclose()


POOLED_AND_THREADED = [
    BackgroundWriterResults,
    AiosqliteResults,
    PooledPostgresResults,
    AsyncpgPoolResults,
    AsyncRedisResults,
]
