"""A factory's default TTL is checked only where it has one."""

import pytest

from pytest_sema import check_store
from tests.subjects.baseline.sequential import Journal
from tests.support.paths import BASELINE_JAVASCRIPT

CLAUSE = "journal.claim.default-lifetime"


def get_clause_verdict(factory):
    verdict = check_store(factory, "journal", only=[CLAUSE], seed=0)
    assert not verdict.failures, str(verdict)
    return verdict.clauses[CLAUSE]


def test_shortest_default_may_end_one_second_early():
    def open_store(clock, claim_ttl_ms=10_000):
        return Journal(clock, claim_ttl_ms - 1000, 2**20)

    assert get_clause_verdict(open_store).status == "held"


def test_factory_that_rejects_its_placeholder_has_no_default():
    def open_store(clock, claim_ttl_ms=None):
        return Journal(clock, int(claim_ttl_ms), 2**20)

    assert "no default" in get_clause_verdict(open_store).unverified_reason.reason


@pytest.mark.usefixtures("node")
def test_javascript_factory_that_computes_nan_has_no_default(tmp_path):
    file = tmp_path / "store.mjs"
    file.write_text(
        f"import {{ Journal }} from {str(BASELINE_JAVASCRIPT)!r};\n"
        "export const open = (o) => new Journal({ ...o, claimTtlMs: Number(o.claimTtlMs) });\n"
    )
    assert "no default" in get_clause_verdict(f"{file}:open").unverified_reason.reason
