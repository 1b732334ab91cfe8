import json
import re
import shlex
import subprocess
import sys

import pytest

from pytest_sema import check_store, sandbox
from pytest_sema.conformance.config.external_commands import find_external_command
from pytest_sema.conformance.config.naming import to_camel_case, to_options_object
from pytest_sema.conformance.contracts import BUILT_IN
from tests.support.paths import BASELINE_JAVASCRIPT, EXEC_JOURNAL, ROOT, format_python_target

PROTOCOL_DOC = (ROOT / "docs/protocol.md").read_text()


def parse_documented_messages(direction):
    return [
        json.loads(line) for line in re.findall(rf"^{direction} (.*)", PROTOCOL_DOC, re.MULTILINE)
    ]


@pytest.mark.parametrize("child", ["exec", "node"])
def test_the_documented_exchange_replays(child, tmp_path, request):
    command = [sys.executable, EXEC_JOURNAL]
    if child == "node":
        request.getfixturevalue("node")
        command = [*find_external_command(f"{BASELINE_JAVASCRIPT}:Journal", ROOT).command, "0", "1"]
    hello, *replies = parse_documented_messages("<")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert hello.items() <= json.loads(process.stdout.readline()).items()
        for sent, expected in zip(parse_documented_messages(">"), replies, strict=True):
            process.stdin.write(json.dumps(sent).replace("/tmp/data", str(tmp_path)).encode())
            process.stdin.write(b"\n")
            process.stdin.flush()
            assert {"result": None} | json.loads(process.stdout.readline()) == expected


def test_the_kit_sends_the_documented_requests(tmp_path):
    log, documented = tmp_path / "log", parse_documented_messages(">")
    # Each request is logged before it is passed on, since the kit ends the child at once.
    recorder = tmp_path / "recorder.py"
    recorder.write_text(
        "import runpy, sys\n"
        f"log = open({str(log)!r}, 'a', buffering=1)\n"
        "sys.stdin = (line for line in sys.stdin if log.write(line))\n"
        f"runpy.run_path({str(EXEC_JOURNAL)!r}, run_name='__main__')\n"
    )
    with sandbox(format_python_target(recorder), "journal") as box:
        store = box.open()
        store.append(*documented[1]["args"])
        store.load("a", "s")
        for run in "bc":
            store.resume_claim(source_run_id="a", new_run_id=run, scope="s")

    def normalize_request(request):
        varying = {"id": 0, "handle": 0, "now": 0, "arguments": set(request.get("arguments", ()))}
        return request | {name: value for name, value in varying.items() if name in request}

    sent = list(map(json.loads, log.read_text().splitlines()))[-len(documented) :]
    assert list(map(normalize_request, sent)) == list(map(normalize_request, documented))


@pytest.mark.parametrize("contract", BUILT_IN, ids=lambda contract: contract.kind)
def test_the_page_lists_every_method_with_its_options(contract):
    rows = re.search(rf"^\| `{contract.kind}` .*\n(\| \| .*\n)*", PROTOCOL_DOC, re.MULTILINE)[0]
    for name, command in contract.commands.items():
        listed = re.search(rf"`{to_camel_case(name)} \[(.*?)\]`", rows)[1]
        positional, _, options = listed.partition("{")
        keywords = dict.fromkeys(keyword.rstrip("?") for keyword in command.keywords)
        assert len(re.findall(r"\w+", positional)) == len(command.positional)
        assert set(re.findall(r"\w+", options)) == set(to_options_object(keywords))


def test_the_exec_example_holds_and_the_verdict_says_how_it_was_checked():
    clauses = ["load.ascending", "claim.expires", "claim.atomic", "alias.results"]
    only = [*(f"journal.{name}" for name in clauses), "processes", "crashes"]
    verdict = check_store(format_python_target(EXEC_JOURNAL), "journal", only=only, profile="quick")
    assert verdict, str(verdict)
    assert verdict.clauses["journal.claim.expires"].status == "held"
    assert verdict.clauses["journal.alias.results"].status == "not verified"
    notes = "\n".join(verdict.total.notes)
    assert "honour: path, clock, claimTtlMs." in notes
    assert re.search(r"Crashes: \d+ kills at system calls", notes)
    assert re.search(r"Races across processes: \d+ pauses at system calls", notes)


def test_a_program_with_no_pause_points_is_still_caught_in_a_race(tmp_path):
    racy = EXEC_JOURNAL.read_text().replace('self.db.execute("BEGIN IMMEDIATE")', "pass")
    write = 'sql("REPLACE INTO claims'
    (tmp_path / "racy.py").write_text(racy.replace(write, f"time.sleep(0.02); {write}"))
    target = format_python_target(tmp_path / "racy.py")
    verdict = check_store(target, "journal", only=["journal.process.atomic"], seed=0)
    assert [failure.clause for failure in verdict.failures] == ["journal.process.atomic"]
    assert f"// The calls that {shlex.split(target)[0]}" in verdict.failures[0].program[0]
