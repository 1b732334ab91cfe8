"""The API through which a workflow script calls agents."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import attrs

from pytest_sema.reference.detached import detach
from pytest_sema.reference.journal import TaskResult, WorkflowJournalEntry
from pytest_sema.reference.run_error import RunError
from pytest_sema.reference.tasks import Runner, TaskSpec
from pytest_sema.reference.workflow.progress import Progress
from pytest_sema.reference.workflow.replay import Replay, workflow_agent_call_key


@attrs.define(kw_only=True)
class WorkflowContext:
    run_id: str
    args: Any
    _runner: Runner
    _progress: Progress
    _append: Callable[[WorkflowJournalEntry], Awaitable[None]]
    _replay: Replay | None
    replayed: int = attrs.field(default=0, init=False)
    executed: int = attrs.field(default=0, init=False)
    _in_flight: set[asyncio.Task[TaskResult]] = attrs.field(factory=set, init=False)
    _closed: bool = attrs.field(default=False, init=False)

    def phase(self, title: str) -> None:
        """Record the start of a phase in the run's progress."""
        self._require_open()
        self._progress.record_phase(title)

    def agent(self, spec: TaskSpec | str) -> asyncio.Task[TaskResult]:
        """Start an agent. Its result is in the journal before the script sees it.

        The ordinal is assigned here and not when the result is awaited, so it follows the script's
        order of calls, whichever agent finishes first.
        """
        self._require_open()
        spec = spec if isinstance(spec, TaskSpec) else TaskSpec(spec)
        ordinal = self.replayed + self.executed
        call_key = workflow_agent_call_key(ordinal, spec)
        recorded = self._replay.take(call_key) if self._replay else None
        if recorded is None:
            self.executed += 1
        else:
            self.replayed += 1
        self._progress.record_agent_start(call_key, replayed=recorded is not None)
        call = detach(self._call(ordinal, call_key, spec, recorded))
        self._in_flight.add(call)
        call.add_done_callback(self._in_flight.discard)
        return call

    def parallel(self, specs: Iterable[TaskSpec | str]) -> Awaitable[list[TaskResult]]:
        """Start all the agents concurrently. The results are in the order of `specs`."""
        if isinstance(specs, str):
            raise TypeError(f"parallel takes a list of specs, such as [{specs!r}]")
        return detach(_gather_results([self.agent(spec) for spec in specs]))

    async def join(self) -> None:
        """Wait for every agent that has been started."""
        while self._in_flight:
            await asyncio.wait(self._in_flight)

    def close(self) -> set[asyncio.Task[TaskResult]]:
        """Reject further calls and return the in-flight ones. Called by the engine."""
        self._closed = True
        return set(self._in_flight)

    def _require_open(self) -> None:
        if self._closed:
            raise RunError("workflow.ended", f"run {self.run_id!r} has ended")

    async def _call(
        self, ordinal: int, call_key: str, spec: TaskSpec, recorded: TaskResult | None
    ) -> TaskResult:
        try:
            result = await self._runner.run_task(spec) if recorded is None else recorded
        except Exception:
            self._require_open()
            self._progress.record_agent_end(ordinal, None)
            raise
        # An agent that ignores its cancellation must not write to a run that has ended.
        self._require_open()
        await self._append({"callKey": call_key, "result": result})
        self._progress.record_agent_end(ordinal, result)
        return result


async def _gather_results(calls: list[asyncio.Task[TaskResult]]) -> list[TaskResult]:
    return await asyncio.gather(*calls)
