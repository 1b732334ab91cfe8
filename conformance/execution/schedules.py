"""Enumerating the schedules of a race: its first actor is stopped at each point in turn."""

import functools
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from typing import Literal

import attrs

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.dry_run import DryRun, record_dry_run
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.options import DEFAULT_BLOCKED_TIMEOUT_S, ExecutionOptions
from pytest_sema.conformance.execution.plans import Batch, Plan
from pytest_sema.conformance.execution.reduction import Segment
from pytest_sema.conformance.program import OPEN, Case, ScheduleEntry

# A stop is taken to block the other actor for good once it has done so in this many scenarios.
_CONCLUSIVE_BLOCK_COUNT = 2
# The dry run's `blocked_timeout` applies unless the options have a longer one.
_DRY_RUN_TIMEOUT = ExecutionOptions(blocked_timeout=0)


@attrs.define
class Enumeration:
    """`paused_count` counts the schedules that stopped a call and then passed."""

    planned_count: int = 0
    tried_count: int = 0
    paused_count: int = 0
    undecided_count: int = 0
    is_duplicate: bool = False
    has_stops: bool = True
    counterexample: Counterexample | None = None

    def count_executions(self, executions: Iterable[Execution]) -> None:
        for execution in executions:
            self.tried_count += 1
            self.paused_count += bool(execution.pauses) and not execution.has_stopped
            self.undecided_count += execution.undecided and bool(execution.calls)
            self.counterexample = self.counterexample or execution.counterexample

    def merge(self, other: Enumeration) -> None:
        self.planned_count += other.planned_count
        self.tried_count += other.tried_count
        self.paused_count += other.paused_count
        self.undecided_count += other.undecided_count
        self.counterexample = self.counterexample or other.counterexample


@attrs.define
class ScheduleCoverage:
    """What earlier enumerations have covered, so that later ones can omit equivalent schedules."""

    tries_equivalent_stops: bool = True
    # The signature of each forward dry run, with those of its reversed ones.
    trace_signatures: dict[object, set[object]] = attrs.Factory(dict)
    equivalent_stops: set[object] = attrs.Factory(set)
    # For calls on one handle, how often each stop blocked the other actor. -1 if it once did not.
    block_counts: dict[tuple[object, ScheduleEntry], int] = attrs.Factory(dict)

    def filter_segments(self, op: str, dry_run: DryRun, *, shares_memory: bool) -> list[Segment]:
        """Actor 0's segments, less the stops that are equivalent to another.

        Each of those is still tried once, in case the analysis missed an effect.
        """
        segments, trace = dry_run.segments[0], dry_run.stateless_trace
        selected = set(dry_run.list_distinct_stops(shares_memory=shares_memory))
        for stop in dry_run.list_stops() if self.tries_equivalent_stops else ():
            is_private = dry_run.is_private(stop)
            location = stop.at if trace or dry_run.io_points else stop
            key = stop.at if is_private else (op, location, shares_memory)
            if key not in self.equivalent_stops and stop not in selected:
                self.equivalent_stops.add(key)
                selected.add(stop)
        if trace and shares_memory:
            segments = trace.merge_locked_segments(segments)
        return [stops for segment in segments if (stops := [s for s in segment if s in selected])]


@attrs.define
class ScheduleEnumerator:
    """With two `preemptions`, actor 1 is stopped at each of its points too.

    What `coverage` holds is omitted, but only a `may_be_duplicate` case is omitted whole. With
    `max_count`, only that many stops are sampled, starting at `sample_offset`. The calls are
    cancelled, and not paused, if the schedule of `case` cancels one. `seconds` is for shrinking.
    """

    subject: StoreUnderTest
    case: Case
    options: ExecutionOptions = _DRY_RUN_TIMEOUT
    preemptions: int = 1
    seconds: float = math.inf
    planned_for: Sequence[str] = ()
    coverage: ScheduleCoverage | None = None
    may_be_duplicate: bool = True
    max_count: int | None = None
    sample_offset: int = 0
    _result: Enumeration = attrs.field(factory=Enumeration, init=False)
    _deadline: float = attrs.field(default=math.inf, init=False)

    @property
    def _action(self) -> Literal["cancel", "pause"]:
        return "cancel" if self.case.has_schedule_action("cancel") else "pause"

    def enumerate_schedules(self) -> Plan[Enumeration]:
        subject, case, coverage, result = self.subject, self.case, self.coverage, self._result
        self._deadline = time.monotonic() + self.seconds
        analyze = coverage is not None and not self.max_count
        record = functools.partial(record_dry_run, subject, case, self.options, analyze=analyze)
        dry_run = yield from record()
        if dry_run.counterexample:
            return Enumeration(counterexample=dry_run.counterexample)
        blocked_timeout = max(self.options.blocked_timeout, dry_run.blocked_timeout)
        self.options = attrs.evolve(self.options, blocked_timeout=blocked_timeout)
        result.has_stops = bool(dry_run.segments[0])
        if self.max_count is not None:
            yield from self._try_schedules([stop] for stop in self._sample_stops(dry_run))
            return result
        needs_reversal = coverage is not None or self.preemptions > 1
        reversed_run = (yield from record(order=(1, 0))) if needs_reversal else dry_run
        if reversed_run.counterexample:
            return Enumeration(counterexample=reversed_run.counterexample)
        segments = dry_run.segments[0]
        first, second = (actor[0] for actor in case.actors)
        if coverage is not None:
            placement = (self._action, self.options.reuse_instance, case.remote)
            known = coverage.trace_signatures.setdefault(
                (placement, dry_run.trace_signature), set()
            )
            if self.may_be_duplicate and reversed_run.trace_signature in known:
                return Enumeration(is_duplicate=True)
            known.add(reversed_run.trace_signature)
            shares_memory = first.handle == second.handle or subject.capabilities.shared is not True
            if not reversed_run.stateless_trace:
                dry_run = attrs.evolve(dry_run, stateless_trace=None)
            segments = coverage.filter_segments(first.op, dry_run, shares_memory=shares_memory)
            if first.op == OPEN and not shares_memory and "path" not in subject.parameters:
                # Each of these creates and drops a schema, and only a server can be raced for.
                segments = [segment[:1] for segment in segments]
        # On one handle the lock is the handle's own, so the same code blocks whatever the rows are.
        second_lines = (dry_run.unlocked_lines, reversed_run.unlocked_lines)
        lock_key = (*self.planned_for, first.op, second.op, second_lines)
        stops = yield from self._try_segments(
            segments, lock_key if first.handle == second.handle else None
        )
        if self.preemptions > 1:
            second_stops = dict.fromkeys([*dry_run.list_stops(1), *reversed_run.list_stops(1)])
            for stop in stops:
                yield from self._try_schedules([stop, second_stop] for second_stop in second_stops)
        return result

    def _sample_stops(self, dry_run: DryRun) -> list[ScheduleEntry]:
        """Evenly spaced. Scenarios differ in `sample_offset`, so together they cover each stop."""
        assert self.max_count is not None
        segments = dry_run.segments[0]
        stops = (
            [segment[0] for segment in segments[1:]]
            or dry_run.list_stops()[1:]
            or dry_run.list_stops()
        )
        stride = math.ceil(len(stops) / self.max_count) or 1
        return stops[self.sample_offset % stride :: stride]

    def _try_segments(
        self, segments: Sequence[Segment], lock_key: object
    ) -> Plan[list[ScheduleEntry]]:
        """Returns the stops that are not equivalent to another.

        A pause that blocks the other actor gives a serial order. Only an effect releases a lock, so
        an actor that is blocked at both ends of a segment is blocked throughout it.
        """
        counts = self.coverage.block_counts if self.coverage and lock_key else {}
        # A check-then-set sets with its last effect, and the last segment follows that.
        likeliest_first = [*reversed(segments[:-1]), *segments[-1:]]
        ends = dict.fromkeys(stop for stops in likeliest_first for stop in (stops[-1], stops[0]))
        blocked = {
            stop for stop in ends if counts.get((lock_key, stop), 0) >= _CONCLUSIVE_BLOCK_COUNT
        }
        untried = [stop for stop in ends if stop not in blocked]
        executions = yield from self._try_schedules([stop] for stop in untried)
        for stop, execution in zip(untried, executions, strict=False):
            count = counts.get((lock_key, stop), 0)
            if is_blocked := execution.was_blocked and self._action == "pause":
                blocked.add(stop)
            counts[lock_key, stop] = count + 1 if is_blocked and count >= 0 else -1
        open_segments = [s for s in segments if not {s[0], s[-1]} <= blocked]
        # In reverse, since a check-then-set sets near its end.
        yield from self._try_schedules([stop] for s in open_segments for stop in reversed(s[1:-1]))
        return [*(s if s in open_segments else s[:1]) for s in segments]

    def _try_schedules(
        self, schedules: Iterable[Sequence[ScheduleEntry]]
    ) -> Plan[Sequence[Execution]]:
        cases = [
            self.case.with_schedule(attrs.evolve(first, then=self._action), *others)
            for first, *others in schedules
        ]
        result = self._result
        result.planned_count += len(cases)
        is_late = result.tried_count and time.monotonic() > self._deadline
        if result.counterexample or is_late or not cases:
            return []
        executions = yield Batch(cases, self.options, self.planned_for)
        result.count_executions(executions)
        return executions


def search_schedules(
    subject: StoreUnderTest, case: Case, preemptions: int, seconds: float, *, reduce: bool = False
) -> Plan[Enumeration]:
    """Enumerate for each pair of the case's actors, for up to `seconds` each, until one fails.

    With `reduce`, the stops that seem equivalent to another are omitted.
    """
    total = Enumeration()
    if subject.waits_in_real_time(case):
        dry_run = yield from record_dry_run(subject, case)
        cases = [case.with_schedule(stop) for stop in dry_run.list_numbered_stops()]
        total.planned_count, total.counterexample = len(cases), dry_run.counterexample
        options = ExecutionOptions(blocked_timeout=dry_run.blocked_timeout)
        total.count_executions((yield Batch(cases, options)))
        return total
    options = ExecutionOptions(blocked_timeout=DEFAULT_BLOCKED_TIMEOUT_S / 20)
    for pair in itertools.permutations(filter(None, case.actors), 2):
        race = attrs.evolve(case, actors=pair)
        coverage = ScheduleCoverage(tries_equivalent_stops=False) if reduce else None
        enumerator = ScheduleEnumerator(subject, race, options, preemptions, seconds, (), coverage)
        total.merge((yield from enumerator.enumerate_schedules()))
        if total.counterexample:
            break
    return total
