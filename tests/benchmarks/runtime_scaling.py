"""What one item costs at ten times the size, for the retain ledger and for journal replay.

A ratio near 1 means a constant cost an item; a scan would show about 10. Run it with
`python -m tests.benchmarks.runtime_scaling [small size]`.
"""

import asyncio
import contextlib
import gc
import sys
import time

from pytest_sema.reference import InMemoryWorkflowJournalStore, InMemoryWorkflowRunStore
from pytest_sema.reference.clock import VirtualClock
from pytest_sema.reference.retain import RetainConfig, SubagentRetainEntry, SubagentRetainLedger
from pytest_sema.reference.tasks import TaskSpec
from pytest_sema.reference.workflow import WorkflowEngine, WorkflowOptions

TTL_MS = 10**9
REPEATS = 3


async def release():
    pass


CHILD = SubagentRetainEntry(child_session_id="s", spec_snapshot=TaskSpec("work"), release=release)


@contextlib.contextmanager
def record_cost(costs, name, item_count):
    # Processor time, without the collector, whose passes grow with the whole heap.
    gc.collect()
    gc.disable()
    start_time = time.process_time()
    yield
    cost = (time.process_time() - start_time) / item_count
    gc.enable()
    costs[name] = min(cost, costs.get(name, cost))


async def measure_ledger(costs, size):
    clock = VirtualClock()
    ledger = SubagentRetainLedger(RetainConfig(ttl_ms=TTL_MS, max=size), clock=clock)
    old, new = ([f"{age}-{index}" for index in range(size)] for age in ("old", "new"))

    def settle(keys):
        for key in keys:
            clock.advance(1)
            ledger.mark_settled(key)

    def register(keys):
        for key in keys:
            ledger.register(key, CHILD)

    register(old)
    with record_cost(costs, "settle", size):
        settle(old)
    with record_cost(costs, "sweep, nothing due", size):
        for _ in range(size):
            ledger.sweep_expired()
    with record_cost(costs, "register with overflow", size):
        register(new)
        await ledger.drain()
    settle(new)
    with record_cost(costs, "sweep, all due", size):
        ledger.sweep_expired(clock.now() + TTL_MS)
        await ledger.drain()
    register(old)
    settle(old)
    with record_cost(costs, "evict", size):
        for key in old:
            await ledger.evict(key)
    assert ledger.size == 0


class StubRunner:
    async def run_task(self, spec, internals=None):
        return {"taskId": "t", "sessionId": "s", "status": "completed", "stats": {"tokens": 1}}


async def measure_replay(costs, size):
    async def script(ctx):
        for index in range(size):
            await ctx.agent(f"step {index}")

    stores = InMemoryWorkflowJournalStore(), InMemoryWorkflowRunStore()
    engine = WorkflowEngine(StubRunner(), *stores, clock=VirtualClock())
    source = await engine.run(script)
    with record_cost(costs, "journal replay", size):
        resumed = await engine.run(script, WorkflowOptions(resume_from_run_id=source.run_id))
    assert resumed.replayed == size


async def main(size):
    small, large = {}, {}
    for _ in range(REPEATS):
        for costs, item_count in ((small, size), (large, 10 * size)):
            await measure_ledger(costs, item_count)
            await measure_replay(costs, item_count)
    print(f"{'microseconds an item':24}{size:>9}{10 * size:>9}{'ratio':>7}")
    for name, cost in small.items():
        print(f"{name:24}{cost * 1e6:9.1f}{large[name] * 1e6:9.1f}{large[name] / cost:7.2f}")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 500))
