"""Which clauses an execution exercised."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.failures.attribution import get_race_clause, list_fault_clauses
from pytest_sema.conformance.program import ADVANCE


def count_exercised_clauses(execution: Execution, planned_for: Sequence[str]) -> Counter[str]:
    if not execution.case.actors:
        # The model credits the clauses that it names. A shared one is credited by its example.
        prefix = execution.instance.subject.contract.get_clause_id("")
        passed = () if execution.has_stopped else planned_for
        shown = (name for name in passed if name.removeprefix(prefix) in common.CREDITED_ON_PASS)
        return execution.checker.exercised + Counter(shown)
    if execution.has_stopped:
        return Counter()
    if execution.case.has_faults:
        contract = execution.instance.subject.contract
        names = list_fault_clauses(contract, execution.calls, execution.pauses)
        return Counter(map(contract.get_clause_id, names))
    list_clauses = _list_crash_clauses if execution.case.crashes else _list_race_clauses
    return Counter(list_clauses(execution))


def _list_race_clauses(execution: Execution) -> Iterator[str]:
    """None unless its calls really overlapped."""
    subject, case = execution.instance.subject, execution.case
    if execution.pauses or any(call.overlapping for call in execution.calls):
        if not any(pause.then == "cancel" for pause in execution.pauses):
            case = attrs.evolve(case, schedule=None)
        clause_id = get_race_clause(subject.contract, case)
        if not subject.get_unverified_reason(subject.contract.clauses[clause_id].needs):
            yield clause_id


def _list_crash_clauses(execution: Execution) -> Iterator[str]:
    """None unless a call was really killed."""
    contract = execution.instance.subject.contract
    later = list(itertools.dropwhile(lambda call: not call.killed, execution.calls))
    if later:
        yield from map(contract.get_clause_id, (common.CRASH_ATOMIC_ROWS, common.CRASH_RECOVERS))
    before_wait = list(itertools.takewhile(lambda call: call.op != ADVANCE, later))
    if (claims := contract.claims) and len(before_wait) < len(later):
        results = (call.result for call in before_wait if call.op == claims.method)
        if any(claims.is_granted(result) is False for result in results):
            yield contract.get_clause_id(common.CRASH_CLAIM)
