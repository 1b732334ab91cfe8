"""Each durable backend's own encoding. The conformance checks cover the remaining behaviour."""

import pytest

from pytest_sema.reference import STALE_RUNNING_ERROR, StoreError, create_workflow_run
from tests.reference.records import (
    EDGE_CASE_TEXT,
    make_agent,
    make_checkpoint,
    make_claim,
    make_entry,
    run_concurrently,
)

SQL = ["Sqlite", "Postgres"]
DURABLE = ["File", *SQL]


@pytest.mark.parametrize("backend", DURABLE)
def test_a_journal_is_read_back_by_another_handle(open_store, backend):
    first = open_store(backend, "WorkflowJournal", max_result_bytes=4096)
    for appended in (
        make_entry("10:a", EDGE_CASE_TEXT),
        make_entry("2:a"),
        make_entry("2:b"),
        make_entry("2:c", "é" * 2100),
    ):
        first.append("r", "s", appended)
    assert first.resume_claim(**make_claim("A")) == {"granted": True}

    second = open_store(backend, "WorkflowJournal")
    assert second.load("r", "s") == [make_entry("2:b"), make_entry("10:a", EDGE_CASE_TEXT)]
    assert second.load("R", "s") == second.load("r", "s ") == []
    second.release_resume_claim(**make_claim("B"))
    assert second.resume_claim(**make_claim("B")) == {"granted": False, "holder": "A"}
    second.release_resume_claim(**make_claim("A"))
    assert second.resume_claim(**make_claim("B")) == {"granted": True}


@pytest.mark.parametrize("backend", ["InMemory", "File", "Sqlite"])
def test_claim_expires_exactly_at_its_ttl(open_store, backend):
    times = iter([0, 1999, 2000])
    store = open_store(backend, "WorkflowJournal", clock=times.__next__, claim_ttl_ms=2000)
    assert [store.resume_claim(**make_claim(holder))["granted"] for holder in "ABB"] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("backend", DURABLE)
def test_runs_are_read_back_by_another_handle(open_store, backend):
    first, second = open_store(backend, "WorkflowRun"), open_store(backend, "WorkflowRun")
    run = create_workflow_run(
        id="r", scope="s", originatingSessionId=EDGE_CASE_TEXT, name=EDGE_CASE_TEXT
    )
    first.put("r", run)
    first.put("R", create_workflow_run(id="R", scope="s", status="running", createdAt=2**40))
    with pytest.raises(StoreError, match="already exists"):
        second.put("r", run)
    assert [second.update("r", "s", run, expect_rev=0) for _ in range(2)] == [True, False]
    assert first.get("r") == run | {"rev": 1}
    assert [row["name"] for row in first.list_by_scope("s", session=EDGE_CASE_TEXT)] == [
        EDGE_CASE_TEXT
    ]
    assert first.list_by_scope("s", session="null") == first.list_by_scope("s", limit=0) == []
    assert second.reap("s", 0, keep=0) == 1
    assert [row["id"] for row in first.list_by_scope("s")] == ["R"]


@pytest.mark.parametrize("backend", ["InMemory", *SQL])
def test_a_checkpoint_is_decided_once(open_store, backend):
    store = open_store(backend, "Checkpoint")
    for token in "abc":
        store.put(token, make_checkpoint(token, sessionId=EDGE_CASE_TEXT))
    with pytest.raises(StoreError, match="already exists"):
        store.put("a", make_checkpoint("a", scope="other"))
    assert [store.resolve("a", "s", {}), store.expire("a", "s")] == [True, False]
    assert [store.expire("b", "s"), store.resolve("b", "s", {})] == [True, False]
    assert not store.expire("c", "other")
    assert store.get("a") == make_checkpoint(
        "a", sessionId=EDGE_CASE_TEXT, status="resolved", decision={}
    )
    assert store.list_by_scope("s") == [{"token": "c", "sessionId": EDGE_CASE_TEXT, "createdAt": 1}]


@pytest.mark.parametrize("backend", ["InMemory", *SQL])
def test_agent_reap_deletes_terminal_rows_then_fails_stale_ones(open_store, backend):
    store = open_store(backend, "BackgroundAgent")
    for status in "killed", "parked", "running":
        store.put(make_agent(status, status, result=EDGE_CASE_TEXT))
    with pytest.raises(StoreError, match="already exists"):
        store.put(make_agent("parked", "running"))
    assert store.reap("s", 100, keep=0, stale_running_max_age_ms=0) == 1
    assert store.update("parked", "s", make_agent("parked", "running"), expect_rev=0)
    assert [store.delete_if("parked", "s", expect_rev=rev) for rev in (0, 1)] == [False, True]
    failure_fields = {
        "stoppedBy": "system",
        "error": STALE_RUNNING_ERROR,
        "endedAt": 100,
        "updatedAt": 100,
    }
    assert store.list_by_scope("s") == [
        make_agent("running", "failed", result=EDGE_CASE_TEXT, rev=1, **failure_fields)
    ]


@pytest.mark.parametrize("backend", ["InMemory", *SQL])
@pytest.mark.parametrize("text", ["", EDGE_CASE_TEXT], ids=["empty", "awkward"])
def test_a_tool_result_is_written_once(open_store, backend, text):
    store = open_store(backend, "ToolResult")
    store.put("ref", text)
    store.put("ref", "later")
    assert [store.get("ref"), store.get("REF")] == [text, None]


@pytest.mark.parametrize("backend", DURABLE)
def test_handles_opened_concurrently_share_empty_storage(request, open_store, backend):
    if backend == "Postgres":
        request.getfixturevalue("postgres_dsn")  # Started here, not by four threads at once.

    def open_and_claim(holder):
        return open_store(backend, "WorkflowJournal").resume_claim(**make_claim(holder))["granted"]

    assert sum(run_concurrently(open_and_claim, "ABCD")) == 1


@pytest.mark.parametrize("backend", SQL)
def test_rejected_reap_changes_nothing_and_holds_no_lock(open_store, backend):
    first, second = open_store(backend, "BackgroundAgent"), open_store(backend, "BackgroundAgent")
    first.put(make_agent("a", "killed"))
    with pytest.raises(ValueError, match="stale_running_max_age_ms must be 0 or more"):
        first.reap("s", 100, keep=0, stale_running_max_age_ms=-1)
    assert second.delete_if("a", "s", expect_rev=0)
