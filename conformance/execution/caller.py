"""Performing steps on a store instance, and detecting hung calls."""

import asyncio
import itertools
import sys
import time
import traceback
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from typing import Any

from pytest_sema.conformance.concurrency.interrupts import raise_pending_interrupt
from pytest_sema.conformance.concurrency.tracer import CallTracer
from pytest_sema.conformance.concurrency.watchdog import (
    WATCH_INTERVAL_S,
    Stopwatch,
    is_debugger_exit,
)
from pytest_sema.conformance.concurrency.workers import CallAbandoned, Worker
from pytest_sema.conformance.config.time_mode import TimeMode
from pytest_sema.conformance.contracts.common import ARGUMENTS_UNCHANGED
from pytest_sema.conformance.errors import BackendError, InternalError, UnusableError
from pytest_sema.conformance.execution.instance import StoreInstance
from pytest_sema.conformance.handles.channel import ChildError
from pytest_sema.conformance.handles.handle import Handle
from pytest_sema.conformance.handles.local import LocalHandle, NeedsLoopError
from pytest_sema.conformance.handles.remote import KilledError
from pytest_sema.conformance.history import Call, Raised, RemoteError, format_frames
from pytest_sema.conformance.oracle.faults import is_refusal
from pytest_sema.conformance.program import ADVANCE, CLOSE, OPEN, Step
from pytest_sema.conformance.support.reprs import USER_ERRORS
from pytest_sema.conformance.values import (
    Record,
    clone_arguments,
    find_difference,
    is_json_equal,
    scramble,
    snapshot,
)

_BLOCKED_AFTER_S = 1.0
_FIRST_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 0.001, 0.2
# Further failed attempts of one step allow no other state, and are left out of the history.
_RECORDED_ATTEMPT_COUNT = 2
_SCRAMBLE_TARGETS = {
    (False, False): (),
    (True, False): ("arguments",),
    (False, True): ("result",),
    (True, True): ("arguments", "result"),
}


class HangError(Exception):
    def __init__(self, call: Call, stack: str) -> None:
        self.call, self.stack = call, stack


class DebuggerExitError(Exception):
    """The user quit a debugger inside a call. The main thread treats this as Ctrl-C."""


def _raise_unless_from_store(error: BaseException, handle: Handle, op: str) -> None:
    if is_debugger_exit(error):
        raise DebuggerExitError from None
    # Only a local handle runs the store's code on this thread.
    ran_store_code = isinstance(handle, LocalHandle) and op != ADVANCE
    if ran_store_code or isinstance(error, RemoteError | ChildError | asyncio.CancelledError):
        return
    if isinstance(error, OSError):
        raise BackendError(f"the kit could not run a child process: {error}") from error
    raise InternalError(f"performing {op} raised {error!r}") from error


class Caller:
    """`calls` is the history. `results` collects what the store returned, uncopied, if set."""

    def __init__(self, instance: StoreInstance, timeout: float) -> None:
        self.instance, self.timeout = instance, timeout
        self._state = instance.subject.state
        self.calls: list[Call] = []
        self.results: list[Any] | None = None
        self.cancelled: set[int] = set()
        self._has_fault = False
        self._faulted_actors: set[int | None] = set()
        self._in_flight: dict[Call, CallTracer | None] = {}
        self._stopwatches: dict[Call, Stopwatch] = {}
        subject = instance.subject
        self._commands = subject.contract.commands if subject.capabilities.contract else {}

    async def perform(
        self, step: Step, args: Record, tracer: CallTracer | None = None, actor: int | None = None
    ) -> Call:
        """Make one call. After a fault, the result is its last attempt."""
        call = Call(step, args, actor=actor)
        return await self.perform_all([call], tracer) or call

    async def perform_all(
        self,
        calls: Iterable[Call],
        tracer: CallTracer | None = None,
        shared_args: Record | None = None,
        *,
        is_retry: bool = False,
    ) -> Call | None:
        """Make each of `calls` and fill in its outcome. Return the last attempt of the last one.

        The store receives `shared_args` uncopied, or else a copy of the call's arguments. This is
        one loop, since a coroutine for each call costs as much as a call to an in-memory store.
        """
        instance, in_flight, call = self.instance, self._in_flight, None
        handles, busy, perf_counter = instance.handles, instance.busy, time.perf_counter
        read_clock, clock_margin_ms = instance.clock.__call__, int(not instance.clock.frozen)
        for call in calls:
            if instance.aborted:
                raise CallAbandoned
            step = call.step
            handle = handles.get(step.handle) or instance.get_handle(step.handle)
            command = self._commands.get(step.op)
            call.blind = step.ignore_result
            self.calls.append(call)
            if shared_args is None:
                original_args, store_args = call.args, clone_arguments(call.args)
            else:
                original_args, store_args = snapshot(shared_args), shared_args
            positional, keywords, result = [], store_args, None
            if command is not None:
                self._state.call_count += 1
                if command.positional:
                    keywords = store_args.copy()
                    for name in command.positional:
                        positional.append(keywords.pop(name))
            call.earliest, call.start_time = read_clock(), perf_counter()
            in_flight[call] = tracer
            busy.append(handle)
            try:
                if command is None:
                    await self._perform_builtin_step(step, tracer)
                elif type(handle) is LocalHandle and tracer is None and not handle.variables:
                    returned = getattr(handle.store, step.op)(*positional, **keywords)
                    if returned is None or type(returned) is dict or type(returned) is list:
                        result = returned
                    else:
                        result = await handle.resolve_result(step.op, returned)
                else:
                    scrambled = _SCRAMBLE_TARGETS[step.scramble_arguments, step.scramble_result]
                    result = await handle.call(step.op, positional, keywords, tracer, scrambled)
            except BaseException as error:
                self._record_exception(call, error)
            finally:
                call.end_time, call.latest = perf_counter(), read_clock() + clock_margin_ms
                busy.remove(handle)
                del in_flight[call]
                if tracer is not None:
                    tracer.guard.raise_error()
                    call.points = tuple(tracer.points)
            if result is not None and not call.blind:
                call.result = snapshot(result)
            if self.results is not None:
                self.results.append(result)
            try:
                may_have_changed = store_args != original_args
            except USER_ERRORS:  # the store inserted an object whose `__eq__` raises
                may_have_changed = True
            if may_have_changed or step.scramble_arguments:
                self._compare_arguments(call, original_args, store_args)
            if step.scramble_arguments:
                scramble(list(store_args.values()))
            if step.scramble_result:
                scramble(result)
            if self._has_fault and not is_retry:
                call = await self._recover(call)
        return call

    def _record_exception(self, call: Call, error: BaseException) -> None:
        """Raise `error` instead if it is not an outcome of `call`."""
        is_probing = not self.instance.subject.capabilities.is_identified
        if isinstance(error, KilledError):
            call.blind = call.killed = True
            return
        if isinstance(error, CallAbandoned | UnusableError | InternalError) or (
            is_probing and isinstance(error, NeedsLoopError)
        ):
            raise error
        _raise_unless_from_store(error, self.instance.get_handle(call.step.handle), call.op)
        if isinstance(error, asyncio.CancelledError) and call.actor in self.cancelled:
            call.blind = True
        else:
            command = self._commands.get(call.op)
            call.raised = Raised.from_exception(error, command.error_code if command else None)

    def _compare_arguments(self, call: Call, original_args: Record, store_args: Record) -> None:
        if self._checks_arguments(call.step):
            final_args = snapshot(store_args)
            if not is_json_equal(original_args, final_args):
                call.argument_change = find_difference(original_args, final_args)

    def record_fault(self, actor: int) -> None:
        """The kit injected a fault into the current call of `actor`, or just before it."""
        self._has_fault = self.instance.was_opened = True
        self._faulted_actors.add(actor)

    async def _recover(self, call: Call) -> Call:
        """A faulted call may raise. A later one is retried until it works or the timeout passes."""
        contract, clock = self.instance.subject.contract, self.instance.clock

        def has_failed() -> bool:
            has_exited = call.raised and call.raised.summary.startswith(ChildError.__name__)
            return call.raised is not None and not (has_exited or is_refusal(contract, call))

        if call.actor in self._faulted_actors:
            self._faulted_actors.remove(call.actor)
            call.faulted, call.blind = True, has_failed() or is_refusal(contract, call)
            return call
        stopwatch, handle = Stopwatch(), self.instance.get_handle(call.step.handle)
        delay_s = _FIRST_RETRY_DELAY_S
        for attempt in itertools.count():
            if not has_failed() or call.op == CLOSE or stopwatch.read_elapsed() > self.timeout:
                break
            call.faulted = call.blind = True
            if attempt >= _RECORDED_ATTEMPT_COUNT:
                self.calls.remove(call)
            if handle.on_loop:
                await asyncio.sleep(delay_s)
            else:
                time.sleep(delay_s)
            if clock.frozen:  # the store's backoff may read this clock
                clock.advance(round(delay_s * 1000))
            delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)
            call = Call(call.step, call.args, actor=call.actor)
            await self.perform_all([call], is_retry=True)
        return call

    def _checks_arguments(self, step: Step) -> bool:
        """Not once the fault is known, since it would stop nearly every program at a write."""
        subject = self.instance.subject
        if not subject.capabilities.is_identified:
            return False
        clause_id = subject.contract.get_clause_id(ARGUMENTS_UNCHANGED)
        return (
            clause_id in subject.contract.clauses
            and clause_id not in self._state.violated
            and (step.scramble_arguments or clause_id not in subject.settings.xfail)
        )

    async def _perform_builtin_step(self, step: Step, tracer: CallTracer | None) -> None:
        instance = self.instance
        handle = instance.get_handle(step.handle)
        if step.op == OPEN:
            await handle.open(tracer)
            instance.was_opened = True
        elif step.op == CLOSE:
            if handle.is_open:
                await handle.close()
        elif instance.clock.mode is TimeMode.REAL and handle.on_loop:
            await asyncio.sleep(step.args["ms"] / 1000)
        else:
            instance.clock.advance(step.args["ms"])

    def run[T](self, worker: Worker, work: Coroutine[Any, Any, T]) -> T:
        return self.wait_for(worker.start(work))

    def wait_for[T](self, future: Future[T]) -> T:
        self.poll_until(lambda: bool(wait([future], WATCH_INTERVAL_S).done))
        return self.get_result(future)

    def get_result[T](self, future: Future[T]) -> T:
        try:
            return future.result()
        except DebuggerExitError:
            raise KeyboardInterrupt from None
        except InternalError as error:
            self.instance.abort(error)  # a child may still be paused inside the call
            raise

    def poll_until(self, poll: Callable[[], bool]) -> None:
        """Check for hangs until `poll` returns true. It must block for a short interval."""
        try:
            while not poll():
                self.check_for_hang()
        except BaseException as error:
            self.instance.abort(error)
            raise

    def check_for_hang(self) -> None:
        raise_pending_interrupt()
        in_flight = self._in_flight.copy()
        self._stopwatches = {
            call: self._stopwatches.get(call) or Stopwatch(call.start_time) for call in in_flight
        }
        for call, tracer in in_flight.items():
            if call.op == ADVANCE:
                continue
            if tracer is not None:
                tracer.guard.raise_error()
            elapsed = self._stopwatches[call].read_elapsed(
                paused=bool(tracer and tracer.is_paused_or_in_hook)
            )
            if elapsed > self.timeout:
                thread = self.instance.get_worker(call.step.handle, call.actor or 0).thread
                frame = sys._current_frames().get(thread.ident or 0)
                stack = format_frames(traceback.extract_stack(frame)) if frame else ""
                raise HangError(
                    call, stack or self.instance.get_handle(call.step.handle).read_stderr_tail()
                )
            if elapsed > _BLOCKED_AFTER_S and self.instance.clock.frozen:
                # The store may be waiting on this clock for a dead process's lock to expire.
                self.instance.clock.advance(round(WATCH_INTERVAL_S * 1000))
