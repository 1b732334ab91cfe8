"""The runtime's injectable clock, with a system and a virtual implementation."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable
from typing import Protocol

import attrs


def get_epoch_ms() -> int:
    """The default `clock` of every store."""
    return time.time_ns() // 1_000_000


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now(self) -> int:
        """Epoch milliseconds."""

    def call_later(self, delay_ms: float, callback: Callable[[], object]) -> Timer:
        """Run `callback` on the event loop once the delay has passed."""


async def sleep(clock: Clock, delay_ms: float) -> None:
    elapsed = asyncio.Event()
    timer = clock.call_later(delay_ms, elapsed.set)
    try:
        await elapsed.wait()
    finally:
        timer.cancel()


class SystemClock:
    def now(self) -> int:
        return get_epoch_ms()

    def call_later(self, delay_ms: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(delay_ms / 1000, callback)


@attrs.define
class _VirtualTimer:
    callback: Callable[[], object] | None

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    """A clock whose time changes only through `advance`."""

    def __init__(self, now: int = 1_700_000_000_000) -> None:
        self._now = now
        self._timers: list[tuple[int, int, _VirtualTimer]] = []
        self._sequence = itertools.count()

    def now(self) -> int:
        return self._now

    def call_later(self, delay_ms: float, callback: Callable[[], object]) -> Timer:
        timer = _VirtualTimer(callback)
        due_time = self._now + max(0, round(delay_ms))
        heapq.heappush(self._timers, (due_time, next(self._sequence), timer))
        return timer

    def next_due(self) -> int | None:
        """Return the due time of the earliest timer that is not cancelled."""
        while self._timers and self._timers[0][2].callback is None:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    def advance(self, delay_ms: int) -> None:
        """Advance the time, firing each timer at its due time. Woken tasks run afterwards."""
        target = self._now + delay_ms
        while (due_time := self.next_due()) is not None and due_time <= target:
            self._now = due_time
            callback = heapq.heappop(self._timers)[2].callback
            assert callback is not None
            callback()
        self._now = target
