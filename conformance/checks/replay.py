"""Running a saved case again. It passes only if the kit could force what the case describes."""

import functools

from pytest_sema.conformance.checks.crashes import list_crash_cases
from pytest_sema.conformance.checks.faults import plan_fault_replay
from pytest_sema.conformance.checks.pipeline import CheckContext, StoreCheck
from pytest_sema.conformance.checks.resources import is_resource_clause, plan_resource_growth
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Contract, Need
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.plans import Batch, Plan
from pytest_sema.conformance.execution.schedules import (
    Enumeration,
    search_schedules,
)
from pytest_sema.conformance.failures.replay_files import Replay
from pytest_sema.conformance.failures.shrinking import FREE_RUN_COUNT, reproduce_case
from pytest_sema.conformance.handles.foreign import TIMED_LOCATION
from pytest_sema.conformance.program import Case

_BY_TIMING = "no schedule forces this failure, and it did not occur in repeated runs"


def make_replay_check(replay: Replay) -> StoreCheck:
    def get_needs(contract: Contract) -> tuple[str, ...] | None:
        if contract.kind != replay.kind:  # a fixture's kind is known only now
            return None
        needs = contract.clauses[replay.clause].needs
        if any(step.handle for step in replay.case.list_steps()):
            needs = (*needs, Need.SHARED)
        if replay.case.remote:
            needs = (*needs, Need.PROCESSES)
        return needs

    return StoreCheck("replay", (), functools.partial(_plan_replay, replay=replay), get_needs)


def _plan_replay(context: CheckContext, replay: Replay) -> Plan:
    subject, recorder, case = context.subject, context.recorder, replay.case
    if missing := {step.op for step in case.list_steps()} & subject.capabilities.unverified.keys():
        raise UnusableError(f"the replay calls {min(missing)}, which this store does not have.")
    if is_resource_clause(clause := context.contract.clauses[replay.clause]):
        yield from plan_resource_growth(context, clause)  # no single run of a case shows a leak
        return
    if case.actors and case.schedule is None:
        counterexample = yield from reproduce_case(subject, case, run_count=3 * FREE_RUN_COUNT)
        doubt = _BY_TIMING
    else:
        [execution] = yield Batch([case])
        counterexample = execution.counterexample
        doubt = "its execution was undecided" if execution.undecided else ""
    if counterexample is None and case.has_faults:
        if limit := (yield from plan_fault_replay(context, case)):
            doubt = doubt or limit.reason
    elif counterexample is None and (case.schedule or doubt == _BY_TIMING):
        # The store's lines may have moved since, and the race with them.
        search = yield from _search_other_schedules(subject, case)
        counterexample = search.counterexample
        doubt = doubt or _explain_doubt(execution, search)
    if recorder.result.violated:
        return
    if counterexample or doubt:
        reason = doubt or "it failed once, and not again on fresh data"
        recorder.mark_inconclusive(replay.clause, reason)
    else:
        recorder.credit_clauses([replay.clause])


def _search_other_schedules(subject: StoreUnderTest, case: Case) -> Plan[Enumeration]:
    if not case.crashes:
        seconds = subject.settings.profile.shrink_seconds
        return (yield from search_schedules(subject, case, len(case.schedule or ()) or 1, seconds))
    cases = yield from list_crash_cases(subject, case)
    search = Enumeration(planned_count=len(cases))
    search.count_executions((yield Batch(cases)))
    return search


def _explain_doubt(execution: Execution, search: Enumeration) -> str:
    """Why a scheduled case that did not fail proves nothing. Empty if it counts as a pass."""
    case = execution.case
    stops = [entry for entry in case.schedule or () if entry.at]
    if any(stop.at == TIMED_LOCATION for stop in stops):
        return _BY_TIMING
    if search.undecided_count:
        return f"{search.undecided_count} of {search.tried_count} schedules were undecided"
    if len(execution.pauses) >= len(stops):
        return ""
    # Forcing every schedule of the same shape includes the saved one, wherever its line is now.
    never_suspends = execution.on_loop and not (search.planned_count or case.remote)
    is_complete = search.tried_count >= search.planned_count
    if (
        is_complete
        and max(len(case.actors), len(stops)) <= 2
        and (search.paused_count or never_suspends)
    ):
        return ""
    return (
        f"its pause point {stops[0].at} was not reached, and the {search.paused_count} other "
        "schedules that were forced do not cover it"
    )
