"""Every faulty runtime component, or store behind one, is rejected under its clause."""

import pytest

from pytest_sema.conformance.machines.catalog import list_runtime_clauses
from tests.support.catalog import COMPONENT_FAULTS


@pytest.mark.parametrize("fault", COMPONENT_FAULTS, ids=lambda fault: fault.name)
def test_faulty_component_is_rejected(fault, request):
    verdict = fault.run_check(request.getfixturevalue)
    assert [failure.clause for failure in verdict.failures] == [fault.clause], str(verdict)


def test_every_runtime_clause_has_a_faulty_component():
    assert list_runtime_clauses().keys() - {fault.clause for fault in COMPONENT_FAULTS} == set()
