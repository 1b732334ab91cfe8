"""Running programs of rule calls on a runtime part.

A component is the user's code and may spin or block, so programs run on a thread of their own.
The kit's thread only watches for progress, and abandons that thread when there is none.
"""

import asyncio
import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait

import attrs

from pytest_sema.conformance.checks.generation import explore_machine
from pytest_sema.conformance.concurrency.watchdog import (
    WATCH_INTERVAL_S,
    Stopwatch,
    is_debugger_exit,
)
from pytest_sema.conformance.concurrency.workers import CallAbandoned, WorkerThread
from pytest_sema.conformance.config.settings import Settings
from pytest_sema.conformance.errors import InternalError, UnusableError
from pytest_sema.conformance.machines.runtime_config import RuntimeConfig
from pytest_sema.conformance.machines.support.base import bind_machine
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.machines.support.violations import (
    RETURNS,
    InvariantViolation,
    format_user_frames,
    to_violation,
)
from pytest_sema.conformance.program import Step

_RULE_ERRORS = (Exception, asyncio.CancelledError, SystemExit)
# A store's own hang is reported first, by whoever called it.
_GRACE_S = 1.0
# Past this many in one rule, store calls are a loop and no longer progress.
_MAX_STORE_CALLS = 2000
_MAX_INTERRUPTIONS = 20


@attrs.frozen
class MachineRun:
    """`program` holds the rule calls that were made, up to the one that raised `error`."""

    program: Sequence[Step]
    error: BaseException | None = None

    @property
    def violation(self) -> InvariantViolation | None:
        return None if self.error is None else to_violation(self.error)


@attrs.frozen
class Exploration:
    """Programs that Hypothesis draws as they run, until one fails or `count` have passed."""

    seed: int
    count: int


class MachineExecutor:
    def __init__(self, machine: type[RuntimePart], timeout: float) -> None:
        self.machine, self._timeout = machine, timeout
        self._worker = WorkerThread()
        self._state: RuntimePart | None = None
        self._programs: list[list[Step]] = []
        self._is_abandoned = False

    def close(self) -> None:
        self._worker.stop()

    def run_program(self, program: Iterable[Step]) -> MachineRun:
        return self._run_watched(functools.partial(self._call_rules, program))[-1]

    def explore(self, exploration: Exploration) -> list[MachineRun]:
        seed, count, steps = exploration.seed, exploration.count, self.machine.steps
        return self._run_watched(lambda: explore_machine(seed, count, self._start_program, steps))

    def _start_program(self) -> RuntimePart:
        if self._is_abandoned:
            raise CallAbandoned
        self._state = self.machine()
        self._programs.append(self._state.program)
        return self._state

    def _call_rules(self, program: Iterable[Step]) -> None:
        state = self._start_program()
        try:
            for step in program:
                getattr(state, step.op)(**step.args)
        except BaseException:
            with contextlib.suppress(*_RULE_ERRORS):  # the rule's error is the one to report
                state.teardown()
            raise
        state.teardown()

    def _run_watched(self, work: Callable[[], None]) -> list[MachineRun]:
        self._state, self._programs = None, []
        job = self._worker.submit(work)
        try:
            error = job.exception() if self._wait_for_progress(job) else self._describe_hang()
            programs = [list(program) for program in self._programs] or [[]]
        finally:
            self._abandon(job)
        if isinstance(error, UnusableError | InternalError):
            raise error
        if error and is_debugger_exit(error):
            raise KeyboardInterrupt from None
        if error and not isinstance(error, _RULE_ERRORS):
            raise error
        return [*map(MachineRun, programs[:-1]), MachineRun(programs[-1], error)]

    def _wait_for_progress(self, job: Future[None]) -> bool:
        """False if `job` has stalled."""
        position, call_count, first_call_count, stopwatch = (0, 0), 0, 0, Stopwatch()
        while not wait([job], WATCH_INTERVAL_S).done:
            state = self._state
            new_position = (len(self._programs), len(state.program) if state else 0)
            new_call_count = state.store_call_count if state else 0
            if new_position != position:
                position, first_call_count, stopwatch = new_position, new_call_count, Stopwatch()
            elif call_count < new_call_count < first_call_count + _MAX_STORE_CALLS:
                stopwatch = Stopwatch()
            elif stopwatch.read_elapsed(paused=self._is_generating()) > self._timeout + _GRACE_S:
                return False
            call_count = new_call_count
        return True

    def _is_generating(self) -> bool:
        """Whether the worker is in Hypothesis, whose first draw parses every local module."""
        frames = traceback.walk_stack(sys._current_frames()[self._worker.thread.ident or 0])
        packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
        callers = (package for package in packages if package not in sys.stdlib_module_names)
        return next(callers, None) == "hypothesis"

    def _describe_hang(self) -> InvariantViolation:
        frame = sys._current_frames()[self._worker.thread.ident or 0]
        frames = format_user_frames(traceback.extract_stack(frame))
        expected = f"a result within {self._timeout:g} s"
        return InvariantViolation(RETURNS, expected, "none", frames, timed_out=True)

    def _abandon(self, job: Future[None]) -> None:
        # More than once, since a task takes the interruption for its own failure.
        for _ in range(_MAX_INTERRUPTIONS):
            if job.done():
                return
            self._is_abandoned = True
            self._worker.interrupt()
            wait([job], _GRACE_S / _MAX_INTERRUPTIONS)


def run_on_reference(
    part: type[RuntimePart], program: Sequence[Step], settings: Settings
) -> MachineRun:
    """Run `program` with the reference as every store and every component."""
    with RuntimeConfig({}, {}, settings).open_context() as context:
        executor = MachineExecutor(bind_machine(part, context), settings.timeout)
        with contextlib.closing(executor):
            return executor.run_program(program)
