"""Correct tool-result stores that stress the kit's tracing and context handling."""

import asyncio
import contextlib
import contextvars
import fcntl
import os
import sqlite3
import weakref


class Texts:
    def __init__(self):
        self.texts = {}

    def put(self, ref, text):
        self.texts.setdefault(ref, text)

    def get(self, ref):
        return self.texts.get(ref)


class SwallowsErrors(Texts):
    def put(self, ref, text):
        for _ in range(2):
            with contextlib.suppress(Exception):
                super().put(ref, text)


class AsyncTexts(Texts):
    async def put(self, ref, text):
        with contextlib.suppress(Exception):
            await asyncio.create_task(asyncio.sleep(0))
            await asyncio.to_thread(len, text)
        super().put(ref, text)

    async def get(self, ref):
        return super().get(ref)


class SqliteTexts:
    thread_safe = False

    def __init__(self, path):
        self.connection = sqlite3.connect(path / "texts.db", timeout=60, autocommit=True)
        self.connection.execute("PRAGMA synchronous = OFF")
        self.connection.execute(
            "CREATE TABLE IF NOT EXISTS texts (ref BLOB PRIMARY KEY, text BLOB)"
        )

    def put(self, ref, text):
        row = [value.encode(errors="surrogatepass") for value in (ref, text)]
        self.connection.execute("INSERT OR IGNORE INTO texts VALUES (?, ?)", row)

    def get(self, ref):
        query = "SELECT text FROM texts WHERE ref = ?"
        rows = self.connection.execute(query, [ref.encode()]).fetchall()
        return rows[0][0].decode(errors="surrogatepass") if rows else None

    def close(self):
        self.connection.close()


class WithSparseFile(SqliteTexts):
    def __init__(self, path):
        super().__init__(path)
        (path / "arena").touch()
        os.truncate(path / "arena", 2**32)


class Uninspectable(list):
    def __getattribute__(self, name):
        raise RuntimeError(f"{name} was read")


class UninspectableText(str):
    def __getattr__(self, name):
        raise KeyError(name)


DEAD_PROXY = weakref.proxy(Texts())


def _pass_through(values):
    return values[0] if values else DEAD_PROXY


class HoldsUninspectableObjects(Texts):
    def __init__(self):
        super().__init__()
        self.observers = [DEAD_PROXY, Uninspectable()]
        self.clear_observers = list.clear.__get__(self.observers[1])

    def put(self, ref, text):
        self.clear_observers()
        super().put(ref, self._unwrap([_pass_through([text])]))

    @staticmethod
    def _unwrap(values):
        return values[0]

    def get(self, ref):
        text = super().get(ref)
        return text and UninspectableText(text)


CURRENT_STORE = contextvars.ContextVar("current_store")


class Facade:
    thread_safe = False

    def put(self, ref, text):
        CURRENT_STORE.get().put(ref, text)

    def get(self, ref):
        return CURRENT_STORE.get().get(ref)


class AsyncFacade:
    async def put(self, ref, text):
        CURRENT_STORE.get().put(ref, text)

    async def get(self, ref):
        return CURRENT_STORE.get().get(ref)


def open_facade():
    facade = Facade()
    facade.thread_safe = True
    with CURRENT_STORE.set(Texts()):
        yield facade
        assert CURRENT_STORE.get()


def open_sqlite_facade(path):
    with contextlib.closing(SqliteTexts(path)) as store, CURRENT_STORE.set(store):
        yield Facade()


async def open_async_facade(path):
    with contextlib.closing(SqliteTexts(path)) as store, CURRENT_STORE.set(store):
        yield AsyncFacade()


class _FileLock:
    def __init__(self, file):
        self.descriptor = os.open(file, os.O_CREAT | os.O_WRONLY)
        fcntl.flock(self.descriptor, fcntl.LOCK_EX)

    def __del__(self):
        os.close(self.descriptor)


class UnlocksInAFinalizer(SqliteTexts):
    """Its lock is released only if nothing else, such as a tracer, refers to it."""

    def __init__(self, path):
        super().__init__(path)
        self.path, self.lock = path, None

    def put(self, ref, text):
        for _ in range(2):
            self.lock = _FileLock(self.path / "lock")
            super().put(*_copy_values([ref, text]))
            self.lock = None


def _copy_values(values):
    return list(values)
