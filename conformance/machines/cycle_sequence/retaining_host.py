"""A host that keeps its children in a retain ledger, and wakes them through it.

If a child ends while one of its helpers still runs, its completion frame is deferred until the
registry reports quiescence. Until then a wake cancels the frame, and an eviction sends it.
"""

import asyncio
import functools
from collections import defaultdict
from typing import Any

import attrs

from pytest_sema.conformance.machines.cycle_sequence import cycle_clauses as clauses
from pytest_sema.conformance.machines.cycle_sequence.cycle_clauses import MAX_RESUMES
from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import (
    MAX_AGE_MS,
    Checker,
    Operation,
    ReplicaCluster,
)
from pytest_sema.conformance.machines.registry.entities import Replica, Run
from pytest_sema.conformance.machines.registry.hooks import Event, on
from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.registry import Access, AgentSpec, Outcome
from pytest_sema.reference.retain import (
    DeferredNotify,
    RetainConfig,
    SubagentRetainEntry,
    resume_retained,
)
from pytest_sema.reference.run_error import RunError
from pytest_sema.reference.tasks import RunInternals, TaskSpec

_LEDGER_CONFIG = RetainConfig(ttl_ms=4 * MAX_AGE_MS, max=3)


@attrs.define(eq=False)
class _Frame:
    run: Run
    send_count: int = 0
    is_cancelled: bool = False


@attrs.define(eq=False)
class _Child:
    """A retained child, and the task runner of its resumes."""

    run: Run
    launch_count: int = 0
    frame: _Frame | None = None
    task_result: asyncio.Future[Any] | None = None

    async def run_task(self, spec: TaskSpec, internals: RunInternals | None = None) -> Any:
        self.launch_count += 1
        if self.frame is not None and not self.frame.send_count:
            self.frame.is_cancelled = True
        self.task_result = asyncio.get_running_loop().create_future()
        return await self.task_result


@attrs.define
class _HostState:
    ledger: Any
    children: dict[str, _Child] = attrs.Factory(dict)
    helper_ids: list[str] = attrs.Factory(list)
    frames: list[_Frame] = attrs.Factory(list)


async def _keep_transcript() -> None:
    """The transcript belongs to the row, which outlives the ledger's entry."""


class RetainingHost(Checker):
    """Adds a ledger to each replica, and checks its cycle counts and completion frames."""

    def __init__(self, cluster: ReplicaCluster) -> None:
        super().__init__(cluster)
        ledger_type = cluster.part.context.components["retain_ledger"]
        self._hosts = defaultdict[Replica, _HostState](
            lambda: _HostState(ledger_type(_LEDGER_CONFIG, clock=cluster.clock))
        )

    def assert_cycles_count_launches(self) -> None:
        """Requires an idle loop: a launch is counted one iteration after the increment."""
        for replica in self.cluster.replicas:
            host = self._hosts[replica]
            for agent_id, child in host.children.items():
                if (entry := host.ledger.get(agent_id)) is not None and entry.settled:
                    self.expect(
                        clauses.LEDGER_SEQ,
                        entry.cycle_seq == 1 + child.launch_count <= 1 + MAX_RESUMES,
                        f"cycle_seq to be 1 + the launch count, which is at most {MAX_RESUMES}",
                        f"cycle {entry.cycle_seq} after {child.launch_count} launches",
                    )

    def assert_frames_sent_at_most_once(self) -> None:
        for frame in [*host.frames for host in self._hosts.values()]:
            if frame.send_count:
                self.expect(
                    clauses.ONE_FRAME,
                    frame.send_count == 1 and not frame.is_cancelled,
                    f"at most one frame for cycle {frame.run.seq}, and none after a wake",
                    "a frame after a wake" if frame.is_cancelled else f"{frame.send_count} frames",
                )

    def _get_retained(self, operation: Operation) -> tuple[Any, _Child] | tuple[None, None]:
        host, agent_id = self._hosts[operation.replica], operation.agent.id
        entry = host.ledger.get(agent_id)
        return (None, None) if entry is None else (entry, host.children[agent_id])

    @on(Event.EXECUTE, operations.spawn_agent)
    async def spawn_and_retain(self, operation: Operation) -> Run:
        run = await operations.spawn_agent(operation)
        host, agent, registry = self._hosts[operation.replica], operation.agent, operation.registry
        child: Any = _Child(run)
        host.children[agent.id] = child
        entry = SubagentRetainEntry(
            child_session_id=agent.session_id,
            spec_snapshot=TaskSpec("work"),
            release=_keep_transcript,
            runner=child,
            unmark_continuation=functools.partial(registry.unmark_retained, agent.id),
        )
        if (retained := host.ledger.register(agent.id, entry)) is not None:
            registry.mark_retained(agent.id)
            seq = retained.cycle_seq
            self.expect(clauses.INITIAL_SEQ, seq == 1, "cycle 1 in the ledger", seq)
        return run

    @on(Event.EXECUTE, operations.finish_run)
    async def finish_and_defer_frame(self, operation: Operation, **args: Any) -> Any:
        is_first = operation.run is not None and not operation.run.has_reported_outcome
        if (result := await operations.finish_run(operation, **args)) and is_first:
            entry, child = self._get_retained(operation)
            if child and child.run is operation.run:
                self._defer_frame(operation, entry, child)
                self._end_task(operation, child, "completed")
        return result

    @on(Event.EXECUTE, operations.park_agent)
    async def park_and_suspend(self, operation: Operation, **args: Any) -> str | None:
        if token := await operations.park_agent(operation, **args):
            _, child = self._get_retained(operation)
            if child and child.run is operation.run:
                self._end_task(operation, child, "suspended")
        return token

    @on(Event.EXECUTE, operations.wake_agent)
    async def wake_through_ledger(self, operation: Operation, **args: Any) -> Any:
        ledger = self._hosts[operation.replica].ledger
        ledger.sweep_expired()
        entry, child = self._get_retained(operation)
        if entry is None or child is None:
            return await operations.wake_agent(operation, **args)
        results: list[Any] = []

        async def admit_resume(abort: AbortController) -> None:
            results.append(await operations.wake_agent(operation, abort=abort, **args))
            if not isinstance(results[0], Run):
                raise RunError("resume.refused", "the registry refused the revival")
            child.run = results[0]

        was_idle = not entry.running
        try:
            await resume_retained(ledger, operation.agent.id, "go on", admit=admit_resume)
        except RunError as refusal:
            if was_idle and not results:
                self.expect(
                    clauses.LEDGER_SEQ,
                    child.launch_count == MAX_RESUMES,
                    f"a refusal only after {MAX_RESUMES} launches",
                    f"{refusal.code} after {child.launch_count}",
                )
        return results[0] if results else None

    async def start_helper(self, operation: Operation) -> None:
        helper_id = self.cluster.generate_id("helper")
        spec = AgentSpec(scope=self.cluster.scope, id=helper_id, owner=operation.agent.session_id)
        self._hosts[operation.replica].helper_ids.append(operation.registry.register(spec))

    async def finish_helpers(self, operation: Operation) -> None:
        host = self._hosts[operation.replica]
        while host.helper_ids:
            operation.registry.settle(host.helper_ids.pop(), Outcome("completed"))
        for frame in host.frames:
            self._expect_send_count(frame, int(not frame.is_cancelled), "the last helper has ended")

    async def evict_child(self, operation: Operation) -> None:
        _, child = self._get_retained(operation)
        if child:
            await self._hosts[operation.replica].ledger.evict(operation.agent.id)
            if child.frame and not child.frame.is_cancelled:
                self._expect_send_count(child.frame, 1, "an eviction")

    def _expect_send_count(self, frame: _Frame, expected: int, event: str) -> None:
        message = f"a frame count of {expected} after {event}"
        self.expect(clauses.ONE_FRAME, frame.send_count == expected, message, frame.send_count)

    def _end_task(self, operation: Operation, child: _Child, status: str) -> None:
        ledger = self._hosts[operation.replica].ledger
        if child.task_result is not None:
            child.task_result.set_result({"status": status})
            child.task_result = None
        elif status == "suspended":
            ledger.abandon(operation.agent.id)
        else:
            ledger.mark_settled(operation.agent.id)

    def _defer_frame(self, operation: Operation, entry: Any, child: _Child) -> None:
        frame = child.frame = _Frame(child.run)
        self._hosts[operation.replica].frames.append(frame)

        def send_on_quiescence() -> None:
            entry.deferred_notify = None
            frame.send_count += 1

        def flush_frame() -> None:
            unsubscribe()
            frame.send_count += 1

        helper_access = Access(self.cluster.scope, owner=operation.agent.session_id)
        unsubscribe = operation.registry.on_quiescent(helper_access, send_on_quiescence)
        if not frame.send_count:
            entry.deferred_notify = DeferredNotify(
                cancel=unsubscribe, flush=flush_frame, seq=entry.cycle_seq
            )
