"""Helpers for the tests of correct stores."""

from pytest_sema import check_store


def assert_store_passes(factory, kind=None, **settings):
    """Checks `factory` under the quick profile, and returns the verdict."""
    verdict = check_store(factory, kind, profile="quick", seed=0, **settings)
    assert verdict.passed, str(verdict)
    return verdict


def list_clauses(verdict, status):
    """The ids of the clauses that have `status`, without the kind prefix."""
    return {
        clause_id.partition(".")[2]
        for clause_id, result in verdict.clauses.items()
        if result.status == status
    }
