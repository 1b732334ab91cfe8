"""Where to kill a call that has I/O points: after each change that it makes, and in each write."""

import itertools
from collections.abc import Sequence

from pytest_sema.conformance.history import PreemptionPoint
from pytest_sema.conformance.program import IO_PREFIX, ScheduleEntry

_WRITE = f"{IO_PREFIX}write"
# A `receive` follows a `send`, and shows that the server has run the request.
_MUTATIONS = frozenset(
    IO_PREFIX + operation
    for operation in ("write", "create", "truncate", "rename", "link", "mkdir", "unlink", "receive")
)
# Half of the data, and all but its last byte.
_TEAR_SIZES = (0, 2**31)


def list_io_kill_stops(points: Sequence[PreemptionPoint], loop_rounds: int) -> list[ScheduleEntry]:
    """A run of identical system calls counts for `loop_rounds` of them, and for its last."""
    stops, repeat_count = [], 0
    for previous, point in itertools.pairwise(points):
        repeat_count = repeat_count + 1 if point.io_call == previous.io_call else 0
        if previous.at in _MUTATIONS and repeat_count < loop_rounds:
            stops.append(ScheduleEntry(0, point.at, point.nth))
    return stops


def list_io_tears(points: Sequence[PreemptionPoint], loop_rounds: int) -> list[ScheduleEntry]:
    writes = [point for point in points if point.at == _WRITE]
    return [
        ScheduleEntry(0, point.at, point.nth, then="tear", size=size)
        for point in dict.fromkeys([*writes[:loop_rounds], *writes[-1:]])
        for size in _TEAR_SIZES
    ]
