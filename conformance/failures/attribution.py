"""Attributing a counterexample to the clause that it violates."""

from collections.abc import Sequence

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.contracts import common, faults
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.timeouts import is_lock_or_timeout_error
from pytest_sema.conformance.failures.features import Feature
from pytest_sema.conformance.history import Call, Pause
from pytest_sema.conformance.oracle.faults import is_refusal
from pytest_sema.conformance.program import ADVANCE, OPEN, Case
from pytest_sema.conformance.shapes import Role


def get_race_clause(contract: Contract, case: Case) -> str:
    """The id of the clause that a case with overlapping calls tests."""
    steps = [*actor for actor in case.actors]
    calls = [step for step in steps if step.op in contract.commands]
    ids = {
        next((name for role, name in contract.list_names(step) if role is Role.ID), None)
        for step in calls
    }
    atomic_clauses = [
        command.atomic
        for command in contract.commands.values()
        for step in calls
        if step.op == command.name and command.atomic
    ]
    if any(step.op == OPEN for step in steps):
        name = common.OPEN_RACE
    elif case.has_schedule_action("cancel"):
        name = common.CANCEL
    elif case.remote:
        name = common.PROCESS_ATOMIC
    elif len(ids - {None}) > 1 and len(ids) == len(calls):
        name = common.INDEPENDENT_KEYS
    elif len(atomic_clauses) > 1:
        return atomic_clauses[-1]
    else:
        name = common.ATOMIC_READS
    return contract.get_clause_id(name)


def attribute_clause(
    contract: Contract, counterexample: Counterexample, required_features: Sequence[Feature] = ()
) -> str:
    case, clause_id = counterexample.case, counterexample.violation.clause
    if counterexample.has_fault:
        return contract.get_clause_id(_get_fault_clause(contract, counterexample))
    if counterexample.is_concurrent and case.crashes:
        return contract.get_clause_id(_get_crash_clause(contract, counterexample))
    if counterexample.is_concurrent and case.has_schedule_action("cancel"):
        return contract.get_clause_id(common.CANCEL)
    if counterexample.is_hang or clause_id == contract.get_clause_id(common.ARGUMENTS_UNCHANGED):
        return clause_id
    if counterexample.is_concurrent:
        return get_race_clause(contract, case)
    raised = counterexample.failing_call.raised
    for feature in required_features:
        if feature.is_payload and contract.clauses[clause_id].depends_on_payload:
            continue
        is_rejected_id = feature.clause == common.IDS_DISTINCT and raised and raised.traceback
        name = common.IDS_ACCEPTED if is_rejected_id else feature.clause
        if contract.get_clause_id(name) in contract.clauses:
            return contract.get_clause_id(name)
    return clause_id


def list_fault_clauses(
    contract: Contract, calls: Sequence[Call], pauses: Sequence[Pause]
) -> list[str]:
    """The names of the clauses that the first injected fault tests, if there was one."""
    faulted_call = next((call for call in calls if call.faulted), None)
    if any(pause.then == "restart" for pause in pauses):
        return [faults.RESTART]
    if faulted_call is None:
        return [faults.RECOVERY] if pauses else []  # the faulted call hung
    if faulted_call.op == OPEN:
        return [faults.OPEN]
    if contract.is_write(faulted_call.step):
        return [faults.SUCCESS, faults.ATOMIC, faults.RECOVERY]
    return [faults.READ, faults.RECOVERY]


def _get_fault_clause(contract: Contract, counterexample: Counterexample) -> str:
    calls, failing_call = counterexample.calls, counterexample.failing_call
    names = list_fault_clauses(contract, calls, counterexample.pauses)
    if len(names) == 1 or counterexample.is_hang:
        return names[-1]
    faulted_calls = [call for call in calls if call.faulted]
    if (raised := failing_call.raised) and not is_refusal(contract, failing_call):
        # A row that another handle cannot read is damaged.
        is_other_handle = failing_call.step.handle != faulted_calls[0].step.handle
        is_read = not contract.is_write(failing_call.step)
        if not (is_other_handle and is_read) or is_lock_or_timeout_error(raised):
            return faults.RECOVERY
    writes = [call for call in faulted_calls if contract.is_write(call.step)]
    if not writes or (failing_call.faulted and not contract.is_write(failing_call.step)):
        # A read on the faulted handle may repeat a wrong result from its cache.
        is_faulted_handle = failing_call.step.handle == faulted_calls[0].step.handle
        is_wrong_read = is_faulted_handle and not contract.is_write(failing_call.step)
        return faults.READ if is_wrong_read else faults.RECOVERY
    return faults.ATOMIC if all(call.blind for call in writes) else faults.SUCCESS


def _get_crash_clause(contract: Contract, counterexample: Counterexample) -> str:
    calls, failing_call = counterexample.calls, counterexample.failing_call
    if counterexample.is_hang or (
        failing_call.raised and (contract.is_write(failing_call.step) or not failing_call.args)
    ):
        return common.CRASH_RECOVERS
    has_survivors = len(counterexample.case.actors) > 1
    if has_survivors or any(call.killed and call.op == OPEN for call in calls):
        return common.CRASH_RECOVERS
    crash_time = max(call.start_time for call in calls if call.actor is not None)
    after = [call for call in calls if call.actor is None and call.start_time > crash_time]
    recovery_calls = after[: after.index(failing_call)] if failing_call in after else []
    if any(call.op == ADVANCE for call in recovery_calls):
        return common.CRASH_CLAIM
    has_write = any(contract.is_write(call.step) for call in recovery_calls)
    return common.CRASH_RECOVERS if has_write else common.CRASH_ATOMIC_ROWS


def find_known_cause(subject: StoreUnderTest, counterexample: Counterexample) -> str | None:
    """A clause that is violated without overlap, and so explains this race or crash."""
    if not counterexample.is_concurrent:
        return None
    causes = [prefix.violation.clause for prefix in counterexample.rejected_prefixes]
    if any(call.step.handle for call in counterexample.calls):
        names = [common.VISIBLE]
        if counterexample.case.remote:
            names += [common.PROCESS_VISIBLE, common.REOPEN]
        causes += map(subject.contract.get_clause_id, names)
    return next((clause_id for clause_id in causes if clause_id in subject.state.violated), None)
