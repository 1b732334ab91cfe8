"""What the outcome of a call with an injected fault says about its effect."""

import attrs

from pytest_sema.conformance.contract import Contract, IntermediateState, Ruling, State, Violation
from pytest_sema.conformance.contracts import faults
from pytest_sema.conformance.history import Call


def is_refusal(contract: Contract, call: Call) -> bool:
    """A driver's retry may have collided with its own write, so this counts as an exception."""
    if not contract.is_write(call.step):
        return False
    if call.raised:
        return call.raised.code is not None and (
            call.raised.code == contract.commands[call.op].error_code
        )
    if contract.claims and call.op == contract.claims.method:
        return contract.claims.is_granted(call.result) is False
    return call.result is False or (contract.is_sweep(call.step) and call.result == 0)


def require_change(contract: Contract, ruling: Ruling, before: State) -> Ruling:
    """The part of a blind call's `ruling` that leaves the state `before`."""

    def restrict_step(step: IntermediateState) -> IntermediateState:
        return attrs.evolve(
            step, rest=lambda state: require_change(contract, step.rest(state), before)
        )

    states = [
        restrict_step(state) if isinstance(state, IntermediateState) else state
        for state in ruling.states
        if isinstance(state, IntermediateState) or state != before
    ]
    if not states:
        raise Violation(contract.get_clause_id(faults.SUCCESS), "0, since no row could be deleted")
    return Ruling(states)
