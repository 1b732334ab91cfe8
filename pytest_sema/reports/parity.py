"""Checking the reference implementation, for its column in the parity matrix."""

import functools
from collections.abc import Iterator, Sequence

from pytest_sema.conformance.api import check_runtime, check_store
from pytest_sema.conformance.contract import RUNTIME
from pytest_sema.conformance.machines.catalog import (
    REFERENCE_COMPONENTS,
    REFERENCE_STORES,
    RUNTIME_PARTS,
)
from pytest_sema.conformance.results.verdict import Verdict


def check_references(verdicts: Sequence[Verdict], seed: int) -> Iterator[Verdict]:
    """Yield a verdict per built-in kind in `verdicts`, and one for the runtime parts that ran."""
    for kind in dict.fromkeys(verdict.kind for verdict in verdicts):
        if factory := REFERENCE_STORES.get(kind):
            yield check_store(factory, kind, only="sema_examples", profile="quick", seed=seed)
    clause_ids = {*verdict.clauses for verdict in verdicts if verdict.kind == RUNTIME}
    if parts := [part.name for part in RUNTIME_PARTS if part.clauses[0].id in clause_ids]:
        # The machines give no credit to the reference's own components, so wrap them as ports.
        ports = {
            name: functools.partial(component) for name, component in REFERENCE_COMPONENTS.items()
        }
        yield check_runtime(REFERENCE_STORES, ports, only=parts, profile="quick", seed=seed)
