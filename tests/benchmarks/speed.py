"""How fast the kit is, as ratios from one run.

    python -m tests.benchmarks.speed [calls] [shrinking] [share] [workers] [start-up]

With no names it measures them all. Run it on an idle machine.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from pytest_sema import Target, reference
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.checks.planning import plan_checks
from pytest_sema.conformance.fuzzing.fuzzer import fuzz_store
from pytest_sema.conformance.handles.local import LocalHandle
from pytest_sema.conformance.program import CLOSE
from pytest_sema.conformance.results.recorder import StoreRecorder
from tests.benchmarks.conventional import ConventionalSearch
from tests.benchmarks.harness import list_server_targets, run_benchmarks, run_pytest, time_call
from tests.support.catalog import STORE_FAULTS

IN_MEMORY = [reference.InMemoryWorkflowJournalStore, reference.InMemoryWorkflowRunStore]
SECONDS = 4


def run_sequences(subject):
    [check] = [
        check
        for check in plan_checks(subject.contract, subject.settings.profile)
        if check.name == "sequence"
    ]
    return check.run(subject)


def compute_call_rates(subject):
    """Returns the conventional machine's calls a second, and the kit's two rates relative to it."""
    search = ConventionalSearch(subject, SECONDS, 1)
    baseline_rate = search.call_count / search.seconds
    result, seconds = time_call(run_sequences, subject)
    fuzz_call_count = sum(
        progress.result.call_count
        for progress in fuzz_store(subject, ["sema_sequence"], SECONDS, 1, [])
    )
    return (
        baseline_rate,
        result.call_count / seconds / baseline_rate,
        fuzz_call_count / SECONDS / baseline_rate,
    )


def measure_calls(get_fixture):
    """Prints medians of three runs, since Hypothesis initializes during the first."""
    for factory in IN_MEMORY:
        subject = load_store(Target(factory), seed=1)
        rates = [compute_call_rates(subject) for _ in range(3)]
        baseline_rate, sequence_ratio, fuzzing_ratio = map(
            statistics.median, zip(*rates, strict=True)
        )
        print(
            f"{factory.__name__}: conventional {baseline_rate:,.0f} calls/s; "
            f"sema_sequence {sequence_ratio:.1f}x; fuzzing {fuzzing_ratio:.1f}x"
        )


def measure_shrinking(get_fixture):
    """Over the faults from public bug reports that the conventional machine finds in time."""
    ratios, longer_count = [], 0
    for fault in STORE_FAULTS:
        if fault.field_row not in (1, 5, 11, 19, 25, 26) or not fault.name.startswith(
            ("journal.", "runs.")
        ):
            continue
        search = ConventionalSearch(load_store(Target(fault.factory)), 5 * SECONDS, 1)
        verdict, seconds = time_call(fault.run_check, get_fixture, only=["sequence"], seed=1)
        if search.failure_time and verdict.failures:
            step_count = len(verdict.failures[0].case["steps"])
            ratios.append(search.seconds / seconds)
            longer_count += step_count > search.step_count
            print(
                f"{fault.name}: {seconds:.2f} s, {step_count} calls; "
                f"conventional {search.seconds:.1f} s, {search.step_count}"
            )
    print(
        f"found and shrunk {statistics.median(ratios):.0f}x faster; "
        f"longer in {longer_count} of {len(ratios)}"
    )


def measure_share(get_fixture):
    """The store's time is all that is spent building, calling and closing it."""
    store_seconds = [0.0]
    close, record_execution = LocalHandle.close, StoreRecorder.record_execution

    async def time_close(handle, **options):
        start_time = time.perf_counter()
        await close(handle, **options)
        store_seconds[0] += time.perf_counter() - start_time

    def add_call_durations(recorder, execution, planned_for):
        store_seconds[0] += sum(call.duration for call in execution.calls if call.op != CLOSE)
        record_execution(recorder, execution, planned_for)

    for target in list_server_targets(get_fixture):
        subject = load_store(target, seed=1, concurrency=1)
        run_sequences(subject)
        store_seconds[0] = 0.0
        with (
            mock.patch.object(LocalHandle, "close", time_close),
            mock.patch.object(StoreRecorder, "record_execution", add_call_durations),
        ):
            _, seconds = time_call(run_sequences, subject)
        print(f"{Path(target.name).name}: the kit's share is {1 - store_seconds[0] / seconds:.0%}")


def measure_workers(get_fixture):
    def compute_fuzz_rate(*args):
        store = "--sema-store=pytest_sema.reference:InMemoryWorkflowRunStore"
        with tempfile.TemporaryDirectory() as directory:
            output, _ = run_pytest(directory, store, "--sema-fuzz=15s", *args)
        return int(re.findall(r"([\d,]+) calls/s", output)[-1].replace(",", ""))

    print(f"fuzzing with -n 2: {compute_fuzz_rate('-n2') / compute_fuzz_rate():.2f}x one worker")


def measure_start_up(get_fixture):
    code = "import pytest, time; now = time.perf_counter; start_time = now()\n"
    code += "import pytest_sema.plugin; print(now() - start_time)"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7)]
    print(f"loading the plugin, with no store named: {statistics.median(times) * 1000:.1f} ms")


if __name__ == "__main__":
    run_benchmarks(
        __doc__, measure_calls, measure_shrinking, measure_share, measure_workers, measure_start_up
    )
