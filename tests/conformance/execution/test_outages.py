"""A backend or machine that fails by itself is no violation. A store that causes the same is."""

import asyncio
import contextlib
import errno
import itertools
import os
import signal
import socket
import sqlite3
import tempfile
import threading

import asyncpg
import psycopg
import pytest
import redis

from pytest_sema import check_store, reference
from pytest_sema.conformance.api import check_runtime
from pytest_sema.conformance.errors import BackendError
from pytest_sema.conformance.support.backend_errors import describes_backend_error, is_backend_error
from tests.support.servers import require_server, run_redis_server

EXAMPLES = {"only": ["tool_results.ids.distinct"], "profile": "quick"}


def wrap_error(cause, attribute="__cause__"):
    wrapper = RuntimeError("the query failed")
    setattr(wrapper, attribute, cause)
    return wrapper


def get_sqlite_error(*statements):
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        with pytest.raises(sqlite3.Error) as caught:
            db.executescript(";".join(statements))
        return caught.value


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionResetError(), True),
        (OSError(errno.ENOSPC, ""), True),
        (psycopg.errors.AdminShutdown(), True),
        (psycopg.OperationalError("the connection is closed"), True),
        (asyncpg.ConnectionDoesNotExistError(), True),
        (redis.BusyLoadingError(), True),
        (wrap_error(redis.ConnectionError()), True),
        (wrap_error(psycopg.errors.DiskFull(), "orig"), True),
        (ExceptionGroup("", [BrokenPipeError()]), True),
        (get_sqlite_error("pragma max_page_count=1", "create table t(x)"), True),
        (get_sqlite_error("select * from missing"), False),
        (psycopg.errors.DeadlockDetected(), False),
        (FileNotFoundError(errno.ENOENT, ""), False),
        (TimeoutError("no connection after 1 s"), False),
        (KeyError("connection"), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_errors_are_classified_by_kind(error, expected):
    assert is_backend_error(error) is expected


def test_errors_from_another_process_are_classified_by_code():
    codes = ["ECONNRESET", "57P01", "SQLITE_FULL", "ENOENT", "23505"]
    assert [describes_backend_error("Error: x", c) for c in codes] == [True] * 3 + [False] * 2


def make_store(before_call):
    """A correct store that first runs `before_call(method, call_number)`."""
    call_numbers = itertools.count(1)

    class Store:
        def __init__(self):
            self.rows = {}

        def put(self, ref, text):
            before_call("put", next(call_numbers))
            self.rows.setdefault(ref, text)

        def get(self, ref):
            before_call("get", next(call_numbers))
            return self.rows.get(ref)

    return Store


def raise_at(error, *call_numbers):
    def before_call(method, call_number):
        if call_number in call_numbers:
            raise error

    return before_call


@pytest.mark.parametrize("call_number", [2, 60])
def test_a_connection_error_that_never_recurs_is_an_outage(call_number):
    store = make_store(raise_at(ConnectionResetError(), call_number))
    with pytest.raises(BackendError, match="did not recur"):
        check_store(store, "tool_results", **EXAMPLES)


@pytest.mark.parametrize("call_number", [2, 60])
def test_any_other_exception_is_a_violation_even_if_seen_once(call_number):
    store = make_store(raise_at(KeyError(), call_number))
    [failure] = check_store(store, "tool_results", only=["tool_results.volume.many-rows"]).failures
    assert "KeyError" in failure.got
    assert "seen once" in failure.remark


def test_a_connection_error_that_recurs_on_a_healthy_backend_is_a_violation():
    store = make_store(raise_at(ConnectionResetError(), *range(60, 9000, 500)))
    [failure] = check_store(store, "tool_results", **EXAMPLES).failures
    assert "ConnectionResetError" in failure.got


def test_an_outage_during_shrinking_does_not_replace_the_counterexample():
    is_down = False

    class FoldsCase(make_store(lambda *_: None)):
        def put(self, ref, text):
            if is_down:
                raise ConnectionRefusedError
            super().put(ref.lower(), text)

        def get(self, ref):
            nonlocal is_down
            if is_down:
                raise ConnectionRefusedError
            is_down = ref != ref.lower() and ref.lower() in self.rows and next(lookups) > 2
            return super().get(ref.lower())

    lookups = itertools.count()
    with pytest.raises(BackendError) as caught:
        check_store(FoldsCase, "tool_results", only=[*EXAMPLES["only"], "sequence"])
    [note] = caught.value.__notes__
    assert "Found before the outage" in note
    assert "ConnectionRefusedError" not in note


def test_an_unwritable_temporary_directory_is_an_outage(monkeypatch, tmp_path):
    def remove_directory(method, call_number):
        if call_number == 60:
            monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))

    store = make_store(remove_directory)
    store.shared = False
    with pytest.raises(BackendError, match="temporary directory"):
        check_store(lambda path: store(), "tool_results", only=["sequence"], profile="quick")


def test_a_deadlock_on_a_global_lock_is_no_outage():
    lock = threading.Lock()

    def leak_lock(method, call_number):
        lock.acquire(timeout=5)
        if call_number < 60:
            lock.release()

    verdict = check_store(make_store(leak_lock), "tool_results", timeout=0.3, **EXAMPLES)
    assert [failure.clause for failure in verdict.failures] == ["tool_results.call.returns"]


@pytest.fixture
def private_redis():
    """The URL of a server that the test may stop, and the function that stops it."""
    with contextlib.closing(require_server(run_redis_server)) as server:
        yield next(server), server.close


def make_redis_store(url, before_call):
    def ping(method, call_number):
        before_call(call_number)
        with redis.Redis.from_url(url, retry=None, socket_timeout=10) as client:
            client.ping()

    return make_store(ping)


def test_a_stopped_server_is_an_outage(private_redis):
    url, stop_server = private_redis
    store = make_redis_store(url, lambda call_number: call_number == 60 and stop_server())
    with pytest.raises(BackendError, match=r"On a fresh handle.*ConnectionError"):
        check_store(store, "tool_results", **EXAMPLES)


def test_a_frozen_server_is_an_outage(private_redis):
    url, _ = private_redis
    with redis.Redis.from_url(url) as client:
        pid = client.info()["process_id"]
    store = make_redis_store(url, lambda number: number == 60 and os.kill(pid, signal.SIGSTOP))
    try:
        with pytest.raises(BackendError, match="hung"):
            check_store(store, "tool_results", timeout=1, **EXAMPLES)
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_store_that_leaks_connections_violates_the_contract(private_redis):
    url, _ = private_redis
    with redis.Redis.from_url(url) as client, contextlib.ExitStack() as leaked:
        client.config_set("maxclients", 50)
        address = ("127.0.0.1", client.info()["tcp_port"])
        store = make_redis_store(
            url, lambda _: leaked.enter_context(socket.create_connection(address))
        )

        class Leaky(store):
            def get(self, ref):
                try:
                    return super().get(ref)
                except redis.ConnectionError as error:  # the refusal may arrive as a reset
                    raise redis.ConnectionError("max number of clients reached") from error

        [failure] = check_store(Leaky, "tool_results", **EXAMPLES).failures
    assert "did not release" in failure.remark


def test_a_terminated_postgres_connection_is_an_outage(postgres_dsn):
    call_numbers = itertools.count(1)

    class Store:
        async def open(self):
            self.rows, self.lock = {}, asyncio.Lock()
            self.connection = await asyncpg.connect(postgres_dsn)
            return self

        async def query(self):
            async with self.lock:
                is_last = next(call_numbers) == 60
                await self.connection.execute(
                    "select pg_terminate_backend(pg_backend_pid())" if is_last else "select 1"
                )

        async def put(self, ref, text):
            await self.query()
            self.rows.setdefault(ref, text)

        async def get(self, ref):
            await self.query()
            return self.rows.get(ref)

        async def aclose(self):
            await self.connection.close()

    async def open_store():
        return await Store().open()

    with pytest.raises(BackendError, match="did not recur"):
        check_store(open_store, "tool_results", **EXAMPLES)


@pytest.mark.parametrize("error", [ConnectionResetError, KeyError])
def test_under_the_runtime_only_a_connection_error_seen_once_is_an_outage(error):
    call_numbers = itertools.count(1)

    class Runs(reference.InMemoryWorkflowRunStore):
        def update(self, *args, **kwargs):
            if next(call_numbers) == 20:
                raise error
            return super().update(*args, **kwargs)

    if error is KeyError:
        [failure] = check_runtime({"runs": Runs}, profile="quick").failures
        assert "KeyError" in failure.got
    else:
        with pytest.raises(BackendError, match="did not recur"):
            check_runtime({"runs": Runs}, profile="quick")
