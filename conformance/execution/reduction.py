"""Which stops of a call give distinct orders of conflicting operations.

This applies to two calls that leave shared memory as they found it, so that they conflict only in
their I/O, in their locks, and in what one of them has changed for the moment. A stop before a
call's first I/O or after its last gives a serial order, which the dry runs have already taken.
"""

import itertools
from collections.abc import Mapping, Sequence

import attrs

from pytest_sema.conformance.program import ScheduleEntry

type Segment = Sequence[ScheduleEntry]


@attrs.frozen
class StopState:
    """`io_count` is the number of I/O operations before the stop. The rest is a `MemoryState`."""

    io_count: int
    locks: int
    is_changed: bool


@attrs.frozen
class StatelessTrace:
    states: Mapping[ScheduleEntry, StopState]  # in the order of the trace
    io_count: int

    def select_stops(self, *, shares_memory: bool) -> set[ScheduleEntry]:
        """At least one, so that the calls of every scenario do overlap."""
        states, selected = self.states, set[ScheduleEntry]()
        groups = itertools.groupby(states, lambda stop: states[stop].io_count)
        stops_by_io_count = {io_count: list(stops) for io_count, stops in groups}
        for io_count, stops in stops_by_io_count.items():
            if 0 < io_count < self.io_count:
                # The last, since an item of an extension type is read with no event.
                selected.add(min(reversed(stops), key=lambda stop: states[stop].locks.bit_count()))
        for previous, stop in itertools.pairwise(states) if shares_memory else ():
            before, state = states[previous], states[stop]
            # The other call can replace the result that a shared cursor or connection holds.
            is_new_state = (state.io_count, state.locks) != (before.io_count, before.locks)
            if state.is_changed or (is_new_state and state.io_count):
                selected.add(stop)
            if before.locks and state.locks > before.locks:  # a nested lock may deadlock
                selected.add(previous)
        return selected or set(next(iter(stops_by_io_count.values()), [])[-1:])

    def merge_locked_segments(self, segments: Sequence[Segment]) -> list[Segment]:
        """A call that waits for a lock is blocked for as long as that lock is held."""
        merged: list[Segment] = []
        for locks, group in itertools.groupby(segments, lambda stops: self.states[stops[0]].locks):
            run = list(group)
            merged += [[*stops for stops in run]] if locks else run
        return merged
