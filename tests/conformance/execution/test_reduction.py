"""Which stops of a call are distinct, by the evidence of its I/O, its locks and its memory."""

import json
import linecache
import threading

import pytest

from pytest_sema import Target
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.contracts.tool_results.clauses import get, put
from pytest_sema.conformance.execution.dry_run import record_dry_run
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.plans import search_plan
from pytest_sema.conformance.program import Case
from tests.subjects.faulty.tool_results.shared_state import (
    INSERT,
    CachesAMissAfterAPut,
    SqliteTexts,
)


class TwoStatements(SqliteTexts):
    def put(self, ref, text):
        with self.lock:
            self.connection.execute("SELECT 1")
        values = ref, json.dumps(text)
        with self.lock:
            self.connection.execute(INSERT, values)


class NestedLocks(SqliteTexts):
    def __init__(self, path):
        super().__init__(path)
        self.outer_lock = threading.Lock()

    def put(self, ref, text):
        with self.outer_lock:
            self.lock.acquire()
            self.connection.execute(INSERT, (ref, json.dumps(text)))
            self.lock.release()


def record_race(factory, first, second):
    subject = load_store(Target(factory, "tool_results"))
    with CaseExecutor(subject) as executor:
        case = Case(actors=[[first], [second]])
        return search_plan(executor, record_dry_run(subject, case, analyze=True))


def list_distinct_lines(dry_run, *, shares_memory):
    stops = dry_run.list_distinct_stops(shares_memory=shares_memory)
    return [linecache.getline(__file__, int(stop.at.rpartition(":")[2])).strip() for stop in stops]


def test_another_handle_gets_one_unlocked_stop_between_two_statements():
    dry_run = record_race(TwoStatements, put(), put(ref="b"))
    [stop] = dry_run.list_distinct_stops(shares_memory=False)
    state = dry_run.stateless_trace.states[stop]
    assert (state.io_count, state.locks) == (1, 0)
    assert len(dry_run.list_stops()) > 10


def test_one_handle_is_paused_between_two_nested_locks():
    dry_run = record_race(NestedLocks, put(), put(ref="b"))
    assert dry_run.stateless_trace
    assert "self.lock.acquire()" in list_distinct_lines(dry_run, shares_memory=True)


@pytest.mark.parametrize(
    ("factory", "is_stateless"), [(SqliteTexts, True), (CachesAMissAfterAPut, False)]
)
def test_a_call_that_leaves_a_change_in_memory_is_not_reduced(factory, is_stateless):
    assert bool(record_race(factory, get(), get("b")).stateless_trace) == is_stateless
