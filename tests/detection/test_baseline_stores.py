"""The baseline and shipped stores pass, and the selected clauses are exercised."""

import pytest

from tests.detection.assertions import assert_store_passes, list_clauses
from tests.subjects.baseline.files import FlockJournal, FlockRuns, LinkJournal
from tests.subjects.baseline.memory import LockTimeoutJournal
from tests.support.catalog import BASELINE_ROW_STORES, BASELINE_STORES, SHIPPED_STORES
from tests.support.servers import get_server_options


def list_held_clauses(factory, request, only=None):
    options = get_server_options(factory, request.getfixturevalue)
    return list_clauses(assert_store_passes(factory, options=options, only=only), "held")


@pytest.mark.parametrize("factory", SHIPPED_STORES)
def test_shipped_store_passes_every_check(factory, request):
    expected = {"race.whole-reads", "process.atomic", "crash.rows-whole"}
    assert list_held_clauses(factory, request) >= expected


@pytest.mark.parametrize("factory", BASELINE_STORES)
def test_baseline_store_passes_the_race_checks(factory, request):
    assert list_held_clauses(factory, request, ["sema_race"]) & {"claim.atomic", "update.atomic"}


@pytest.mark.parametrize("factory", [FlockJournal, FlockRuns, LinkJournal])
def test_baseline_file_store_passes_the_process_and_crash_checks(factory, request):
    clauses = list_held_clauses(factory, request, ["sema_process", "sema_crash"])
    assert clauses >= {"process.atomic", "crash.rows-whole", "crash.later-calls-work"}


@pytest.mark.parametrize("factory", BASELINE_ROW_STORES)
def test_baseline_row_store_passes_the_examples(factory):
    assert_store_passes(factory, factory.kind, only=["sema_examples"])


def test_lock_timeout_caused_by_preemption_is_not_a_failure(request):
    timed_out_claims = []

    class ShortTimeoutJournal(LockTimeoutJournal):
        lock_timeout_s = 0.0001

        def resume_claim(self, **claim):
            try:
                return super().resume_claim(**claim)
            except TimeoutError:
                timed_out_claims.append(claim)
                raise

    clauses = list_held_clauses(ShortTimeoutJournal, request, ["journal.claim.atomic"])
    assert "claim.atomic" in clauses
    assert timed_out_claims
