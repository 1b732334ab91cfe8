"""The path of every check: plan, execute, check, shrink, record."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import attrs

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.profiles import Profile
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Contract, Need
from pytest_sema.conformance.errors import BackendError, UnusableError
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.outages import check_backend, detect_outage, open_executor
from pytest_sema.conformance.execution.plans import (
    Plan,
    Request,
    drive_plan,
    list_batch_cases,
    run_batch,
)
from pytest_sema.conformance.probing.preparation import ensure_probed
from pytest_sema.conformance.probing.processes import probe_processes
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.conformance.results.recorder import ResultRecorder, StoreRecorder


class Check[Target](Protocol):
    """What a test runs. `Target` is a store, or the stores and components of a runtime."""

    @property
    def name(self) -> str: ...

    @property
    def markers(self) -> tuple[str, ...]: ...

    def run(self, target: Target, /) -> CheckResult:
        """Raises `UnusableError`. On an outage, a check that has a failure returns it first."""


@attrs.frozen
class CheckContext:
    """`executor` is for what a case cannot express: starting processes early, and machines."""

    executor: CaseExecutor
    recorder: StoreRecorder

    @property
    def subject(self) -> StoreUnderTest:
        return self.executor.subject

    @property
    def contract(self) -> Contract:
        return self.executor.contract

    @property
    def profile(self) -> Profile:
        return self.subject.settings.profile

    def find_unmet_need(self, needs: Sequence[str]) -> UnverifiedReason | None:
        subject = self.subject
        if (
            not (subject.state.halted or subject.get_unverified_reason(needs))
            and Need.PROCESSES in needs
        ):
            probe_processes(self.executor, self.recorder)
        return subject.state.halted or subject.get_unverified_reason(needs)


@attrs.frozen
class StoreCheck:
    """`get_needs` returns `None` for a kind that has no such check.

    With `is_example`, the check is the example of the clause whose id is `name`.
    """

    name: str
    markers: tuple[str, ...]
    plan: Callable[[CheckContext], Plan]
    get_needs: Callable[[Contract], tuple[str, ...] | None] = lambda contract: ()
    is_example: bool = False

    def run(self, subject: StoreUnderTest, /) -> CheckResult:
        ensure_probed(subject)
        with open_executor(subject) as executor:
            recorder = StoreRecorder(self.name, executor)
            with keep_failures_on_outage(recorder, [executor]):
                self._run_if_possible(CheckContext(executor, recorder))
        return recorder.take_store_result()

    def _run_if_possible(self, context: CheckContext) -> None:
        recorder, needs = context.recorder, self.get_needs(context.contract)
        if needs is None:
            reason = f"a {context.contract.kind} store has no such check"
            recorder.mark_skipped(UnverifiedReason(reason))
        elif unmet := context.find_unmet_need(needs):
            recorder.mark_skipped(unmet)
            if self.is_example:
                recorder.mark_unverified(self.name, unmet)
        else:
            run_plan(context, self.plan(context))
            if self.is_example:
                recorder.result.example_clauses.append(self.name)
            if self.is_example and (violated := recorder.result.violated):
                recorder.mark_unverified(self.name, UnverifiedReason.blocked_by(violated[-1]))


class PlanStopped(Exception):
    """Ends a plan at its first new failure."""


def run_plan(context: CheckContext, plan: Plan) -> None:
    """Run and record the batches of `plan`, until the first new failure."""
    recorder = context.recorder

    def stop_if_failed() -> None:
        if recorder.should_stop:
            raise PlanStopped

    def run_and_record(request: Request) -> list[Execution]:
        executions: list[Execution] = []
        pairs = list_batch_cases(request)
        try:
            stop_if_failed()
            for (batch, _), execution in zip(
                pairs, run_batch(context.executor, request), strict=True
            ):
                executions.append(execution)
                if not (batch.tentative or batch.driver):
                    recorder.record_execution(execution, batch.planned_for)
                elif execution.counterexample and not batch.tentative:
                    recorder.record_counterexample(execution.counterexample)
                stop_if_failed()
                if batch.fail_fast and execution.counterexample:
                    break
        finally:  # the cases that did not run
            recorder.count_planned([*batch.planned_for for batch, _ in pairs[len(executions) :]])
        return executions

    with contextlib.suppress(PlanStopped):
        drive_plan(plan, run_and_record)


@contextlib.contextmanager
def keep_failures_on_outage(
    recorder: ResultRecorder, executors: Sequence[CaseExecutor]
) -> Iterator[None]:
    """An outage ends the block. It is raised only if that would lose no failure."""
    try:
        with contextlib.ExitStack() as detectors:
            for executor in executors:
                detectors.enter_context(detect_outage(executor.subject))
            try:
                yield
            except UnusableError:  # such as a store that could no longer be built
                for executor in executors:
                    check_backend(executor)
                raise
    except BackendError:
        if not recorder.result.failures:
            raise
