"""The clock for all timeouts. It stops while the process is suspended or in a debugger."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from types import FrameType

WATCH_INTERVAL_S = 0.1
# A longer gap between two readings means SIGSTOP, system suspend or CPU starvation.
_MAX_TICK_S = 0.3
_DEBUGGER_POLL_S = 0.05


def _has_debugger_frame(frames: Iterable[tuple[FrameType, int]]) -> bool:
    return any(frame.f_globals.get("__name__") in ("bdb", "pdb") for frame, _ in frames)


def is_debugger_active() -> bool:
    """Whether another thread is inside `pdb`, or any debugger that is built on `bdb`."""
    return "bdb" in sys.modules and any(
        _has_debugger_frame(traceback.walk_stack(frame))
        for thread_id, frame in sys._current_frames().items()
        if thread_id != threading.get_ident()
    )


def is_debugger_exit(error: BaseException) -> bool:
    """Whether `error` came from a debugger's prompt, as it does on `quit`."""
    return _has_debugger_frame(traceback.walk_tb(error.__traceback__))


class Stopwatch:
    """Must be read about every `WATCH_INTERVAL_S`. `started_at` is a `time.perf_counter` value."""

    def __init__(self, started_at: float | None = None) -> None:
        self._read_at = time.perf_counter() if started_at is None else started_at
        self._debugger_polled_at = self._read_at
        self._cpu_time = time.process_time()
        self._elapsed = 0.0
        self._is_debugging = False

    def read_elapsed(self, *, paused: bool = False) -> float:
        """Seconds counted so far. With `paused`, the time since the last reading is not."""
        now, cpu_time = time.perf_counter(), time.process_time()
        if now - self._debugger_polled_at > _DEBUGGER_POLL_S:
            self._debugger_polled_at, self._is_debugging = now, is_debugger_active()
        if not (paused or self._is_debugging):
            # C code that holds the GIL also delays a reading, but it consumes CPU time.
            self._elapsed += min(now - self._read_at, max(_MAX_TICK_S, cpu_time - self._cpu_time))
        self._read_at, self._cpu_time = now, cpu_time
        return self._elapsed


def wait_until(poll: Callable[[float], object], timeout: float) -> bool:
    """False on timeout. `poll(seconds)` blocks for at most `seconds`, and is true when done."""
    stopwatch, remaining = Stopwatch(), timeout
    while not poll(min(remaining, WATCH_INTERVAL_S)):
        if (remaining := timeout - stopwatch.read_elapsed()) <= 0:
            return False
    return True


def wait_for_result[T](future: Future[T], timeout: float) -> T:
    """`future.result(timeout)`, by this clock."""
    wait_until(lambda seconds: wait([future], seconds).done, timeout)
    return future.result(0)


def join_threads(threads: Sequence[threading.Thread], timeout: float) -> None:
    """Wait for all of `threads` to end, for `timeout` in total."""

    def poll(seconds: float) -> bool:
        for thread in threads:
            thread.join(seconds)
            if thread.is_alive():
                return False
        return True

    wait_until(poll, timeout)
