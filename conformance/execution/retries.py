"""Running an undecided case again until it is decided."""

import attrs

from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import ExecutionOptions
from pytest_sema.conformance.execution.timeouts import measure_stall

_MAX_ATTEMPTS = 3
# Consecutive runs must stall for this long in all, which a busy machine does not explain.
_CONCLUSIVE_STALL_S = 0.5


def decide_execution(
    executor: CaseExecutor, execution: Execution, options: ExecutionOptions
) -> Execution:
    """`execution` if it is decided, or else a later run of its case, which may not be either."""
    # Without overlap, the same calls would leave the model just as undecided.
    if not (execution.undecided and execution.calls and execution.case.actors):
        return execution
    waits = executor.subject.waits_in_real_time(execution.case)
    for _ in range(1 if waits else _MAX_ATTEMPTS):
        if execution.counterexample or not execution.undecided:
            break
        if execution.timeout_counterexample:
            execution = _decide_timeout(executor, execution, options)
        elif not waits:
            execution = executor.run(execution.case, options)
    return execution


def _decide_timeout(
    executor: CaseExecutor, first: Execution, options: ExecutionOptions
) -> Execution:
    """The store's timeout is a violation if it keeps firing when each pause ends at once."""
    case, execution = first.case, first
    if executor.subject.waits_in_real_time(case) and not _get_stall(first, 0):
        return first.excuse_timeout()
    baseline = executor.run(attrs.evolve(case.without_waits(), after=(), schedule=()), options)
    if baseline.counterexample:
        return baseline
    work_s = sum(call.duration for call in baseline.calls if call.actor is not None)
    stalls = [stall] if (stall := _get_stall(first, work_s)) else []
    while len(stalls) < 2 or sum(stalls) < _CONCLUSIVE_STALL_S:
        execution = executor.run(case, attrs.evolve(options, blocked_timeout=work_s))
        if execution.counterexample:
            return execution
        if stall := _get_stall(execution, work_s):
            stalls.append(stall)
        elif sum(stalls) >= _CONCLUSIVE_STALL_S:
            return first  # too long to excuse, but it did not recur
        else:
            return execution.excuse_timeout()
    execution.counterexample, execution.undecided = execution.timeout_counterexample, False
    return execution


def _get_stall(execution: Execution, work_s: float) -> float:
    stalls = (measure_stall(call, execution.pauses, work_s) for call in execution.timed_out_calls)
    return max(stalls, default=0)
