import subprocess
import sys

from tests.support.paths import ROOT

EXAMPLES = ROOT / "docs" / "examples"


def run_example(name):
    command = [sys.executable, "-W", "error", EXAMPLES / name]
    process = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.splitlines()


def test_killed_workflow_repeats_only_the_interrupted_agent():
    lines = run_example("resume_workflow.py")
    assert lines[lines.index("killed") + 1 :] == [
        "running: draft from 2 findings",
        "running: polish <draft from 2 findings>",
        "completed: 2 replayed, 2 run",
        "replay stopped at agent 2: the journal has no result for it",
        "<polish <draft from 2 findings>>",
    ]


def test_a_repair_loop_keeps_its_accounts_across_a_suspension():
    assert run_example("repair_across_suspension.py") == [
        "suspended, gave_up: attempts 1, spent 105, active 1000 ms",
        "May I change the schema?",
        "completed, candidate_only: attempts 2, spent 310, active 3000 ms",
    ]
