"""No counterexample and no undecided case vanishes."""

import itertools
import threading
import time

from pytest_sema import check_store, reference
from pytest_sema.conformance.execution import execution as execution_module
from pytest_sema.conformance.oracle.linearizability import Linearization, Order


def test_a_write_that_is_lost_once_among_overlapping_calls_is_reported():
    put_numbers = itertools.count()

    class LosesOnePut:
        def __init__(self):
            self.rows = {}

        def put(self, ref, text):
            time.sleep(0.003)
            if next(put_numbers) != 20:
                self.rows.setdefault(ref, text)

        def get(self, ref):
            time.sleep(0.003)
            return self.rows.get(ref)

    only = ["tool_results.ids.distinct"]
    [failure] = check_store(LosesOnePut, "tool_results", only=only, profile="quick").failures
    assert "seen once" in failure.remark


def test_a_deadlock_that_ends_in_the_stores_own_timeout_is_a_violation():
    class NestsConnections(reference.InMemoryWorkflowRunStore):
        def __init__(self):
            super().__init__()
            self.pool = threading.Semaphore(2)

        def update(self, *args, **kwargs):
            with self.pool:
                if not self.pool.acquire(timeout=0.3):
                    raise TimeoutError("the pool is empty")
                self.pool.release()
                return super().update(*args, **kwargs)

    [failure] = check_store(NestsConnections, only=["runs.update.atomic"]).failures
    assert "the pool is empty" in failure.got


def test_a_clause_with_an_undecided_case_is_not_verified(monkeypatch):
    linearize, first_pause = execution_module.linearize, []
    decide = execution_module.Execution._linearize

    def exhaust_budget_on_one_schedule(self, calls):
        first_pause[:] = first_pause or [self.case]
        is_undecided = self.case == first_pause[0]
        unknown = Linearization(Order.UNKNOWN)
        monkeypatch.setattr(
            execution_module, "linearize", (lambda *_: unknown) if is_undecided else linearize
        )
        decide(self, calls)

    monkeypatch.setattr(execution_module.Execution, "_linearize", exhaust_budget_on_one_schedule)
    verdict = check_store(reference.InMemoryWorkflowRunStore, only=["runs.update.atomic"])
    clause = verdict.clauses["runs.update.atomic"]
    assert (clause.status, clause.unverified_reason.reason) == (
        "not verified",
        "1 of its cases stayed undecided",
    )
    assert "Undecided executions, which count for no clause: 4." in verdict.notes
