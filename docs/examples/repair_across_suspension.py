"""A repair loop that waits three days for a human, and resumes with its cost and time totals.

Run it with `python docs/examples/repair_across_suspension.py`.
"""

import asyncio
import contextlib
import tempfile
from pathlib import Path

from pytest_sema.reference import SqliteCheckpointStore
from pytest_sema.reference.clock import VirtualClock
from pytest_sema.reference.repair import (
    LocalExecutionEnv,
    OracleResult,
    RepairLoopConfig,
    RepairResult,
    resume_repair_loop,
    run_repair_loop,
)
from pytest_sema.reference.runner import CheckpointingRunner, Suspend, TaskLeg
from pytest_sema.reference.tasks import TaskSpec

clock = VirtualClock()


async def worker(leg: TaskLeg) -> str | Suspend:
    leg.spend(100)
    clock.advance(1000)
    if leg.decision is not None:
        return "added the column" if leg.decision["approved"] else "changed nothing"
    if "no such column" in leg.spec.objective:
        return Suspend("human", card={"question": "May I change the schema?"})
    return "rewrote the query"


async def oracle(grader_env, evidence: str | None) -> OracleResult:
    if evidence == "added the column":
        return OracleResult("trusted_hidden", passed=True, cost_micro_usd=5)
    return OracleResult("trusted_hidden", False, trace="no such column: total", cost_micro_usd=5)


def print_result(result: RepairResult) -> None:
    bundle = result.bundle
    print(
        f"{result.status}, {result.terminal}: attempts {bundle['attemptCount']}, "
        f"spent {bundle['spentMicroUsd']}, active {bundle['activeElapsedMs']} ms"
    )


async def main(directory: Path) -> None:
    spec = TaskSpec("Make the invoice tests pass")
    config = RepairLoopConfig(
        oracle=oracle,
        grader_env=LocalExecutionEnv(),
        worker_env=LocalExecutionEnv(),
        max_attempts=3,
        total_timeout_ms=60_000,
        clock=clock,
    )
    with contextlib.closing(SqliteCheckpointStore(directory)) as checkpoints:
        runner = CheckpointingRunner(worker, checkpoints, clock=clock)
        parked = await run_repair_loop(runner, spec, config)
    print_result(parked)

    clock.advance(3 * 24 * 60 * 60 * 1000)

    # Only the token is needed from before, so this half could be another process.
    with contextlib.closing(SqliteCheckpointStore(directory)) as checkpoints:
        checkpoint = checkpoints.get(parked.checkpoint_token)
        print(checkpoint["state"]["card"]["question"])
        runner = CheckpointingRunner(worker, checkpoints, clock=clock)
        print_result(await resume_repair_loop(runner, spec, config, checkpoint, {"approved": True}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(main(Path(temporary_directory)))
