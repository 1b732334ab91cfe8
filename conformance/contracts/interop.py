"""The clauses that a contract gains when its store has a peer."""

from collections.abc import Iterator

import attrs

from pytest_sema.conformance.contract import Clause, Contract
from pytest_sema.conformance.program import Case, Step
from pytest_sema.reference.sql.database import Database

NEEDS_PEER = "a peer"
MARKER = "sema_interop"
UPGRADE = "interop.upgrade"
MIXED = "interop.mixed"
ATOMIC = "interop.atomic"
# The handle indexes of the peer. They follow the store's, and the one that destroys its data.
PEER_HANDLES = (5, 6)


def is_peer_step(step: Step) -> bool:
    return step.handle in PEER_HANDLES


def uses_peer(case: Case) -> bool:
    return any(map(is_peer_step, case.list_steps()))


def add_interop_clauses(contract: Contract) -> Contract:
    if contract.get_clause_id(UPGRADE) in contract.clauses:
        return contract
    clauses = [*contract.clauses.values(), *_define_clauses(contract)]
    return attrs.evolve(contract, clauses=clauses, commands=contract.commands.values())


def _define_clauses(contract: Contract) -> Iterator[Clause]:
    def define(name: str, statement: str, rationale: str) -> Clause:
        return Clause(
            contract.get_clause_id(name),
            "derived",
            statement,
            needs=(NEEDS_PEER,),
            marker=MARKER,
            rationale=rationale,
            implemented_by=Database.transaction if name == ATOMIC else Database.execute,
        )

    yield define(
        UPGRADE,
        "The store reads all that the peer wrote before it closed, live claims included.",
        "A new release resumes the runs that the previous one started.",
    )
    yield define(
        MIXED,
        "A handle of the store and a handle of the peer act as one store.",
        "During a rolling deployment or after a rollback, each version reads the other's rows.",
    )
    if contract.starts:
        yield define(
            ATOMIC,
            "Overlapping calls on the store and on the peer are atomic.",
            "Two versions that lock differently can both grant a claim during a deployment.",
        )
