"""What one registry operation costs with ten times the handles.

A ratio near 1 means a constant cost; a scan would show about 10. Run it with
`python -m tests.benchmarks.registry_scaling [small size]`.
"""

import asyncio
import gc
import inspect
import sys
import time

from pytest_sema.reference.agents import InMemoryBackgroundAgentStore
from pytest_sema.reference.checkpoints import InMemoryCheckpointStore
from pytest_sema.reference.clock import VirtualClock
from pytest_sema.reference.registry import Access, AgentRegistry, AgentSpec, Outcome, RegistryConfig

BATCH_SIZE = 100
REPEATS = 7
DONE = Outcome("completed", result="done")
PARENT = Access("scope", session_id="parent")


class AsyncStoreAdapter:
    """Makes a store async, so that thread dispatch does not dominate the registry's own cost."""

    def __init__(self, store):
        self.store = store

    def __getattr__(self, method):
        async def call(*args, **kwargs):
            return getattr(self.store, method)(*args, **kwargs)

        return call


class RegistryBenchmark:
    """A registry of `size` handles, half running and half finished, all visible to one caller."""

    def __init__(self, size):
        self.size = size
        self.checkpoints = InMemoryCheckpointStore()
        self.registry = AgentRegistry(
            agents=AsyncStoreAdapter(InMemoryBackgroundAgentStore()),
            checkpoints=AsyncStoreAdapter(self.checkpoints),
            config=RegistryConfig(max_terminal_handles=size // 2),
            clock=VirtualClock(),
        )
        self.costs = {}
        for index in range(size):
            self.register(f"idle-{index}")
            if index % 2:
                self.registry.settle(f"idle-{index}", DONE)

    def register(self, agent):
        identity = {"scope": "scope", "parent_session_id": "parent", "owner": agent}
        self.registry.register(AgentSpec(id=agent, name="worker", description=agent, **identity))

    def list_operations(self):
        """Returns one agent's lifecycle operations, in order. Each takes the agent's id."""
        registry, tickets = self.registry, {}

        def park(agent):
            checkpoint = {"token": agent, "scope": "scope", "sessionId": agent, "status": "pending"}
            self.checkpoints.put(agent, {**checkpoint, "createdAt": 0, "state": {}})
            registry.park(agent, agent)

        async def claim(agent):
            tickets[agent] = (await registry.claim_parked(agent, PARENT)).ticket

        return {
            "register": self.register,
            "bind_session": lambda agent: registry.bind_session(agent, agent),
            "note_activity": registry.note_activity,
            "row_probe": lambda agent: registry.row_probe(agent)(),
            "resolve_name, shared name": lambda agent: registry.resolve_name("worker", PARENT),
            "resolve_name, prefer_running": lambda agent: registry.resolve_name(
                "worker", PARENT, prefer_running=True
            ),
            "resolve_name, description": lambda agent: registry.resolve_name(agent, PARENT),
            "attach_notify": lambda agent: registry.attach_notify(agent, lambda *_: "queued"),
            "deliver": lambda agent: registry.deliver(agent, PARENT, "hello"),
            "poll": lambda agent: registry.poll(agent, PARENT),
            "park": park,
            "claim_parked": claim,
            "consume_parked": lambda agent: registry.consume_parked(tickets[agent]),
            "finalize_resume": registry.finalize_resume,
            "settle": lambda agent: registry.settle(agent, DONE),
            "revive": lambda agent: registry.revive(agent, PARENT),
            "stop": lambda agent: registry.stop(agent, PARENT),
            "revive_stored": lambda agent: registry.revive_stored(agent, PARENT),
            "abort_for_owner": lambda agent: registry.abort_for_owner(Access("scope", agent)),
            "active_delegation_handles, another tree": lambda agent: (
                registry.active_delegation_handles("scope", agent)
            ),
            "running_labels (lists them all)": lambda agent: registry.running_labels(PARENT),
        }

    async def measure_costs(self, repeat):
        for name, operation in self.list_operations().items():
            await self.registry.flush()
            agents = [
                f"timed-{repeat}-{index}" for index in range(2 if "lists" in name else BATCH_SIZE)
            ]
            start_time = time.process_time()
            for agent in agents:
                if inspect.isawaitable(result := operation(agent)):
                    await result
            await self.registry.flush()
            cost = (time.process_time() - start_time) / len(agents)
            self.costs[name] = min(cost, self.costs.get(name, cost))


async def main(size):
    # The collector's passes grow with the whole heap, whatever the registry does.
    gc.disable()
    small, large = RegistryBenchmark(size), RegistryBenchmark(10 * size)
    for repeat in range(REPEATS):
        for benchmark in (small, large):
            await benchmark.measure_costs(repeat)
    print(f"{'microseconds an operation':42}{small.size:>9}{large.size:>9}{'ratio':>7}")
    for name, cost in small.costs.items():
        large_cost = large.costs[name]
        print(f"{name:42}{cost * 1e6:9.1f}{large_cost * 1e6:9.1f}{large_cost / cost:7.2f}")
    for benchmark in (small, large):
        await benchmark.registry.aclose()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000))
