"""The slow parts of later checks start early, change no verdict, and end with the run."""

import os
import threading
import time
from collections import Counter, defaultdict

import pytest

from pytest_sema import check_store, reference
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.checks.lookahead import run_with_lookahead
from pytest_sema.conformance.checks.planning import plan_checks
from pytest_sema.conformance.checks.waiting_batches import WaitingBatches
from pytest_sema.conformance.config.store_config import DEFAULT_ARGUMENTS
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.execution.background import get_background_jobs
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import REUSING
from pytest_sema.conformance.execution.plans import Batch, run_batch, start_batches
from pytest_sema.conformance.handles import process_pool
from pytest_sema.conformance.handles.process import Process
from pytest_sema.conformance.program import Case, advance
from tests.subjects.correct.unusual import SqliteTexts

EXPIRES = "journal.claim.expires"
PROCESS_CHECKS = [
    f"tool_results.{name}"
    for name in ("process.visible", "crash.rows-whole", "crash.later-calls-work", "fault.read")
]


def make_real_time_journal(events, *, lifetime_factor=1, drops_entries=False):
    """`events` collects each open and close, and whether that handle has a short lifetime."""

    class RealTimeJournal(reference.InMemoryWorkflowJournalStore):
        def __init__(self, claim_ttl_ms):
            super().__init__(lambda: int(time.time() * 1000 / lifetime_factor), claim_ttl_ms)
            self.is_waiting = claim_ttl_ms != DEFAULT_ARGUMENTS["claim_ttl_ms"]
            events.append(("open", self.is_waiting))

        def append(self, run_id, scope, entry):
            if not (drops_entries and len(self.load(run_id, scope)) > 1):
                super().append(run_id, scope, entry)

        def close(self):
            events.append(("close", self.is_waiting))

    return RealTimeJournal


def list_checks(subject, *names):
    checks = plan_checks(subject.contract, subject.settings.profile)
    return [check for check in checks if check.name in names]


def count_kit_threads():
    for thread in (threads := [t for t in threading.enumerate() if t.name == "sema-worker"]):
        thread.join(0.1)
    return sum(thread.is_alive() for thread in threads)


def test_claims_age_during_an_earlier_check_and_a_late_expiry_is_still_found():
    store = make_real_time_journal(events := [], lifetime_factor=2)
    subject = load_store(Target(store, "journal"), profile="quick")
    checks = list_checks(subject, "sequence", EXPIRES)
    assert not run_with_lookahead(subject, checks).failures
    assert get_background_jobs(subject).thread_count == 1
    get_background_jobs(subject).join_jobs()
    with CaseExecutor(subject) as executor:
        [batch] = subject.state.get_cache(WaitingBatches).by_name["timelines"]
        executions = list(run_batch(executor, batch))
    assert EXPIRES in {e.counterexample.violation.clause for e in executions if e.counterexample}
    subject.close()
    assert events.count(("open", True)) == events.count(("close", True)) > 0


@pytest.mark.parametrize(
    ("names", "settings", "is_self_contained"),
    [
        pytest.param(["sequence"], {}, False, id="deselected"),
        pytest.param(["sequence", EXPIRES], {"concurrency": 1}, False, id="concurrency-1"),
        pytest.param(["sequence", EXPIRES], {"restart": "true"}, False, id="restart"),
        pytest.param(["sequence", EXPIRES], {}, True, id="self-contained"),
        pytest.param(["journal.volume.resources-bounded", EXPIRES], {}, False, id="resources"),
    ],
)
def test_no_wait_starts_early(names, settings, is_self_contained):
    store = make_real_time_journal(events := [])
    subject = load_store(Target(store, "journal"), profile="quick", **settings)
    run_with_lookahead(subject, list_checks(subject, *names), is_self_contained=is_self_contained)
    assert get_background_jobs(subject).thread_count == 0
    assert ("open", True) not in events


def test_first_failure_stops_the_background_cases():
    thread_count = count_kit_threads()
    store = make_real_time_journal(events := [], drops_entries=True)
    verdict = check_store(store, "journal", only=["sequence", EXPIRES], fail_fast=True, seed=0)
    assert verdict.failures
    assert verdict.clauses[EXPIRES].status != "violated"
    assert events.count(("open", True)) == events.count(("close", True)) > 0
    assert count_kit_threads() <= thread_count


@pytest.mark.parametrize(("max_delay_s", "run_count"), [(60, 1), (-1, 2)], ids=["punctual", "late"])
def test_case_that_is_late_in_the_background_runs_again(max_delay_s, run_count):
    subject = load_store(Target(make_real_time_journal(events := []), "journal"))
    claim = subject.contract.claims.make_step("a", "h")
    case = Case([claim, advance(10), claim], settings={"claim_ttl_ms": 60_000})
    batch = Batch([case], max_delay_s=max_delay_s)
    start_batches(subject, [batch])
    with CaseExecutor(subject) as executor:
        [execution] = run_batch(executor, batch)
    assert not execution.has_stopped
    assert events.count(("open", True)) == run_count


@pytest.fixture
def started_processes(monkeypatch):
    processes = []

    def start_process(*args, **kwargs):
        processes.append(Process(*args, **kwargs))
        return processes[-1]

    monkeypatch.setattr(process_pool, "Process", start_process)
    return processes


def is_running(process):
    try:
        os.kill(process.pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_checks_share_their_child_processes_until_the_run_ends(started_processes):
    settings = {"only": PROCESS_CHECKS, "profile": "quick", "concurrency": 1}
    assert check_store(SqliteTexts, "tool_results", **settings).passed
    assert len(started_processes) == 3  # two peers and the fork server
    assert not any(map(is_running, started_processes))


def test_child_process_is_replaced_when_the_environment_changes(started_processes, monkeypatch):
    subject = load_store(Target(SqliteTexts, "tool_results"), profile="quick")
    checks = list_checks(subject, "tool_results.process.visible")
    try:
        run_with_lookahead(subject, checks)
        monkeypatch.setenv("DATABASE_URL", "another")
        run_with_lookahead(subject, checks)
        assert list(map(is_running, started_processes)) == [False, False, True, True]
    finally:
        subject.close()


def test_cases_share_instances_alike_on_a_fast_and_a_slow_store():
    call_counts = []
    for latency_s in (0, 0.01):
        call_counts.append(counts := Counter())

        class Texts(SqliteTexts):
            def __init__(self, path, latency_s=latency_s, counts=counts):
                time.sleep(latency_s)
                counts["open"] += 1
                super().__init__(path)

        subject = load_store(Target(Texts, "tool_results"))
        counts.clear()
        with CaseExecutor(subject) as executor:
            for _ in range(24):
                executor.run(Case(subject.contract.tour), REUSING)
    assert call_counts == [{"open": 3}, {"open": 3}]


@pytest.mark.parametrize(
    ("core_count", "concurrency", "expected"), [(2, None, 2), (2, 8, 2), (2, 1, 1), (1, None, 1)]
)
def test_fast_server_store_runs_two_sequential_cases_at_once(
    core_count, concurrency, expected, monkeypatch
):
    monkeypatch.setattr(os, "process_cpu_count", lambda: core_count)
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    stores = defaultdict(reference.InMemoryToolResultStore)
    target = Target(lambda namespace: stores[namespace], "tool_results")
    subject = load_store(target, concurrency=concurrency)
    subject.update_capabilities(is_slow=False)
    with CaseExecutor(subject) as executor:
        executions = list(run_batch(executor, Batch([Case(subject.contract.tour)] * 4, REUSING)))
    assert not any(execution.has_stopped for execution in executions)
    assert len({execution.instance for execution in executions}) == expected
