"""Linearizability checking: a backtracking search for a call order that the model accepts.

A call takes effect between its start and end times, so it can be next only if no pending call ended
before it started. A blind call has no end time and may be omitted. A call that yields an
`IntermediateState` stays pending until its last part. An exhausted budget gives `UNKNOWN`.
"""

import enum
import math
from collections.abc import Callable, Sequence

import attrs

from pytest_sema.conformance.contract import (
    IntermediateState,
    Ruling,
    State,
    UndecidedError,
    Violation,
)
from pytest_sema.conformance.history import Call

DEFAULT_BUDGET = 50_000


class Order(enum.Enum):
    FOUND = enum.auto()
    NONE = enum.auto()
    UNKNOWN = enum.auto()


@attrs.frozen
class RejectedPrefix:
    """An order that the model accepted up to `call`."""

    order: tuple[Call, ...]
    call: Call
    violation: Violation


@attrs.frozen
class Linearization:
    """`rejected_prefixes` has the longest prefix for each choice of first overlapping call."""

    verdict: Order
    rejected_prefixes: tuple[RejectedPrefix, ...] = ()


def linearize(
    apply_call: Callable[[State, Call], Ruling],
    states: Sequence[State],
    calls: Sequence[Call],
    budget: int = DEFAULT_BUDGET,
) -> Linearization:
    end_times = [math.inf if call.blind else call.end_time for call in calls]
    visited: dict[frozenset[int], list[State]] = {}
    longest_prefixes: dict[Call, RejectedPrefix] = {}

    def record_rejection(prefix: RejectedPrefix) -> None:
        path = (*prefix.order, prefix.call)
        first = next((call for call in path if call.overlapping), path[0])
        if first not in longest_prefixes or len(prefix.order) > len(longest_prefixes[first].order):
            longest_prefixes[first] = prefix

    def search_orders(
        state: State,
        pending: frozenset[int],
        continuations: dict[int, Callable[[State], Ruling]],
        order: tuple[Call, ...],
    ) -> bool:
        nonlocal budget
        if all(calls[index].blind for index in pending):
            return True
        if not continuations:
            visited_states = visited.setdefault(pending, [])
            if state in visited_states:
                return False
            visited_states.append(state)
        earliest_end = min(end_times[index] for index in pending)
        for index in sorted(pending):
            call = calls[index]
            if call.start_time > earliest_end:
                continue
            if (budget := budget - 1) < 0:
                raise UndecidedError
            try:
                ruling = (
                    continuations[index](state)
                    if index in continuations
                    else apply_call(state, call)
                )
            except Violation as violation:
                record_rejection(RejectedPrefix(order, call, violation))
                continue
            others = {other: resume for other, resume in continuations.items() if other != index}
            for next_state in ruling.states:
                if isinstance(next_state, IntermediateState):
                    if search_orders(
                        next_state.state, pending, others | {index: next_state.rest}, order
                    ):
                        return True
                elif search_orders(next_state, pending - {index}, others, (*order, call)):
                    return True
        return False

    try:
        if any(search_orders(state, frozenset(range(len(calls))), {}, ()) for state in states):
            return Linearization(Order.FOUND)
    except UndecidedError:
        return Linearization(Order.UNKNOWN)
    return Linearization(Order.NONE, tuple(longest_prefixes.values()))


def mark_overlaps(calls: Sequence[Call]) -> None:
    for call in calls:
        call.overlapping = tuple(
            other
            for other in calls
            if other is not call
            and other.start_time <= call.end_time
            and call.start_time <= other.end_time
        )
