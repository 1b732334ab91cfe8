"""The scripts, runners and stores that the two workflow parts pass to an engine.

A script is a string with one letter per step. Any letter not listed is an agent that completes.

    x   an agent that fails
    z   an agent whose result is too large to journal
    !   an agent whose runner raises
    P   the start of a phase
    .   a pause, until the machine calls `unpause`

Results are copied, as they would be by serialization.
"""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Collection, Coroutine
from enum import StrEnum
from typing import Any

import attrs

from pytest_sema.conformance.machines.support.fault_injection import InjectedError
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.values import Record, snapshot
from pytest_sema.reference import MAX_JOURNAL_RESULT_BYTES, InMemoryWorkflowJournalStore
from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.tasks import TaskSpec
from pytest_sema.reference.workflow import WorkflowOptions

FAILING, OVERSIZE, RAISING, PHASE, PAUSE = "x", "z", "!", "P", "."
OWN_TOKENS, NESTED_TOKENS = 3, 400
MAX_BACKGROUND_DELAY_MS = 60_000  # the time that an engine has for a background write


class Fault(StrEnum):
    """The values are those of a rule's `trouble`, after the method name."""

    ERROR_BEFORE_COMMIT = "raises"
    ERROR_AFTER_COMMIT = "raises too late"
    HANG_AFTER_COMMIT = "hangs"
    CONFLICT = "loses"


@attrs.define(eq=False)
class FaultyStore:
    """An async proxy of `store` that injects `faults`, which is keyed by method name.

    The key "load ID" selects the loads of one run. With `first_call_only`, a fault affects one call
    and its retries.
    """

    store: Any
    faults: dict[str, Fault] = attrs.Factory(dict)
    first_call_only: bool = False
    hidden_methods: Collection[str] = ()
    latency_ms: int | None = None
    faulted_calls: list[object] = attrs.Factory(list)

    def __getattr__(self, name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        if name in self.hidden_methods:
            raise AttributeError(f"the store has no {name}")
        method = getattr(self.store, name)

        async def call(*args: Any, **kwargs: Any) -> Any:
            if self.latency_ms is not None:
                await asyncio.sleep(self.latency_ms / 1000)
            key = f"load {args[0]}" if name == "load" and args else name
            fault = self._select_fault(key, (args, kwargs))
            if fault is Fault.CONFLICT:
                return False
            if fault is not Fault.ERROR_BEFORE_COMMIT:
                result = method(*args, **kwargs)
                result = await result if inspect.isawaitable(result) else snapshot(result)
            if fault is Fault.HANG_AFTER_COMMIT:
                await asyncio.Event().wait()
            if fault:
                raise InjectedError(f"injected error in the store's {name}")
            return result

        return call

    def _select_fault(self, name: str, arguments: object) -> Fault | None:
        is_exempt = self.first_call_only and self.faulted_calls[:1] not in ([], [arguments])
        if name not in self.faults or is_exempt:
            return None
        self.faulted_calls.append(arguments)
        return self.faults[name]


@attrs.define(eq=False)
class RecordingJournal:
    """Logs loads, claims and releases. A claim awaits `claim_response`, or else is granted."""

    claim_response: asyncio.Future[Record] | None = None
    log: list[tuple[str, object]] = attrs.Factory(list)
    appended: list[Record] = attrs.Factory(list)
    _store: InMemoryWorkflowJournalStore = attrs.Factory(InMemoryWorkflowJournalStore)

    async def load(self, run_id: str, scope: str) -> Any:
        self.log.append(("load", run_id))
        return snapshot(self._store.load(run_id, scope))

    async def append(self, run_id: str, scope: str, entry: Any) -> None:
        self.appended.append(snapshot(entry))
        self._store.append(run_id, scope, entry)

    async def locator(self, run_id: str, scope: str) -> str:
        return f"journals/{scope}/{run_id}.jsonl"

    async def resume_claim(self, **key: str) -> Record:
        pending = self.claim_response
        response = await asyncio.shield(pending) if pending else {"granted": True}
        self.log.append(("grant" if response["granted"] else "refusal", key))
        return response

    async def release_resume_claim(self, **key: str) -> None:
        self.log.append(("release", key))


@attrs.define(eq=False)
class StubRun:
    """The script and the runner of one run. Every agent's result is unique.

    `produced` holds the results that the runner returned, and `received` those that the script got.
    """

    id: str
    letters: str
    agent_ms: int = 0
    oversize_bytes: int = MAX_JOURNAL_RESULT_BYTES
    spec_extras: Record = attrs.Factory(dict)
    output: Record | None = None  # the payload fields of every result, in place of the default
    ignores_errors: bool = False  # even a cancellation
    context: Any = None
    completed_steps: str = ""
    runner_error_count: int = 0
    produced: list[Record] = attrs.Factory(list)
    received: list[Record] = attrs.Factory(list)
    abort: AbortController = attrs.Factory(AbortController)
    task: asyncio.Task[Any] = attrs.field(init=False, repr=False)
    _pause: asyncio.Future[None] | None = None

    @property
    def has_started(self) -> bool:
        return self.context is not None

    @property
    def is_paused(self) -> bool:
        return self._pause is not None and not self._pause.done()

    def launch(self, part: RuntimePart, journal: Any, runs: Any, options: WorkflowOptions) -> None:
        """Set `task` to an execution of this run on a new engine."""

        async def execute() -> Any:
            engine_type = part.context.components["workflow_engine"]
            engine = engine_type(self, journal, runs, clock=part.clock)
            return await engine.run(self.run_script, options)

        self.task = part.start(execute())

    def unpause(self) -> None:
        assert self._pause is not None
        self._pause.set_result(None)

    async def run_script(self, context: Any) -> str:
        self.context = context
        ignored_errors = (Exception, asyncio.CancelledError) if self.ignores_errors else ()
        for letter in self.letters:
            with contextlib.suppress(*ignored_errors):
                await self._run_step(letter)
            self.completed_steps += letter
        return self.letters

    async def _run_step(self, letter: str) -> None:
        if letter == PAUSE:
            self._pause = asyncio.get_running_loop().create_future()
            await self._pause
        elif letter != PHASE:
            spec = TaskSpec(letter, extras=self.spec_extras)
            self.received.append(snapshot(await self.context.agent(spec)))
        elif hasattr(self.context, "phase"):
            self.context.phase(f"phase {self.completed_steps.count(PHASE) + 1}")

    async def run_task(self, spec: TaskSpec, internals: object = None) -> Any:
        letter = spec.objective
        self.produced.append(result := self._build_result(letter))
        self.runner_error_count += letter == RAISING
        await self._delay_result()
        if letter == RAISING:
            raise InjectedError("injected error in the runner")
        return snapshot(result)

    async def _delay_result(self) -> None:
        await asyncio.sleep(self.agent_ms / 1000)

    def _build_result(self, letter: str) -> Record:
        name = f"{self.id}-{len(self.produced)}"
        text = "z" * self.oversize_bytes if letter == OVERSIZE else f'"{letter}" é\n'
        return {
            "taskId": f"{name}-task",
            "sessionId": f"{name}-session",
            "status": "failed" if letter == FAILING else "completed",
            **({"result": text} if self.output is None else self.output),
            "stats": {"tokens": OWN_TOKENS, "nested": {"tokens": NESTED_TOKENS}},
        }


@attrs.define(eq=False, kw_only=True)
class ResumableRun(StubRun):
    """A run whose steps are all agents. With `waits`, a final agent blocks until `unblocked`."""

    scope: str
    parallel: bool
    waits: bool
    without_claims: bool
    deadline: int
    source: ResumableRun | None = None
    is_blocked: bool = False
    script_raises: bool = False
    unblocked: asyncio.Event = attrs.Factory(asyncio.Event)

    @property
    def replayed_count(self) -> int:
        return len(self.letters) - len(self.produced)

    async def run_script(self, context: Any) -> str:
        self.context = context
        specs = [TaskSpec(letter) for letter in self.letters]
        if self.parallel:
            self.received = snapshot(list(await context.parallel(specs)))
        else:
            self.received = [snapshot(await context.agent(spec)) for spec in specs]
        if self.waits:
            await context.agent(TaskSpec(f"wait in {self.id}"))
        if self.script_raises:
            raise InjectedError("injected error in the script")
        return self.letters

    async def run_task(self, spec: TaskSpec, internals: object = None) -> Any:
        if not spec.objective.startswith("wait"):
            return await super().run_task(spec)
        self.is_blocked = True
        await self.unblocked.wait()
        return self._build_result(spec.objective)

    async def _delay_result(self) -> None:
        # Parallel agents finish out of order.
        for _ in range(len(self.letters) - len(self.produced) if self.parallel else 0):
            await asyncio.sleep(0)
