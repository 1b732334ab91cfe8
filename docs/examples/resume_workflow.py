"""Kill a workflow halfway, then resume it from SQLite in another process.

Run it with `python docs/examples/resume_workflow.py`.
"""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_sema.reference import (
    InMemoryCheckpointStore,
    SqliteWorkflowJournalStore,
    SqliteWorkflowRunStore,
)
from pytest_sema.reference.runner import CheckpointingRunner, TaskLeg
from pytest_sema.reference.workflow import WorkflowContext, WorkflowEngine, WorkflowOptions


async def write_report(ctx: WorkflowContext) -> str:
    ctx.phase("research")
    findings = await ctx.parallel(["read the logs", "read the metrics"])
    ctx.phase("writing")
    draft = await ctx.agent(f"draft from {len(findings)} findings")
    final = await ctx.agent(f"polish {draft['result']}")
    return final["result"]


async def run(directory: Path, options: WorkflowOptions, *, hang_at: str | None = None) -> None:
    async def worker(leg: TaskLeg) -> str:
        print("running:", leg.spec.objective, flush=True)
        if leg.spec.objective == hang_at:
            await asyncio.sleep(60)
        return f"<{leg.spec.objective}>"

    with (
        contextlib.closing(SqliteWorkflowJournalStore(directory)) as journal,
        contextlib.closing(SqliteWorkflowRunStore(directory)) as runs,
    ):
        runner = CheckpointingRunner(worker, InMemoryCheckpointStore())
        result = await WorkflowEngine(runner, journal, runs).run(write_report, options)
    print(f"{result.status}: {result.replayed} replayed, {result.executed} run")
    print(result.replay_stop)
    print(result.value)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, __file__, directory]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
            for line in first.stdout:
                print(line, end="")
                if "draft" in line:
                    first.kill()
        print("killed")
        asyncio.run(run(Path(directory), WorkflowOptions(resume_from_run_id="first")))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        options = WorkflowOptions(run_id="first")
        asyncio.run(run(Path(sys.argv[1]), options, hang_at="draft from 2 findings"))
