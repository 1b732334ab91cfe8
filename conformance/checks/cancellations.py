"""Cancelling an async call as it suspends, before the reply to its request can arrive."""

from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.scenarios import ScenarioTable
from pytest_sema.conformance.concurrency.tracer import CallTracer
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.options import REUSING, ExecutionOptions
from pytest_sema.conformance.execution.plans import Batch, Plan, merge_plans
from pytest_sema.conformance.history import PreemptionPoint
from pytest_sema.conformance.program import Case, ScheduleEntry

# How long the next call waits for the cancelled one to clean up, before they overlap.
_OPTIONS = ExecutionOptions(reuse_instance=True, blocked_timeout=0.002)


def plan_in_flight_cancellations(context: CheckContext) -> Plan:
    subject = context.subject
    clause_id = context.contract.get_clause_id(common.CANCEL)
    if not subject.capabilities.on_loop or context.recorder.is_known(clause_id):
        return
    cases = [scenario.case for scenario in ScenarioTable(subject).generate_cancellations()]
    traces = yield from merge_plans(_record_suspensions(context, case) for case in cases)
    max_nth, max_count = 3 * context.profile.loop_rounds, context.profile.max_schedule_count
    scheduled_cases = [
        case.with_schedule(ScheduleEntry(0, point.at, point.nth, then="cancel"))
        for case, points in zip(cases, traces, strict=True)
        for point in points[:max_count]
        if point.nth <= max_nth
    ]
    yield Batch(scheduled_cases, _OPTIONS, [clause_id])


def _record_suspensions(context: CheckContext, case: Case) -> Plan[list[PreemptionPoint]]:
    tracer = CallTracer(context.subject.capabilities.own_code, record=True, at_suspensions=True)
    first_call = case.actors[0][0]

    def trace_call(execution: Execution) -> None:
        execution.open_handles([first_call.handle])
        execution.run_steps(case.steps)
        if not execution.has_stopped:
            execution.run_step(first_call, tracer)

    yield Batch([Case([*case.steps, first_call])], REUSING, driver=trace_call)
    return tracer.points
