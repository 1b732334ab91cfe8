"""Correct async stores."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager
from copy import deepcopy

import aiosqlite

from pytest_sema.reference.journal import JournalLimits
from pytest_sema.reference.runs import (
    WorkflowRunStoreError,
    next_workflow_run_on_update,
    query_workflow_runs,
    select_runs_to_reap,
)
from tests.subjects.baseline.common import get_refusal, sort_entries
from tests.subjects.baseline.memory import LockedJournal, LockedRuns


class FakeAsyncClient:
    """An in-memory key-value client whose replies resolve on a later event loop iteration."""

    def __init__(self):
        self.data = {}

    def defer_reply(self, value):
        loop = asyncio.get_running_loop()
        reply = loop.create_future()
        loop.call_soon(lambda: reply.done() or reply.set_result(value))
        return reply

    def get(self, key):
        return self.defer_reply(deepcopy(self.data.get(key)))

    def set(self, key, value):
        self.data[key] = deepcopy(value)
        return self.defer_reply(None)

    def push(self, key, value):
        self.data.setdefault(key, []).append(deepcopy(value))
        return self.defer_reply(None)


class AsyncLockJournal(JournalLimits):
    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        super().__init__(claim_ttl_ms, max_result_bytes)
        self.clock = clock
        self.lock = asyncio.Lock()
        self.entries, self.claims = FakeAsyncClient(), FakeAsyncClient()

    def acquire_lock(self):
        return self.lock

    async def load(self, run_id, scope):
        return sort_entries(await self.entries.get((scope, run_id)) or [])

    async def append(self, run_id, scope, entry):
        if not self._is_oversize(entry):
            await self.entries.push((scope, run_id), entry)

    async def resume_claim(self, *, source_run_id, new_run_id, scope):
        async with self.acquire_lock():
            claim = await self.claims.get((scope, source_run_id))
            if refusal := get_refusal(claim, new_run_id, self.clock()):
                return refusal
            claim = {"holder": new_run_id, "until": self.clock() + self.claim_ttl_ms}
            await self.claims.set((scope, source_run_id), claim)
            return {"granted": True}

    async def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        async with self.acquire_lock():
            claim = await self.claims.get((scope, source_run_id))
            if claim and claim["holder"] == new_run_id:
                await self.claims.set((scope, source_run_id), None)


def delegate_to_thread(name):
    async def method(self, *args, **kwargs):
        return await asyncio.to_thread(getattr(self.inner, name), *args, **kwargs)

    return method


class ToThreadJournal:
    inner_class = LockedJournal

    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        self.inner = self.inner_class(clock, claim_ttl_ms, max_result_bytes)

    load = delegate_to_thread("load")
    append = delegate_to_thread("append")
    resume_claim = delegate_to_thread("resume_claim")
    release_resume_claim = delegate_to_thread("release_resume_claim")


class ToThreadRuns:
    inner_class = LockedRuns

    def __init__(self):
        self.inner = self.inner_class()

    put = delegate_to_thread("put")
    get = delegate_to_thread("get")
    update = delegate_to_thread("update")
    list_by_scope = delegate_to_thread("list_by_scope")
    reap = delegate_to_thread("reap")


class AiosqliteRuns:
    """One connection, with a lock that serialises its transactions."""

    isolation_level = None
    busy_timeout_s = 60

    def __init__(self, path):
        self.file = path / "runs.db"
        self.lock = asyncio.Lock()

    async def __aenter__(self):
        self.db = await aiosqlite.connect(
            self.file, timeout=self.busy_timeout_s, isolation_level=self.isolation_level
        )
        await self.execute("PRAGMA synchronous = OFF")
        await self.execute("CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, run TEXT)")
        return self

    async def __aexit__(self, *error):
        await self.db.close()

    async def execute(self, statement, *values):
        return await self.db.execute_fetchall(statement, values)

    @asynccontextmanager
    async def open_transaction(self):
        async with self.lock:
            try:
                await self.execute("BEGIN IMMEDIATE")
                yield
                await self.db.commit()
            except BaseException:
                await self.db.rollback()
                raise

    async def select(self, condition="", *values):
        rows = await self.execute(f"SELECT run FROM runs {condition}", *values)
        return [json.loads(run) for (run,) in rows]

    async def select_row(self, run_id):
        return next(iter(await self.select("WHERE id = ?", run_id)), None)

    async def put(self, run_id, run):
        async with self.open_transaction():
            await self.insert(run_id, run)

    async def insert(self, run_id, run):
        try:
            await self.execute("INSERT INTO runs VALUES (?, ?)", run_id, json.dumps(run))
        except sqlite3.IntegrityError:
            raise WorkflowRunStoreError.already_exists(run_id) from None

    async def get(self, run_id):
        async with self.lock:
            return await self.select_row(run_id)

    async def update(self, run_id, scope, run, *, expect_rev=None):
        async with self.open_transaction():
            current = await self.select_row(run_id)
            row = next_workflow_run_on_update(current, run_id, scope, run, expect_rev=expect_rev)
            if row is not None:
                await self.replace(run_id, row)
            return row is not None

    async def replace(self, run_id, row):
        await self.execute("UPDATE runs SET run = ? WHERE id = ?", json.dumps(row), run_id)

    async def list_by_scope(self, scope, **filters):
        async with self.lock:
            return query_workflow_runs(await self.select(), scope, **filters)

    async def reap(self, scope, now, **bounds):
        async with self.open_transaction():
            reapable_runs = select_runs_to_reap(await self.select(), scope, now, **bounds)
            for run in reapable_runs:
                await self.execute("DELETE FROM runs WHERE id = ?", run["id"])
            return len(reapable_runs)
