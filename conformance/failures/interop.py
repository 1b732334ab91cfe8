"""Attributing a case in which both the store and its peer make calls."""

import attrs

from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.contracts import interop
from pytest_sema.conformance.contracts.interop import PEER_HANDLES, is_peer_step
from pytest_sema.conformance.program import ADVANCE, CLOSE, OPEN, Case


def get_interop_clause(contract: Contract, case: Case) -> str | None:
    """`None` if `case` makes no call on the peer."""
    if not interop.uses_peer(case):
        return None
    if case.actors:
        return contract.get_clause_id(interop.ATOMIC)
    sides = [is_peer_step(step) for step in case.steps if step.op not in (ADVANCE, OPEN, CLOSE)]
    is_peer_first = sides == sorted(sides, reverse=True)
    return contract.get_clause_id(interop.UPGRADE if is_peer_first else interop.MIXED)


def move_to_one_side(case: Case, *, is_peer: bool) -> Case:
    """The same calls on two handles of one implementation."""
    handles = PEER_HANDLES if is_peer else (1, 0)
    case = case.map(lambda step: step.with_handle(handles[not is_peer_step(step)]))
    return attrs.evolve(case, remote=PEER_HANDLES if is_peer else ())
