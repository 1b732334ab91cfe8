import json
import pickle

import pytest

from pytest_sema.reference import (
    JOURNAL_OVERSIZE_ERROR_CODE,
    MAX_JOURNAL_RESULT_BYTES,
    InMemoryWorkflowJournalStore,
    InMemoryWorkflowRunStore,
    WorkflowRunStoreError,
    call_key_ordinal,
    compact_json,
    create_workflow_run,
    is_terminal_workflow_status,
    journal_oversize_tombstone,
    next_workflow_run_on_update,
    oversize_journal_result,
    query_workflow_runs,
    summarize_workflow_run,
)
from pytest_sema.reference.retention import select_expired_rows
from tests.reference.records import EDGE_CASE_TEXT, make_entry


@pytest.mark.parametrize(
    ("key", "ordinal"), [("0:a", 0), ("10:2", 10), ("007:a", 7), ("a:1", 0), ("", 0), ("٣:a", 0)]
)
def test_call_key_ordinal(key, ordinal):
    assert call_key_ordinal(key) == ordinal


def test_compact_json_is_valid_utf8_without_nul():
    assert compact_json({"a": ["é\x00\ud83d", 1]}) == '{"a":["é\\u0000\\ud83d",1]}'
    assert json.loads(compact_json(EDGE_CASE_TEXT).encode()) == EDGE_CASE_TEXT


def test_compact_json_refuses_what_json_cannot_hold():
    with pytest.raises(ValueError, match="not JSON compliant"):
        compact_json(float("nan"))


def test_oversize_counts_bytes_and_allows_the_cap_itself():
    at_cap = "é" * (MAX_JOURNAL_RESULT_BYTES // 2)
    assert not oversize_journal_result(at_cap)
    assert oversize_journal_result(at_cap + "a")
    assert [oversize_journal_result("\ud83d", cap) for cap in (5, 6)] == [True, False]


def test_tombstone_keeps_the_stats_and_drops_the_payload():
    result = make_entry("0:a")["result"] | {"structuredOutput": [1], "stats": {"costMicroUsd": 5}}
    tombstone = journal_oversize_tombstone(result, 123)
    assert "123 bytes" in tombstone.pop("errorMessage")
    assert tombstone == {
        "taskId": "t",
        "sessionId": "s",
        "status": "failed",
        "errorCode": JOURNAL_OVERSIZE_ERROR_CODE,
        "stats": {"costMicroUsd": 5},
    }
    assert tombstone["stats"] is not result["stats"]


@pytest.mark.parametrize("limit", [{"claim_ttl_ms": 0}, {"max_result_bytes": "4096"}])
def test_journal_rejects_an_invalid_limit(limit):
    with pytest.raises(ValueError, match=f"{next(iter(limit))} must be a positive integer"):
        InMemoryWorkflowJournalStore(**limit)


def test_summary_keeps_zero_and_empty_but_omits_what_is_absent():
    run = create_workflow_run(
        endedAt=0,
        name="",
        description=None,
        agentFailures=0,
        phases=[{"title": "first"}, {"title": "last"}],
        agents=[{}],
        stats={"tokens": 2, "nested": {"tokens": 3}},
        undeclared=True,
    )
    assert summarize_workflow_run(run) == {
        "id": "run-1",
        "scope": "scope-1",
        "name": "",
        "status": "completed",
        "currentPhase": "last",
        "phaseCount": 2,
        "agentCount": 1,
        "tokens": 5,
        "startedAt": 1000,
        "endedAt": 0,
        "createdAt": 1000,
    }


def test_a_running_fixture_has_not_ended():
    run = create_workflow_run(status="running")
    assert "endedAt" not in run
    assert not is_terminal_workflow_status(run["status"])


@pytest.mark.parametrize(
    ("current", "expect_rev", "next_rev"),
    [
        ({"scope": "s"}, None, 1),
        ({"scope": "s", "rev": None}, 0, 1),
        ({"scope": "s", "rev": 4}, 4, 5),
        ({"scope": "s", "rev": 4}, 0, None),
        ({"scope": "other"}, None, None),
        (None, None, None),
    ],
)
def test_next_run_on_update(current, expect_rev, next_rev):
    run = create_workflow_run(id="r", scope="s", rev=99)
    updated = next_workflow_run_on_update(current, "r", "s", run, expect_rev=expect_rev)
    assert updated == (None if next_rev is None else run | {"rev": next_rev})


def test_query_filters_then_sorts_then_limits():
    runs = [
        create_workflow_run(id="old", createdAt=999, originatingSessionId=""),
        create_workflow_run(id="new", createdAt=1000, status="failed"),
        create_workflow_run(id="foreign", scope="other", createdAt=2000),
    ]

    def ids(**options):
        return [summary["id"] for summary in query_workflow_runs(runs, "scope-1", **options)]

    assert ids() == ["new", "old"]
    assert ids(limit=0) == []
    assert ids(limit=1, session="") == ids(limit=1, status="completed") == ["old"]
    with pytest.raises(ValueError, match="limit must be 0 or more, not -1"):
        ids(limit=-1)


@pytest.mark.parametrize(
    ("bounds", "expected_ids"),
    [
        ({}, ""),
        ({"keep": 0}, "abc"),
        ({"max_age_ms": 90}, "a"),
        ({"max_age_ms": 79}, "ab"),
        ({"max_age_ms": 80}, "a"),
        ({"max_age_ms": 90, "keep": 2}, "ac"),
    ],
)
def test_retention(bounds, expected_ids):
    rows = [
        {"id": "c", "createdAt": 10, "endedAt": 100},
        {"id": "a", "createdAt": 30, "endedAt": 0},
        {"id": "b", "createdAt": 20, "endedAt": None},
    ]
    assert "".join(row["id"] for row in select_expired_rows(rows, 100, **bounds)) == expected_ids


def test_a_store_error_crosses_processes_with_its_code():
    store = InMemoryWorkflowRunStore()
    store.put("r", create_workflow_run(id="r"))
    with pytest.raises(WorkflowRunStoreError) as raised:
        store.put("r", create_workflow_run(id="r"))
    copy = pickle.loads(pickle.dumps(raised.value))
    assert copy.code == "workflow_run.already_exists"
    assert str(copy) == "workflow run 'r' already exists"
    assert store.size == 1
