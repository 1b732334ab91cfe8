"""Distinguishing an outage of the backend or machine from a fault of the store."""

import contextlib
import errno
import itertools
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.errors import BackendError, InternalError, UnusableError
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import DEFAULT_OPTIONS, UNCHECKED
from pytest_sema.conformance.handles.channel import ChildError
from pytest_sema.conformance.handles.hosts import check_subprocess_support
from pytest_sema.conformance.handles.idle_processes import IdleProcesses
from pytest_sema.conformance.history import Call, Raised, is_backend_failure
from pytest_sema.conformance.program import OPEN, Case, has_wait
from pytest_sema.conformance.support.backend_errors import is_backend_error
from pytest_sema.conformance.support.connections import count_connections

_DISK_FULL = re.compile(r"ENOSPC|EDQUOT|no space left|quota exceeded|disk is full|disk i/o", re.I)
_DESCRIPTOR_LIMIT = re.compile(r"EMFILE|too many open files", re.I)
_CONNECTION_LIMIT = re.compile(
    r"too many (clients|connections)|max number of clients|connection slots", re.I
)
# More than one for each call that may be in flight.
_LEAKED_CONNECTION_COUNT = 17
# A disk with less free space than this may be too small for the largest case.
_MIN_FREE_BYTES = 128 * 2**20
_RECURRENCE_CALL_COUNT = 5000
_RECURRENCE_TIMEOUT_S = 3.0


class _Symptom(NamedTuple):
    """Why a fresh handle is unusable. `is_external` if that involves a server or a disk."""

    description: str
    is_external: bool
    is_hang: bool = False


def _list_errors(calls: Sequence[Call]) -> list[Raised]:
    """Those before any injected fault, which explains the later ones."""
    unfaulted = itertools.takewhile(lambda call: not call.faulted, calls)
    return [call.raised for call in unfaulted if call.raised]


def find_backend_error(calls: Sequence[Call]) -> Raised | None:
    return next(filter(is_backend_failure, reversed(_list_errors(calls))), None)


def could_be_outage(counterexample: Counterexample) -> bool:
    """Whether a call hung, or raised anything but an error that the contract names."""
    errors = [call.raised for call in counterexample.calls if call.raised]
    return counterexample.is_hang or any(
        error.traceback or not error.code or is_backend_failure(error) for error in errors
    )


def raise_outage(subject: StoreUnderTest, cause: str) -> NoReturn:
    """Halt `subject`. Only the first `cause` is kept, so every check gives the same message."""
    fix = "restore it, and run the checks again"
    subject.state.halted = UnverifiedReason("its backend failed", fix)
    subject.state.outage = subject.state.outage or subject.format_error(
        "its backend or this machine failed, so the remaining checks were not run.\n"
        f"{cause}\nThis is no verdict on the store. Restore the backend, and run again."
    )
    raise BackendError(subject.state.outage) from None


def raise_recorded_outage(subject: StoreUnderTest) -> None:
    if subject.state.outage:
        raise BackendError(subject.state.outage)


@contextlib.contextmanager
def open_executor(subject: StoreUnderTest) -> Iterator[CaseExecutor]:
    """Errors name the store and are redacted. An earlier outage is raised at once."""
    raise_recorded_outage(subject)
    try:
        with detect_outage(subject), CaseExecutor(subject) as executor:
            yield executor
    except UnusableError as error:
        subject.close()
        raise_recorded_outage(subject)
        raise type(error)(subject.format_error(str(error))) from None


def raise_transient_error(subject: StoreUnderTest, summary: str) -> NoReturn:
    raise_outage(subject, f"A call raised {summary}, which did not recur on a fresh handle.")


@contextlib.contextmanager
def detect_outage(subject: StoreUnderTest) -> Iterator[None]:
    """Turn a failure of the kit's own temporary files into `BackendError`."""
    try:
        yield
    except (OSError, InternalError) as error:
        cause = error.__cause__ if isinstance(error, InternalError) else error
        if isinstance(cause, OSError):
            _check_temporary_directory(subject, str(cause))
            if is_backend_error(cause) and not isinstance(cause, ConnectionError):
                raise_outage(subject, f"The kit's own file operation failed: {cause}")
        raise


def is_resource_leak(executor: CaseExecutor, counterexample: Counterexample) -> bool:
    """Whether the store hit a limit on descriptors or connections that it has used up itself."""
    summaries = "\n".join(error.summary for error in _list_errors(counterexample.calls))
    if _DESCRIPTOR_LIMIT.search(summaries):  # that limit is per process
        return True
    baseline = executor.subject.state.baseline_connection_count
    return bool(_CONNECTION_LIMIT.search(summaries)) and (
        count_connections(executor.processes.get_pids()) - baseline >= _LEAKED_CONNECTION_COUNT
    )


def check_backend(executor: CaseExecutor, calls: Sequence[Call] = ()) -> None:
    """Raise `BackendError` unless a fresh handle works. `calls` are the suspect ones."""
    subject = executor.subject
    raise_recorded_outage(subject)
    _check_temporary_directory(subject, " ".join(error.summary for error in _list_errors(calls)))
    with detect_outage(subject):
        if (symptom := _find_symptom(executor)) is None:
            return
        is_outage = symptom.is_external
        # A global lock or a leak in the store affects this process, but not a child.
        may_be_local = not is_outage or symptom.is_hang
        if (may_be_local or _CONNECTION_LIMIT.search(symptom.description)) and _try_child(executor):
            is_isolated = subject.capabilities.is_identified and not subject.capabilities.persistent
            is_outage = (is_outage or is_isolated) and _find_symptom(executor, (0,)) is not None
    if is_outage:
        raise_outage(subject, f"On a fresh handle, {symptom.description}")


def find_recurrence(executor: CaseExecutor, case: Case) -> Counterexample | None:
    """Repeat `case` on one instance, to reproduce a backend error that needs many calls."""
    deadline, call_count = time.monotonic() + _RECURRENCE_TIMEOUT_S, 0
    steps = case.list_steps()
    needs_fresh_instance = case.crashes or has_wait(steps) or any(step.op == OPEN for step in steps)
    with contextlib.closing(executor.open_instance(case)) as instance:
        while call_count < _RECURRENCE_CALL_COUNT and time.monotonic() < deadline:
            if needs_fresh_instance:
                execution = executor.run(case)
            else:
                options = DEFAULT_OPTIONS.with_fresh_prefix()
                execution = executor.make_execution(instance, case, options).run()
            counterexample = execution.counterexample
            if counterexample and (counterexample.is_hang or find_backend_error(execution.calls)):
                return counterexample
            call_count += len(execution.calls) or 1
    return None


def list_backend_errors(subject: StoreUnderTest) -> list[str]:
    """The summaries of the connection and disk errors that the store has raised."""
    return [error.summary for error in subject.state.recent_errors if is_backend_failure(error)]


def _check_temporary_directory(subject: StoreUnderTest, error_text: str) -> None:
    try:
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(4096))
        free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
    except OSError as error:
        if error.errno == errno.EMFILE:
            return
        raise_outage(subject, f"The temporary directory is not writable (see TMPDIR): {error}")
    # The failed case's files are deleted by now, so a disk that it filled has room again.
    if free_bytes < _MIN_FREE_BYTES and _DISK_FULL.search(error_text):
        directory = tempfile.gettempdir()
        raise_outage(subject, f"{directory} has only {free_bytes:,} bytes free (see TMPDIR).")


def _try_child(executor: CaseExecutor) -> bool:
    """Whether a fresh process has loaded the store."""
    if check_subprocess_support(executor.subject):
        return False
    executor.processes.close()
    executor.subject.state.get_cache(IdleProcesses).discard_processes()
    try:
        executor.processes.connect_peer(0)
    except ChildError:
        return False
    return True


def _find_symptom(executor: CaseExecutor, remote: tuple[int, ...] = ()) -> _Symptom | None:
    """Repeat the probe's first calls: reads of an unused name, and one write."""
    subject, write = executor.subject, executor.contract.tour[0]
    case = Case([*subject.list_reads(write), write], remote=remote)
    # Counted during the call, since abandoning a hung call may close its connection.
    counts: list[int] = []
    sampler = threading.Timer(
        subject.settings.timeout / 2,
        lambda: counts.append(count_connections(executor.processes.get_pids())),
    )
    sampler.start()
    try:
        with (
            executor.start_execution(case, UNCHECKED.with_fresh_prefix()) as execution,
            contextlib.suppress(UnusableError),  # a failed open, which `calls` records
        ):
            execution.run()
    finally:
        sampler.cancel()
    hung_call = execution.counterexample.failing_call if execution.counterexample else None
    calls = [call for call in execution.calls if call is not hung_call]
    any_returned = any(call.op != OPEN and not call.raised for call in calls)
    if hung_call:
        is_connected = any(n > subject.state.baseline_connection_count for n in counts)
        description = f"{hung_call.op.lstrip('@')} hung for {subject.settings.timeout:g} s."
        return None if any_returned else _Symptom(description, is_connected, is_hang=True)
    if not calls or (raised := calls[-1].raised) is None:
        return None
    if any_returned and not (
        is_backend_failure(raised) and subject.capabilities.probe_write_returned
    ):
        return None
    description = f"{calls[-1].op.lstrip('@')} raised {raised.summary}"
    return _Symptom(description, is_backend_failure(raised))
