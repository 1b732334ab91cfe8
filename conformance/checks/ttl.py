"""Both sides of each deadline, in virtual time or in real time."""

import itertools
from collections.abc import Mapping, Sequence

from pytest_sema.conformance.checks.examples import (
    mark_if_unexercised,
    plan_example,
    record_example,
)
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.waiting_batches import take_batches
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import DAY_MS, Clause
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.options import REUSING
from pytest_sema.conformance.execution.plans import Batch, Plan
from pytest_sema.conformance.program import Case, Step

# Long enough that a claim which lasts half its lifetime is past the second of tolerance.
_REAL_TIME_SETTINGS = {"claim_ttl_ms": 3000}
_OTHER_TTLS_MS = (7000, 2 * DAY_MS + 5000)
_REAL_TIME_ATTEMPT_COUNT = 3
# Less than the margin between a probe of a live claim and its earliest expiry.
_MAX_DELAY_S = 0.25
_TIMELINES = "timelines"


class _RealTimeExecutions(dict[str, Sequence[Execution]]):
    """By clause id. The first check that needs one runs them all, so that they wait together."""


def list_ttl_clauses(subject: StoreUnderTest) -> list[Clause]:
    return [
        clause
        for clause in subject.contract.clauses.values()
        if clause.marker == "sema_ttl" and not subject.get_unverified_reason(clause.needs)
    ]


def plan_ttl_example(context: CheckContext, clause: Clause) -> Plan:
    if not context.subject.uses_real_time:
        yield from plan_example(context, clause)
        return
    executions = yield from _run_in_real_time(context.subject)
    record_example(context, clause, executions[clause.id])
    mark_if_unexercised(context, clause)


def plan_timelines(context: CheckContext) -> Plan:
    """Deadlines beyond the examples, and all of them again with other lifetimes."""
    subject, claims = context.subject, context.contract.claims
    assert claims is not None
    if subject.uses_real_time:
        for execution in (yield from _run_in_real_time(subject))[_TIMELINES]:
            if not context.recorder.should_stop:
                context.recorder.record_execution(execution)
        return
    cases = [Case(steps) for steps in claims.timelines(subject.get_limits())]
    for ttl_ms in _OTHER_TTLS_MS if subject.capabilities.claim_limits is None else ():
        settings = {"claim_ttl_ms": ttl_ms}
        limits = subject.get_limits(settings)
        examples = [*clause.build_cases(limits) for clause in list_ttl_clauses(subject)]
        programs = [*claims.timelines(limits), *(case.steps for case in examples)]
        cases += [Case(steps, settings=settings) for steps in programs]
    yield Batch(cases, REUSING)


def _list_real_time_cases(subject: StoreUnderTest) -> dict[str, list[Case]]:
    limits, claims = subject.get_limits(_REAL_TIME_SETTINGS), subject.contract.claims
    programs: dict[str, list[Sequence[Step]]] = {
        clause.id: [case.steps for case in clause.build_cases(limits)]
        for clause in list_ttl_clauses(subject)
    }
    programs[_TIMELINES] = list(claims.timelines(limits)) if claims else []
    return {
        name: [Case(steps, settings=_REAL_TIME_SETTINGS) for steps in programs[name]]
        for name in programs
    }


def list_real_time_timelines(subject: StoreUnderTest) -> Plan[list[Batch]]:
    """One batch, with the cases of every clause."""
    yield from ()
    cases = [*cases for cases in _list_real_time_cases(subject).values()]
    return [Batch(cases, tentative=True, max_delay_s=_MAX_DELAY_S)]


def _run_in_real_time(subject: StoreUnderTest) -> Plan[Mapping[str, Sequence[Execution]]]:
    if cache := subject.state.get_cache(_RealTimeExecutions):
        return cache
    pending = _list_real_time_cases(subject)
    [batch] = yield from take_batches(subject, _TIMELINES, list_real_time_timelines(subject))
    for attempt in range(1, _REAL_TIME_ATTEMPT_COUNT + 1):
        executions = yield batch
        remaining = iter(executions)
        for name, cases in list(pending.items()):
            cache[name] = list(itertools.islice(remaining, len(cases)))
            # A call that came late, on a busy machine, proves nothing either way: try again.
            if name == _TIMELINES or any(e.checker.exercised[name] for e in cache[name]):
                del pending[name]
        if not pending or any(execution.counterexample for execution in executions):
            break
        cases = [*cases for cases in pending.values()]
        batch = Batch(cases, tentative=True, stagger_s=attempt / 10)
    return cache
