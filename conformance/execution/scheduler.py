"""Running actors concurrently, either unscheduled or in the order of a schedule.

For each schedule entry, one actor runs until it pauses or finishes. If it blocks on a lock that a
paused actor holds, the next entry starts after `blocked_timeout`. That timeout only affects the
interleaving: the verdict depends on the recorded history alone.
"""

import asyncio
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from queue import Empty, SimpleQueue
from typing import Any

import attrs

from pytest_sema.conformance.concurrency.tracer import SUSPENSION_PREFIX, CallTracer
from pytest_sema.conformance.concurrency.watchdog import WATCH_INTERVAL_S, Stopwatch
from pytest_sema.conformance.execution.caller import Caller
from pytest_sema.conformance.execution.restarts import restart_server
from pytest_sema.conformance.history import Pause, PreemptionPoint
from pytest_sema.conformance.program import ADVANCE, ScheduleEntry, Step
from pytest_sema.conformance.values import Record

_HAS_PROCFS = os.path.isdir("/proc/self/task")
_MIN_BLOCKED_TIMEOUT_S = 0.0002 if _HAS_PROCFS else 0.005
_BLOCKED_TIMEOUT_WHILE_RUNNING_S = 0.05


def _has_runnable_thread(pids: Iterable[int]) -> bool:
    """Distinguishes a CPU-starved actor from a blocked one without a long wait."""
    current_thread_id = str(threading.get_native_id())
    for pid in pids if _HAS_PROCFS else ():
        with contextlib.suppress(OSError):  # a thread may exit during the scan
            for thread_id in os.listdir(f"/proc/{pid}/task"):
                if thread_id != current_thread_id:
                    with open(f"/proc/{pid}/task/{thread_id}/stat", "rb", buffering=0) as stat:
                        if stat.read(128).rpartition(b") ")[2][:1] in (b"R", b"D"):
                            return True
    return False


@attrs.frozen
class _PendingPause:
    call_index: int
    point: PreemptionPoint
    start_time: float
    resumed: Future[Any]


@attrs.define
class _Actor:
    index: int
    steps: Sequence[tuple[Step, Record]]
    future: Future[None] | None = None
    done: bool = False
    task: asyncio.Task[Any] | None = None
    pending_pauses: list[_PendingPause] = attrs.Factory(list)


class Scheduler:
    def __init__(
        self,
        caller: Caller,
        actors: Sequence[Sequence[tuple[Step, Record]]],
        blocked_timeout: float,
    ) -> None:
        self.pauses: list[Pause] = []
        self.was_blocked = False
        self._caller, self._instance = caller, caller.instance
        self._actors = [_Actor(index, steps) for index, steps in enumerate(actors)]
        self._blocked_timeout = max(blocked_timeout, _MIN_BLOCKED_TIMEOUT_S)
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._schedule: Sequence[ScheduleEntry] = ()
        self._is_schedule_done = False

    def run_unscheduled(self) -> None:
        thread_actors = [
            actor for actor in self._actors if actor.steps and not self._is_on_loop(actor)
        ]
        barrier = threading.Barrier(len(thread_actors)) if thread_actors else None
        for actor in self._actors:
            self._start_actor(actor, None if self._is_on_loop(actor) else barrier)
        try:
            self._join_actors(barrier)
        finally:
            if barrier is not None:
                barrier.abort()

    def run_scheduled(self, schedule: Sequence[ScheduleEntry]) -> None:
        self._schedule = schedule
        schedule = [entry for entry in schedule if not entry.is_fault]  # those need no turn
        try:
            # Actors without a schedule entry run before the paused ones are resumed.
            scheduled = {entry.actor for entry in schedule}
            for entry in schedule:
                self._run_entry(entry)
            self._is_schedule_done = True
            for actor in sorted(self._actors, key=lambda actor: actor.index in scheduled):
                self._run_entry(ScheduleEntry(actor.index))
        except BaseException as error:
            self._resume_all()
            self._instance.abort(error)
            raise
        self._resume_all()
        self._join_actors()

    def _resume_all(self) -> None:
        self._is_schedule_done = True
        while not self._events.empty():
            self._process_event(0)
        for actor in self._actors:
            self._resume_actor(actor)

    def _is_on_loop(self, actor: _Actor) -> bool:
        return bool(actor.steps) and self._instance.get_handle(actor.steps[-1][0].handle).on_loop

    def _start_actor(self, actor: _Actor, barrier: threading.Barrier | None = None) -> None:
        if not actor.steps:
            actor.done = True
            return
        worker = self._instance.get_worker(actor.steps[-1][0].handle, actor.index)
        actor.future = worker.start(self._run_actor(actor, barrier))
        mark_done = functools.partial(setattr, actor, "done", True)
        actor.future.add_done_callback(lambda _: self._events.put(mark_done))

    async def _run_actor(self, actor: _Actor, barrier: threading.Barrier | None) -> None:
        if barrier is not None:
            barrier.wait()
        if self._is_on_loop(actor):
            actor.task = asyncio.current_task()
        own_code = self._instance.subject.capabilities.own_code
        for call_index, (step, args) in enumerate(actor.steps):
            entries = self._list_entries(actor, call_index)
            if any(entry.then == "restart" for entry in entries):
                self._restart_server(actor, call_index)
            stops = [(_get_location(entry), entry.nth) for entry in entries if entry.at]
            on_stop = functools.partial(self._on_stop, actor, call_index)
            tracer = None
            if stops:
                at_suspensions = any(at.startswith(SUSPENSION_PREFIX) for at, _ in stops)
                tracer = CallTracer(own_code, stops, on_stop, at_suspensions=at_suspensions)
            call = await self._caller.perform(step, args, tracer, actor.index)
            is_interrupted = call.blind and not call.faulted
            if is_interrupted or not self._instance.get_handle(step.handle).is_open:
                return

    def _list_entries(self, actor: _Actor, call_index: int) -> list[ScheduleEntry]:
        return [e for e in self._schedule if (e.actor, e.call) == (actor.index, call_index)]

    def _restart_server(self, actor: _Actor, call_index: int) -> None:
        start_time, point = time.perf_counter(), PreemptionPoint("", 1, "", 0)
        restart_server(self._instance.subject.settings.restart_command or "")
        self.pauses.append(Pause(actor.index, call_index, point, "restart", start_time, start_time))
        self._caller.record_fault(actor.index)

    def _on_stop(self, actor: _Actor, call_index: int, point: PreemptionPoint) -> Future[Any]:
        """Runs on the actor's thread."""
        resumed: Future[Any] = Future()
        pause = _PendingPause(call_index, point, time.perf_counter(), resumed)
        for entry in self._list_entries(actor, call_index):
            if entry.is_fault and (entry.at, entry.nth) == (point.at, point.nth):
                self._record_pause(actor, pause, entry.then, pause.start_time)
                self._caller.record_fault(actor.index)
                resumed.set_result(entry)
                return resumed
        self._events.put(lambda: actor.pending_pauses.append(pause))
        is_suspending = point.at.startswith(SUSPENSION_PREFIX)
        if is_suspending and actor.task is not None:  # now, before the loop can poll for the reply
            self._caller.cancelled.add(actor.index)
            actor.task.cancel()
        if self._is_schedule_done or is_suspending:
            _resume_call(resumed, None)
        return resumed

    def _run_entry(self, entry: ScheduleEntry) -> None:
        actor = self._actors[entry.actor]
        if actor.future is None:
            self._start_actor(actor)
        self._resume_actor(actor)
        self._wait_for_actor(actor)
        if not actor.pending_pauses or entry.then == "pause":
            return
        if entry.then == "cancel":
            assert actor.task is not None
            if not entry.at.startswith(SUSPENSION_PREFIX):
                self._caller.cancelled.add(actor.index)
                self._instance.workers.get_loop().loop.call_soon_threadsafe(actor.task.cancel)
            pause = actor.pending_pauses[0]
            self._record_pause(actor, pause, "cancel", pause.start_time)
            self._wait_for_actor(actor, until_done=True)
        else:
            self._resume_actor(actor, entry)
            self._caller.poll_until(
                lambda: actor.done or (self._process_event(WATCH_INTERVAL_S) and actor.done)
            )

    def _resume_actor(self, actor: _Actor, entry: ScheduleEntry | None = None) -> None:
        while actor.pending_pauses:
            pause = actor.pending_pauses.pop()
            if not pause.resumed.done():
                self._record_pause(
                    actor, pause, entry.then if entry else "pause", time.perf_counter()
                )
            _resume_call(pause.resumed, entry)

    def _record_pause(
        self, actor: _Actor, pause: _PendingPause, then: str, end_time: float
    ) -> None:
        self.pauses.append(
            Pause(actor.index, pause.call_index, pause.point, then, pause.start_time, end_time)
        )

    def _wait_for_actor(self, actor: _Actor, *, until_done: bool = False) -> None:
        """Wait until `actor` pauses, finishes, or appears to be blocked by a paused actor."""
        deadline = time.monotonic() + self._blocked_timeout
        if self._instance.limits.real_time:
            deadline += sum(args["ms"] for step, args in actor.steps if step.op == ADVANCE) / 1000
        while not actor.done and (until_done or not actor.pending_pauses):
            if not any(other.pending_pauses for other in self._actors):
                if not self._process_event(WATCH_INTERVAL_S):
                    self._caller.check_for_hang()
                continue
            overdue = time.monotonic() - deadline
            if self._process_event(max(-overdue, _MIN_BLOCKED_TIMEOUT_S if overdue >= 0 else 0)):
                continue
            is_runnable = _has_runnable_thread([os.getpid(), *self._instance.processes.get_pids()])
            if self._events.empty() and (
                not is_runnable or overdue > _BLOCKED_TIMEOUT_WHILE_RUNNING_S
            ):
                self.was_blocked = True
                return

    def _process_event(self, timeout: float) -> bool:
        try:
            self._events.get(timeout=timeout)()
        except Empty:
            return False
        return True

    def _join_actors(self, barrier: threading.Barrier | None = None) -> None:
        stopwatch = Stopwatch()

        def poll_actors() -> bool:
            if barrier and barrier.n_waiting and stopwatch.read_elapsed() > self._caller.timeout:
                barrier.abort()
            while not all(actor.done for actor in self._actors):
                if not self._process_event(WATCH_INTERVAL_S):
                    return False
                for actor in self._actors:
                    self._resume_actor(actor)
            return True

        self._caller.poll_until(poll_actors)
        for actor in self._actors:
            if actor.future is not None:
                self._caller.get_result(actor.future)
        if self._caller.cancelled:
            self._instance.workers.get_loop().wait_for_spawned(
                10 * self._blocked_timeout, self._caller.timeout
            )
            for call in self._caller.calls:
                if call.blind and call.actor is not None:
                    call.end_time = time.perf_counter()


def _get_location(entry: ScheduleEntry) -> str:
    """A call can only be cancelled as it suspends. It is paused at the end of that `await`."""
    return entry.at if entry.then == "cancel" else entry.at.removeprefix(SUSPENSION_PREFIX)


def _resume_call(resumed: Future[Any], entry: ScheduleEntry | None) -> None:
    with contextlib.suppress(InvalidStateError):  # a cancelled call no longer waits
        resumed.set_result(entry)
