"""Claims and sweeps under two preemptions, and among three actors."""

import itertools
import math
from collections.abc import Sequence

import attrs

from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.scenarios import ScenarioTable
from pytest_sema.conformance.execution.dry_run import record_dry_run
from pytest_sema.conformance.execution.options import REUSING
from pytest_sema.conformance.execution.plans import Batch, Plan, merge_plans
from pytest_sema.conformance.failures.attribution import get_race_clause
from pytest_sema.conformance.program import Case, ScheduleEntry

# Two contenders for one claim get this many times the schedules of any other pair.
_CONTENTION_FACTOR = 8
_THREE_ACTOR_DIVISOR = 4


def plan_deep_schedules(context: CheckContext) -> Plan:
    races = ScenarioTable(context.subject).generate_deep_races()
    yield from merge_plans(_plan_race(context, *race) for race in races)


def _plan_race(context: CheckContext, pair: Case, triple: Case) -> Plan:
    """The third actor of `triple` runs whole, while the first or both of the others are paused."""
    subject, contract, recorder = context.subject, context.contract, context.recorder
    clause_id = get_race_clause(contract, pair)
    if recorder.is_known(clause_id):
        recorder.record_recurrence(clause_id)
        return
    first, second = (actor[0] for actor in pair.actors)
    shares_memory = first.handle == second.handle or subject.capabilities.shared is not True
    stop_lists, blocked_timeout = [], 0.0
    for case in (pair, attrs.evolve(pair, actors=pair.actors[::-1])):
        dry_run = yield from record_dry_run(subject, case, REUSING, analyze=True)
        if dry_run.counterexample:
            return
        stop_lists.append(dry_run.list_distinct_stops(shares_memory=shares_memory))
        blocked_timeout = max(blocked_timeout, dry_run.blocked_timeout)
    options, count = (
        attrs.evolve(REUSING, blocked_timeout=blocked_timeout),
        context.profile.deep_count,
    )
    if contract.claims and first.op == second.op == contract.claims.method:
        count *= _CONTENTION_FACTOR

    def make_batch(case: Case, schedules: Sequence[Sequence[ScheduleEntry]], limit: int) -> Batch:
        stride = math.ceil(len(schedules) / limit) or 1
        sample = schedules[subject.settings.seed % stride :: stride]
        cases = [case.with_schedule(*schedule) for schedule in sample]
        return Batch(cases, options, [get_race_clause(contract, case)])

    executions = yield make_batch(triple, [[stop] for stop in stop_lists[0]], count)
    # An actor that is blocked never reaches a second preemption.
    open_stops = [e.case.schedule[0] for e in executions if e.case.schedule and not e.was_blocked]
    second_stops = [attrs.evolve(stop, actor=1) for stop in stop_lists[1]]
    stop_pairs = list(itertools.product(open_stops, second_stops))
    yield [
        make_batch(pair, stop_pairs, count),
        make_batch(triple, stop_pairs, count // _THREE_ACTOR_DIVISOR),
    ]
