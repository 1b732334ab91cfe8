"""What each method costs. It is information: nothing here reaches the verdict."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Sequence

import attrs

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Contract, Need
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import UNCHECKED
from pytest_sema.conformance.handles.channel import ChildError
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.program import IO_PREFIX, IO_RETURN, Case, Step
from pytest_sema.conformance.shapes import SCOPE

GROWTH_FACTOR = 10
_OWN_ROW_COUNT = 10
_OTHER_SCOPE_COUNT = 10
_REPETITION_COUNT = 3
# On a server, a scan takes as long as a round trip only at several thousand rows.
_ROW_COUNTS, _QUICK_ROW_COUNTS = (10, 100, 1000, 10_000), (20, 200)
# A size after the second is measured only if its rows can be written in this time.
_FILL_TIMEOUT_S = 12
_FILL_BATCH_SIZE = 100
# A round trip counts once, at its request.
_UNCOUNTED_POINTS = (f"{IO_PREFIX}idle", f"{IO_PREFIX}receive", IO_RETURN)


@attrs.frozen
class MethodCost:
    """The mean time of a call with `row_count` rows in other scopes, and with ten times as many.

    `io_calls` is the minimum and maximum for one call, or `None` if they cannot be counted.
    """

    method: str
    row_count: int
    seconds: float
    grown_seconds: float
    io_calls: tuple[int, int] | None = None

    @property
    def growth(self) -> float:
        return self.grown_seconds / self.seconds


def measure_costs(subject: StoreUnderTest) -> list[MethodCost]:
    """Empty if the store has failed a check, or fails here: the checks report that."""
    state = subject.state
    if state.halted or state.outage or state.violated.difference(subject.settings.xfail):
        return []
    counts = state.call_count, state.undecided_count
    try:
        with (
            contextlib.suppress(UnusableError, _StoreFailedError),
            CaseExecutor(subject) as executor,
        ):
            return _measure_methods(executor)
        return []
    finally:
        state.call_count, state.undecided_count = counts


class _StoreFailedError(Exception):
    """A call hung or raised, so its duration means nothing."""


def _measure_methods(executor: CaseExecutor) -> list[MethodCost]:
    subject, contract = executor.subject, executor.contract
    row_counts = _ROW_COUNTS if subject.settings.profile.capacity_row_count else _QUICK_ROW_COUNTS
    bulk_steps = contract.bulk(_OWN_ROW_COUNT) if contract.bulk else ()
    programs = [subject.filter_offered(steps) for steps in (bulk_steps, contract.tour)]
    timings: list[dict[str, float]] = []
    run_numbers = itertools.count()
    with executor.start_execution(Case(), UNCHECKED) as execution:

        def run_workload() -> list[Call]:
            steps = [*_add_prefix(contract, p, f"w{next(run_numbers)}") for p in programs]
            return _run_steps(execution, steps)

        for start, stop in itertools.pairwise((0, *row_counts)):
            steps = subject.filter_offered(_list_other_rows(contract, range(start, stop)))
            if not _write_rows(execution, steps, _FILL_TIMEOUT_S if timings[1:] else math.inf):
                break
            timings.append(_compute_timings([run_workload() for _ in range(_REPETITION_COUNT)]))
    (before, after), row_count = timings[-2:], row_counts[len(timings) - 2]
    io_calls = _count_io_calls(executor, programs)
    return [MethodCost(m, row_count, before[m], after[m], io_calls.get(m)) for m in before]


def _write_rows(execution: Execution, steps: Sequence[Step], timeout: float) -> bool:
    """Stop and return `False` once the mean rate shows that `steps` would exceed `timeout`."""
    start_time = time.monotonic()
    for index in range(0, len(steps), _FILL_BATCH_SIZE):
        if (time.monotonic() - start_time) * len(steps) > timeout * index > 0:
            return False
        _run_steps(execution, steps[index : index + _FILL_BATCH_SIZE])
    return True


def _count_io_calls(
    executor: CaseExecutor, programs: Sequence[Sequence[Step]]
) -> dict[str, tuple[int, int]]:
    """Empty unless the store does I/O, in a child process that the kit can supervise."""
    if executor.subject.get_unverified_reason([Need.SHARED, Need.PROCESSES]):
        return {}
    warm_up_steps, steps = (
        [*_add_prefix(executor.contract, p, f"{name}{index}") for index, p in enumerate(programs)]
        for name in "vw"
    )
    counts: dict[str, list[int]] = {}
    with (
        contextlib.suppress(UnusableError, ChildError),
        executor.start_execution(Case(remote=(0,)), UNCHECKED) as execution,
    ):
        execution.open_handles([0])
        execution.run_steps(warm_up_steps)  # connecting and preparing statements are one-time costs
        for step in steps:
            for args in step.list_round_arguments() if step.rounds else [step.args]:
                if execution.has_stopped:
                    return {}
                call = execution.trace_step(Step(step.op, args))
                count = sum(bool(p.io_call) and p.at not in _UNCOUNTED_POINTS for p in call.points)
                counts.setdefault(step.op, []).append(count)
    if not any(map(any, counts.values())):
        return {}
    return {method: (min(values), max(values)) for method, values in counts.items()}


def _add_prefix(contract: Contract, steps: Sequence[Step], prefix: str) -> list[Step]:
    return [contract.rename_step(step, lambda role, name: f"{prefix}-{name}") for step in steps]


def _list_other_rows(contract: Contract, indexes: range) -> list[Step]:
    """A write to each table, for each index."""
    starts = [*starts[-1] for starts in contract.starts.values()] or contract.tour[:1]

    def rename_step(step: Step, index: int) -> Step:
        scope, row_id = f"other{index % _OTHER_SCOPE_COUNT}", f"row{index}"
        return contract.rename_step(step, lambda role, _: scope if role is SCOPE else row_id)

    return [rename_step(s, index) for index in indexes for s in filter(contract.is_write, starts)]


def _run_steps(execution: Execution, steps: Sequence[Step]) -> list[Call]:
    first_index = len(execution.calls)
    execution.open_handles([0])
    execution.run_steps(steps)
    calls = execution.calls[first_index:]
    # An error that the contract specifies has no traceback.
    if execution.has_stopped or any(call.raised and call.raised.traceback for call in calls):
        raise _StoreFailedError
    return [call for call in calls if call.op in execution.checker.contract.commands]


def _compute_timings(repetitions: Sequence[Sequence[Call]]) -> dict[str, float]:
    """Each call counts with its fastest repetition, since noise only adds time."""
    durations: dict[str, list[float]] = {}
    for calls in zip(*repetitions, strict=True):
        durations.setdefault(calls[0].op, []).append(min(call.duration for call in calls))
    return {name: max(statistics.fmean(durations[name]), 1e-9) for name in sorted(durations)}
