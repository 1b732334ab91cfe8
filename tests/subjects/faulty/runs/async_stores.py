"""Async run stores with races between coroutines, or with unsafe cancellation."""

from contextlib import asynccontextmanager

from tests.subjects.baseline.asynchronous import AiosqliteRuns, ToThreadRuns
from tests.subjects.faulty.runs.memory_stores import RevComparedOutsideTheLock
from tests.support.faults import register_store_fault


@register_store_fault("runs.update.atomic", field_row=10)
class UpdateRacesInAThread(ToThreadRuns):
    inner_class = RevComparedOutsideTheLock


@register_store_fault("runs.put.atomic", check="schedules", field_row=30)
class OneSharedTransaction(AiosqliteRuns):
    """A conflicting put rolls back the concurrent writes on the same connection."""

    isolation_level = "IMMEDIATE"  # the driver begins a transaction at the first write

    async def put(self, run_id, run):
        try:
            await self.insert(run_id, run)
            await self.db.commit()
        except BaseException:
            await self.db.rollback()
            raise


@register_store_fault("runs.race.cancel", field_row=30)
class CancelLeavesTheTransactionOpen(AiosqliteRuns):
    """`CancelledError` is not an `Exception`."""

    busy_timeout_s = 0.5

    @asynccontextmanager
    async def open_transaction(self):
        async with self.lock:
            try:
                await self.execute("BEGIN IMMEDIATE")
                yield
                await self.db.commit()
            except Exception:
                await self.db.rollback()
                raise
