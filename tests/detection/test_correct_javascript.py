"""Correct JavaScript and TypeScript stores pass."""

import pytest

from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.config.time_mode import TimeMode
from tests.detection.assertions import assert_store_passes, list_clauses
from tests.support.catalog import (
    BASELINE_JAVASCRIPT_STORES,
    TYPESCRIPT_STORES,
    UNUSUAL_JAVASCRIPT_STORES,
)
from tests.support.paths import UNUSUAL_JAVASCRIPT

pytestmark = pytest.mark.usefixtures("node")


@pytest.mark.parametrize("store", BASELINE_JAVASCRIPT_STORES, ids=lambda store: store.name)
def test_baseline_store_holds_every_single_handle_clause(store):
    explicit_kind = store.kind if store.kind == "tool_results" else None
    verdict = assert_store_passes(store.factory, explicit_kind, only=["sema_examples", "sequence"])
    assert verdict.kind == store.kind
    unverified_clauses = list_clauses(verdict, "not verified") - {"race.cancel"}
    areas = {clause.partition(".")[0] for clause in unverified_clauses}
    assert areas == {"shared", "process", "crash", "fault", "namespace"}


@pytest.mark.parametrize("store", UNUSUAL_JAVASCRIPT_STORES, ids=lambda store: store.name)
def test_unusual_store_holds_its_clauses(store):
    only = [f"{store.kind}.{clause}" for clause in store.held_clauses]
    verdict = assert_store_passes(store.factory, store.kind, only=only)
    assert list_clauses(verdict, "held") >= {*store.held_clauses}


@pytest.mark.parametrize("store", TYPESCRIPT_STORES, ids=lambda store: store.name)
def test_typescript_example_holds_its_clauses_with_an_inferred_kind(store):
    only = [f"{store.kind}.{clause}" for clause in store.held_clauses]
    verdict = assert_store_passes(store.factory, only=only)
    assert list_clauses(verdict, "held") >= {*store.held_clauses}


@pytest.mark.parametrize(
    ("export", "kind", "clause"),
    [
        ("ignoresTheCap", "journal", "journal.oversize.skipped"),
        ("sharedWithinTheProcess", "tool_results", "tool_results.process.visible"),
    ],
)
def test_clause_that_needs_an_ignored_parameter_is_not_verified(export, kind, clause):
    verdict = assert_store_passes(f"{UNUSUAL_JAVASCRIPT}:{export}", kind, only=[clause])
    assert "make it honour" in verdict.clauses[clause].unverified_reason.fix


@pytest.mark.parametrize("export", ["ignoresTheClock", "hasItsOwnClock"])
def test_store_that_ignores_the_clock_is_checked_in_real_time(export):
    subject = load_store(Target(f"{UNUSUAL_JAVASCRIPT}:{export}"))
    subject.close()
    assert subject.capabilities.time_mode is TimeMode.REAL
    assert set(subject.parameters) == {"claim_ttl_ms", "max_result_bytes"}
    assert not subject.get_unverified_reason(["ttl"])
