"""The stub worker, oracle, envs, runner and store that the machine passes to a repair loop."""

import asyncio
from typing import Any

import attrs

from pytest_sema.conformance.machines.support.fault_injection import InjectedError
from pytest_sema.conformance.values import Record, clone, snapshot
from pytest_sema.reference import InMemoryCheckpointStore
from pytest_sema.reference.journal import TaskResult
from pytest_sema.reference.repair import ExecResult, OracleResult
from pytest_sema.reference.runner import CheckpointingRunner, Suspend, TaskLeg
from pytest_sema.reference.tasks import RunInternals, TaskSpec

SPEC = TaskSpec("Make the tests pass.", session_id="first-session")
TRACE = 'Traceback:\n\t"naïve" \\ 100% 🙂 '
# The formats of a failure's trace, which is numbered by its attempt.
TRACE_FORMATS = {"short": TRACE + "{}.", "empty": "", "long": TRACE * 2100 + "{}."}


def make_legacy_bundle(attempts: int) -> Any:
    """A bundle in the format that has no `spentMicroUsd` or `activeElapsedMs`."""
    return {
        "failureTrace": TRACE,
        "diagnostics": ["off by one", "off by two", "wrong sign"][:attempts],
        "rejectedHypotheses": ["the cache", "the locale"],
        "attemptCount": attempts,
        "oracleTier": "trusted_visible",
    }


@attrs.frozen
class UnreachableEnv:
    """An env whose `exec` raises. It is attested by default, which must not lead to `fixed`.

    Instances compare equal, so a loop must compare envs by identity.
    """

    out_of_process: bool = True

    async def exec(self, command: str) -> ExecResult:
        raise InjectedError("the env is unreachable")


@attrs.frozen(eq=False)
class FailingEnv:
    """An env in which every command exits with `exit_code` and no output."""

    exit_code: int
    out_of_process: bool = False

    async def exec(self, command: str) -> ExecResult:
        return ExecResult(self.exit_code)


@attrs.define
class StubWorker:
    """A worker and its oracle. Each call waits until the machine supplies its result."""

    legs: list[TaskLeg] = attrs.Factory(list)
    grader_env: UnreachableEnv = attrs.Factory(UnreachableEnv)
    received_env: object = None
    received_evidence: object = None
    verdicts: list[OracleResult] = attrs.Factory(list)
    reports: list[Any] = attrs.Factory(list)
    warnings: list[object] = attrs.Factory(list)
    _pending_output: asyncio.Future[object] | None = None
    _pending_verdict: asyncio.Future[OracleResult] | None = None

    @property
    def is_working(self) -> bool:
        return self._pending_output is not None and not self._pending_output.done()

    @property
    def is_grading(self) -> bool:
        return self._pending_verdict is not None and not self._pending_verdict.done()

    async def run_leg(self, leg: TaskLeg) -> object:
        self.legs.append(leg)
        self._pending_output = asyncio.get_running_loop().create_future()
        return await self._pending_output

    async def grade_attempt(self, grader_env: object, evidence: object) -> OracleResult:
        self.received_env, self.received_evidence = grader_env, evidence
        self._pending_verdict = asyncio.get_running_loop().create_future()
        return await self._pending_verdict

    def finish_leg(self, output: object, cost: int, nested_cost: int) -> None:
        assert self._pending_output is not None
        self.legs[-1].spend(cost)
        self.legs[-1].spend(nested_cost, nested=True)
        if isinstance(output, Exception):
            self._pending_output.set_exception(output)
        else:
            self._pending_output.set_result(output)

    def finish_grading(self, verdict: OracleResult | Exception) -> None:
        assert self._pending_verdict is not None
        if isinstance(verdict, Exception):
            self._pending_verdict.set_exception(verdict)
        else:
            self.verdicts.append(verdict)
            self._pending_verdict.set_result(verdict)


@attrs.define
class RecordingRunner(CheckpointingRunner):
    """Records the last checkpoint state: the object passed to `put`, and a snapshot of it."""

    state_argument: Any = None
    state_snapshot: Record = attrs.Factory(dict)

    async def run_task(self, spec: TaskSpec, internals: RunInternals | None = None) -> TaskResult:
        """Clone the result, so that a port which compares strings by identity fails."""
        result: TaskResult = clone({"result": None, **await super().run_task(spec, internals)})
        return result

    def checkpoint_state(self, leg: TaskLeg, suspend: Suspend, elapsed_ms: int) -> Record:
        self.state_argument = super().checkpoint_state(leg, suspend, elapsed_ms)
        self.state_snapshot = snapshot(self.state_argument)
        state: Record = self.state_argument
        return state


class AsyncCheckpointStore:
    """The reference's in-memory store, with the awaitable `get` that `RepairDriver` calls."""

    def __init__(self) -> None:
        self._store = InMemoryCheckpointStore()
        self.put, self.resolve = self._store.put, self._store.resolve

    async def get(self, token: str) -> Any:
        return self._store.get(token)
