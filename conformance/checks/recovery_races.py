"""Two processes that overlap while they recover from a third one's crash.

A store that breaks a dead holder's lock runs code that no other race reaches. That code is found
by comparing the trace of a call after a kill with its traces when no process was killed.
"""

import itertools
from collections.abc import Sequence

import attrs

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.options import REUSING
from pytest_sema.conformance.execution.plans import Batch, Plan, merge_plans
from pytest_sema.conformance.handles.foreign import TIMED_LOCATION
from pytest_sema.conformance.history import PreemptionPoint
from pytest_sema.conformance.program import Case, ScheduleEntry

type _Trace = Sequence[PreemptionPoint]


def list_recovery_races(
    subject: StoreUnderTest, case: Case, kills: Sequence[ScheduleEntry]
) -> Plan[list[Case]]:
    """Actor 0 is killed, and actor 1 is paused in the recovery code, if it runs any.

    Actor 2 then recovers too. It runs to its end, or is paused before one of its later effects.
    """
    killed_steps, *other_actors = case.actors
    baselines = []
    for steps in (case.steps, (*case.steps, *killed_steps)):
        baseline_case = attrs.evolve(case, steps=steps, actors=[(), *other_actors])
        baselines.append((yield from _trace_survivor(baseline_case)))
    if any(point.at == TIMED_LOCATION for trace in baselines for point in trace):
        return []
    loop_rounds = subject.settings.profile.loop_rounds
    races: dict[frozenset[str], list[Case]] = {}
    traces = yield from merge_plans(_trace_survivor(case.with_schedule(kill)) for kill in kills)
    for kill, trace in zip(kills, traces, strict=True):
        ranges = [_find_extra_points(trace, baseline) for baseline in baselines]
        if not all(ranges):
            continue
        recovery = min(ranges, key=len)
        # The last points: earlier ones may poll the lock, for a number of rounds that varies.
        first_stops = _list_stops(1, trace, recovery)[-loop_rounds - 2 :]
        second_stops = _list_stops(2, trace, range(recovery.stop, len(trace)))
        second_stops = second_stops[:: len(second_stops) // (2 * loop_rounds) + 1]
        races.setdefault(
            frozenset(trace[index].at for index in recovery),
            [case.with_schedule(kill, stop) for stop in first_stops]
            + [
                case.with_schedule(kill, *stops)
                for stops in itertools.product(first_stops, second_stops)
            ],
        )
    return [*cases for cases in races.values()]


def _trace_survivor(case: Case) -> Plan[_Trace]:
    """The points of actor 1's call, when it runs by itself after actor 0."""
    points: list[PreemptionPoint] = []
    step = case.actors[1][0]

    def trace_call(execution: Execution) -> None:
        execution.run()
        if not execution.has_stopped:
            execution.open_handles([step.handle])
        if not execution.has_stopped:
            points.extend(execution.trace_step(step).points)

    crash = attrs.evolve(case, actors=case.actors[:1] if case.schedule else (), after=())
    yield Batch([crash], REUSING.with_fresh_prefix(), driver=trace_call)
    return points


def _find_extra_points(trace: _Trace, baseline: _Trace) -> range:
    """The indexes in `trace` between the prefix and the suffix that it shares with `baseline`."""
    start = _measure_common_prefix(trace, baseline)
    suffix_length = _measure_common_prefix(trace[start:][::-1], baseline[start:][::-1])
    return range(start, len(trace) - suffix_length)


def _measure_common_prefix(left: _Trace, right: _Trace) -> int:
    matches = (first.at == second.at for first, second in zip(left, right, strict=False))
    return sum(itertools.takewhile(bool, matches))


def _list_stops(actor: int, trace: _Trace, indexes: range) -> list[ScheduleEntry]:
    """The points at `indexes` that directly precede an effect."""
    return [
        ScheduleEntry(actor, point.at, point.nth)
        for index, (point, successor) in enumerate(itertools.pairwise(trace))
        if index in indexes and successor.after_effect
    ]
