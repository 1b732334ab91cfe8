"""A process killed inside a call, and what another process then finds."""

from collections.abc import Iterable, Sequence

import attrs

from pytest_sema.conformance.checks.control_notes import add_control_note
from pytest_sema.conformance.checks.io_crashes import list_io_kill_stops, list_io_tears
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.recovery_races import list_recovery_races
from pytest_sema.conformance.checks.scenarios import (
    Scenario,
    ScenarioTable,
    creates_row,
    interleave,
)
from pytest_sema.conformance.checks.tears import TearFinder
from pytest_sema.conformance.checks.waiting_batches import take_batches
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Clause, Contract
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.execution.dry_run import DryRun, record_dry_run
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.options import DEFAULT_OPTIONS, REUSING, ExecutionOptions
from pytest_sema.conformance.execution.plans import Batch, Plan, merge_plans
from pytest_sema.conformance.program import OPEN, Case, ScheduleEntry, has_wait
from pytest_sema.conformance.shapes import Role

_LARGE_STEP_LENGTH = 2000
_RECOVERY_RACE_OPTIONS = ExecutionOptions(reuse_instance=True, blocked_timeout=0.01)


@attrs.define
class _RealTimeCrashes:
    """The first check that needs one runs them all, so that they wait together."""

    executions: Sequence[Execution] | None = None


@attrs.define
class CrashCoverage:
    """The crashes that are already planned, so that equivalent ones are omitted."""

    planned: set[object] = attrs.Factory(set)

    def filter_new(self, key: object, entries: Iterable[ScheduleEntry]) -> list[ScheduleEntry]:
        """The `entries` whose points have not been planned under `key`."""
        new = [entry for entry in entries if (key, entry.at, entry.nth) not in self.planned]
        self.planned.update((key, entry.at, entry.nth) for entry in new)
        return list(dict.fromkeys(new))


def plan_crash_example(context: CheckContext, clause: Clause) -> Plan:
    scenarios = list_example_crashes(context.subject, clause)
    if _waits_afterwards(scenarios[0]) and context.subject.uses_real_time:
        yield from _plan_real_time_crashes(context)
    else:
        coverage = _create_coverage(context.subject)
        yield from _plan_scenarios(context, scenarios, coverage)
        if coverage is not None:
            context.subject.state.get_cache(CrashCoverage).planned |= coverage.planned


def plan_crashes(context: CheckContext) -> Plan:
    subject, table = context.subject, ScenarioTable(context.subject)
    by_method: dict[str, list[Scenario]] = {}
    for scenario in table.generate_crashes():
        if not (subject.uses_real_time and _waits_afterwards(scenario)):
            by_method.setdefault(scenario.case.actors[0][0].op, []).append(scenario)
    if (coverage := _create_coverage(subject)) is not None:  # omit what the examples have run
        coverage.planned |= subject.state.get_cache(CrashCoverage).planned
    scenarios = [*interleave(by_method.values()), table.make_open_crash()]
    yield from _plan_scenarios(context, scenarios, coverage)
    planned_for = [context.contract.get_clause_id(common.CRASH_RECOVERS)]
    for scenario in table.generate_recovery_races():
        if cases := (yield from list_crash_cases(subject, scenario.case)):
            yield Batch(cases, _RECOVERY_RACE_OPTIONS, planned_for)
    if subject.uses_real_time:
        yield from _plan_real_time_crashes(context)
    add_control_note(context, "Crashes", "kill", "tear")


def list_example_crashes(subject: StoreUnderTest, clause: Clause) -> list[Scenario]:
    """A kill in the call that creates a row or claim and, for whole rows, one in each other."""
    contract, is_about_claims = subject.contract, clause.id.endswith(common.CRASH_CLAIM)
    by_method: dict[str, Scenario] = {}
    for scenario in ScenarioTable(subject).generate_crashes():
        [[step]] = scenario.case.actors
        is_first_write = creates_row(contract, step) and not scenario.case.steps
        if (
            (is_first_write or clause.id.endswith(common.CRASH_ATOMIC_ROWS))
            and _waits_afterwards(scenario) == is_about_claims
            and not (creates_row(contract, step) and step.op in by_method)
        ):
            by_method[step.op] = scenario
    return list(by_method.values())


def list_crash_cases(
    subject: StoreUnderTest, case: Case, coverage: CrashCoverage | None = None
) -> Plan[list[Case]]:
    """A kill at each point of the case's call, and a tear in each of its file writes.

    With `coverage`, only the points that follow an effect count, once for each distinct trace.
    If the case has other actors, they race after each kill that makes them run recovery code.
    """
    has_survivors, is_open = len(case.actors) > 1, case.actors[0][0].op == OPEN
    can_tear = "path" in subject.parameters and not (has_survivors or is_open)
    killed_call = attrs.evolve(case, actors=case.actors[:1], after=())
    options = ExecutionOptions(reuse_instance=bool(case.steps) and not can_tear)
    dry_run = yield from record_dry_run(subject, killed_call, options)
    loop_rounds = subject.settings.profile.loop_rounds
    stops = list_io_kill_stops(dry_run.io_points, loop_rounds)
    tears = list_io_tears(dry_run.io_points, loop_rounds) if can_tear else []
    if can_tear and not (stops or dry_run.counterexample):
        # It is not supervised, or it may write through a memory mapping.
        tear_finder = TearFinder()
        dry_run = yield from record_dry_run(
            subject, killed_call, options, on_point=tear_finder.scan_files
        )
        tears = tear_finder.schedule_entries
    if dry_run.counterexample:
        return []
    if subject.uses_real_time and has_wait(case.steps):
        stops = dry_run.list_numbered_stops()
    elif not stops:
        stops = _list_line_stops(dry_run, effects_only=has_survivors or coverage is not None)
    kills = [attrs.evolve(stop, then="kill") for stop in stops]
    if has_survivors:
        return (yield from list_recovery_races(subject, case, kills))
    if coverage is not None:
        write = case.actors[0][0]
        is_large = len(repr(write)) > _LARGE_STEP_LENGTH
        kills = coverage.filter_new(_make_trace_key(subject.contract, case, dry_run), kills)
        tears = coverage.filter_new((write.op, bool(case.steps), is_large), tears)
    return [case.with_schedule(entry) for entry in (*kills, *tears)]


def _make_trace_key(contract: Contract, case: Case, dry_run: DryRun) -> object:
    """One trace may overwrite a row or add one, so the arguments count, except for their text."""
    write = case.actors[0][0]
    if contract.is_sweep(write):
        return write.op, repr(case.steps)
    write = contract.transform_step(write, lambda role, value: "" if role is Role.TEXT else value)
    return repr(write), bool(case.steps), dry_run.trace_signature


def _list_line_stops(dry_run: DryRun, *, effects_only: bool) -> list[ScheduleEntry]:
    stops = [first for first, *_ in dry_run.segments[0]] if effects_only else dry_run.list_stops()
    return sorted(stops, key=lambda stop: (stop.at, stop.nth))


def _waits_afterwards(scenario: Scenario) -> bool:
    return has_wait(scenario.case.after)


def _list_planned_clauses(contract: Contract) -> list[str]:
    return [
        contract.get_clause_id(common.CRASH_ATOMIC_ROWS),
        contract.get_clause_id(common.CRASH_RECOVERS),
    ]


def _create_coverage(subject: StoreUnderTest) -> CrashCoverage | None:
    """A profile with several preemptions also kills at the points that seem equivalent."""
    return CrashCoverage() if subject.settings.profile.preemptions == 1 else None


def _plan_scenarios(
    context: CheckContext, scenarios: Iterable[Scenario], coverage: CrashCoverage | None
) -> Plan:
    planned_for = _list_planned_clauses(context.contract)

    def plan_scenario(scenario: Scenario) -> Plan:
        cases = yield from list_crash_cases(context.subject, scenario.case, coverage)
        # A tear depends on the sizes of the files, and a first call may initialize the storage.
        kill_options = REUSING if scenario.case.steps else DEFAULT_OPTIONS
        for action, options in (("kill", kill_options), ("tear", DEFAULT_OPTIONS)):
            if selected := [case for case in cases if case.has_schedule_action(action)]:
                yield Batch(selected, options, planned_for)

    yield from merge_plans(map(plan_scenario, scenarios))


def list_real_time_crashes(subject: StoreUnderTest) -> Plan[list[Batch]]:
    """One batch, with the crashes after which a claim must expire."""
    scenarios = list(filter(_waits_afterwards, ScenarioTable(subject).generate_crashes()))
    cases: list[Case] = []
    if (coverage := _create_coverage(subject)) is not None:
        # A dry run cannot prune the points of a call on an expired claim: keep one takeover.
        expired = [scenario for scenario in scenarios if scenario.waits_in_setup]
        scenarios = [scenario for scenario in scenarios if scenario not in expired[1:]]
    for scenario in scenarios:
        cases += yield from list_crash_cases(subject, scenario.case, coverage)
    return [Batch(cases, tentative=True)]


def _plan_real_time_crashes(context: CheckContext) -> Plan:
    subject, recorder = context.subject, context.recorder
    cache = subject.state.get_cache(_RealTimeCrashes)
    if cache.executions is None:
        [batch] = yield from take_batches(subject, "crashes", list_real_time_crashes(subject))
        cache.executions = yield batch
    for execution in cache.executions:
        if not recorder.should_stop:
            recorder.record_execution(execution, _list_planned_clauses(context.contract))
