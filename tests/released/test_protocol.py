"""Child programs that speak protocol version 1 still work."""

import json
import shlex
import sys

import pytest

from pytest_sema import check_store, sandbox
from tests.released.project import (
    DATA_DIRECTORY,
    SUBJECTS_DIRECTORY,
    copy_program,
    load_json,
    run_with_report,
)

STORE_CALLS = load_json("store_calls.json")


def make_exec_target(*arguments):
    return f"exec:{shlex.join([sys.executable, *arguments])}"


@pytest.mark.parametrize("kind", STORE_CALLS)
def test_call_requests_match_the_released_transcript(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    child_path = SUBJECTS_DIRECTORY / "protocol_child.py"
    released = STORE_CALLS[kind]
    with sandbox(make_exec_target(str(child_path), released["interface"]), kind) as box:
        store = box.open()
        for method, args, kwargs in released["writes"] + released["calls"]:
            getattr(store, method)(*args, **kwargs)
    requests = map(json.loads, (tmp_path / "requests.jsonl").read_text().splitlines())
    calls = [[request["method"], request["args"]] for request in requests if "method" in request]
    assert calls[-len(released["requests"]) :] == released["requests"]


def test_child_without_features_passes(tmp_path):
    child_path = tmp_path / "child.py"
    copy_program("exec_journal", child_path)
    clause_ids = ["journal.claim.exclusive", "journal.claim.lasts"]
    verdict = check_store(make_exec_target(str(child_path)), "journal", only=clause_ids)
    assert verdict.passed
    assert [verdict.clauses[clause_id].status for clause_id in clause_ids] == ["held", "held"]


def test_watch_point_fields_keep_their_order(project):
    """The replay stops at `[at, nth]`, and the report quotes the source line from `file`."""
    path = DATA_DIRECTORY / "replays" / "protocol_race.json"
    store_option = f"--sema-store=tool_results={make_exec_target('protocol_child.py', 'racy')}"
    _, report = run_with_report(project, store_option, f"--sema-replay={path}")
    [counterexample] = report["stores"][0]["counterexamples"]
    assert counterexample["clause"] == load_json(path)["clause"]
    pauses = [moment["text"] for moment in counterexample["race"] if moment["what"] == "pause"]
    assert "protocol_child.py:" in pauses[0]
    assert "texts[args[0]] = args[1]" in pauses[0]
