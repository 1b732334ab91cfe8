"""The probe makes no destructive call to a faulty store that holds production data."""

import pytest

from pytest_sema import UnusableError, check_store
from pytest_sema.reference import InMemoryWorkflowRunStore, create_workflow_run, query_workflow_runs


def make_leaking_store(*, stores_writes):
    production = InMemoryWorkflowRunStore()
    production.put("user-run", create_workflow_run(id="user-run", scope="acme"))

    class IgnoringScope:
        get, update = production.get, production.update

        def put(self, run_id, run):
            if stores_writes:
                production.put(run_id, run)

        def list_by_scope(self, scope, **options):
            return query_workflow_runs([production.get("user-run")], "acme")

        def reap(self, scope, now, **bounds):
            return production.reap("acme", now, keep=0)

    return production, IgnoringScope


@pytest.mark.parametrize("stores_writes", [True, False])
def test_a_store_that_leaks_rows_is_failed_without_being_swept(stores_writes):
    production, store_class = make_leaking_store(stores_writes=stores_writes)
    verdict = check_store(store_class, profile="quick")
    assert not verdict.passed
    assert production.get("user-run") is not None
    assert "user-run" in str(verdict.failures[0].got + verdict.failures[0].expected)


def test_a_store_whose_data_outlives_it_is_never_destroyed():
    production, destroyed = InMemoryWorkflowRunStore(), []
    production.destroy = lambda: destroyed.append(True)
    with pytest.raises(UnusableError, match="keep its data under the `namespace`"):
        check_store(lambda namespace: production)
    assert check_store(
        lambda namespace: production, disposable=True, only=["runs.reap.keep"]
    ).passed
    assert destroyed == []
