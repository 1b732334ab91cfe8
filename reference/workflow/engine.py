"""Running a workflow, and resuming one from its journal.

A resume is a new run with a new id. It takes the claim on its source, then loads the source's
journal, then runs the script from the top. Calls that match the journal are answered from it and
journaled again under the new id, so the new run can be resumed too.

These steps run as one task, the body. The caller waits for the first event that determines the
outcome: the body's completion, a failed append, the timeout, an abort, or its own cancellation.
Each leads to the same teardown, which is a separate task so that a second cancellation cannot skip
it. Teardown stops the agents before it releases the claim, and waits up to `release_timeout_ms` for
each.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from pytest_sema.reference.calling import call_store
from pytest_sema.reference.clock import Clock, SystemClock
from pytest_sema.reference.detached import detach, wait_with_timeout
from pytest_sema.reference.encoding import compact_json, get_utf8_size
from pytest_sema.reference.journal import (
    MAX_JOURNAL_RESULT_BYTES,
    ResumeClaimArgs,
    WorkflowJournalEntry,
    WorkflowJournalStore,
    journal_oversize_tombstone,
    oversize_journal_result,
)
from pytest_sema.reference.quantities import validate_optional_limit
from pytest_sema.reference.run_error import RunError
from pytest_sema.reference.runs import WorkflowRun, WorkflowRunStore
from pytest_sema.reference.tasks import Runner, random_id
from pytest_sema.reference.workflow.admission import ClaimLease, ProcessGuard
from pytest_sema.reference.workflow.context import WorkflowContext
from pytest_sema.reference.workflow.options import WorkflowOptions, WorkflowResult
from pytest_sema.reference.workflow.progress import Progress
from pytest_sema.reference.workflow.replay import Replay

type WorkflowScript = Callable[[WorkflowContext], Awaitable[Any]]

_PROCESS_GUARD = ProcessGuard()


@attrs.define
class WorkflowEngine:
    runner: Runner
    journal: WorkflowJournalStore
    runs: WorkflowRunStore | None = None
    clock: Clock = attrs.field(factory=SystemClock, kw_only=True)
    release_timeout_ms: float = attrs.field(
        default=5000, validator=validate_optional_limit, kw_only=True
    )
    """How long a finished run waits for its agents to stop, and then again for its stores."""
    guard: ProcessGuard = attrs.field(default=_PROCESS_GUARD, kw_only=True)
    """Engines with guards of their own behave as if they were in separate processes."""

    async def run(
        self, script: WorkflowScript, options: WorkflowOptions | None = None
    ) -> WorkflowResult:
        """Return a result, even for a failed run. Raise on a refusal or a claim or load error."""
        return await _Execution(self, script, options or WorkflowOptions()).run()

    def new_lease(self, key: ResumeClaimArgs) -> ClaimLease:
        return ClaimLease(self.journal, self.guard, key)

    async def require_unused_id(self, run_id: str, scope: str) -> None:
        """Raise if `run_id` has a journal, which a second run would partly overwrite."""
        if await call_store(self.journal.load, run_id, scope):
            raise RunError("workflow.duplicate_run", f"run {run_id!r} already has a journal")

    async def load_replay(self, source_run_id: str, scope: str) -> Replay:
        return Replay(await call_store(self.journal.load, source_run_id, scope))

    async def append(self, run_id: str, scope: str, entry: WorkflowJournalEntry) -> None:
        """Append `entry`, or a tombstone if the store would silently skip it as oversize."""
        serialized = compact_json(entry["result"])
        cap = getattr(self.journal, "max_result_bytes", None) or MAX_JOURNAL_RESULT_BYTES
        if oversize_journal_result(serialized, cap):
            tombstone = journal_oversize_tombstone(entry["result"], get_utf8_size(serialized))
            entry = {"callKey": entry["callKey"], "result": tombstone}
        await call_store(self.journal.append, run_id, scope, entry)


class _Execution:
    """One call of `WorkflowEngine.run`."""

    def __init__(
        self, engine: WorkflowEngine, script: WorkflowScript, options: WorkflowOptions
    ) -> None:
        self._engine = engine
        self._script = script
        self._options = options
        self._run_id = options.run_id or random_id("run")
        self._decided = asyncio.Event()
        self._value: Any = None
        self._error: BaseException | None = None
        self._refused = False
        self._lease: ClaimLease | None = None
        self._replay: Replay | None = None
        self._progress = Progress(engine.runs, self._build_initial_record(), engine.clock)
        self._context: WorkflowContext | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._appends: set[asyncio.Task[None]] = set()

    async def run(self) -> WorkflowResult:
        options = self._options
        self._engine.guard.enter(self._run_id, options.scope, options.resume_from_run_id)
        self._tasks.add(detach(self._body()))
        try:
            with contextlib.ExitStack() as watchers:
                self._watch_for_interruptions(watchers)
                await self._decided.wait()
        except BaseException as error:
            self._decide(error)
            raise
        finally:
            diagnostics = await asyncio.shield(detach(self._tear_down()))
        if self._refused and self._error is not None:
            raise self._error
        return WorkflowResult(
            run_id=self._run_id,
            status="completed" if self._error is None else "failed",
            value=self._value,
            error=self._error,
            replayed=self._context.replayed if self._context else 0,
            executed=self._context.executed if self._context else 0,
            replay_stop=self._replay.stop if self._replay else None,
            diagnostics=diagnostics,
        )

    def _decide(
        self, error: BaseException | None, value: Any = None, *, refused: bool = False
    ) -> None:
        """Record the outcome, unless one is already recorded, and cancel all work.

        Tasks are cancelled exactly once, so that an agent can await its own cleanup.
        """
        if not self._decided.is_set():
            self._decided.set()
            self._error, self._value, self._refused = error, value, refused
            if self._context is not None:
                self._tasks |= self._context.close()
            for task in self._tasks:
                task.cancel()

    def _watch_for_interruptions(self, watchers: contextlib.ExitStack) -> None:
        timeout_ms, signal = self._options.total_timeout_ms, self._options.signal
        if timeout_ms is not None and math.isfinite(timeout_ms):
            timeout_error = RunError("workflow.timeout", f"the run took more than {timeout_ms} ms")
            timer = self._engine.clock.call_later(timeout_ms, lambda: self._decide(timeout_error))
            watchers.callback(timer.cancel)
        if signal is not None:
            aborted = RunError("workflow.aborted", "the run was aborted")
            watchers.callback(signal.add_listener(lambda: self._decide(aborted)))

    async def _body(self) -> None:
        try:
            await self._admit()
            if self._decided.is_set():
                # The store suppressed the cancellation, and the claim may be released by now.
                return
            self._context = WorkflowContext(
                run_id=self._run_id,
                args=self._options.args,
                runner=self._engine.runner,
                progress=self._progress,
                append=self._append,
                replay=self._replay,
            )
            self._progress.begin()
            value = await self._script(self._context)
            await self._context.join()
        except BaseException as error:
            self._decide(error, refused=self._context is None)
            raise
        self._decide(None, value)

    async def _admit(self) -> None:
        source, scope = self._options.resume_from_run_id, self._options.scope
        # Before the claim: a duplicate would be granted the original's claim, and release it.
        if self._options.run_id:
            await self._engine.require_unused_id(self._run_id, scope)
        if source is not None and not self._decided.is_set():
            self._lease = self._engine.new_lease(
                {"source_run_id": source, "new_run_id": self._run_id, "scope": scope}
            )
            await self._lease.acquire()
            self._replay = await self._engine.load_replay(source, scope)

    async def _append(self, entry: WorkflowJournalEntry) -> None:
        # The agent's cost is already incurred, so a cancellation must not cancel the append.
        append = detach(self._engine.append(self._run_id, self._options.scope, entry))
        self._appends.add(append)
        append.add_done_callback(self._on_append_done)
        await asyncio.wait([append])
        append.result()

    def _on_append_done(self, append: asyncio.Task[None]) -> None:
        self._appends.discard(append)
        if not append.cancelled() and (error := append.exception()):
            # Fail the run here: a script could catch the error and leave a gap in its journal.
            self._decide(error)

    async def _tear_down(self) -> tuple[str, ...]:
        engine = self._engine
        try:
            tasks = self._tasks | self._appends
            await wait_with_timeout(engine.clock, engine.release_timeout_ms, tasks)
        finally:
            engine.guard.leave(self._run_id)
        cleanup_tasks: dict[str, asyncio.Task[str | None]] = {}
        if self._lease is not None:
            cleanup_tasks["releasing the resume claim"] = detach(self._lease.release())
        if self._context is not None:
            cleanup_tasks["recording progress"] = detach(self._progress.finish(self._error))
            cleanup_tasks["locating the journal"] = detach(self._locate())
        await wait_with_timeout(engine.clock, engine.release_timeout_ms, cleanup_tasks.values())

        diagnostics = [str(self._replay.stop)] if self._replay and self._replay.stop else []
        diagnostics += [
            message
            for name, task in cleanup_tasks.items()
            if (message := _describe_cleanup(name, task))
        ]
        return tuple(diagnostics)

    async def _locate(self) -> str | None:
        locator = getattr(self._engine.journal, "locator", None)
        location = await call_store(locator, self._run_id, self._options.scope) if locator else None
        return f"journal: {location}" if location else None

    def _build_initial_record(self) -> WorkflowRun:
        now = self._engine.clock.now()
        return {
            "id": self._run_id,
            "scope": self._options.scope,
            "status": "running",
            "createdAt": now,
            "startedAt": now,
            "name": self._options.name,
            "description": self._options.description,
            "originatingSessionId": self._options.originating_session_id,
            "phases": [],
            "agents": [],
            "stats": {"tokens": 0, "nested": {"tokens": 0}},
        }


def _describe_cleanup(name: str, task: asyncio.Task[str | None]) -> str | None:
    if not task.done() or task.cancelled():
        return f"{name} did not finish in time"
    if error := task.exception():
        return f"{name} failed: {error!r}"
    return task.result()
