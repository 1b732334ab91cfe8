"""Races on a claim that has expired or is about to, for a store that needs real time."""

import math
from collections.abc import Sequence

from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.scenarios import Scenario
from pytest_sema.conformance.checks.waiting_batches import take_batches
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.dry_run import record_dry_run
from pytest_sema.conformance.execution.options import REUSING, ExecutionOptions
from pytest_sema.conformance.execution.plans import Batch, Plan, merge_plans
from pytest_sema.conformance.execution.real_time import REAL_TIME_MARGIN_MS
from pytest_sema.conformance.failures.attribution import get_race_clause
from pytest_sema.conformance.program import Case

_MAX_EXPIRY_PAUSES = 5


def plan_real_time_schedules(context: CheckContext, scenarios: Sequence[Scenario]) -> Plan:
    subject, contract, recorder = context.subject, context.contract, context.recorder
    name, unviolated = "processes" if scenarios[0].case.remote else "schedules", []
    for scenario in scenarios:
        if recorder.is_known(clause_id := get_race_clause(contract, scenario.case)):
            recorder.record_recurrence(clause_id)
        else:
            unviolated.append(scenario)
    for batch in (
        yield from take_batches(subject, name, list_real_time_races(subject, unviolated))
    ):
        for execution in (yield batch):
            if not recorder.should_stop:
                recorder.record_execution(execution, [get_race_clause(contract, execution.case)])


def list_real_time_races(
    subject: StoreUnderTest, scenarios: Sequence[Scenario]
) -> Plan[list[Batch]]:
    """The schedules of those `scenarios` that wait. One wait ages all the claims of a batch."""
    scenarios = [scenario for scenario in scenarios if scenario.waits_in_setup]
    expired: list[Case] = []
    expiring: list[Case] = []
    blocked_timeout = 0.0
    dry_runs = yield from merge_plans(
        record_dry_run(subject, scenario.case, REUSING) for scenario in scenarios
    )
    for scenario, dry_run in zip(scenarios, dry_runs, strict=True):
        case = scenario.case
        if dry_run.counterexample:
            continue
        blocked_timeout = max(blocked_timeout, dry_run.blocked_timeout)
        if scenario.waits_in_race:
            expiring += map(case.with_schedule, dry_run.list_stops()[:_MAX_EXPIRY_PAUSES])
        else:
            expired += map(case.with_schedule, dry_run.list_numbered_stops())
    max_count = subject.settings.profile.real_time_schedule_count
    options = ExecutionOptions(blocked_timeout=blocked_timeout)
    return [
        Batch(_sample_evenly(expired, max_count), options, tentative=True),
        Batch(
            _sample_evenly(expiring, max_count // 8),
            options,
            tentative=True,
            max_delay_s=REAL_TIME_MARGIN_MS / 2000,
        ),
    ]


def _sample_evenly(cases: Sequence[Case], max_count: int) -> Sequence[Case]:
    return cases[:: math.ceil(len(cases) / max_count) or 1]
