"""I/O points and injected faults: what a failure shows, and what happens without supervision."""

import contextlib
import errno
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from pytest_sema import Target, UnusableError, check_store
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.config.own_code import OwnCode
from pytest_sema.conformance.execution.outages import open_executor
from pytest_sema.conformance.execution.restarts import lock_server
from pytest_sema.conformance.failures.attribution import attribute_clause
from pytest_sema.conformance.fuzzing.targets import list_fuzz_targets
from pytest_sema.conformance.handles import process, process_pool
from pytest_sema.conformance.handles.child_stacks import find_source_line
from pytest_sema.conformance.results.recorder import StoreRecorder
from pytest_sema.conformance.supervision import connections, notifications, seccomp, supervisor
from tests.conformance.supervision import stores
from tests.subjects.correct import drivers

pytestmark = pytest.mark.skipif(seccomp.ARCHITECTURE is None, reason="it needs seccomp")
DIRECTORY = Path(__file__).parent
SUCCESS = "tool_results.fault.success"


def check_texts(factory, *only, **settings):
    return check_store(factory, "tool_results", only=only, profile="quick", seed=0, **settings)


@pytest.fixture
def no_supervision(monkeypatch):
    for module in (process, process_pool):
        monkeypatch.setattr(module, "can_supervise", lambda command: False)


def test_fault_is_on_the_timeline_and_replays_until_it_is_fixed(run, project):
    shutil.copy(stores.__file__, project.path / "texts.py")
    faulty_store = "--sema-store=tool_results=texts:IgnoresLinkErrors"
    result = run(faulty_store, "-k", SUCCESS)
    assert result.ret == 1
    assert "ENOSPC injected at link" in result.text
    assert "os.link(source, destination)" in result.text
    [path] = project.path.rglob(f"{SUCCESS}-*.json")
    assert run(faulty_store, f"--sema-replay={path}").ret == 1
    assert run("--sema-store=tool_results=texts:LinkedTexts", f"--sema-replay={path}").ret == 0


def test_fuzz_target_injects_several_faults_and_finds_the_bug():
    subject = load_store(Target(stores.IgnoresLinkErrors, "tool_results"))
    rng, max_fault_count, clause_ids = random.Random(0), 0, set()
    with contextlib.closing(subject), open_executor(subject) as executor:
        context = CheckContext(executor, StoreRecorder("fuzz", executor))
        [target] = list_fuzz_targets(context, ["sema_fault"])
        for _ in range(80):
            execution = executor.run(target.decode(rng.randbytes(target.size)))
            max_fault_count = max(max_fault_count, len(execution.pauses))
            if execution.counterexample:
                clause_ids.add(attribute_clause(subject.contract, execution.counterexample))
    assert max_fault_count > 1
    assert clause_ids == {SUCCESS}


def test_correct_store_meets_the_requirement_without_a_restart_command():
    verdict = check_texts(stores.LinkedTexts, "sema_fault", require=["faults"])
    assert verdict.passed, str(verdict)
    assert verdict.clauses[SUCCESS].status == "held"
    assert "--sema-restart" in verdict.clauses["tool_results.fault.restart"].unverified_reason.fix


@pytest.mark.usefixtures("node")
def test_race_inside_native_code_is_paused_at_a_system_call():
    target = f"{DIRECTORY / 'sqlite_texts.mjs'}:ChecksThenReplaces"
    verdict = check_store(target, "tool_results", only=["tool_results.process.atomic"], seed=0)
    [failure] = verdict.failures
    assert any(event.what == "pause" and "texts.db" in event.text for event in failure.race)


@pytest.mark.usefixtures("no_supervision")
def test_faults_are_not_verified_without_supervision():
    verdict = check_texts(stores.IgnoresLinkErrors, SUCCESS, require=["faults"])
    assert not verdict.failures
    assert verdict.clauses[SUCCESS].status == "not verified"
    assert list(verdict.unmet) == ["faults"]


def test_errors_are_still_injected_where_pidfd_getfd_is_forbidden(monkeypatch):
    def forbid(process_id, descriptor):
        raise PermissionError(errno.EPERM, "pidfd_getfd")

    for module in (supervisor, notifications, connections):
        monkeypatch.setattr(module, "copy_descriptor", forbid)
    assert check_texts(stores.IgnoresLinkErrors, SUCCESS).clauses[SUCCESS].status == "violated"
    result = check_texts(drivers.FileResults, SUCCESS).clauses[SUCCESS]
    assert result.status == "not verified"
    assert "pidfd_getfd is not permitted" in result.unverified_reason.reason


@pytest.mark.usefixtures("no_supervision")
def test_crashes_stop_at_lines_without_supervision():
    [failure] = check_texts(stores.WritesInPlace, "tool_results.crash.rows-whole").failures
    assert any("at stores.py:" in event.text for event in failure.race)


def test_failed_restart_command_is_an_error_of_its_own():
    with pytest.raises(UnusableError, match=r"exited with status 3\.\nno such service"):
        check_texts(
            stores.LinkedTexts, "tool_results.fault.restart", restart="echo no such service; exit 3"
        )


def test_restart_waits_for_the_checks_in_flight(tmp_path):
    events = []

    def restart_server():
        with lock_server(str(tmp_path), exclusive=True):
            events.append("restart")

    thread = threading.Thread(target=restart_server)
    with lock_server(str(tmp_path), exclusive=False):
        thread.start()
        thread.join(0.1)
        events.append("check")
    thread.join()
    assert events == ["check", "restart"]


def test_child_is_not_left_blocked_when_the_listener_closes():
    kit_socket, handover = socket.socketpair()
    command = [sys.executable, "-I", seccomp.__file__, str(handover.fileno()), "", "cat", __file__]
    with kit_socket, handover:
        child = subprocess.Popen(command, pass_fds=[handover.fileno()], stderr=subprocess.DEVNULL)
        _, [listener], _, _ = socket.recv_fds(kit_socket, 1, 1)
    os.close(listener)
    assert child.wait(timeout=60) != 0


def test_source_line_is_found_while_the_blocked_thread_holds_the_gil(tmp_path):
    (script := tmp_path / "driver.py").write_text(
        "import ctypes\nctypes.PyDLL(None).system(b'echo; read line')\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], **pipes) as child:
        child.stdout.readline()
        assert find_source_line(child.pid, child.pid, OwnCode(())) == (str(script), 2)
