"""A store whose calls mostly wait gets the same verdict, from calls that wait together."""

import asyncio
import threading
import time
from collections import Counter

import attrs
import pytest

from pytest_sema import check_store, reference
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.checks.planning import plan_checks
from pytest_sema.conformance.config.target import Target

LATENCY_S = 0.003
FIXED = ["tool_results.ids.distinct", "tool_results.volume.many-rows"]


def make_slow_store(in_flight, *, key=str, confined=False):
    """`in_flight` collects how many calls were waiting as each one began."""
    waiting, rows, lock = [], {}, threading.Lock()

    class Slow:
        thread_safe = not confined
        shared = "process"

        def __init__(self, namespace):
            self.rows, self.thread = rows.setdefault(namespace, {}), threading.get_ident()

        def wait(self):
            assert self.thread_safe or self.thread == threading.get_ident()
            with lock:
                waiting.append(None)
                in_flight.append(len(waiting))
            time.sleep(LATENCY_S)
            waiting.pop()

        def put(self, ref, text):
            self.wait()
            self.rows.setdefault(key(ref), text)

        def get(self, ref):
            self.wait()
            return self.rows.get(key(ref))

    return Slow


@pytest.mark.parametrize("confined", [False, True])
@pytest.mark.parametrize("clause", FIXED)
def test_examples_of_a_server_store_run_four_at_a_time(clause, confined):
    in_flight = []
    verdict = check_store(
        make_slow_store(in_flight, confined=confined), "tool_results", only=[clause]
    )
    assert verdict.clauses[clause].status == "held", str(verdict)
    assert max(in_flight) == 4


def test_slow_store_violates_the_same_clause_as_a_fast_one():
    verdict = check_store(make_slow_store([], key=str.lower), "tool_results", only=FIXED[:1])
    assert [failure.clause for failure in verdict.failures] == FIXED[:1]
    assert not verdict.failures[0].case["actors"]


def test_race_is_not_attributed_to_an_example_that_ran_concurrently():
    class LosesAnOverlappingPut:
        def __init__(self):
            self.rows = {}

        async def put(self, ref, text):
            rows = {ref: text} | self.rows
            await asyncio.sleep(LATENCY_S)
            self.rows = rows

        async def get(self, ref):
            await asyncio.sleep(LATENCY_S)
            return self.rows.get(ref)

    racing = "tool_results.race.independent-keys"
    verdict = check_store(LosesAnOverlappingPut, "tool_results", only=[FIXED[0], racing])
    assert [failure.clause for failure in verdict.failures] == [racing]


def test_a_sweep_that_goes_row_by_row_has_not_hung():
    class RowByRow(reference.InMemoryWorkflowRunStore):
        def put(self, run_id, run):
            time.sleep(0.001)
            super().put(run_id, run)

        def reap(self, scope, now, **bounds):
            deleted = super().reap(scope, now, **bounds)
            time.sleep(0.001 * deleted)
            return deleted

    assert check_store(RowByRow, only=["runs.volume.many-rows"], timeout=1).passed


@pytest.mark.parametrize("concurrency", [1, 3])
def test_concurrency_bounds_the_cases_in_flight(concurrency):
    in_flight = []
    store = make_slow_store(in_flight)
    assert check_store(store, "tool_results", only=FIXED[:1], concurrency=concurrency).passed
    assert max(in_flight) == concurrency


def make_logging_store(log, latency_s):
    class Logging(reference.InMemoryToolResultStore):
        def put(self, ref, text):
            time.sleep(latency_s)
            log.append(("put", ref, text))
            super().put(ref, text)

        def get(self, ref):
            time.sleep(latency_s)
            log.append(("get", ref))
            return super().get(ref)

    return Logging


def test_one_seed_makes_the_same_calls_on_a_fast_and_a_slow_store():
    logs = []
    for latency_s in (0, LATENCY_S):
        subject = load_store(
            Target(make_logging_store(log := [], latency_s), "tool_results"),
            profile="quick",
            seed=3,
        )
        log.clear()
        for check in plan_checks(subject.contract, subject.settings.profile):
            if check.name == "sequence":
                assert not check.run(subject).failures
        logs.append(Counter(log))
    assert logs[0] == logs[1]
    assert logs[0].total() > 6000


def test_held_race_clause_has_completed_every_planned_case():
    verdict = check_store(reference.InMemoryCheckpointStore, only=["schedules"], profile="quick")
    planned = [clause for clause in verdict.clauses.values() if clause.planned_count]
    assert len(planned) >= 3
    assert all(c.status == "held" and c.completed_count == c.planned_count for c in planned)


def test_clause_whose_cases_were_cut_off_by_another_violation_is_not_held():
    class ChecksThenPuts(reference.InMemoryToolResultStore):
        def __init__(self):
            self.texts = {}

        def put(self, ref, text):
            if ref not in self.texts:
                self.texts[ref] = text

        def get(self, ref):
            return self.texts.get(ref)

    clause_id = "tool_results.race.independent-keys"
    verdict = check_store(ChecksThenPuts, "tool_results", only=[clause_id, "schedules"])
    assert verdict.failures
    clause = verdict.clauses[clause_id]
    assert clause.exercised
    assert (clause.status, clause.completed_count < clause.planned_count) == ("not verified", True)


@pytest.mark.parametrize("max_row_count", [100, 1000])
def test_capacity_of_a_slow_store_is_checked(max_row_count):
    class Bounded:
        def __init__(self):
            self.rows, self.lock = {}, threading.Lock()

        def put(self, ref, text):
            with self.lock:
                self.rows.setdefault(ref, text)
                if len(self.rows) > max_row_count:
                    del self.rows[next(iter(self.rows))]

        def get(self, ref):
            return self.rows.get(ref)

    subject = load_store(Target(Bounded, "tool_results"))
    subject.update_capabilities(is_slow=True)
    profile = attrs.evolve(subject.settings.profile, capacity_row_count=200)
    settings = attrs.evolve(subject.settings, profile=profile)
    subject.config = attrs.evolve(subject.config, settings=settings)
    [check] = [c for c in plan_checks(subject.contract, profile) if c.name == "capacity"]
    result = check.run(subject)
    assert result.call_count > 200
    assert result.violated == ([FIXED[1]] if max_row_count < 200 else [])
