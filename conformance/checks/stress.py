"""Random races: drawn schedules, and actors that run freely."""

import attrs
from hypothesis import strategies as st

from pytest_sema.conformance.checks.generation import draw_examples
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.scenarios import ScenarioTable
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.dry_run import record_dry_run
from pytest_sema.conformance.execution.options import REUSING
from pytest_sema.conformance.execution.plans import Batch, Plan
from pytest_sema.conformance.program import Case
from pytest_sema.strategies.dice import Dice

_RACE_BYTE_COUNT = 24
_RUNS_PER_CASE = 3


def plan_drawn_schedules(context: CheckContext) -> Plan:
    """More actors, more calls and more preemptions than enumeration can afford."""
    subject = context.subject
    first_race = ScenarioTable(subject).list_races()[0].case
    dry_run = yield from record_dry_run(subject, first_race, REUSING)
    cases = _draw_races(subject, context.profile.random_race_count, scheduled=True)
    yield Batch(cases, attrs.evolve(REUSING, blocked_timeout=dry_run.blocked_timeout))


def plan_stress(context: CheckContext) -> Plan:
    """Free actors find what happens where the kit cannot pause: in C, or in a server."""
    if context.subject.capabilities.shared:
        yield from plan_opening_stress(context)
    cases = _draw_races(context.subject, context.profile.stress_count, scheduled=False)
    yield Batch([*[case] * _RUNS_PER_CASE for case in cases], REUSING)


def plan_opening_stress(context: CheckContext, remote: tuple[int, ...] = ()) -> Plan:
    """Open two handles at once, repeatedly.

    No pause shows a race inside one statement, such as PostgreSQL's CREATE TABLE IF NOT EXISTS.
    """
    [scenario] = ScenarioTable(context.subject).list_open_races()
    count = context.profile.stress_count // (3 if remote else 2)
    yield Batch([attrs.evolve(scenario.case, remote=remote)] * count, fail_fast=True)


def _draw_races(subject: StoreUnderTest, count: int, *, scheduled: bool) -> list[Case]:
    table = ScenarioTable(subject)
    entropy = st.binary(min_size=_RACE_BYTE_COUNT, max_size=_RACE_BYTE_COUNT)
    return [
        table.draw_race(Dice(int.from_bytes(data)), scheduled=scheduled)
        for data in draw_examples(subject.settings.seed, count, entropy)
    ]
