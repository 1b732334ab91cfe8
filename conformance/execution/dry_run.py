"""Running a race's actors one after another, to learn where each can be stopped."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import attrs

from pytest_sema.conformance.concurrency.tracer import ANY_LOCATION, CallTracer
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.options import DEFAULT_OPTIONS, ExecutionOptions
from pytest_sema.conformance.execution.plans import Batch, Plan
from pytest_sema.conformance.execution.reduction import Segment, StatelessTrace, StopState
from pytest_sema.conformance.history import PreemptionPoint
from pytest_sema.conformance.program import (
    ANY_IO,
    IO_IDLE,
    IO_PREFIX,
    IO_RETURN,
    OPEN,
    Case,
    ScheduleEntry,
    Step,
)
from pytest_sema.conformance.shapes import Role
from pytest_sema.conformance.values import Json

_UNSEEN_POINT_COUNT = 8
_UNSEEN_IO_COUNT = 6
# Another process cannot tell a pause at one of these from a pause before the next request.
_AFTER_IO = (f"{IO_PREFIX}receive", IO_RETURN)


@attrs.frozen
class DryRun:
    """`segments` holds each actor's stops, grouped from one effect to the next.

    Two dry runs with the same `trace_signature` ran the same code and had
    the same sort of results. `blocked_timeout` is a few times as long as any call waited.
    `stateless_trace` is actor 0's, if memory was watched and no call left a change in it.
    `unlocked_lines` are those that actor 1 ran before it first held a lock.
    """

    segments: Sequence[Sequence[Segment]]
    blocked_timeout: float
    counterexample: Counterexample | None
    trace_signature: object
    stateless_trace: StatelessTrace | None
    unlocked_lines: frozenset[str]
    private_points: frozenset[tuple[str, int]]
    io_points: Sequence[PreemptionPoint]  # of all the actors

    def list_stops(self, actor: int = 0) -> list[ScheduleEntry]:
        return flatten_segments(self.segments[actor])

    def list_distinct_stops(self, *, shares_memory: bool) -> list[ScheduleEntry]:
        """Actor 0's stops, less those that give the same order as another.

        Without a `stateless_trace`, that leaves each segment's first and, if the other actor
        `shares_memory`, those that are not private.
        """
        stops = [*segment for segment in self.segments[0]]
        if self.stateless_trace:
            distinct = self.stateless_trace.select_stops(shares_memory=shares_memory)
        else:
            distinct = {first for first, *_ in self.segments[0] if first.at not in _AFTER_IO}
            distinct.update(stop for stop in stops if shares_memory and not self.is_private(stop))
        return [stop for stop in stops if stop in distinct]

    def is_private(self, stop: ScheduleEntry) -> bool:
        return (stop.at, stop.nth) in self.private_points

    def list_numbered_stops(self) -> list[ScheduleEntry]:
        """Actor 0's stops by number, for a path that this dry run did not take.

        An expired claim takes one, since a dry run does not wait for real time to pass.
        """
        stops = self.list_stops()
        if any(stop.at.startswith(IO_PREFIX) for stop in stops):
            return [
                ScheduleEntry(0, ANY_IO, nth) for nth in range(2, len(stops) + _UNSEEN_IO_COUNT)
            ]
        point_count = len(stops) + _UNSEEN_POINT_COUNT
        return [ScheduleEntry(0, ANY_LOCATION, nth) for nth in range(2, point_count)]


def flatten_segments(segments: Sequence[Segment]) -> list[ScheduleEntry]:
    """The first stop of each segment, then all the others."""
    return [segment[0] for segment in segments] + [*segment[1:] for segment in segments]


def record_dry_run(
    subject: StoreUnderTest,
    case: Case,
    options: ExecutionOptions = DEFAULT_OPTIONS,
    *,
    order: Sequence[int] | None = None,
    on_point: Callable[[Execution, PreemptionPoint], None] | None = None,
    analyze: bool = False,
) -> Plan[DryRun]:
    """With `analyze`, find what makes stops equivalent: those of actor 0, if it runs first."""
    capabilities = subject.capabilities
    # A coroutine's points are its suspensions, and the data of any other store is in memory.
    watch_memory = analyze and capabilities.shared is True and not capabilities.on_loop
    case = case.without_waits() if subject.uses_real_time else case
    actor_order = order or range(len(case.actors))
    raced_steps = [*actor for actor in case.actors]
    traced: list[tuple[int, int, CallTracer]] = []  # with the actor and the index of its step
    wait_durations = [0.0]
    first_raced_index = 0

    def trace_actors(execution: Execution) -> None:
        nonlocal first_raced_index
        opened_by_step = {step.handle for step in raced_steps if step.op == OPEN}
        execution.open_handles({step.handle for step in raced_steps} - opened_by_step)
        execution.run_steps(subject.filter_offered(case.steps))

        def observe_point(point: PreemptionPoint) -> Future[None]:
            assert on_point is not None
            on_point(execution, point)
            resumed = Future[None]()
            resumed.set_result(None)
            return resumed

        for actor in actor_order:
            for index, step in enumerate(case.actors[actor]):
                if execution.has_stopped:
                    return
                cpu_time = time.process_time()
                tracer = CallTracer(
                    capabilities.own_code,
                    None if on_point else (),
                    observe_point,
                    record=True,
                    find_private_points=analyze and actor == actor_order[0] == 0,
                    watch_memory=watch_memory,
                )
                call = execution.run_step(step, tracer)
                # The scheduler can see that an actor is computing, but not what it is waiting for.
                # The CPU time is the whole process's, and a slow store's cases run at once.
                cpu_s = 0 if capabilities.is_slow else time.process_time() - cpu_time
                wait_durations.append(call.duration - cpu_s)
                traced.append((actor, index, tracer))
        first_raced_index = len(execution.calls) - len(raced_steps)
        execution.run_steps(subject.filter_offered(case.after))

    [execution] = yield Batch([case.serialize_actors(actor_order)], options, driver=trace_actors)

    contract, loop_rounds = subject.contract, subject.settings.profile.loop_rounds
    segments: list[list[Segment]] = [[] for _ in case.actors]
    signature: list[object] = []
    for actor, index, tracer in traced:
        step = case.actors[actor][index]
        segments[actor] += _split_segments(tracer.points, actor, index, loop_rounds)
        lines = frozenset(point.at for point in tracer.points)
        signature.append((step.handle, lines, *step.args, *_list_fixed_words(contract, step)))
    signature += [
        (call.op, call.raised is None, _summarize_result(contract, call.result))
        for call in execution.calls[first_raced_index:]
    ]
    points = [*tracer.points for _, _, tracer in traced]
    is_stateless = not any(tracer.has_changed_memory for _, _, tracer in traced)
    first_tracers = [tracer for actor, _, tracer in traced if actor == 0]
    unlocked_points = itertools.takewhile(
        lambda point: not (point.memory and point.memory.locks),
        [*tracer.points for actor, _, tracer in traced if actor == 1],
    )
    return DryRun(
        segments,
        3 * max(wait_durations),
        execution.counterexample,
        tuple(signature),
        _make_stateless_trace(first_tracers, segments[0]) if is_stateless else None,
        frozenset(point.at for point in unlocked_points),
        frozenset((p.at, p.nth) for tracer in first_tracers for p in tracer.points if p.private),
        [point for point in points if point.io_call],
    )


def _make_stateless_trace(
    tracers: Sequence[CallTracer], segments: Sequence[Segment]
) -> StatelessTrace:
    stops = {(stop.call, stop.at, stop.nth): stop for segment in segments for stop in segment}
    states, io_count = {}, 0
    for call_index, tracer in enumerate(tracers):
        for point in tracer.points:
            assert point.memory is not None
            io_count += point.memory.after_io
            if stop := stops.get((call_index, point.at, point.nth)):
                states[stop] = StopState(io_count, point.memory.locks, point.memory.is_changed)
        io_count += tracer.ends_with_io
    return StatelessTrace(states, io_count)


def _list_fixed_words(contract: Contract, step: Step) -> list[str]:
    """The strings in its arguments that the model reads. A store may read them only in a race."""
    words: list[str] = []

    def collect_word(role: Role, value: Json) -> Json:
        if role is Role.FIXED and isinstance(value, str):
            words.append(value)
        return value

    contract.transform_step(step, collect_word)
    return words


def _summarize_result(contract: Contract, result: Json) -> object:
    if isinstance(result, list):
        return tuple(_summarize_result(contract, item) for item in result)
    if isinstance(result, dict):
        return repr([result.get(field) for field in contract.branch_fields])
    return repr(result)


def _split_segments(
    points: Sequence[PreemptionPoint], actor: int, call_index: int, loop_rounds: int
) -> list[list[ScheduleEntry]]:
    """A line that a loop returns to counts only for `loop_rounds` visits."""
    segments: list[list[ScheduleEntry]] = []
    visit_counts = Counter[str]()
    previous = PreemptionPoint("", 0, "", 0.0)
    repeat_count, is_after_effect = 0, True
    for point in points:
        if point.at == IO_IDLE:  # only a fault applies there
            continue
        repeat_count = repeat_count + 1 if point.at == previous.at else 1
        visit_counts[point.at] += repeat_count == 1
        is_after_effect |= point.after_effect
        # A helper that runs every statement returns to its lines too, and each visit counts.
        if (visit_counts[point.at] <= loop_rounds and repeat_count <= 3 * loop_rounds) or (
            point.after_effect and len(segments) < 12 * loop_rounds
        ):
            if is_after_effect:
                segments.append([])
            segments[-1].append(ScheduleEntry(actor, point.at, point.nth, call_index))
            is_after_effect = False
        previous = point
    return segments
