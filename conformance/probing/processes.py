"""Discovering whether a child process can load the store and see its data."""

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.contract import Need
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.outages import (
    check_backend,
    could_be_outage,
    find_backend_error,
)
from pytest_sema.conformance.handles.channel import ChildError
from pytest_sema.conformance.program import Case, close
from pytest_sema.conformance.results.recorder import StoreRecorder

BOTH_PROCESSES = (0, 1)


def probe_processes(executor: CaseExecutor, recorder: StoreRecorder) -> None:
    """Starting children is slow, so this waits for the first check that needs them."""
    subject, config = executor.subject, executor.subject.config
    if subject.capabilities.has_probed_processes:
        return
    subject.update_capabilities(has_probed_processes=True)
    try:
        executor.processes.start(*BOTH_PROCESSES)
        executor.processes.connect_peer(0)
    except ChildError as error:
        check_backend(executor)
        reason = str(error)
        if config.external_command:
            fix = "let several copies of it run at once"
        else:
            fix = "make the factory importable in a fresh interpreter"
    else:
        reason = _find_invisible_data(executor, recorder)
        fix = config.describe_parameter_fix("path", "namespace")
    if reason:
        reason = config.make_redactor()(reason)
        subject.add_unmet_need(Need.PROCESSES, UnverifiedReason(reason, fix, Need.SHARED))


def _find_invisible_data(executor: CaseExecutor, recorder: StoreRecorder) -> str:
    """Why a child cannot read the data, if so. A hang or intermittent failure is a violation."""
    subject, write = executor.subject, executor.contract.tour[0]
    # Without a signature, only files under its `path` promise more than one process.
    is_foreign = subject.config.external_command is not None
    must_share = "path" in subject.parameters if is_foreign else subject.takes_storage
    if must_share and not subject.capabilities.persistent:
        return ""
    case = Case([write.with_handle(1), close(1), *subject.list_reads(write)], remote=(0,))
    if (counterexample := executor.run(case).counterexample) is None:
        return ""
    if could_be_outage(counterexample):
        check_backend(executor, counterexample.calls)
    if (
        counterexample.is_hang
        or find_backend_error(counterexample.calls)
        or not executor.run(counterexample.case).counterexample
    ):
        recorder.record_counterexample(counterexample)
        return "its first calls from another process failed"
    if raised := counterexample.failing_call.raised:
        return f"with a second process, it raised {raised.summary}"
    return "another process does not see its data"
