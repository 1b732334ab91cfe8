"""Every faulty Python store is rejected under its clause."""

import pytest

from pytest_sema.conformance.contracts import BUILT_IN
from tests.support.catalog import STORE_FAULTS


@pytest.mark.parametrize("fault", STORE_FAULTS, ids=lambda fault: fault.name)
def test_faulty_store_is_rejected(fault, request):
    verdict = fault.run_check(request.getfixturevalue)
    assert [failure.clause for failure in verdict.failures] == [fault.clause], str(verdict)


@pytest.mark.parametrize("contract", BUILT_IN, ids=lambda contract: contract.kind)
def test_every_clause_has_a_faulty_store(contract):
    """The kinds share the code of the `sema_fault` clauses, and each subject needs a process."""
    clause_ids = {
        clause.id for clause in contract.clauses.values() if clause.marker != "sema_fault"
    }
    assert clause_ids - {fault.clause for fault in STORE_FAULTS} == set()


def test_every_publicly_reported_fault_has_a_faulty_store():
    assert {fault.field_row for fault in STORE_FAULTS} - {None} == set(range(1, 33))
