"""Correct journal and run stores pass, and only clauses with an unmet need are not verified."""

import inspect

import pytest

from pytest_sema import check_store
from pytest_sema.conformance.contract import Need
from pytest_sema.conformance.contracts import BUILT_IN
from tests.detection.assertions import assert_store_passes
from tests.subjects.baseline.sequential import Runs
from tests.subjects.correct import journals, runs
from tests.support.catalog import JOURNAL_AND_RUN_STORES

# The process checks and the race searches are slow, and the baseline stores cover them.
SINGLE_PROCESS_CHECKS = ["sequence", "timelines"] + [
    clause.id
    for contract in BUILT_IN
    for clause in contract.clauses.values()
    if Need.PROCESSES not in clause.needs
]


@pytest.mark.parametrize("store", JOURNAL_AND_RUN_STORES, ids=lambda store: store.name)
def test_correct_store_passes(store):
    verdict = assert_store_passes(store.factory, only=SINGLE_PROCESS_CHECKS)
    unmet_needs = {*store.unmet_needs, Need.PROCESSES}
    if "namespace" not in inspect.signature(store.factory).parameters:
        unmet_needs |= {Need.NAMESPACE_SWEEP, Need.NAMESPACE_DESTROY}
    if store.factory is not journals.open_lenient:  # the others have no clock, or no default
        unmet_needs.add(Need.DEFAULT_TTL)
    expected = {
        name for name, clause in verdict.clause_table.items() if unmet_needs & {*clause.needs}
    }
    actual = {name for name, result in verdict.clauses.items() if result.status != "held"}
    assert actual == expected, str(verdict)


def test_process_local_data_is_not_checked_from_another_process():
    verdict = assert_store_passes(runs.OneProcess, only=["sema_process"])
    assert "one process" in verdict.clauses["runs.process.visible"].unverified_reason.reason


def test_ttl_within_the_tolerance_is_not_verified_and_violates_no_clause():
    def open_store(clock, max_result_bytes):
        store = journals.Strict(clock, 1500, max_result_bytes)
        store.claim_ttl_ms = 500
        return store

    verdict = check_store(open_store, only=["sema_ttl", "sequence"], profile="quick", seed=0)
    assert not verdict.failures
    assert "at least 2000" in verdict.unmet["ttl"].fix


def test_unreachable_ttl_is_not_verified_and_violates_no_clause():
    verdict = check_store(journals.open_unreachable_ttl, only=["sema_ttl"], profile="quick", seed=0)
    assert not verdict.failures
    assert verdict.clauses["journal.claim.expires"].status == "not verified"
    assert list(verdict.unmet) == ["ttl"]


def test_store_may_reject_a_bound_that_needs_more_than_32_bits():
    class Uint32Runs(Runs):
        def list_by_scope(self, scope, *, limit=None, **filters):
            (limit or 0).to_bytes(4)
            return super().list_by_scope(scope, limit=limit, **filters)

        def select_surplus(self, runs, keep):
            keep.to_bytes(4)
            return runs[keep:]

    clauses = ["runs.list.limit", "runs.reap.keep"]
    verdict = check_store(Uint32Runs, only=clauses)
    assert [verdict.clauses[clause].status for clause in clauses] == ["held", "held"], str(verdict)
