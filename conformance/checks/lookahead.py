"""Starting the slow parts of later checks early: child processes and real-time waits."""

import contextlib
from collections.abc import Generator, Sequence

from pytest_sema.conformance.checks.crashes import list_real_time_crashes
from pytest_sema.conformance.checks.pipeline import Check, CheckContext, keep_failures_on_outage
from pytest_sema.conformance.checks.processes import list_process_scenarios
from pytest_sema.conformance.checks.races import list_race_scenarios
from pytest_sema.conformance.checks.real_time_races import list_real_time_races
from pytest_sema.conformance.checks.ttl import list_real_time_timelines
from pytest_sema.conformance.checks.waiting_batches import WaitingBatches, prepare_batches
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Need
from pytest_sema.conformance.contracts.common import CRASH_CLAIM, RESOURCES_BOUNDED
from pytest_sema.conformance.execution.background import get_background_jobs
from pytest_sema.conformance.execution.outages import open_executor
from pytest_sema.conformance.execution.plans import Batch, start_batches
from pytest_sema.conformance.handles.idle_processes import keep_processes
from pytest_sema.conformance.probing.preparation import ensure_probed
from pytest_sema.conformance.probing.processes import BOTH_PROCESSES
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.conformance.results.recorder import StoreRecorder

type _Checks = Sequence[Check[StoreUnderTest]]

# These checks schedule no threads and measure no time, so background cases may run beside them.
_SEQUENTIAL_MARKERS = ("sema_examples", "sema_volume", "sema_sequence", "sema_ttl")
_PROCESS_NEEDS = (Need.SHARED, Need.PROCESSES)
_PROCESS_MARKERS = {"sema_process", "sema_crash", "sema_fault"}


def run_with_lookahead(
    subject: StoreUnderTest, checks: _Checks, *, is_self_contained: bool = False
) -> CheckResult:
    """Run the first of `checks`. The caller runs the others next, or calls `subject.close()`.

    With `is_self_contained`, no call is made on the store after this function has returned.
    """
    check, jobs = checks[0], get_background_jobs(subject)
    ensure_probed(subject)
    keep_processes(subject)
    # A restart by another process needs no case in flight between two checks.
    is_self_contained |= bool(subject.settings.restart_command)
    try:
        if not (subject.state.halted or subject.state.outage):
            _start_processes(subject, checks[:2])
            if _should_start_waits(subject, checks, is_self_contained=is_self_contained):
                _start_waits(subject, checks)
        if not _is_sequential(check) or _counts_resources(check):
            jobs.join_jobs()
        result = check.run(subject)
        if is_self_contained:
            jobs.join_jobs()
    except BaseException:
        jobs.stop_jobs()
        raise
    return result


def _is_sequential(check: Check[StoreUnderTest]) -> bool:
    return bool(check.markers) and check.markers[-1] in _SEQUENTIAL_MARKERS


def _counts_resources(check: Check[StoreUnderTest]) -> bool:
    return check.name.endswith((RESOURCES_BOUNDED, "volume-examples"))


def _has_marker(checks: _Checks, marker: str) -> bool:
    return any(marker in check.markers for check in checks)


def _waits_after_crash(check: Check[StoreUnderTest]) -> bool:
    return check.name in ("crashes", "crash-examples") or check.name.endswith(CRASH_CLAIM)


def _start_processes(subject: StoreUnderTest, checks: _Checks) -> None:
    """They load on another core while the first of `checks` runs."""
    if (
        not any(_PROCESS_MARKERS.intersection(check.markers) for check in checks)
        or _counts_resources(checks[0])
        or subject.get_unverified_reason(_PROCESS_NEEDS)
        or subject.settings.restart_command
        or subject.state.coverage_directory
    ):
        return
    with open_executor(subject) as executor:
        executor.processes.start(*BOTH_PROCESSES)
        if _has_marker(checks, "sema_crash"):
            executor.processes.start_fork_server()


def _should_start_waits(
    subject: StoreUnderTest, checks: _Checks, *, is_self_contained: bool
) -> bool:
    if (
        not (subject.uses_real_time and subject.claims_can_expire and subject.background_limit)
        or subject.state.get_cache(WaitingBatches).has_started
        or subject.state.failures
    ):
        return False
    check = checks[0]
    waits_itself = (
        "sema_ttl" in check.markers
        or check.name in ("schedules", "processes")
        or _waits_after_crash(check)
    )
    can_overlap = _is_sequential(check) and not any(map(_counts_resources, checks))
    return waits_itself or (can_overlap and not is_self_contained)


def _start_waits(subject: StoreUnderTest, checks: _Checks) -> None:
    subject.state.get_cache(WaitingBatches).has_started = True
    subject.state.cleanup.callback(get_background_jobs(subject).stop_jobs)
    with open_executor(subject) as executor:
        recorder = StoreRecorder(checks[0].name, executor)
        try:
            with keep_failures_on_outage(recorder, [executor]):
                groups = _generate_batch_groups(CheckContext(executor, recorder), checks)
                with contextlib.closing(groups):
                    for batches in filter(None, groups):
                        start_batches(subject, batches)
                        if get_background_jobs(subject).thread_count >= subject.background_limit:
                            break
        finally:
            subject.state.unreported_failures += recorder.result.failures


def _generate_batch_groups(context: CheckContext, checks: _Checks) -> Generator[list[Batch]]:
    """The batches of a group run in order. The groups take about equally long."""
    subject, executor, names = context.subject, context.executor, {check.name for check in checks}
    has_crashes = any(map(_waits_after_crash, checks))
    # The probe may have to shrink a counterexample, so it precedes the first background case.
    has_processes = (has_crashes or "processes" in names) and not context.find_unmet_need(
        _PROCESS_NEEDS
    )
    if subject.state.failures:
        return
    if _has_marker(checks, "sema_ttl"):
        yield prepare_batches(executor, "timelines", list_real_time_timelines(subject))
    if "schedules" in names and not subject.get_unverified_reason([Need.OVERLAP]):
        plan = list_real_time_races(subject, list_race_scenarios(subject))
        yield prepare_batches(executor, "schedules", plan)
    batches = []
    if has_processes and has_crashes:
        batches += prepare_batches(executor, "crashes", list_real_time_crashes(subject))
    if has_processes and "processes" in names:
        plan = list_real_time_races(subject, list_process_scenarios(subject))
        batches += prepare_batches(executor, "processes", plan)
    executor.release_instance()
    executor.processes.release()
    yield batches
