"""A test harness for the workflow engine."""

import asyncio
import contextlib

from pytest_sema.reference import (
    InMemoryWorkflowJournalStore,
    InMemoryWorkflowRunStore,
)
from pytest_sema.reference.clock import VirtualClock, sleep
from pytest_sema.reference.workflow import (
    ProcessGuard,
    WorkflowEngine,
    WorkflowOptions,
)
from tests.reference.runtime.doubles import (
    AsyncStoreAdapter,
    block_forever,
    quiesce,
    raise_store_error,
)

RELEASE_TIMEOUT_MS = 5000


class WorkflowHarness:
    """An engine on async stores, with agents that are scripted by their objectives."""

    def __init__(self):
        self.clock, self.executed_objectives = VirtualClock(), []
        self.journal = AsyncStoreAdapter(
            InMemoryWorkflowJournalStore(self.clock.now, max_result_bytes=999)
        )
        self.runs = AsyncStoreAdapter(InMemoryWorkflowRunStore())
        self.engine = WorkflowEngine(
            self, self.journal, self.runs, clock=self.clock, guard=ProcessGuard()
        )

    async def run_task(self, spec, internals=None):
        objective = spec.objective
        self.executed_objectives.append(objective)
        if objective == "slow":
            await sleep(self.clock, 100)
        elif objective == "raise":
            await raise_store_error()
        elif objective == "uncancellable":
            with contextlib.suppress(asyncio.CancelledError):
                await block_forever()
            await sleep(self.clock, 10 * RELEASE_TIMEOUT_MS)
        return {
            "taskId": "t",
            "sessionId": "s",
            "status": "failed" if objective == "fail" else "completed",
            "result": "é" * 500 if objective == "huge" else objective.upper(),
            "stats": {"tokens": 2, "nested": {"tokens": 1}},
        }

    def start(self, script, *, source=None, engine=None, **options):
        script = script if callable(script) else make_sequential_script(script)
        options = WorkflowOptions(resume_from_run_id=source, **options)
        return asyncio.create_task((engine or self.engine).run(script, options))

    async def advance(self, delay_ms):
        await quiesce()
        self.clock.advance(delay_ms)
        await quiesce()

    def load_results(self, run_id):
        return [entry["result"] for entry in self.journal.store.load(run_id, "default")]

    def is_claim_free(self):
        key = {"source_run_id": "src", "new_run_id": "probe", "scope": "default"}
        granted = self.journal.store.resume_claim(**key)["granted"]
        self.journal.store.release_resume_claim(**key)
        return granted


def make_sequential_script(objectives):
    async def script(ctx):
        return [(await ctx.agent(objective))["result"] for objective in objectives.split()]

    return script
