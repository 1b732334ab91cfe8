"""Making the interpreter switch threads often, so that unscheduled calls interleave."""

import contextlib
import sys
import threading
from collections.abc import Iterator

_SWITCH_INTERVAL_S = 1e-6
_lock = threading.Lock()
_saved_intervals: list[float] = []


@contextlib.contextmanager
def switch_threads_often() -> Iterator[None]:
    """The interval is global, so the last of several overlapping blocks restores it."""
    with _lock:
        _saved_intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
    try:
        yield
    finally:
        with _lock:
            sys.setswitchinterval(_saved_intervals.pop())
