"""The retain ledger: which finished children can still be resumed, bounded by TTL and count.

An entry is running or idle. Only idle entries expire or are evicted on overflow, so they are kept
in two priority queues, by settle time and by expiry time, and each has a timer. No operation except
disposal visits more entries than it removes.

Every removal goes through `_remove`, which is synchronous: when a method returns, the entry is
removed and tombstoned, and its deferred frame is sent. Only the release of its session remains, as
a separate task. If no caller awaits that task, its failure is counted instead of raised.

Use a ledger from inside one running event loop.
"""

import asyncio
import functools
import math
from collections import OrderedDict
from collections.abc import Awaitable, Iterable
from typing import Any

import attrs

from pytest_sema.reference.clock import Clock, SystemClock, Timer
from pytest_sema.reference.detached import call_guarded, detach
from pytest_sema.reference.quantities import validate_optional_limit
from pytest_sema.reference.retain.entry import (
    EvictionFailure,
    RetainEvictionTrigger,
    RetainLedgerHooks,
    SubagentRetainEntry,
)
from pytest_sema.reference.retain.priority_queue import PriorityQueue

_COUNT_VALIDATORS = [attrs.validators.instance_of(int), validate_optional_limit]


@attrs.frozen(kw_only=True)
class RetainConfig:
    ttl_ms: float = attrs.field(
        default=30 * 60 * 1000,
        validator=[attrs.validators.instance_of((int, float)), validate_optional_limit],
    )
    max: int = attrs.field(default=16, validator=_COUNT_VALIDATORS)
    max_tombstones: int = attrs.field(default=1024, validator=_COUNT_VALIDATORS)


class SubagentRetainLedger:
    def __init__(
        self,
        config: RetainConfig | None = None,
        hooks: RetainLedgerHooks | None = None,
        *,
        clock: Clock | None = None,
    ) -> None:
        self._config = config or RetainConfig()
        self._hooks = hooks or RetainLedgerHooks()
        self._clock = clock or SystemClock()
        self._entries: dict[str, SubagentRetainEntry] = {}
        self._idle_by_age = PriorityQueue()
        self._idle_by_expiry = PriorityQueue()
        self._timers: dict[str, Timer] = {}
        self._tombstones: OrderedDict[str, None] = OrderedDict()
        self._releases: set[asyncio.Task[None]] = set()
        self._disposed = False
        self.eviction_failure_count = 0
        self.last_eviction_error: BaseException | None = None
        self.eviction_sink_failure_count = 0

    @property
    def ttl_ms(self) -> float:
        return self._config.ttl_ms

    @property
    def max(self) -> int:
        return self._config.max

    @property
    def disposed(self) -> bool:
        return self._disposed

    @property
    def size(self) -> int:
        return len(self._entries)

    def get(self, parent_tool_call_id: str) -> SubagentRetainEntry | None:
        return self._entries.get(parent_tool_call_id)

    def was_evicted(self, parent_tool_call_id: str) -> bool:
        return parent_tool_call_id in self._tombstones

    def register(
        self, parent_tool_call_id: str, entry: SubagentRetainEntry
    ) -> SubagentRetainEntry | None:
        """Retain a child that has just been spawned, and return the stored copy of `entry`.

        None means that the child is not retained, and the caller must release its session.
        """
        self.sweep_expired()
        if parent_tool_call_id in self._entries:
            raise ValueError(f"a child is already retained for tool call {parent_tool_call_id!r}")
        while self.size >= self.max and (oldest := self._select_overflow_key()) is not None:
            self._evict_detached(oldest, "lru_overflow")
        if self.disposed:
            return None
        if self.size >= self.max:
            self._tombstone(parent_tool_call_id)
            return None
        retained = self._entries[parent_tool_call_id] = attrs.evolve(entry)
        retained.on_running_set = functools.partial(self._track, parent_tool_call_id)
        self._tombstones.pop(parent_tool_call_id, None)
        return retained

    def mark_settled(self, parent_tool_call_id: str) -> None:
        """The child's run or resume has ended, and its TTL restarts."""
        if entry := self.get(parent_tool_call_id):
            entry.settled = True
            entry.settled_at = self._clock.now()
            entry.active_abort = None
            entry.running = False

    def sweep_expired(self, now: int | None = None) -> None:
        now = self._clock.now() if now is None else now
        while (key := self._idle_by_expiry.peek()) is not None:
            if not self._is_expired(self._entries[key], now):
                break
            self._evict_detached(key, "ttl_sweep")

    def abandon(self, parent_tool_call_id: str) -> None:
        """Remove the entry without releasing its session, which now belongs to a checkpoint."""
        self._remove(parent_tool_call_id)

    def evict(self, parent_tool_call_id: str) -> Awaitable[None]:
        """Remove the entry synchronously. Await the result for the release of its session."""
        return self._evict_awaited([parent_tool_call_id])

    def dispose_all(self) -> Awaitable[None]:
        """Remove every entry and close the ledger. The result raises the first release error."""
        self._disposed = True
        return self._evict_awaited(list(self._entries))

    def dispose_all_detached(self, trigger: RetainEvictionTrigger) -> None:
        self._disposed = True
        for key in list(self._entries):
            self._evict_detached(key, trigger)

    def note_detached_failure(
        self, trigger: RetainEvictionTrigger, error: object, parent_tool_call_id: str | None = None
    ) -> None:
        failure = error if isinstance(error, BaseException) else RuntimeError(error)
        self.eviction_failure_count += 1
        self.last_eviction_error = failure
        report = EvictionFailure(trigger, failure, parent_tool_call_id)
        if call_guarded(self._hooks.on_eviction_error, report) is not None:
            self.eviction_sink_failure_count += 1

    async def drain(self) -> None:
        """Wait for the releases that are in progress."""
        while self._releases:
            await asyncio.wait(self._releases)

    def _expires_at(self, entry: SubagentRetainEntry) -> float:
        return entry.settled_at + (self.ttl_ms if entry.ttl_ms is None else entry.ttl_ms)

    def _is_idle(self, entry: SubagentRetainEntry) -> bool:
        return entry.settled and not entry.running

    def _is_expired(self, entry: SubagentRetainEntry, now: int) -> bool:
        return now >= self._expires_at(entry)

    def _select_overflow_key(self) -> str | None:
        return self._idle_by_age.peek()

    def _track(self, key: str) -> None:
        self._untrack(key)
        entry = self._entries[key]
        if self._is_idle(entry):
            self._idle_by_age.put(key, entry.settled_at)
            self._idle_by_expiry.put(key, self._expires_at(entry))
            self._arm_timer(key)

    def _untrack(self, key: str) -> None:
        self._idle_by_age.discard(key)
        self._idle_by_expiry.discard(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()

    def _arm_timer(self, key: str) -> None:
        remaining_ms = self._expires_at(self._entries[key]) - self._clock.now()
        if math.isfinite(remaining_ms):
            self._timers[key] = self._clock.call_later(
                math.ceil(remaining_ms), functools.partial(self._on_timer, key)
            )

    def _on_timer(self, key: str) -> None:
        if self._is_expired(self._entries[key], self._clock.now()):
            self._evict_detached(key, "ttl_timer")
        else:
            # Timers follow the monotonic clock, and the wall clock can fall behind it.
            self._arm_timer(key)

    def _tombstone(self, key: str) -> None:
        self._tombstones[key] = None
        self._tombstones.move_to_end(key)
        if len(self._tombstones) > self._config.max_tombstones:
            self._tombstones.popitem(last=False)

    def _remove(self, key: str) -> SubagentRetainEntry | None:
        entry = self._entries.pop(key, None)
        if entry is None:
            return None
        entry.on_running_set = None
        self._untrack(key)
        self._tombstone(key)
        # The host's callbacks run last, so that they observe a consistent ledger.
        call_guarded(entry.unmark_continuation)
        if deferred := entry.take_deferred_notify():
            call_guarded(deferred.flush)
        return entry

    def _start_eviction(self, key: str) -> asyncio.Task[None] | None:
        entry = self._remove(key)
        if entry is None:
            return None
        if entry.active_abort is not None:
            entry.active_abort.abort("evicted")
        release = detach(_release(entry))
        self._releases.add(release)
        release.add_done_callback(self._releases.discard)
        return release

    def _evict_awaited(self, keys: Iterable[str]) -> Awaitable[None]:
        releases = [release for key in keys if (release := self._start_eviction(key))]
        return asyncio.create_task(_join_and_raise_first(releases))

    def _evict_detached(self, key: str, trigger: RetainEvictionTrigger) -> None:
        def report(release: asyncio.Task[None]) -> None:
            if not release.cancelled() and (error := release.exception()):
                self.note_detached_failure(trigger, error, key)

        if release := self._start_eviction(key):
            release.add_done_callback(report)


async def _release(entry: SubagentRetainEntry) -> None:
    await entry.release()


async def _join_and_raise_first(tasks: list[asyncio.Task[Any]]) -> None:
    # Unlike `gather`, `wait` leaves the tasks running if its caller is cancelled.
    if tasks:
        await asyncio.wait(tasks)
    for task in tasks:
        task.result()
