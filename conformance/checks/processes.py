"""Contenders in fresh interpreters, with different time zones and hash seeds."""

import itertools
from collections.abc import Iterator

import attrs

from pytest_sema.conformance.checks.control_notes import add_control_note
from pytest_sema.conformance.checks.examples import plan_example_cases
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.races import plan_all_schedules, plan_race_example
from pytest_sema.conformance.checks.scenarios import Scenario, ScenarioTable, prioritize_scenarios
from pytest_sema.conformance.checks.stress import plan_opening_stress
from pytest_sema.conformance.checks.ttl import list_ttl_clauses
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.execution.options import REUSING
from pytest_sema.conformance.execution.plans import Batch, Plan
from pytest_sema.conformance.probing.processes import BOTH_PROCESSES
from pytest_sema.conformance.program import Case


def plan_process_example(context: CheckContext, clause: Clause) -> Plan:
    context.executor.processes.start(*BOTH_PROCESSES)
    if cases := clause.build_cases(context.subject.get_limits()):
        cases = [attrs.evolve(case, remote=BOTH_PROCESSES) for case in cases]
        yield from plan_example_cases(context, clause, cases)
    else:
        yield from plan_race_example(context, clause, list_process_scenarios(context.subject))


def plan_processes(context: CheckContext) -> Plan:
    subject = context.subject
    context.executor.processes.start(*BOTH_PROCESSES)
    if not subject.uses_real_time:
        yield Batch(list(_list_deadline_cases(subject)), REUSING)
    yield from plan_opening_stress(context, BOTH_PROCESSES)
    yield from plan_all_schedules(context, list_process_scenarios(subject))
    add_control_note(context, "Races across processes", "pause")


def _list_deadline_cases(subject: StoreUnderTest) -> Iterator[Case]:
    """A deadline that one process sets and another reads shows a time kept in local form."""
    cases = [*clause.build_cases(subject.get_limits()) for clause in list_ttl_clauses(subject)]
    for case, reader in itertools.product(cases, BOTH_PROCESSES):
        *setup, last = case.steps
        steps = [*(step.with_handle(1 - reader) for step in setup), last.with_handle(reader)]
        yield Case(steps, remote=BOTH_PROCESSES)


def list_process_scenarios(subject: StoreUnderTest) -> list[Scenario]:
    """Threads show every race of a sync store but one: a lock that is local to its process.

    A few scenarios for each pairing of methods show that. An async store can be paused between
    two of its lines only here, and so can one in another language, so their reads are paused too.
    """
    contract, table = subject.contract, ScenarioTable(subject)
    max_count = subject.settings.profile.process_scenario_count
    pauses_only_here = subject.capabilities.on_loop or subject.config.external_command is not None
    if subject.config.external_command and subject.settings.profile.max_schedule_count is None:
        max_count = None  # no other check can pause it inside native code
    includes_reads = pauses_only_here or max_count is None
    scenarios = [
        scenario
        for scenario in table.list_races([BOTH_PROCESSES])
        if not (subject.uses_real_time and scenario.waits_in_race)
        and (includes_reads or contract.is_write(scenario.case.actors[0][0]))
    ]
    return [
        attrs.evolve(scenario, case=attrs.evolve(scenario.case, remote=BOTH_PROCESSES))
        for scenario in prioritize_scenarios(
            contract, [*scenarios, *table.list_open_races()], max_count
        )
    ]
