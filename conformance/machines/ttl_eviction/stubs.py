"""The stub children, clock, error sink and registry that the machine passes to a ledger."""

import asyncio
from collections.abc import Callable
from typing import Any

import attrs

from pytest_sema.conformance.machines.support.fault_injection import InjectedError
from pytest_sema.conformance.values import clone
from pytest_sema.reference import InMemoryCheckpointStore
from pytest_sema.reference.clock import Timer, VirtualClock
from pytest_sema.reference.journal import TaskResult
from pytest_sema.reference.retain import DeferredNotify, EvictionFailure, SubagentRetainEntry
from pytest_sema.reference.runner import CheckpointingRunner, Suspend, TaskLeg
from pytest_sema.reference.tasks import RunInternals, TaskSpec

DEFAULT_TTL_MS = 100


class ReleaseError(InjectedError):
    """Raised by a child's release, and distinct from the faults of its sink and its runner."""


async def capture_release_error(remove: Callable[[], Any]) -> ReleaseError | None:
    try:
        await remove()
    except ReleaseError as error:
        return error
    return None


@attrs.define
class WallClock:
    """A clock that can run ahead of its timers, as it does after a process was suspended."""

    timers: VirtualClock
    offset_ms: int = 0

    def now(self) -> int:
        return self.timers.now() + self.offset_ms

    def call_later(self, delay_ms: float, callback: Callable[[], object]) -> Timer:
        return self.timers.call_later(delay_ms, callback)


@attrs.define
class StubFrame:
    flush_count: int = 0
    is_cancelled: bool = False  # before any flush

    def make_notification(self, cycle: int) -> DeferredNotify:
        def flush() -> None:
            self.flush_count += 1

        def cancel() -> None:
            self.is_cancelled = not self.flush_count

        return DeferredNotify(flush=flush, cancel=cancel, seq=cycle)


@attrs.define(eq=False)
class StubChild:
    """A child, which is also its own runner. Its release waits for `release_gate`, if given.

    A resume runs until `finish_event` is set, and then ends as `ending` specifies. An aborted
    resume stops working at once, but `run_task` returns only after `finish_resume`.
    """

    call_id: str
    own_ttl_ms: int | None = None
    release_fails: bool = False
    release_gate: asyncio.Event | None = None
    ledger_ttl_ms: int = DEFAULT_TTL_MS
    ending: str = "completed"
    finish_event: asyncio.Event | None = None
    _return_gate: asyncio.Event = attrs.Factory(asyncio.Event)
    # Expected state.
    is_running: bool = True
    has_settled: bool = False
    is_abandoned: bool = False
    resume_count: int = 0
    settled_at: int = 0
    timer_deadline: float = 0
    frame: StubFrame | None = None
    cancelled_frames: list[StubFrame] = attrs.Factory(list)
    # Observed calls.
    release_count: int = 0
    is_unmarked: bool = False
    leg: TaskLeg | None = None
    resume_status: str | None = None

    def __str__(self) -> str:
        return f"child {self.call_id!r}"

    @property
    def ttl_ms(self) -> int:
        return self.ledger_ttl_ms if self.own_ttl_ms is None else self.own_ttl_ms

    def is_expired(self, now: int) -> bool:
        return not self.is_running and now - self.settled_at >= self.ttl_ms

    def make_entry(self) -> SubagentRetainEntry:
        runner: Any = self
        return SubagentRetainEntry(
            child_session_id=f"session-{self.call_id}",
            spec_snapshot=TaskSpec("work", extras={"call": self.call_id}),
            internals_snapshot=RunInternals(parent_tool_call_id=self.call_id),
            release=self._release_session,
            runner=runner,
            ttl_ms=self.own_ttl_ms,
            unmark_continuation=lambda: setattr(self, "is_unmarked", True),
        )

    async def run_task(self, spec: TaskSpec, internals: RunInternals) -> TaskResult:
        self.finish_event, self.resume_status = asyncio.Event(), None
        runner = CheckpointingRunner(self._run_leg, InMemoryCheckpointStore())
        result: TaskResult = clone(await runner.run_task(spec, internals))
        self.resume_status = result["status"]
        if internals.signal and internals.signal.aborted:
            await self._return_gate.wait()
        if self.ending == "raised":
            raise InjectedError("the runner is unreachable")
        return result

    def finish_resume(self) -> None:
        """End any resume that is still in flight, even an aborted one."""
        self._return_gate.set()
        if self.finish_event:
            self.finish_event.set()

    async def _run_leg(self, leg: TaskLeg) -> object:
        assert self.finish_event is not None
        self.leg = leg
        await self.finish_event.wait()
        if self.ending == "failed":
            raise RuntimeError("the worker failed")
        return Suspend() if self.ending == "suspended" else "done"

    async def _release_session(self) -> None:
        self.release_count += 1
        if self.release_gate:
            await self.release_gate.wait()
        if self.release_fails:
            raise ReleaseError(f"the release of {self} failed")


@attrs.define
class StubSink:
    """Records each eviction failure, and then raises if `raises` is set."""

    raises: bool = False
    reports: list[EvictionFailure] = attrs.Factory(list)

    def __call__(self, report: EvictionFailure) -> None:
        self.reports.append(report)
        if self.raises:
            raise RuntimeError("the sink failed")


@attrs.define(eq=False)
class StubRegistry:
    callbacks: list[Callable[[str], object]] = attrs.Factory(list)

    def on_session_reap(self, callback: Callable[[str], object]) -> None:
        self.callbacks.append(callback)

    def reap_session(self, session_id: str) -> None:
        for callback in self.callbacks:
            callback(session_id)
