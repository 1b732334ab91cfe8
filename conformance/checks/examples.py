"""The fixed programs of each clause, and the volume beyond them."""

from collections.abc import Callable, Iterable, Sequence

import attrs

from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.scenarios import ScenarioTable
from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.contract import Clause, Need
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.execution.concurrent_rounds import (
    benefits_from_overlap,
    overlap_rounds,
)
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.options import REUSING, ExecutionOptions
from pytest_sema.conformance.execution.outages import find_backend_error
from pytest_sema.conformance.execution.plans import Batch, Plan
from pytest_sema.conformance.execution.schedules import ScheduleEnumerator
from pytest_sema.conformance.failures.attribution import get_race_clause
from pytest_sema.conformance.program import Case

_MAX_DEVIATION_COUNT = 16
_MAX_DEVIATION_CAUSES = 4
_MAX_FRESH_CASE_COUNT = 8
_OVERLAP_SCENARIO_COUNT = 4


def plan_example(context: CheckContext, clause: Clause) -> Plan:
    subject = context.subject
    if count := subject.capabilities.probed_clauses.count(clause.id):
        context.recorder.credit_clauses({clause.id: count})
    else:
        yield from plan_example_cases(
            context, clause, clause.build_cases(subject.get_limits(clause.settings))
        )


def plan_example_cases(
    context: CheckContext,
    clause: Clause,
    cases: Sequence[Case],
    overlap_driver: Callable[[Execution], None] = overlap_rounds,
) -> Plan:
    recorder, overlap_failure = context.recorder, None
    if benefits_from_overlap(context.subject, cases):
        executions: list[Execution] = []
        for case in cases:  # one at a time, since each has several calls in flight
            if not any(execution.counterexample for execution in executions):
                executions += yield Batch([case], driver=overlap_driver, tentative=True)
        counterexamples = [e.counterexample for e in executions if e.counterexample]
        if not counterexamples:
            record_example(context, clause, executions)
            return
        overlap_failure = max(counterexamples, key=lambda counterexample: counterexample.is_hang)
        if overlap_failure.is_hang:
            recorder.record_counterexample(overlap_failure)
            return
    # After a failure among overlapping rounds, running them in order may give a simpler one.
    yield from _run_in_order(context, clause, cases)
    if overlap_failure and not recorder.result.violated:
        yield from _explain_overlap_failure(context, overlap_failure)
    mark_if_unexercised(context, clause)


def record_example(context: CheckContext, clause: Clause, executions: Iterable[Execution]) -> None:
    for execution in executions:
        context.recorder.record_execution(execution, [clause.id])
        if context.recorder.should_stop:
            return
        if execution.counterexample and not context.recorder.result.violated:
            context.recorder.count_undecided([clause.id])


def mark_if_unexercised(context: CheckContext, clause: Clause) -> None:
    result = context.recorder.result
    if not (result.exercised[clause.id] or result.undecided[clause.id] or result.violated):
        need = Need.TTL if Need.TTL in clause.needs else None
        fix = "give its factory a `clock` parameter"
        reason = UnverifiedReason("its calls came too late to tell", fix, need)
        context.recorder.mark_skipped(reason)
        context.recorder.mark_unverified(clause.id, reason)


def _run_in_order(context: CheckContext, clause: Clause, cases: Sequence[Case]) -> Plan:
    """Many cases share an instance. A failure that needs another's rows is recorded last."""
    subject, recorder = context.subject, context.recorder
    options = ExecutionOptions(reuse_instance=len(cases) > _MAX_FRESH_CASE_COUNT)
    dependent_failures, remaining = [], list(cases)
    while remaining:
        *passed, execution = yield Batch(remaining, options, tentative=True, fail_fast=True)
        del remaining[: len(passed) + 1]
        record_example(context, clause, passed)
        counterexample = execution.counterexample
        if options.reuse_instance and counterexample and not counterexample.is_hang:
            on_reused_data = execution
            [execution] = yield Batch([execution.case], tentative=True)
            dependent_failures += [] if execution.counterexample else [on_reused_data]
        record_example(context, clause, [execution])
        if execution.counterexample:
            has_only_deviations = subject.state.violated <= subject.settings.xfail
            if not has_only_deviations or subject.waits_in_real_time(execution.case):
                return
            yield from _continue_past_deviation(context, execution)
    if not recorder.result.violated:
        record_example(context, clause, dependent_failures[:1])


def _continue_past_deviation(context: CheckContext, execution: Execution) -> Plan:
    """A known deviation must hide nothing, so run the program without the steps that meet it."""
    recorder, case, counterexample = context.recorder, execution.case, execution.counterexample
    for _ in range(_MAX_DEVIATION_COUNT):
        if not counterexample or counterexample.is_hang:
            return
        steps, last_index = case.steps, len(counterexample.case.steps) - 1
        # Omit the latest write that the deviation needs, or else the call that shows it.
        causes = [i for i in reversed(range(1, last_index)) if context.contract.is_write(steps[i])]
        for index in [*causes[:_MAX_DEVIATION_CAUSES], last_index]:
            case = attrs.evolve(case, steps=steps[:index] + steps[index + 1 :])
            [shorter] = yield Batch([case], REUSING, tentative=True)
            counterexample = shorter.counterexample
            if counterexample is None or len(counterexample.case.steps) > last_index:
                break
        if counterexample and not recorder.is_known(counterexample.violation.clause):
            recorder.record_counterexample(counterexample)


def _explain_overlap_failure(context: CheckContext, counterexample: Counterexample) -> Plan:
    """Its rounds pass in order. Report the race that explains it, or else what was observed."""
    subject, contract, recorder = context.subject, context.contract, context.recorder
    clause_id = contract.get_clause_id(common.INDEPENDENT_KEYS)
    if contract.starts and not find_backend_error(counterexample.calls):
        if recorder.is_known(clause_id):
            recorder.record_recurrence(clause_id)
            return
        cases = [s.case for s in ScenarioTable(subject).list_races() if not s.waits_in_setup]
        cases = [case for case in cases if get_race_clause(contract, case) == clause_id]
        cases.sort(key=lambda case: not all(contract.is_write(actor[0]) for actor in case.actors))
        for case in cases[:_OVERLAP_SCENARIO_COUNT]:
            yield from ScheduleEnumerator(subject, case).enumerate_schedules()
            if recorder.result.violated:
                return
    recorder.record_counterexample(counterexample)


def plan_volume(context: CheckContext) -> Plan:
    """Past the databases' limits on bound variables."""
    contract = context.contract
    assert contract.bulk is not None
    for row_count in context.profile.rows:
        case, clause_id = Case(contract.bulk(row_count)), contract.get_clause_id(common.MANY_ROWS)
        [execution] = yield Batch([case], planned_for=[clause_id])
        if execution.counterexample:
            return
