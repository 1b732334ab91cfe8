"""A run's record in the run store, written in the background. Write errors never fail the run.

Changes apply to an in-memory record. A single writer task copies it to the store, so writes never
race, and changes made during a write are batched into the next. The cost of a write is proportional
to the record's size, so a large record is written after a proportional number of changes, or when a
timer fires.
"""

import asyncio
from collections import Counter
from typing import Any

from pytest_sema.reference.calling import call_store
from pytest_sema.reference.clock import Clock, Timer
from pytest_sema.reference.detached import detach
from pytest_sema.reference.journal import TaskResult
from pytest_sema.reference.runs import WorkflowRun, WorkflowRunStore
from pytest_sema.reference.tasks import sum_stats

_ITEMS_PER_CHANGE = 4
_MAX_LAG_MS = 1000
_MAX_CAS_ATTEMPTS = 3


class Progress:
    def __init__(self, store: WorkflowRunStore | None, run: WorkflowRun, clock: Clock) -> None:
        self.run = run
        self._failures: Counter[str] = Counter()
        self._store = store
        self._clock = clock
        self._unwritten_count = 0
        self._writer: asyncio.Task[None] | None = None
        self._timer: Timer | None = None
        self._created = False
        self._put_in_doubt = False
        self._rev: int | None = None

    def begin(self) -> None:
        self._record_change()

    def record_phase(self, title: str) -> None:
        self.run["phases"].append({"title": title, "startedAt": self._clock.now()})
        self._record_change()

    def record_agent_start(self, call_key: str, *, replayed: bool) -> None:
        self.run["agents"].append({"callKey": call_key, "status": "running", "replayed": replayed})
        self._record_change()

    def record_agent_end(self, ordinal: int, result: TaskResult | None) -> None:
        """Record the agent's result; None means that it raised."""
        agent: dict[str, Any] = {**self.run["agents"][ordinal], "status": "failed"}
        if result is not None:
            agent |= {key: result.get(key) for key in ("status", "taskId", "sessionId")}
            if not agent["replayed"]:
                self._add_stats(result)
        if agent["status"] == "failed":
            self.run["agentFailures"] = (self.run.get("agentFailures") or 0) + 1
        self.run["agents"][ordinal] = agent
        self._record_change()

    async def finish(self, error: BaseException | None) -> str | None:
        """Write the outcome, and return a description of the most frequent write error, if any."""
        self.run["status"] = "completed" if error is None else "failed"
        self.run["endedAt"] = self._clock.now()
        if error is not None:
            self.run["error"] = f"{type(error).__name__}: {error}"
        self.run["agents"] = [
            {**agent, "status": "cancelled"} if agent["status"] == "running" else agent
            for agent in self.run["agents"]
        ]
        self._unwritten_count += 1
        await self._flush()
        if not self._failures:
            return None
        [(message, _)] = self._failures.most_common(1)
        return f"progress writes failed ({self._failures.total()}): {message}"

    def _add_stats(self, result: TaskResult) -> None:
        # A run's stats have a task's shape, with the token counts always present.
        stats: Any = self.run["stats"]
        stats = sum_stats([stats, result["stats"]])
        self.run["stats"] = stats

    def _record_change(self) -> None:
        self._unwritten_count += 1
        self._schedule()

    def _is_due(self) -> bool:
        size = len(self.run["agents"]) + len(self.run["phases"])
        return self.run["status"] != "running" or self._unwritten_count * _ITEMS_PER_CHANGE >= size

    def _schedule(self) -> None:
        if self._store is None:
            return
        if self._is_due():
            self._flush()
        elif self._timer is None:
            self._timer = self._clock.call_later(_MAX_LAG_MS, self._flush)

    def _flush(self) -> asyncio.Task[None]:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._writer is None or self._writer.done():
            self._writer = detach(self._write_while_due())
        return self._writer

    async def _write_while_due(self) -> None:
        while self._unwritten_count and self._store is not None:
            self._unwritten_count = 0
            try:
                await self._write(self._store)
            except Exception as error:
                self._failures[f"{type(error).__name__}: {error}"] += 1
            if self._unwritten_count and not self._is_due():
                self._schedule()
                return

    async def _write(self, store: WorkflowRunStore) -> None:
        # Items are replaced and never mutated, so copying the two lists is a snapshot.
        run: WorkflowRun = {
            **self.run,
            "phases": list(self.run["phases"]),
            "agents": list(self.run["agents"]),
        }
        if self._created or not await self._create(store, run):
            await self._update(store, run)
        if run["status"] == "running":
            # The store assigns `rev`, so read it back.
            self._rev = await self._read_rev(store)

    async def _create(self, store: WorkflowRunStore, run: WorkflowRun) -> bool:
        """Create the row. Return False if an earlier put that raised had already created it."""
        try:
            await call_store(store.put, run["id"], run)
        except Exception as error:
            if getattr(error, "code", None) != "workflow_run.already_exists":
                self._put_in_doubt = True
                raise
            if not self._put_in_doubt:
                raise
            self._created = True
            return False
        self._created = True
        return True

    async def _update(self, store: WorkflowRunStore, run: WorkflowRun) -> None:
        for _ in range(_MAX_CAS_ATTEMPTS):
            rev = await self._read_rev(store) if self._rev is None else self._rev
            self._rev = None
            if await call_store(store.update, run["id"], run["scope"], run, expect_rev=rev):
                return
            self._failures["another writer had changed the row"] += 1

    async def _read_rev(self, store: WorkflowRunStore) -> int:
        stored = await call_store(store.get, self.run["id"])
        if stored is None or stored["createdAt"] != self.run["createdAt"]:
            raise LookupError("the run's row is gone")
        return stored.get("rev") or 0
