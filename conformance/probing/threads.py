"""Determining which threads may call a handle, and in which packages a call can be paused."""

from collections import Counter

import attrs

from pytest_sema.conformance.concurrency.tracer import CallTracer
from pytest_sema.conformance.config.own_code import OwnCode, get_installed_package
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import UNCHECKED
from pytest_sema.conformance.probing.isolation import (
    ProbeFailedError,
)
from pytest_sema.conformance.program import Case

# An installed package that adds at most this many preemption points to a call is not a driver.
_MAX_HELPER_POINTS = 40
# A store in memory has no driver: its packages hold its rows, and only their cost limits tracing.
_MAX_IN_MEMORY_POINTS = 400


def probe_thread_confinement(executor: CaseExecutor) -> None:
    """A handle is confined if it raises earlier when a thread other than its creator calls it."""
    subject = executor.subject
    if subject.capabilities.on_loop or subject.capabilities.confined:
        return
    tour = subject.filter_offered(executor.contract.tour)

    def find_first_error(case: Case) -> int:
        execution = executor.run(case, UNCHECKED)
        if execution.counterexample:
            raise ProbeFailedError(attrs.evolve(execution.counterexample, case=Case(tour)))
        for index, call in enumerate(execution.calls):
            if call.raised and call.raised.traceback:
                return index
        return len(tour) + 1

    error_index = find_first_error(Case(actors=[[], tour]))
    if error_index <= len(tour) and find_first_error(Case(tour)) > error_index:
        note = "A handle raises when another thread calls it, so each kept its own."
        subject.update_capabilities(confined=True, notes=(*subject.capabilities.notes, note))


def probe_helper_packages(executor: CaseExecutor) -> None:
    """Decide which installed packages are traced like the store's own code, and name the others."""
    subject, tour, max_counts = executor.subject, executor.contract.tour, Counter[str]()
    with executor.start_execution(Case(), UNCHECKED) as execution:
        execution.open_handles([0])
        for step in subject.filter_offered(tour):
            tracer = CallTracer(OwnCode(None), record=True, lines_in_coroutines=True)
            files = (point.file for point in execution.run_step(step, tracer).points)
            max_counts |= Counter(filter(None, map(get_installed_package, files)))
            if execution.counterexample:
                raise ProbeFailedError(attrs.evolve(execution.counterexample, case=Case(tour)))
    capabilities, notes = subject.capabilities, subject.capabilities.notes
    is_in_memory = capabilities.shared is not True and not capabilities.persistent
    max_count = _MAX_IN_MEMORY_POINTS if is_in_memory else _MAX_HELPER_POINTS
    traced = {package for package, count in max_counts.items() if count <= max_count}
    traced.update(capabilities.own_code.packages or (), subject.settings.traced_packages)
    if omitted := sorted(max_counts.keys() - traced):
        options = " ".join(f"--sema-trace={package}" for package in omitted)
        notes += (f"Threads were not paused inside {', '.join(omitted)}; {options} does that.",)
    subject.update_capabilities(drivers=tuple(max_counts), own_code=OwnCode(traced), notes=notes)
