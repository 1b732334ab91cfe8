"""One case, run once on one store instance and checked against the model."""

import itertools
import statistics
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Self

import attrs

from pytest_sema.conformance.concurrency.interrupts import defer_interrupts
from pytest_sema.conformance.concurrency.switching import switch_threads_often
from pytest_sema.conformance.concurrency.tracer import CallTracer
from pytest_sema.conformance.contract import UndecidedError, Violation
from pytest_sema.conformance.contracts.common import RETURNS
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.caller import Caller, HangError
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.instance import StoreInstance
from pytest_sema.conformance.execution.options import ExecutionOptions
from pytest_sema.conformance.execution.scheduler import Scheduler
from pytest_sema.conformance.execution.timeouts import may_be_induced_timeout
from pytest_sema.conformance.history import Call, Pause, Raised, is_backend_failure
from pytest_sema.conformance.oracle.linearizability import Order, linearize, mark_overlaps
from pytest_sema.conformance.oracle.sequential import SequentialChecker
from pytest_sema.conformance.program import ADVANCE, CLOSE, OPEN, Case, Step
from pytest_sema.conformance.values import Record

_ROWS_PER_TIMEOUT = 5000
# A listing or a sweep may go row by row, and take this many times as long as writing the rows did.
_CALLS_PER_ROW = 4


class Execution:
    """Afterwards either `counterexample` is set, or `undecided` is true, or the case passed.

    If the kit may have induced the store's own timeout in `timed_out_calls`, the execution is
    undecided, and `timeout_counterexample` is what to report if it did not.
    """

    def __init__(self, instance: StoreInstance, case: Case, options: ExecutionOptions) -> None:
        subject = instance.subject
        self.instance, self.case = instance, case
        self.counterexample: Counterexample | None = None
        self.undecided = False
        self.timeout_counterexample: Counterexample | None = None
        self.timed_out_calls: Sequence[Call] = ()
        self.was_blocked = False
        self.pauses: Sequence[Pause] = ()
        self.on_loop = subject.capabilities.on_loop
        self.checker = SequentialChecker(subject.contract, instance.limits)
        row_count = sum(step.rounds for step in case.steps)
        timeout = options.timeout or subject.settings.timeout
        self.caller = Caller(instance, timeout * max(1, row_count / _ROWS_PER_TIMEOUT))
        self.calls = self.caller.calls
        self._subject, self._contract, self._options = subject, subject.contract, options
        self._checks_each_call = options.checked
        self._on_reused_data = instance.was_opened or subject.capabilities.persistent
        self._raced_calls: Sequence[Call] = ()
        self._step_count = 0

    @property
    def has_stopped(self) -> bool:
        return self.counterexample is not None or self.undecided

    @property
    def median_call_seconds(self) -> float:
        durations = [call.duration for call in self.calls if call.op in self._contract.commands]
        return statistics.median(durations or [0])

    def run(self) -> Self:
        for resume_time in self.run_stages():
            time.sleep(max(0, resume_time - time.monotonic()))
        return self

    def run_stages(self) -> Generator[float]:
        """Run the case. In real time, do not sleep, but yield the `time.monotonic` to resume at."""
        case = self.case
        opened_by_step = {step.handle for step in case.list_steps() if step.op == OPEN}
        raced_handles = {step.handle for actor in case.actors for step in actor} - opened_by_step
        used_handles = {step.handle for step in case.steps} - opened_by_step | raced_handles
        # Together, since each switch to a worker costs as much as several calls.
        yield from self._run_with_waits([*self._make_open_steps(used_handles), *case.steps])
        if not case.actors or self.has_stopped:
            return
        self.open_handles(raced_handles)
        first_raced_index = len(self.calls)
        self._run_guarded(self._run_actors)
        self._checks_each_call = False
        yield from self._run_with_waits(case.after)
        if self._options.checked and not self.has_stopped:
            self._linearize(self.calls[first_raced_index:])

    def open_handles(self, indexes: Iterable[int]) -> None:
        self.run_steps(self._make_open_steps(indexes))

    def _make_open_steps(self, indexes: Iterable[int]) -> list[Step]:
        """Steps for the closed handles. Once they are run, `_step_count` is what it was."""
        closed = [index for index in sorted(indexes) if not self.instance.get_handle(index).is_open]
        self._step_count -= len(closed)
        return [Step(OPEN, {}, index) for index in closed]

    def run_steps(self, steps: Sequence[Step]) -> None:
        """Perform `steps` in order, checking each."""
        one_worker = not self.instance.remote and not self._subject.capabilities.confined
        groups = [(0, steps)] if one_worker else itertools.groupby(steps, lambda step: step.handle)
        for handle, group in groups if steps else ():
            if not self.has_stopped:
                work = self.caller.perform_all(self._generate_calls(list(group)))
                self._run_guarded(self.caller.run, self.instance.get_worker(handle), work)

    def run_rounds_concurrently(self, step: Step, handles: Sequence[int]) -> None:
        """Divide the rounds of `step` among actors, one for each of `handles`."""
        self._step_count += 1
        step, _ = self._prepare_step(step)
        rounds = list(step.list_round_arguments())
        actors = [
            [(step.with_handle(handle), args) for args in rounds[index :: len(handles)]]
            for index, handle in enumerate(handles)
        ]

        def run_and_check() -> None:
            first_index = len(self.calls)
            Scheduler(self.caller, actors, 0).run_unscheduled()
            for call in self.calls[first_index:]:
                call.actor = None  # each has a row of its own, so they are checked in order
            for call in self.calls[first_index:]:
                self._extend_timeout(call)
                self.checker.accept(call)

        self._run_guarded(run_and_check)

    def run_step(
        self, step: Step, tracer: CallTracer | None = None, given: Record | None = None
    ) -> Call:
        """Perform the next step by itself. The store receives `given` itself, if that is set."""
        work = self.caller.perform_all(self._generate_calls([step]), tracer, given)
        self._run_guarded(self.caller.run, self.instance.get_worker(step.handle), work)
        return self.calls[-1]

    def trace_step(self, step: Step) -> Call:
        """Perform one step, and record the points that it passes."""
        return self.run_step(step, CallTracer(self._subject.capabilities.own_code, record=True))

    def excuse_timeout(self) -> Self:
        """The kit induced the timeout. The execution is decided if its other calls linearize."""
        if self.timeout_counterexample:
            calls = [
                attrs.evolve(call, blind=True, raised=None)
                if call in self.timed_out_calls
                else call
                for call in self._raced_calls
            ]
            result = linearize(self.checker.rule, self.checker.states, calls)
            self.undecided = result.verdict is not Order.FOUND
        return self

    def discard_history(self) -> None:
        """Free the recorded calls, for a plan that has no further use for them."""
        self.calls.clear()
        self.checker.history.clear()

    def _run_with_waits(self, steps: Sequence[Step]) -> Generator[float]:
        if not self.instance.limits.real_time:
            self.run_steps(steps)
            return
        for are_waits, group in itertools.groupby(steps, lambda step: step.op == ADVANCE):
            if not are_waits:
                self.run_steps(list(group))
                continue
            for step in group if not self.has_stopped else ():
                now = time.perf_counter()
                self.calls.append(Call(step, step.args, start_time=now, end_time=now))
                self._step_count += 1
                yield time.monotonic() + step.args["ms"] / 1000

    def _generate_calls(self, steps: Sequence[Step]) -> Iterator[Call]:
        """Yield each call for the caller to make, and then check its outcome."""
        instance, checker, calls = self.instance, self.checker, self.calls
        for step in steps:
            self._step_count += 1
            handle = instance.handles.get(step.handle) or instance.get_handle(step.handle)
            if not handle.is_open and step.op not in (OPEN, CLOSE, ADVANCE):
                yield from self._generate_calls(self._make_open_steps([step.handle]))
                if not handle.is_open:
                    continue
            step, args = self._prepare_step(step)
            for round_args in step.list_round_arguments() if step.rounds else (args,):
                yield Call(step, round_args)
                call = calls[-1]  # after a fault, this may be a later attempt
                if step.rounds:
                    self._extend_timeout(call)
                if call.raised:
                    self._record_error(call, call.raised)
                if self._checks_each_call and not self.undecided:
                    checker.accept(call)

    def _record_error(self, call: Call, raised: Raised) -> None:
        self._subject.state.recent_errors.append(raised)
        if call.op != OPEN or self.instance.was_opened:
            return
        # A connection or disk error is checked like any other: it may come from the store's leak.
        if not (self._checks_each_call and is_backend_failure(raised)):
            raise UnusableError(f"building the store raised {raised.summary}\n{raised.traceback}")

    def _extend_timeout(self, row_write: Call) -> None:
        self.caller.timeout += _CALLS_PER_ROW * row_write.duration

    def _prepare_step(self, step: Step) -> tuple[Step, Record]:
        if prefix := self._options.prefix:
            step = self._contract.rename_step(step, prefix.add_to_name)
        return step, self._contract.resolve(self.checker.states[0], step)

    def _run_actors(self) -> None:
        actors = [[self._prepare_step(step) for step in actor] for actor in self.case.actors]
        scheduler = Scheduler(self.caller, actors, self._options.blocked_timeout)
        self.pauses = scheduler.pauses
        if self.case.schedule is None:
            with switch_threads_often():
                scheduler.run_unscheduled()
        else:
            scheduler.run_scheduled(self.case.schedule)
        self.was_blocked = scheduler.was_blocked
        self.instance.was_opened |= self.case.crashes  # a killed open may have created data
        if self.instance.remote:
            stops = ((pause.then, pause.point.at) for pause in self.pauses)
            self._subject.state.stop_counts.update(stops)

    @defer_interrupts()
    def _run_guarded(self, work: Callable[..., object], *args: object) -> None:
        try:
            work(*args)
        except UndecidedError:
            self._mark_undecided()
        except Violation as violation:
            self.counterexample = self._make_counterexample(violation, self.checker.history[-1])
        except HangError as hang:
            expected = f"a result within {self.caller.timeout:.3g} s"
            timeout = Violation(self._contract.get_clause_id(RETURNS), expected, "none")
            counterexample = self._make_counterexample(timeout, hang.call)
            self.counterexample = attrs.evolve(counterexample, stack=hang.stack)

    def _mark_undecided(self) -> None:
        self.undecided = True
        self._subject.state.undecided_count += 1

    def _make_counterexample(self, violation: Violation, failing_call: Call) -> Counterexample:
        self.instance.storage.is_reusable = False  # the violation may have damaged it
        case, calls = self.case, list(self.calls)
        if all(call.actor is None for call in calls):
            steps = case.steps[: max(0, self._step_count) or None]
            case = attrs.evolve(case, steps=steps, actors=(), after=(), schedule=None)
            if failing_call.step.rounds:  # later rounds may have run at the same time
                del calls[calls.index(failing_call) + 1 :]
        return Counterexample(
            case, violation, failing_call, calls, self.pauses, on_reused_data=self._on_reused_data
        )

    def _linearize(self, calls: Sequence[Call]) -> None:
        mark_overlaps([call for call in calls if call.actor is not None])
        result = linearize(self.checker.rule, self.checker.states, calls)
        if result.verdict is Order.UNKNOWN:
            self._mark_undecided()
        if result.verdict is not Order.NONE:
            return
        # In a tie, a sweep's count is likelier to be wrong than a write's result.
        longest = max(
            result.rejected_prefixes,
            key=lambda prefix: (len(prefix.order), self._contract.is_sweep(prefix.call.step)),
        )
        counterexample = attrs.evolve(
            self._make_counterexample(longest.violation, longest.call),
            rejected_prefixes=result.rejected_prefixes,
        )
        self._raced_calls, blocked_timeout = calls, self._options.blocked_timeout
        self.timed_out_calls = [
            call for call in calls if may_be_induced_timeout(call, self.pauses, blocked_timeout)
        ]
        if self.timed_out_calls:
            self.timeout_counterexample = counterexample
            self._mark_undecided()
        else:
            self.counterexample = counterexample
