import contextlib
import os
import subprocess
import sys

import pytest

from pytest_sema.reports.plan_progress import PlanTracker


def test_a_passing_run_prints_counts_in_place_of_the_clause_table(run):
    result = run("--sema-store=stores:Journal", "-k", "holder-regranted")
    assert result.ret == 0, result.text
    summary = result.text.partition("(journal), seed")[2]
    assert "holder-regranted" not in summary
    assert len(summary.splitlines()) < 20
    result.stdout.fnmatch_lines(["not verified * not run"])
    result.stdout.fnmatch_lines(["not verified * clauses (see -v)", "  reason: *"])


def test_remaining_time_is_scaled_by_the_observed_ratio():
    tracker = PlanTracker(estimates={"a": 50, "b": 50}, start_times={"a": 0})
    assert tracker.estimate_progress(0) == (0, 100)
    assert tracker.estimate_progress(25) == (0.25, 75)
    tracker.finish_check("a", 180)
    assert tracker.format_status(180) == "sema: 50% of the plan, 1 of 2 checks, about 02:30 left"


def test_checks_of_a_store_that_is_not_yet_probed_count_as_the_mean():
    tracker = PlanTracker(estimates={"a": 50, "b": 0}, durations={"a": 50})
    assert tracker.estimate_progress(50) == (0.5, 50)


def test_a_check_that_overruns_its_estimate_increases_the_remaining_time():
    tracker = PlanTracker(estimates={"a": 50, "b": 50}, start_times={"a": 0})
    (fraction, earlier), (_, later) = map(tracker.estimate_progress, (100, 200))
    assert fraction < 0.5
    assert later > earlier > 50


@pytest.mark.parametrize("workers", [[], ["-n1"]], ids=["one process", "xdist"])
def test_a_long_run_is_announced_once_and_prints_plain_progress(run, project, workers):
    project.makeconftest(
        """
        from pytest_sema import measurements
        from pytest_sema.reports import plan_progress

        measurements.estimate_check_seconds = lambda subject, name: 6000
        plan_progress._PRINT_INTERVAL_S = 0
        """
    )
    result = run("--sema-store=stores:Journal", "-k", "release.f", *workers, plugins=["xdist"])
    assert result.ret == 0, result.text
    assert result.text.count("To shorten it, use a --sema-concurrency above") == 1
    result.stdout.fnmatch_lines(["sema: *% of the plan, 1 of * checks, about * left"])
    assert "\x1b" not in result.text


def test_a_terminal_gets_a_status_line_that_is_erased(project):
    controller, terminal = os.openpty()
    command = [sys.executable, "-mpytest", "--sema-store=stores:Journal", "-kholder-regranted"]
    environment = os.environ | {"TERM": "xterm"}
    output = b""
    with subprocess.Popen(command, stdout=terminal, env=environment) as process:
        os.close(terminal)
        with contextlib.suppress(OSError), open(controller, "rb", buffering=0) as stream:
            while chunk := stream.read(4096):
                output += chunk
    assert process.returncode == 0
    _, status, remainder = output.decode().rpartition("% of the plan, 0 of 1 checks")
    assert status
    assert "\x1bE\x1b[K" in remainder.partition("(journal)")[0]
