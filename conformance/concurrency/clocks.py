"""The clock that a store reads and the kit advances."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

lazy import time_machine

from pytest_sema.conformance.config.time_mode import TimeMode

_VIRTUAL_EPOCH_MS = 1_700_000_000_123


class StoreClock:
    """Returns epoch milliseconds when called. `advance` sleeps only in `TimeMode.REAL`."""

    def __init__(self, mode: TimeMode, *, start_now: bool = False) -> None:
        self.mode = mode
        self.shift = 0
        self.listeners: list[Callable[[], None]] = []
        self.frozen = mode is TimeMode.VIRTUAL
        self.start = time.time_ns() // 10**6 if start_now or not self.frozen else _VIRTUAL_EPOCH_MS
        self._monotonic_start = time.monotonic()
        self._cleanup = contextlib.ExitStack()
        self._traveller: Any = None

    def __call__(self) -> int:
        elapsed_ms = 0 if self.frozen else int((time.monotonic() - self._monotonic_start) * 1000)
        return self.start + self.shift + elapsed_ms

    def advance(self, ms: int) -> None:
        if ms < 0:
            raise ValueError(f"the clock only moves forward: ms must not be negative, got {ms}")
        if self.mode is TimeMode.REAL:
            time.sleep(ms / 1000)
            return
        if self.mode is TimeMode.PATCHED:
            self._move_process_clock(ms)
        self.shift += ms
        for listener in self.listeners:
            listener()

    def _move_process_clock(self, ms: int) -> None:
        if self._traveller is None:
            # The clock keeps ticking, since a store may name files by it or wait on it.
            self._traveller = self._cleanup.enter_context(
                time_machine.travel(time.time(), tick=True)
            )
            time.time()  # the first reading starts the ticking
        self._traveller.shift(ms / 1000)

    def close(self) -> None:
        self._cleanup.close()
        self._traveller = None
