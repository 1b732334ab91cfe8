"""Plans: generators that yield batches of cases, and are sent the executions of each."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import attrs

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.background import get_background_jobs
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import DEFAULT_OPTIONS, ExecutionOptions
from pytest_sema.conformance.execution.parallel import run_jobs
from pytest_sema.conformance.execution.real_time import run_sharing_waits
from pytest_sema.conformance.execution.retries import decide_execution
from pytest_sema.conformance.program import Case

_MERGED_PLAN_COUNT = 16


@attrs.frozen(eq=False)
class Batch:
    """Cases that are independent of each other, so they may run at once.

    `planned_for` names the clauses that cannot be held unless every case is run and decided.
    `driver` performs a case in place of `Execution.run`, and then no clause is credited. The
    executions of a `tentative` batch are not recorded: the plan records those that it keeps. With
    `fail_fast`, no case follows a counterexample. Cases that wait in real time start `stagger_s`
    apart. One whose wait ends more than `max_delay_s` late in the background is run again.
    """

    cases: Sequence[Case]
    options: ExecutionOptions = DEFAULT_OPTIONS
    planned_for: Sequence[str] = ()
    driver: Callable[[Execution], None] | None = None
    tentative: bool = False
    fail_fast: bool = False
    stagger_s: float = 0
    max_delay_s: float = math.inf


type Request = Batch | list[Batch]
type Plan[T = None] = Generator[Request, Sequence[Execution], T]


def list_batch_cases(request: Request) -> list[tuple[Batch, Case]]:
    batches = request if isinstance(request, list) else [request]
    return [(batch, case) for batch in batches for case in batch.cases]


def start_batches(subject: StoreUnderTest, batches: Sequence[Batch]) -> None:
    """Run `batches`, which wait in real time, on a background thread. `run_batch` collects them."""
    jobs = {batch: functools.partial(_run_in_background, batch) for batch in batches if batch.cases}
    get_background_jobs(subject).start_jobs(subject, jobs)


def _run_in_background(
    batch: Batch, executor: CaseExecutor, stopped: threading.Event
) -> list[Execution]:
    return run_sharing_waits(
        executor, batch.cases, batch.options, batch.stagger_s, stopped, batch.max_delay_s
    )


def run_batch(executor: CaseExecutor, request: Request) -> Iterator[Execution]:
    """An execution for each case, in order. No case runs while the caller has a counterexample."""
    jobs = get_background_jobs(executor.subject)
    if isinstance(request, Batch) and (started := jobs.take_executions(request)):
        yield from _complete_executions(executor, request, started)
        return
    for execution in _run_in_foreground(executor, request):
        if execution.counterexample:
            jobs.stop_jobs()
        yield execution


def _complete_executions(
    executor: CaseExecutor, batch: Batch, executions: Sequence[Execution]
) -> Iterator[Execution]:
    """Run again the cases that were late or cut short in the background, unless a call hung."""
    has_hang = any(e.counterexample and e.counterexample.is_hang for e in executions)
    incomplete = [
        execution
        for execution in executions
        if execution.undecided
        and not (has_hang or execution.counterexample or execution.timeout_counterexample)
    ]
    repeated = _run_in_foreground(executor, attrs.evolve(batch, cases=[e.case for e in incomplete]))
    for execution in executions:
        if execution in incomplete:
            yield next(repeated)
        else:
            yield decide_execution(executor, execution, batch.options)


def _choose_concurrency(subject: StoreUnderTest, pairs: Sequence[tuple[Batch, Case]]) -> int:
    concurrency = min(len(pairs), subject.get_concurrency([case for _, case in pairs]))
    if subject.capabilities.is_slow:
        return concurrency
    if any(_needs_idle_machine(subject, batch, case) for batch, case in pairs):
        return 1
    spare_count = subject.background_limit - get_background_jobs(subject).thread_count
    return min(concurrency, 1 + spare_count)


def _needs_idle_machine(subject: StoreUnderTest, batch: Batch, case: Case) -> bool:
    if batch.driver:
        return not case.remote  # a dry run measures the CPU time of this process
    is_stress = bool(case.actors) and case.schedule is None  # its actors need a core each
    return is_stress or subject.waits_in_real_time(case)


def _run_in_foreground(executor: CaseExecutor, request: Request) -> Iterator[Execution]:
    subject, pairs = executor.subject, list_batch_cases(request)
    cases = [case for _, case in pairs]
    concurrency = _choose_concurrency(subject, pairs)
    if (
        isinstance(request, Batch)
        and len(cases) > 1
        and not request.driver
        and any(map(subject.waits_in_real_time, cases))
    ):
        options, stagger_s = request.options, request.stagger_s
        jobs = [
            functools.partial(run_sharing_waits, cases=share, options=options, stagger_s=stagger_s)
            for share in itertools.batched(cases, math.ceil(len(cases) / concurrency), strict=False)
        ]
        shares = list(run_jobs(executor, jobs, concurrency, lambda share: False))
        for execution in [*share for share in shares]:
            yield decide_execution(executor, execution, options)
        return
    case_jobs = [functools.partial(_run_batch_case, batch, case) for batch, case in pairs]
    executions = run_jobs(executor, case_jobs, concurrency, lambda execution: execution.has_stopped)
    for (batch, _), execution in zip(pairs, executions, strict=True):
        yield execution if batch.driver else decide_execution(executor, execution, batch.options)


def _run_batch_case(batch: Batch, case: Case, executor: CaseExecutor) -> Execution:
    with executor.start_execution(case, batch.options) as execution:
        (batch.driver or Execution.run)(execution)
    return execution


def merge_plans[T](plans: Iterable[Plan[T]]) -> Plan[list[T]]:
    """Advance `plans` in lockstep, so that their cases can run at once. None may be `fail_fast`.

    The order of their steps depends only on their own results, and never on the concurrency.
    """
    waiting, results = enumerate(plans), {}
    active: list[tuple[int, Plan[T], Request]] = []

    def advance_plan(index: int, plan: Plan[T], executions: Any) -> None:
        try:
            active.append((index, plan, plan.send(executions)))
        except StopIteration as stop:
            results[index] = stop.value

    while True:
        while len(active) < _MERGED_PLAN_COUNT and (started := next(waiting, None)):
            advance_plan(*started, None)
        if not active:
            return [results[index] for index in sorted(results)]
        requests, active = active, []
        batches = [*(r if isinstance(r, list) else [r]) for _, _, r in requests]
        executions = iter((yield batches))
        for index, plan, request in requests:
            count = len(list_batch_cases(request))
            advance_plan(index, plan, list(itertools.islice(executions, count)))


def run_case(
    executor: CaseExecutor, case: Case, options: ExecutionOptions = DEFAULT_OPTIONS
) -> Execution:
    """`CaseExecutor.run`, repeated while the execution is undecided."""
    return decide_execution(executor, executor.run(case, options), options)


def drive_plan[Query, Response, T](
    plan: Generator[Query, Response, T], respond: Callable[[Query], Response]
) -> T:
    """Send `plan` the response to each of its requests, and return what it returns."""
    with contextlib.closing(plan):
        try:
            request = next(plan)
            while True:
                request = plan.send(respond(request))
        except StopIteration as stop:
            result: T = stop.value
            return result


def search_plan[T](executor: CaseExecutor, plan: Plan[T]) -> T:
    """Run `plan` without recording. Each batch ends at its first counterexample."""

    def run_until_counterexample(batch: Request) -> list[Execution]:
        executions = []
        for execution in run_batch(executor, batch):
            executions.append(execution)
            if execution.counterexample:
                break
        return executions

    return drive_plan(plan, run_until_counterexample)
