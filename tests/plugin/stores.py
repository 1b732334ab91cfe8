"""Stores for the plugin's tests, which copy this file into a project as `stores.py`."""

import contextlib
import copy
import json
import os
import threading
import time
from pathlib import Path

from pytest_sema.reference import (
    InMemoryWorkflowJournalStore,
    InMemoryWorkflowRunStore,
    SqliteWorkflowJournalStore,
    SqliteWorkflowRunStore,
)

Journal = InMemoryWorkflowJournalStore
Runs = InMemoryWorkflowRunStore


class ReleasesAnyone(Journal):
    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        self._claims.pop((scope, source_run_id), None)


class AlsoFoldsCase(ReleasesAnyone):
    def load(self, run_id, scope):
        return super().load(run_id.lower(), scope)

    def append(self, run_id, scope, entry):
        super().append(run_id.lower(), scope, entry)


class KeepsItsArgument(Journal):
    def append(self, run_id, scope, entry):
        super().append(run_id, scope, entry)
        if not self._is_oversize(entry):
            self._journals[scope, run_id][int(entry["callKey"].partition(":")[0])] = entry


class ListsAThousand(Runs):
    def list_by_scope(self, scope, **options):
        return super().list_by_scope(scope, **options)[:1000]


class Unlocked(Journal):
    def __init__(self, clock, claim_ttl_ms):
        super().__init__(clock, claim_ttl_ms)
        self._lock = contextlib.nullcontext()


class RaisesOnAMissingClaim(Journal):
    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        self._claims[scope, source_run_id]
        super().release_resume_claim(
            source_run_id=source_run_id, new_run_id=new_run_id, scope=scope
        )


class NeverExpires:
    def __init__(self):
        inner = Journal(clock=lambda: 0)
        self.load, self.append, self.resume_claim = inner.load, inner.append, inner.resume_claim


class HangsOnASecondClaim(Journal):
    def resume_claim(self, **key):
        verdict = super().resume_claim(**key)
        if not verdict["granted"]:
            threading.Event().wait()
        return verdict


class AsyncJournal:
    def __init__(self, clock, claim_ttl_ms):
        self._inner = Journal(clock, claim_ttl_ms)

    async def load(self, run_id, scope):
        return self._inner.load(run_id, scope)

    async def append(self, run_id, scope, entry):
        self._inner.append(run_id, scope, entry)

    async def resume_claim(self, *, source_run_id, new_run_id, scope):
        return self._inner.resume_claim(
            source_run_id=source_run_id, new_run_id=new_run_id, scope=scope
        )


def note(event):
    with open("events.txt", "a") as events:
        print(event, file=events)


class Closable(Journal):
    def close(self):
        note("close")


class AsyncClosable(AsyncJournal):
    async def aclose(self):
        note("close")


def plain(clock):
    note("open")
    return Closable(clock)


async def awaited(clock, claim_ttl_ms):
    note("open")
    return AsyncClosable(clock, claim_ttl_ms)


def generator(clock):
    note("open")
    yield Closable(clock)
    note("close")


async def async_generator(clock, claim_ttl_ms):
    note("open")
    yield AsyncClosable(clock, claim_ttl_ms)
    note("close")


context_manager = contextlib.contextmanager(generator)
async_context_manager = contextlib.asynccontextmanager(async_generator)


class Entered(Journal):
    def __enter__(self):
        note("open")
        return self

    def __exit__(self, *error):
        note("close")


class Destroyable(SqliteWorkflowRunStore):
    def __init__(self, path):
        super().__init__(path, sync=False)
        self.path = path
        note(f"open {path}")

    def destroy(self):
        note(f"destroy {self.path}")


class SlowToClaim(SqliteWorkflowJournalStore):
    def __init__(self, path, clock, claim_ttl_ms):
        super().__init__(path, clock, claim_ttl_ms, sync=False)
        note(f"open {os.getpid()} {path}")

    def close(self):
        super().close()
        note(f"close {os.getpid()}")

    def load(self, run_id, scope):
        time.sleep(0.002)
        return super().load(run_id, scope)


def open_existing_data(directory):
    return SqliteWorkflowRunStore(directory, sync=False)


def ignores_its_path(path):
    return SqliteWorkflowRunStore(Path("fixed"), sync=False)


def unreachable(dsn):
    raise ConnectionError(f"cannot reach {dsn} with password {dsn.split(':')[2].split('@')[0]}")


def lazily_unreachable():
    class Lazy:
        def load(self, run_id, scope):
            raise ConnectionError("connection refused")

        append = lambda self, run_id, scope, entry: self.load(run_id, scope)  # noqa: E731

    return Lazy()


def leaks(dsn, clock, flavour="plain"):
    class Leaky(Journal):
        def release_resume_claim(self, **key):
            print(dsn)
            raise RuntimeError(f"lost {dsn} \x1b[31m\x00\ud83d")

    return Leaky(clock)


class Empty:
    pass


class Stubs:
    def load(self, run_id, scope):
        pass

    def append(self, run_id, scope, entry):
        pass


class CamelCase(Stubs):
    def resumeClaim(self, **key):
        return copy.copy(key)


class WrongSignature(Stubs):
    def resume_claim(self, arguments):
        return json.loads(arguments)


class Both(Journal, Runs):
    pass


NOT_CALLABLE = 3
