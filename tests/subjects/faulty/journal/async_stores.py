"""Async journal stores with races between coroutines, or with unsafe cancellation."""

from contextlib import nullcontext

from tests.subjects.baseline.asynchronous import AsyncLockJournal, ToThreadJournal
from tests.subjects.faulty.journal.memory_stores import CheckThenSetWithoutCalls
from tests.support.faults import register_store_fault


@register_store_fault("journal.claim.atomic")
class AwaitBetweenCheckAndSet(AsyncLockJournal):
    def acquire_lock(self):
        return nullcontext()


@register_store_fault("journal.append.concurrent")
class AppendReadsThenWrites(AsyncLockJournal):
    async def append(self, run_id, scope, entry):
        if not self._is_oversize(entry):
            entries = await self.entries.get((scope, run_id)) or []
            await self.entries.set((scope, run_id), [*entries, entry])


@register_store_fault("journal.claim.atomic")
class ClaimRacesInAThread(ToThreadJournal):
    inner_class = CheckThenSetWithoutCalls


@register_store_fault("journal.race.cancel", field_row=30)
class CancelledBetweenTwoWrites(AsyncLockJournal):
    """The key and the result are written one after the other, under a lock that readers take."""

    async def load(self, run_id, scope):
        async with self.acquire_lock():
            return await super().load(run_id, scope)

    async def append(self, run_id, scope, entry):
        async with self.acquire_lock():
            if not self._is_oversize(entry):
                await self.entries.push((scope, run_id), {"callKey": entry["callKey"]})
                await self.entries.push((scope, run_id), entry)
