"""Establishing what a failed machine program shows: an outage, a bug in the kit, or a violation."""

import contextlib
import inspect
import time
from collections.abc import Iterator, Sequence

import attrs

from pytest_sema.conformance.checks.machine_executor import (
    MachineExecutor,
    MachineRun,
    run_on_reference,
)
from pytest_sema.conformance.config.settings import Settings
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.errors import BackendError, InternalError
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.outages import (
    check_backend,
    detect_outage,
    list_backend_errors,
    raise_transient_error,
)
from pytest_sema.conformance.failures.deletion import delete_steps
from pytest_sema.conformance.machines.support.violations import NO_ERROR, RETURNS
from pytest_sema.conformance.program import Step
from pytest_sema.conformance.support.signatures import get_signature

_RECURRENCE_RUN_COUNT = 20


@attrs.frozen
class MachineDiagnosis:
    """`store_executors` are those of the user's stores."""

    executor: MachineExecutor
    store_executors: Sequence[CaseExecutor]
    settings: Settings

    def diagnose(self, run: MachineRun) -> MachineRun:
        """The shortest such run. Raises `BackendError` if a backend caused it."""
        violation = run.violation
        assert violation is not None
        if isinstance(run.error, OSError) and self.store_executors:
            with contextlib.suppress(OSError), detect_outage(self.store_executors[0].subject):
                raise run.error
        if violation.clause in (NO_ERROR, RETURNS):
            self._check_backends()
        if violation.timed_out:
            return run
        if backend_error := self._find_backend_error(run):
            reruns = (self.executor.run_program(run.program) for _ in range(_RECURRENCE_RUN_COUNT))
            if not any(map(self._find_backend_error, reruns)):
                raise_transient_error(*backend_error)
            self._check_backends()
        if violation.clause == NO_ERROR:
            self._raise_if_reference_fails(run.program)
        # An outage during shrinking is recorded, and reported after this failure.
        with contextlib.suppress(BackendError):
            shortest = self._shrink(run, violation.clause)
            if violation.clause == NO_ERROR:
                self._check_backends()
            if backend_error or not self._find_backend_error(shortest):
                return shortest
        return run

    def _check_backends(self) -> None:
        for executor in self.store_executors:
            check_backend(executor)

    def _find_backend_error(self, run: MachineRun) -> tuple[StoreUnderTest, str] | None:
        message = run.violation.got if run.violation else ""
        subjects = (executor.subject for executor in self.store_executors)
        errors = ((subject, text) for subject in subjects for text in list_backend_errors(subject))
        return next(((subject, text) for subject, text in errors if text in message), None)

    def _raise_if_reference_fails(self, program: Sequence[Step]) -> None:
        """A traceback cannot attribute it: a port's bad value raises in the kit's frames."""
        part = self.executor.machine
        run = run_on_reference(part, program, self.settings)
        if run.violation and run.violation.clause == NO_ERROR:
            raise InternalError(f"{part.name} raises on the reference too") from run.error

    def _shrink(self, best: MachineRun, clause_id: str) -> MachineRun:
        deadline = time.monotonic() + self.settings.profile.shrink_seconds

        def attempt(program: Sequence[Step]) -> bool:
            nonlocal best, deadline
            if time.monotonic() > deadline:
                return False
            run = self.executor.run_program(program)
            if run.violation and run.violation.timed_out:
                deadline = 0
            if run.violation is None or run.violation.clause != clause_id:
                return False
            best = run
            return True

        previous = None
        while previous is not best:
            previous = best
            delete_steps(lambda: best.program, attempt)
            while any(map(attempt, self._list_with_defaults(best.program))):
                pass
        return best

    def _list_with_defaults(self, program: Sequence[Step]) -> Iterator[list[Step]]:
        """`program`, with one step's optional arguments omitted: all at once, then each."""
        for index, step in enumerate(program):
            parameters = get_signature(getattr(self.executor.machine, step.op)).parameters
            optional = [
                n for n in step.args if parameters[n].default is not inspect.Parameter.empty
            ]
            for omitted in [optional] * (len(optional) > 1) + [[name] for name in optional]:
                args = {name: value for name, value in step.args.items() if name not in omitted}
                yield [*program[:index], Step(step.op, args), *program[index + 1 :]]
