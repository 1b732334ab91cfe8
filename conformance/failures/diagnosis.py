"""Classifying a counterexample as an outage, a resource leak, or a violation of a clause."""

import contextlib

import attrs

from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.outages import (
    check_backend,
    could_be_outage,
    detect_outage,
    find_backend_error,
    find_recurrence,
    is_resource_leak,
    raise_transient_error,
)
from pytest_sema.conformance.failures.attribution import attribute_clause
from pytest_sema.conformance.failures.shrinking import Shrinker

_NOT_REPRODUCED_REMARK = (
    "This was seen once, and did not recur on fresh data, so a replay is inconclusive "
    "unless it fails."
)
_UNSCHEDULED_REMARK = (
    "No schedule reproduces this, so a replay runs the race many times, and is inconclusive "
    "unless it fails."
)
_LEAK_REMARK = (
    "The store has exhausted its descriptors or connections: earlier calls did not release them."
)


@attrs.frozen
class Diagnosis:
    """`remark` states how reliably a replay reproduces the counterexample.

    `is_conclusive` is false if it occurred once, on data that a known violation may have corrupted.
    """

    counterexample: Counterexample
    clause_id: str
    remark: str = ""
    is_conclusive: bool = True
    is_leak: bool = False


def diagnose(executor: CaseExecutor, counterexample: Counterexample) -> Diagnosis:
    """Shrink `counterexample` and attribute it to a clause. Raises `BackendError` on an outage."""
    subject, contract = executor.subject, executor.contract
    if is_resource_leak(executor, counterexample):
        clause_id = contract.get_clause_id(common.NO_UNNAMED_ERROR)
        return Diagnosis(
            _mark_nondeterministic(counterexample), clause_id, _LEAK_REMARK, is_leak=True
        )
    if could_be_outage(counterexample):
        check_backend(executor, counterexample.calls)
    shrinker = Shrinker(executor, counterexample)
    try:
        with detect_outage(subject):
            shrinker.shrink()
    except UnusableError as error:
        if find_backend_error(counterexample.calls) and not shrinker.reproduced:
            raise
        with contextlib.suppress(UnusableError):  # an outage is recorded, and reported after this
            check_backend(executor)
        cause = subject.config.make_redactor()(str(error)).splitlines()[0]
        clause_id = attribute_clause(contract, shrinker.best)
        return Diagnosis(shrinker.best, clause_id, f"Shrinking stopped early: {cause}")
    smallest = shrinker.best
    clause_id = attribute_clause(contract, smallest, shrinker.required_features)
    if shrinker.reproduced or smallest.is_hang:
        is_unscheduled = smallest.is_concurrent and smallest.case.schedule is None
        return Diagnosis(smallest, clause_id, _UNSCHEDULED_REMARK if is_unscheduled else "")
    _require_recurrence(executor, smallest)
    may_be_corrupted = subject.state.failures and smallest.on_reused_data
    is_conclusive = not may_be_corrupted or could_be_outage(smallest)
    return Diagnosis(
        _mark_nondeterministic(smallest), clause_id, _NOT_REPRODUCED_REMARK, is_conclusive
    )


def rule_out_outage(executor: CaseExecutor, counterexample: Counterexample) -> None:
    """For a counterexample that is not shrunk. Raises `BackendError` if the backend caused it."""
    subject, error = executor.subject, find_backend_error(counterexample.calls)
    if not (error or counterexample.is_hang) or is_resource_leak(executor, counterexample):
        return
    check_backend(executor, counterexample.calls)
    # Before the probe has ended, it is not known whether more calls would be safe.
    if not subject.state.failures and subject.capabilities.is_identified:
        _require_recurrence(executor, counterexample)


def _require_recurrence(executor: CaseExecutor, counterexample: Counterexample) -> None:
    if error := find_backend_error(counterexample.calls):
        recurrence = find_recurrence(executor, counterexample.case)
        if recurrence is None:
            raise_transient_error(executor.subject, error.summary)
        if not is_resource_leak(executor, recurrence):
            check_backend(executor, recurrence.calls)


def _mark_nondeterministic(counterexample: Counterexample) -> Counterexample:
    """A case with actors and no schedule is replayed many times, and never counts as passed."""
    case = counterexample.case
    if case.crashes or case.has_faults or case.has_schedule_action("cancel"):
        return counterexample
    case = attrs.evolve(case, actors=case.actors or [()], schedule=None)
    return attrs.evolve(counterexample, case=case)
