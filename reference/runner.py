"""A runner that suspends and resumes through a checkpoint store.

A task runs in legs, each one call of the worker. A worker that returns `Suspend` ends its leg with
a checkpoint, and any runner on the same store can start the next leg from it. Resolving the
checkpoint is a compare-and-set, so exactly one runner does.

Cost incurred before a suspension is counted exactly once. The gate determines where:

    gate       the checkpoint's repair accounts    the stats of the next leg
    human      include this leg's cost             start from zero
    resource   exclude it                          start from this leg's stats
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from typing import Any, Literal

import attrs

from pytest_sema.reference.abort import AbortSignal
from pytest_sema.reference.calling import call_store
from pytest_sema.reference.checkpoints import Checkpoint, CheckpointStore
from pytest_sema.reference.clock import Clock, SystemClock
from pytest_sema.reference.journal import TaskResult, TaskStats
from pytest_sema.reference.run_error import RunError
from pytest_sema.reference.tasks import RunInternals, TaskSpec, random_id, sum_stats, total_cost


@attrs.frozen
class Suspend:
    """Returned by a worker to be called again after a decision."""

    gate: Literal["human", "resource"] = attrs.field(
        default="human", validator=attrs.validators.in_(("human", "resource"))
    )
    card: Any = None
    """JSON that is shown to the approver."""
    progress: Any = None
    """JSON for the worker's next leg."""


@attrs.define(kw_only=True)
class TaskLeg:
    """One call of a worker."""

    spec: TaskSpec
    task_id: str
    session_id: str
    internals: RunInternals
    stats: TaskStats
    decision: dict[str, Any] | None = None
    """None on a task's first leg."""
    progress: Any = None

    def spend(self, cost_micro_usd: int = 0, *, tokens: int = 0, nested: bool = False) -> None:
        """Add to the worker's own usage or, with `nested`, to that of its subtasks."""
        spent: TaskStats = {"tokens": tokens, "costMicroUsd": cost_micro_usd}
        if nested:
            spent = {"nested": {"tokens": tokens, "costMicroUsd": cost_micro_usd}}
        self.stats = sum_stats([self.stats, spent])


type Worker = Callable[[TaskLeg], Awaitable[object]]
"""Returns `Suspend`, text (`result`) or other JSON (`structuredOutput`), or raises to fail."""


@attrs.define
class CheckpointingRunner:
    worker: Worker
    checkpoints: CheckpointStore
    scope: str = "default"
    clock: Clock = attrs.field(factory=SystemClock)
    new_id: Callable[[str], str] = random_id

    async def run_task(self, spec: TaskSpec, internals: RunInternals | None = None) -> TaskResult:
        leg = TaskLeg(
            spec=spec,
            task_id=self.new_id("task"),
            session_id=spec.session_id or self.new_id("session"),
            internals=internals or RunInternals(),
            stats=sum_stats([]),
        )
        return await self._run_leg(leg)

    async def resume(
        self, token: str, decision: dict[str, Any], internals: RunInternals | None = None
    ) -> TaskResult:
        checkpoint = await call_store(self.checkpoints.get, token)
        if checkpoint is None or checkpoint["scope"] != self.scope:
            raise RunError(
                "checkpoint.not_found", f"no checkpoint {token!r} in scope {self.scope!r}"
            )
        # Decode before resolving, so that an unreadable checkpoint stays pending.
        leg = self.restore_leg(checkpoint, decision, internals or RunInternals())
        if not await call_store(self.checkpoints.resolve, token, self.scope, decision):
            raise RunError(
                "checkpoint.not_pending", f"checkpoint {token!r} is already resolved or expired"
            )
        return await self._run_leg(leg)

    def checkpoint_state(self, leg: TaskLeg, suspend: Suspend, elapsed_ms: int) -> dict[str, Any]:
        state = {
            "taskId": leg.task_id,
            "spec": leg.spec.to_record(),
            "gate": suspend.gate,
            "card": suspend.card,
            "progress": suspend.progress,
        }
        included_cost = 0
        if suspend.gate == "human":
            included_cost = total_cost(leg.stats)
        else:
            state["carriedStats"] = leg.stats
        if (bundle := leg.internals.repair_bundle) is not None:
            state["repairBundle"] = _add_amounts(bundle, spentMicroUsd=included_cost)
        if (accounts := leg.internals.repair_accounts) is not None:
            state["repairAccounts"] = _add_amounts(
                accounts, spentMicroUsd=included_cost, activeElapsedMs=elapsed_ms
            )
        return deepcopy(state)

    def restore_leg(
        self, checkpoint: Checkpoint, decision: dict[str, Any], internals: RunInternals
    ) -> TaskLeg:
        state = checkpoint["state"]
        try:
            spec, task_id = TaskSpec.from_record(state["spec"]), state["taskId"]
        except KeyError as error:
            raise RunError(
                "checkpoint.unreadable",
                f"the state of checkpoint {checkpoint['token']!r} lacks {error}",
            ) from error
        return TaskLeg(
            spec=spec,
            task_id=task_id,
            session_id=checkpoint["sessionId"],
            internals=attrs.evolve(
                internals,
                repair_bundle=state.get("repairBundle"),
                repair_accounts=state.get("repairAccounts"),
            ),
            stats=state.get("carriedStats") or sum_stats([]),
            decision=decision,
            progress=state.get("progress"),
        )

    async def _run_leg(self, leg: TaskLeg) -> TaskResult:
        start_time = self.clock.now()
        try:
            output = await self._run_worker(leg)
        except Exception as error:
            code = getattr(error, "code", None)
            return _build_result(leg, "failed") | {
                "errorCode": code if isinstance(code, str) else "task.failed",
                "errorMessage": f"{type(error).__name__}: {error}",
            }
        if isinstance(output, Suspend):
            token = await self._park(leg, output, max(0, self.clock.now() - start_time))
            return _build_result(leg, "suspended") | {"checkpointToken": token}
        if output is None or isinstance(output, str):
            return _build_result(leg, "completed") | {"result": output}
        return _build_result(leg, "completed") | {"structuredOutput": output}

    async def _run_worker(self, leg: TaskLeg) -> object:
        signal = leg.internals.signal or AbortSignal()
        work = asyncio.ensure_future(self.worker(leg))
        unsubscribe = signal.add_listener(work.cancel)
        try:
            return await work
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if signal.aborted and caller is not None and not caller.cancelling():
                raise RunError("task.aborted", "the task was aborted") from None
            raise
        finally:
            unsubscribe()

    async def _park(self, leg: TaskLeg, suspend: Suspend, elapsed_ms: int) -> str:
        checkpoint: Checkpoint = {
            "token": self.new_id("checkpoint"),
            "scope": self.scope,
            "sessionId": leg.session_id,
            "status": "pending",
            "createdAt": self.clock.now(),
            "state": self.checkpoint_state(leg, suspend, elapsed_ms),
        }
        await call_store(self.checkpoints.put, checkpoint["token"], checkpoint)
        return checkpoint["token"]


def _add_amounts(record: Mapping[str, Any], **amounts: int) -> dict[str, Any]:
    return {
        **record,
        **{name: (record.get(name) or 0) + amount for name, amount in amounts.items()},
    }


def _build_result(leg: TaskLeg, status: str) -> TaskResult:
    return {
        "taskId": leg.task_id,
        "sessionId": leg.session_id,
        "status": status,
        "stats": leg.stats,
    }
