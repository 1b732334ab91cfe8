"""Distinguishing faults from store timeouts that a pause or machine load induced."""

import re
from collections.abc import Sequence

from pytest_sema.conformance.history import Call, Pause, Raised

_TIMEOUT_MESSAGE = re.compile(r"time.?out|timed out|deadline", re.IGNORECASE)
_LOCK_MESSAGE = re.compile(r"\bbusy\b|\blocked\b", re.IGNORECASE)
# A lock error that is raised sooner than this did not wait for the lock.
_MIN_LOCK_WAIT_S = 0.004
_MIN_TIMEOUT_S = 0.0005
# An unscheduled overlap lasts this long only if the call was descheduled.
_DESCHEDULED_S = 0.02
# A stall is at least this many times as long as the pauses and the other calls' work.
_STALL_FACTOR = 4


def is_lock_or_timeout_error(raised: Raised) -> bool:
    return bool(_TIMEOUT_MESSAGE.search(raised.summary) or _LOCK_MESSAGE.search(raised.summary))


def may_be_induced_timeout(call: Call, pauses: Sequence[Pause], blocked_timeout: float) -> bool:
    """Whether the kit may have caused the call's error. The caller must confirm it.

    `blocked_timeout` is a few times as long as a call waits when it runs alone.
    """
    if call.raised is None or not call.raised.traceback or call.faulted:
        return False
    is_timeout_error = bool(_TIMEOUT_MESSAGE.search(call.raised.summary))
    is_lock_error = bool(_LOCK_MESSAGE.search(call.raised.summary))
    for pause in pauses:
        overlap_s = _measure_overlap(call, pause)
        if overlap_s > 0 and is_timeout_error:
            return True
        if pause.actor != call.actor and is_lock_error and overlap_s >= _MIN_LOCK_WAIT_S:
            return True
        failed_during_pause = pause.actor != call.actor and call.end_time <= pause.end_time
        if failed_during_pause and overlap_s >= _MIN_LOCK_WAIT_S + 2 * blocked_timeout:
            return True
    if pauses or not (is_timeout_error or is_lock_error):
        return False
    min_overlap_s = _MIN_TIMEOUT_S if is_timeout_error else _DESCHEDULED_S
    return any(
        _measure_overlap(call, other) >= min_overlap_s
        for other in call.overlapping
        if not other.raised
    )


def measure_stall(call: Call, pauses: Sequence[Pause], work_s: float) -> float:
    """The call's duration, or 0 if `pauses` and `work_s` seconds of other calls explain it."""
    paused_s = sum(max(0, _measure_overlap(call, pause)) for pause in pauses)
    duration = call.duration
    return duration if duration >= _DESCHEDULED_S + _STALL_FACTOR * (paused_s + work_s) else 0


def _measure_overlap(call: Call, other: Call | Pause) -> float:
    return min(call.end_time, other.end_time) - max(call.start_time, other.start_time)
