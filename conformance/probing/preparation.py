"""Probing a store once, before its first check, and reporting what the probe runs into."""

import contextlib
import itertools
from collections.abc import Sequence

import attrs

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.store_config import StoreConfig
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Need, UndecidedError, Violation
from pytest_sema.conformance.contracts.interop import NEEDS_PEER, UPGRADE
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import UNCHECKED
from pytest_sema.conformance.execution.outages import (
    check_backend,
    could_be_outage,
    find_backend_error,
    find_recurrence,
    open_executor,
    raise_transient_error,
)
from pytest_sema.conformance.execution.peers import PeerState
from pytest_sema.conformance.execution.storage_pool import share_storage_pool
from pytest_sema.conformance.execution.teardown import tear_down_store
from pytest_sema.conformance.oracle.sequential import SequentialChecker
from pytest_sema.conformance.probing.backends import StoreTargets
from pytest_sema.conformance.probing.interface import KindMismatchError
from pytest_sema.conformance.probing.isolation import NamespaceViolationError, ProbeFailedError
from pytest_sema.conformance.probing.probe import probe_store
from pytest_sema.conformance.probing.serialization import serialize_probe
from pytest_sema.conformance.program import OPEN, has_wait
from pytest_sema.conformance.results.recorder import StoreRecorder
from pytest_sema.conformance.support.connections import count_connections


def prepare_store(config: StoreConfig) -> StoreUnderTest:
    """For a store that no other worker of the run checks."""
    if missing := config.list_missing_parameters():
        raise UnusableError(f"{config.target.name} needs {missing[0]!r}: pass it as an option.")
    subject = StoreUnderTest(config)
    subjects = [subject]
    try:
        return _probe_selected_store(subjects, across_workers=False)
    except BaseException:
        tear_down_store(subjects[-1])
        raise


def _probe_selected_store(
    subjects: list[StoreUnderTest], *, across_workers: bool
) -> StoreUnderTest:
    """If the one subject is a backend with one store of its kind, append that, and probe it."""
    [subject] = subjects
    try:
        ensure_probed(subject, across_workers=across_workers)
        return subject
    except UnusableError:
        if len(targets := subject.state.get_cache(StoreTargets)) != 1:
            raise
    config = attrs.evolve(subject.config, target=targets[0], factory=targets[0].load())
    if targets[0].kind:
        [contract] = [each for each in config.contracts if each.kind == targets[0].kind]
        config = attrs.evolve(config, contract=contract)
    subjects.append(StoreUnderTest(config))
    share_storage_pool(subject, subjects[-1])
    ensure_probed(subjects[-1], across_workers=across_workers)
    return subjects[-1]


def _probe_peer(subject: StoreUnderTest, *, across_workers: bool) -> UnverifiedReason | None:
    """The peer's sweeps are as destructive as the store's, so it passes the same probe."""
    config, kind = subject.config.peer, subject.contract.kind
    if config is None or config.target.kind not in (None, kind):
        return UnverifiedReason("it has no peer", f"pass --sema-peer={kind}=TARGET")
    if unmet := subject.get_unverified_reason([Need.SHARED]):
        return attrs.evolve(unmet, need=None)
    target = attrs.evolve(config.target, kind=kind)
    config = attrs.evolve(
        config, target=target, contract=subject.contract, setup=subject.config.setup
    )
    subjects = [StoreUnderTest(config)]
    share_storage_pool(subject, subjects[0])
    try:
        peer = _probe_selected_store(subjects, across_workers=across_workers)
    except KindMismatchError:
        if subject.config.peer and subject.config.peer.target.kind:
            raise
        return UnverifiedReason(
            f"the peer is not a {kind} store", f"pass --sema-peer={kind}=TARGET"
        )
    finally:
        subjects[-1].close()
    if failure := peer.probe_failure or (peer.state.halted and peer.state.failures[0]):
        return UnverifiedReason(f"the peer violates {failure.clause}", "fix the peer")
    if unmet := peer.get_unverified_reason([Need.SHARED, Need.PROCESSES]):
        return UnverifiedReason(f"of the peer, {unmet.reason}", unmet.fix)
    subject.state.get_cache(PeerState).subject = peer
    return None


def ensure_probed(subject: StoreUnderTest, *, across_workers: bool = True) -> None:
    """Raises `UnusableError`. The first check reports a violation that the probe runs into."""
    state = subject.state
    if subject.capabilities.is_identified or state.halted:
        return
    state.baseline_connection_count = count_connections()
    with open_executor(subject) as executor:
        recorder = StoreRecorder("probe", executor)
        lock = serialize_probe(subject) if across_workers else contextlib.nullcontext()
        with executor.collect_executions() as executions:
            _run_probe(executor, recorder, lock)
        calls = [*execution.calls for execution in executions]
        if not state.halted:
            writes = (call for call in calls if call.op == subject.contract.tour[0].op)
            has_returned = any(not call.raised for call in itertools.islice(writes, 1))
            call_seconds = min(filter(None, (e.median_call_seconds for e in executions)), default=0)
            subject.update_capabilities(
                probe_write_returned=has_returned, call_seconds=call_seconds
            )
            _review_executions(executor, recorder, executions)
        elif find_backend_error(calls):  # rows that cannot be read look lost or deleted
            check_backend(executor, calls)
        state.unreported_failures += recorder.result.failures
        state.call_count = 0
    if (
        not state.halted
        and subject.contract.get_clause_id(UPGRADE) in subject.contract.clauses
        and (reason := _probe_peer(subject, across_workers=across_workers))
    ):
        subject.add_unmet_need(NEEDS_PEER, reason)


def _run_probe(
    executor: CaseExecutor, recorder: StoreRecorder, lock: contextlib.AbstractContextManager[None]
) -> None:
    subject = executor.subject
    try:
        with lock:
            probe_store(executor)
    except ProbeFailedError as error:
        can_shrink = subject.capabilities.is_identified
        recorder.record_counterexample(error.counterexample, shrink=can_shrink)
        reason = "its first calls failed, so no more were made"
        subject.state.halted = UnverifiedReason(reason, "fix that first")
    except NamespaceViolationError as error:
        if subject.capabilities.contract is None:  # another worker found it
            kinds = {contract.kind: contract for contract in subject.config.contracts}
            subject.update_capabilities(contract=kinds[error.failure.kind])
        recorder.record_failure(error.failure)
        reason = "it modified another namespace, so no more calls were made"
        subject.state.halted = UnverifiedReason(reason, f"fix {error.failure.clause}")


def _review_executions(
    executor: CaseExecutor, recorder: StoreRecorder, executions: Sequence[Execution]
) -> None:
    """The probe checks no call. Report its hangs, and the exceptions that no check will meet."""
    capabilities = executor.subject.capabilities
    for execution in executions:
        if execution.counterexample and execution.counterexample.is_hang:
            recorder.record_counterexample(execution.counterexample, shrink=False)
            return
        if execution.case.actors and (error := find_backend_error(execution.calls)):
            check_backend(executor, execution.calls)
            if find_recurrence(executor, execution.case) is None:
                raise_transient_error(executor.subject, error.summary)
        # An earlier attempt of the probe may have driven the store in a way that does not suit it.
        if execution.on_loop != capabilities.on_loop:
            continue
        if (counterexample := _find_unexpected_error(execution)) is None:
            continue
        had_other_clock = execution.instance.clock.mode is not capabilities.time_mode
        if not (had_other_clock and has_wait(counterexample.case.steps)):
            repeated = executor.run(counterexample.case, UNCHECKED.with_fresh_prefix())
            op = counterexample.failing_call.op
            if not any(call.raised for call in repeated.calls if call.op == op):
                recorder.record_counterexample(counterexample)
                return
        check_backend(executor, counterexample.calls)


def _find_unexpected_error(execution: Execution) -> Counterexample | None:
    calls = execution.calls
    if not any(call.raised for call in calls) or any(call.actor is not None for call in calls):
        return None
    checker = SequentialChecker(execution.checker.contract, execution.instance.limits)
    try:
        for call in calls:
            checker.accept(call)
    except UndecidedError:
        return None
    except Violation as violation:
        if (failing_call := checker.history[-1]).raised and failing_call.op != OPEN:
            steps = [call.step for call in checker.history if call.op != OPEN]
            case = attrs.evolve(execution.case, steps=steps)
            counterexample = Counterexample(case, violation, failing_call, checker.history)
            return counterexample if could_be_outage(counterexample) else None
    return None
