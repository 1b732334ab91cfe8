"""Every clause, of the store kinds and of the runtime."""

from collections.abc import Sequence

from pytest_sema.conformance.contract import Clause, Contract
from pytest_sema.conformance.machines.catalog import list_runtime_clauses


def list_clauses(contracts: Sequence[Contract]) -> dict[str, Clause]:
    store_clauses = {clause.id: clause for kind in contracts for clause in kind.clauses.values()}
    return store_clauses | list_runtime_clauses()
