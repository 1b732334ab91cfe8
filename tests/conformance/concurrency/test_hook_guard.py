"""Exceptions and time in the kit's hooks are never attributed to the store."""

import os
import signal
import subprocess
import sys
import time
import types

import pytest

from pytest_sema import Target, check_runtime, check_store
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.checks import machine_executor, tears
from pytest_sema.conformance.checks.generation import explore_machine
from pytest_sema.conformance.concurrency import effects, escape_analysis, tracer, workers
from pytest_sema.conformance.config.own_code import OwnCode
from pytest_sema.conformance.errors import InternalError
from pytest_sema.conformance.execution import scheduler
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import ExecutionOptions
from pytest_sema.conformance.handles import local, remote
from pytest_sema.conformance.handles.process_pool import ProcessPool
from pytest_sema.conformance.history import PreemptionPoint
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.program import Case, Step
from pytest_sema.reference.retain import SubagentRetainLedger
from tests.subjects.correct import unusual
from tests.support.paths import ROOT

KIND = "tool_results"
PUT = Step("put", {"ref": "a", "text": "b"})


def run_quick_check(factory, *only):
    return check_store(factory, KIND, only=only, profile="quick", seed=0)


def make_tracer(on_stop):
    """It calls `on_stop` at every point."""
    return tracer.CallTracer(OwnCode(()), None, on_stop, record=True, find_private_points=True)


def raise_injected_bug(*args, **kwargs):
    raise LookupError("injected bug")


@pytest.mark.parametrize(
    ("factory", "owner", "name", "marker"),
    [
        (unusual.SwallowsErrors, tracer.CallTracer, "visit_point", "sema_race"),
        (unusual.SwallowsErrors, escape_analysis.EscapeAnalysis, "enter", "sema_race"),
        (unusual.SwallowsErrors, effects.EffectDetector, "record_builtin_call", "sema_race"),
        (unusual.SwallowsErrors, scheduler.Scheduler, "_on_stop", "sema_race"),
        (unusual.SwallowsErrors, local, "_is_awaitable", "sema_sequence"),
        (unusual.AsyncTexts, tracer.TracedCoroutine, "_find_store_frame", "sema_race"),
        (unusual.AsyncTexts, scheduler.Scheduler, "_on_stop", "sema_race"),
        (unusual.AsyncTexts, workers._TracingEventLoop, "_track_spawned", "sema_race"),
        (unusual.AsyncTexts, workers._TracingEventLoop, "_get_idle_worker", "sema_sequence"),
        (unusual.SqliteTexts, remote, "_parse_points", "sema_crash"),
    ],
)
def test_an_exception_in_a_hook_is_an_internal_error(factory, owner, name, marker, monkeypatch):
    monkeypatch.setattr(owner, name, raise_injected_bug)
    with pytest.raises(InternalError, match="injected bug") as caught:
        run_quick_check(factory, marker)
    assert isinstance(caught.value.__cause__, LookupError)


@pytest.mark.parametrize("hook", ["tracer.CallTracer.visit_point", "local._is_awaitable"])
def test_an_exception_in_a_child_process_hook_is_an_internal_error(hook, tmp_path):
    (tmp_path / "breaks_the_child.py").write_text(
        "import os\n"
        "from pytest_sema.conformance.concurrency import tracer\n"
        "from pytest_sema.conformance.handles import local\n"
        "from tests.subjects.correct.unusual import SqliteTexts\n"
        f"if os.getpid() != {os.getpid()}:\n"
        f"    {hook} = lambda *args: 1 / 0\n"
    )
    with pytest.raises(InternalError, match=r"(?s)child process.*ZeroDivisionError"):
        run_quick_check(f"{tmp_path}/breaks_the_child.py:SqliteTexts", "sema_crash")


def test_an_exception_in_a_machine_is_an_internal_error(monkeypatch):
    class Port(SubagentRetainLedger):
        pass

    monkeypatch.setattr(RuntimePart, "expect", lambda *args: [].pop())
    with pytest.raises(InternalError) as caught:
        check_runtime(components={"retain_ledger": Port}, only=["retain-ledger"], profile="quick")
    assert isinstance(caught.value.__cause__, IndexError)


def test_a_stores_infinite_recursion_under_a_tracer_is_its_own_error():
    class Recurses(unusual.Texts):
        def put(self, ref, text):
            return self.put(ref, text) if ref == "recurse" else super().put(ref, text)

    with (
        CaseExecutor(load_store(Target(Recurses, KIND))) as executor,
        executor.start_execution(Case()) as execution,
    ):
        call = execution.trace_step(Step("put", {"ref": "recurse", "text": ""}))
    assert call.raised.summary.startswith("RecursionError")


def test_time_in_a_hook_is_not_a_hang():
    delays = [1.5]
    with (
        CaseExecutor(load_store(Target(unusual.Texts, KIND))) as executor,
        executor.start_execution(Case(), ExecutionOptions(timeout=0.7)) as execution,
    ):
        execution.run_step(PUT, make_tracer(lambda point: delays and time.sleep(delays.pop())))
    assert not delays
    assert execution.counterexample is None


def test_a_hang_under_a_tracer_is_still_found():
    class Sleeps(unusual.Texts):
        def put(self, ref, text):
            while ref == "sleep":
                time.sleep(0.01)
            super().put(ref, text)

    with (
        CaseExecutor(load_store(Target(Sleeps, KIND))) as executor,
        executor.start_execution(Case(), ExecutionOptions(timeout=0.3)) as execution,
    ):
        execution.run_step(Step("put", {"ref": "sleep", "text": ""}), make_tracer(lambda _: None))
    assert execution.counterexample.is_hang


@pytest.mark.parametrize(
    ("factory", "only"),
    [
        (unusual.HoldsUninspectableObjects, ["sema_race"]),
        (unusual.open_facade, ["sema_race"]),
        (unusual.UnlocksInAFinalizer, ["tool_results.put.atomic"]),
        (unusual.open_sqlite_facade, ["tool_results.crash.rows-whole"]),
        (unusual.open_async_facade, ["tool_results.crash.rows-whole"]),
    ],
)
def test_an_unusual_correct_store_passes(factory, only):
    verdict = run_quick_check(factory, *only)
    assert not verdict.failures, str(verdict)
    assert verdict.total.exercised
    assert not [note for note in verdict.total.notes if note.startswith("Cleaning up")]


@pytest.mark.parametrize("starts_thread", [False, True])
def test_a_native_thread_disables_forking(starts_thread, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    (tmp_path / f"native_{starts_thread}.py").write_text(
        "import _thread, os, signal\n"
        "from tests.subjects.correct.unusual import SqliteTexts\n"
        f"if {starts_thread} and os.getpid() != {os.getpid()}:\n"
        "    _thread.start_new_thread(signal.pause, ())\n"
    )
    pool = ProcessPool(
        load_store(Target(f"{tmp_path}/native_{starts_thread}.py:SqliteTexts", KIND))
    )
    try:
        channel = pool.connect_killable()
        assert pool._fork_server.channel.hello["canFork"] is not starts_thread
        channel.send_signal(signal.SIGKILL)
        channel.reader.join()
        channel.close()
    finally:
        pool.close()


@pytest.mark.parametrize("dense_bytes", [0, 2**20], ids=["sparse", "dense"])
def test_a_write_inside_a_large_file_is_torn(dense_bytes, tmp_path):
    finder = tears.TearFinder()
    execution = types.SimpleNamespace(instance=types.SimpleNamespace(path=tmp_path))
    with open(tmp_path / "arena", "wb", buffering=0) as file:
        file.write(b"x" * dense_bytes)
        file.truncate(2**36)
        finder.scan_files(execution, PreemptionPoint("before", 1, "", 0))
        os.pwrite(file.fileno(), b"y" * 100, 500_000)
        finder.scan_files(execution, PreemptionPoint("after", 1, "", 0))
        finder.scan_files(execution, PreemptionPoint("last", 1, "", 0))
    assert {entry.at for entry in finder.schedule_entries} == {"before"}
    assert {500_000, 500_050} <= {entry.size for entry in finder.schedule_entries}


INTERRUPTED_CHECKS = """
import os, signal, time
from pytest_sema import check_runtime, check_store
from pytest_sema.reference.retain import SubagentRetainLedger
from tests.subjects.correct.unusual import Texts

def interrupt_once(pending=[True]):
    if pending and pending.pop():
        print("interrupting", flush=True)
        {statement}
        time.sleep(0.2)

class Store(Texts):
    def put(self, ref, text):
        interrupt_once()
        super().put(ref, text)

class Ledger(SubagentRetainLedger):
    def __init__(self, *args, **kwargs):
        interrupt_once()
        super().__init__(*args, **kwargs)

settings = dict(timeout=1.5, profile="quick")
def test_store():
    assert not check_store(Store, "tool_results", only=["sema_sequence"], **settings).failures

def test_component():
    components = dict(retain_ledger=Ledger)
    assert not check_runtime(None, components, only=["retain-ledger"], **settings).failures
"""


@pytest.mark.parametrize(
    ("test", "statement", "command", "expected_status"),
    [
        ("test_store", "os.kill(os.getpid(), signal.SIGSTOP)", "", 0),
        ("test_store", "breakpoint()", "continue\n", 0),
        ("test_store", "breakpoint()", "quit\ny\n", pytest.ExitCode.INTERRUPTED),
        ("test_component", "breakpoint()", "continue\n", 0),
    ],
)
def test_suspended_time_is_not_a_hang(test, statement, command, expected_status, tmp_path):
    (tmp_path / "test_it.py").write_text(INTERRUPTED_CHECKS.format(statement=statement))
    environment = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "-sq", f"test_it.py::{test}"],
        cwd=tmp_path,
        env=os.environ | environment | {"PYTHONBREAKPOINT": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert any("interrupting" in line for line in process.stdout)
        time.sleep(0 if expected_status else 3.5)
        process.send_signal(signal.SIGCONT)
        output, _ = process.communicate(command, timeout=120)
    assert process.returncode == expected_status, output


def test_time_in_hypothesis_is_not_a_components_hang(monkeypatch):
    # The function's globals make its frame Hypothesis's own.
    namespace = {"__name__": "hypothesis.slow", "time": time, "explore": explore_machine}
    exec("def explore_slowly(*args):\n    time.sleep(2)\n    explore(*args)", namespace)
    monkeypatch.setattr(machine_executor, "explore_machine", namespace["explore_slowly"])
    components = {"retain_ledger": type("Ledger", (SubagentRetainLedger,), {})}
    verdict = check_runtime(None, components, only=["retain-ledger"], timeout=0.5, profile="quick")
    assert not verdict.failures
