"""Backends on SQLite files in `directory`, which stands for a server. They never create a file."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from pytest_sema.reference import (
    InMemoryToolResultStore,
    InMemoryWorkflowJournalStore,
    InMemoryWorkflowRunStore,
    SqliteWorkflowJournalStore,
    SqliteWorkflowRunStore,
)


def log_event(directory, event):
    with Path(directory, "events.log").open("a") as file:
        print(event, file=file)


def read_events(directory):
    file = Path(directory, "events.log")
    return file.read_text().splitlines() if file.exists() else []


class MemoryBackend:
    def __init__(self, clock):
        self.journal = InMemoryWorkflowJournalStore(clock=clock)
        self.runs = InMemoryWorkflowRunStore()
        self.tool_results = InMemoryToolResultStore()
        self.name, self._cache = "memory", InMemoryWorkflowRunStore()

    @property
    def health(self):
        raise RuntimeError("not connected")


@contextlib.asynccontextmanager
async def connect_memory(clock, token) -> AsyncIterator[MemoryBackend]:
    yield MemoryBackend(clock)


class Backend:
    def __init__(self, directory, namespace, clock, claim_ttl_ms):
        path = Path(directory, namespace).resolve(strict=True)
        self.journal = SqliteWorkflowJournalStore(
            path, clock=clock, claim_ttl_ms=claim_ttl_ms, sync=False
        )
        self.runs = SqliteWorkflowRunStore(path, sync=False)

    def close(self):
        self.journal.close()
        self.runs.close()


def open_fixed_runs(directory):
    return SqliteWorkflowRunStore(Path(directory, "fixed").resolve(strict=True), sync=False)


def open_runs_ignoring_namespace(directory, namespace):
    return SqliteWorkflowRunStore(Path(directory), sync=False)


def migrate(directory, namespace):
    asyncio.run(asyncio.sleep(0))  # as Alembic's async template does
    Path(directory, namespace).mkdir()
    log_event(directory, f"setup {namespace}")
    try:
        yield
    finally:
        log_event(directory, f"cleanup {namespace}")
        shutil.rmtree(Path(directory, namespace))


async def migrate_async(directory, namespace):
    with contextlib.ExitStack() as cleanup:
        await asyncio.to_thread(
            cleanup.enter_context, contextlib.contextmanager(migrate)(directory, namespace)
        )
        yield


def migrate_fixed(directory):
    yield from migrate(directory, "fixed")


def migrate_without_cleanup(directory, namespace):
    Path(directory, namespace).mkdir()


def migrate_with_failing_cleanup(directory, namespace):
    migrate_without_cleanup(directory, namespace)
    yield
    raise PermissionError("cannot drop the schema")


def migrate_and_empty_every_namespace(directory, namespace):
    migrate_without_cleanup(directory, namespace)
    try:
        yield
    finally:
        log_event(directory, f"cleanup {namespace}")
        for file in Path(directory).glob("sema_*/*"):
            file.unlink()


def fail_to_migrate(namespace, password):
    raise ConnectionError(f"authentication failed with {password}")
