"""Overlapping calls, under each schedule of the scenarios that the command table yields."""

from collections.abc import Sequence

import attrs

from pytest_sema.conformance.checks.cancellations import plan_in_flight_cancellations
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.real_time_races import plan_real_time_schedules
from pytest_sema.conformance.checks.scenarios import Scenario, ScenarioTable, prioritize_scenarios
from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.execution.options import REUSING, ExecutionOptions
from pytest_sema.conformance.execution.plans import Batch, Plan, merge_plans
from pytest_sema.conformance.execution.schedules import (
    ScheduleCoverage,
    ScheduleEnumerator,
)
from pytest_sema.conformance.failures.attribution import get_race_clause
from pytest_sema.conformance.program import ScheduleEntry

_EXAMPLE_SCENARIO_COUNT = 4
_STRESS_RUN_COUNT = 50


class _CoverageByPreemptions(dict[int, ScheduleCoverage]):
    pass


def list_race_scenarios(subject: StoreUnderTest) -> list[Scenario]:
    table, capabilities = ScenarioTable(subject), subject.capabilities
    scenarios = table.list_races()
    if capabilities.on_loop:
        scenarios += [
            attrs.evolve(
                scenario, case=scenario.case.with_schedule(ScheduleEntry(0, then="cancel"))
            )
            for scenario in table.generate_cancellations()
        ]
    if capabilities.shared:
        scenarios += table.list_open_races()
    return prioritize_scenarios(subject.contract, scenarios)


def plan_race_example(
    context: CheckContext, clause: Clause, scenarios: Sequence[Scenario] | None = None
) -> Plan:
    """A clause's example is the first few scenarios that test it and do not have to wait."""
    recorder = context.recorder
    relevant = [
        scenario
        for scenario in scenarios or list_race_scenarios(context.subject)
        if get_race_clause(context.contract, scenario.case) == clause.id
        and not scenario.waits_in_setup
    ]
    # One for each method that can be paused, before a second for any.
    first_by_method = {scenario.case.actors[0][0].op: scenario for scenario in reversed(relevant)}
    relevant.sort(key=lambda scenario: scenario not in first_by_method.values())
    yield from _enumerate_scenarios(context, relevant[:_EXAMPLE_SCENARIO_COUNT])
    if recorder.result.violated or recorder.result.exercised[clause.id] or not relevant:
        return
    if relevant[0].case.schedule:
        reason = UnverifiedReason("its calls never suspend")
        recorder.mark_skipped(reason)
        recorder.mark_unverified(clause.id, reason)
    else:  # the store has no line of Python to pause at
        yield Batch([relevant[0].case] * _STRESS_RUN_COUNT, REUSING)


def plan_schedules(context: CheckContext) -> Plan:
    scenarios = list_race_scenarios(context.subject)
    yield from plan_all_schedules(context, scenarios, context.profile.preemptions)
    yield from plan_in_flight_cancellations(context)


def plan_all_schedules(
    context: CheckContext, scenarios: Sequence[Scenario], preemptions: int = 1
) -> Plan:
    is_real_time = context.subject.uses_real_time
    waiting = [scenario for scenario in scenarios if is_real_time and scenario.waits_in_setup]
    immediate = [s for s in scenarios if not (is_real_time and s.waits_in_setup)]
    waiting_clauses = [get_race_clause(context.contract, scenario.case) for scenario in waiting]
    context.recorder.count_planned(waiting_clauses)
    max_count = context.profile.max_schedule_count
    yield from _enumerate_scenarios(context, immediate, preemptions, max_count)
    if waiting:
        yield from plan_real_time_schedules(context, waiting)
    context.recorder.count_completed(waiting_clauses)


def _enumerate_scenarios(
    context: CheckContext,
    scenarios: Sequence[Scenario],
    preemptions: int = 1,
    max_count: int | None = None,
) -> Plan:
    """Each scenario counts as a planned case itself, for the serial orders of its dry runs."""
    subject, recorder = context.subject, context.recorder
    coverages = subject.state.get_cache(_CoverageByPreemptions)
    clause_ids = [get_race_clause(context.contract, scenario.case) for scenario in scenarios]

    def enumerate_scenario(index: int) -> Plan:
        scenario, clause_id = scenarios[index], clause_ids[index]
        if recorder.is_known(clause_id):
            recorder.record_recurrence(clause_id)
            return
        is_cancellation = bool(scenario.case.schedule)
        enumeration = yield from ScheduleEnumerator(
            subject,
            scenario.case,
            ExecutionOptions(reuse_instance=not scenario.needs_new_instance, blocked_timeout=0),
            preemptions=1 if is_cancellation else preemptions,
            planned_for=[clause_id],
            coverage=coverages.setdefault(preemptions, ScheduleCoverage()),
            may_be_duplicate=not scenario.is_race_case,
            max_count=max_count,
            sample_offset=index,
        ).enumerate_schedules()
        if not enumeration.counterexample:
            recorder.count_completed([clause_id])
        if subject.capabilities.on_loop and not (enumeration.has_stops or is_cancellation):
            # A coroutine that never suspends has only one order, which the dry run took.
            recorder.credit_clauses([clause_id])

    recorder.count_planned(clause_ids)
    yield from merge_plans(map(enumerate_scenario, range(len(scenarios))))
