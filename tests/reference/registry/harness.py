"""Registry replicas over shared in-memory stores, with a virtual clock and fault injection."""

import asyncio
import functools
import inspect
import itertools

from pytest_sema.conformance.machines.registry.scripts.interceptor import CallHook, StoreInterceptor
from pytest_sema.conformance.machines.support.fault_injection import InjectedError
from pytest_sema.reference.agents import InMemoryBackgroundAgentStore
from pytest_sema.reference.checkpoints import InMemoryCheckpointStore
from pytest_sema.reference.clock import VirtualClock
from pytest_sema.reference.registry import (
    Access,
    AgentRegistry,
    AgentSpec,
    InMemoryMailbox,
    InMemoryTranscriptStore,
    Outcome,
    RegistryConfig,
)
from pytest_sema.reference.tool_results import InMemoryToolResultStore

SCOPE = "tenant"
PARENT_ACCESS = Access(SCOPE, owner="task", session_id="parent")
UNRELATED_ACCESS = Access(SCOPE, owner="other task", session_id="other session")
COMPLETED = Outcome("completed", result="done")
HEARTBEAT_MS = RegistryConfig().heartbeat_ms


def make_spec(**fields):
    return AgentSpec(**{"scope": SCOPE, "owner": "task", "parent_session_id": "parent", **fields})


async def drain_event_loop():
    """Let every task run until it blocks."""
    for _ in range(30):
        await asyncio.sleep(0)


async def start_task(awaitable):
    task = asyncio.ensure_future(awaitable)
    await drain_event_loop()
    return task


class FaultQueue(StoreInterceptor):
    """One replica's faults, queued by call name, such as "agents.update"."""

    def fail_call(self, name, phase="before", times=1):
        def raise_error():
            raise InjectedError(f"injected {phase} the commit of {name}")

        self.hooks[name].extend([CallHook(phase, raise_error)] * times)

    def allow_call(self, name):
        self.hooks[name].append(CallHook("before", lambda: None))

    def pause_call(self, name, phase="before"):
        """Pause the next call of `name` until the returned event is set."""
        resume_event = asyncio.Event()
        self.hooks[name].append(CallHook(phase, resume_event.wait))
        return resume_event

    def list_calls(self, kind):
        """Return the method names of the calls made to the store `kind`."""
        return [name.partition(".")[2] for name in self.calls if name.startswith(f"{kind}.")]


class RegistryHarness:
    def __init__(self):
        self.clock = VirtualClock()
        self.agents = InMemoryBackgroundAgentStore()
        self.checkpoints = InMemoryCheckpointStore()
        self.tool_results = InMemoryToolResultStore()
        self.sessions = InMemoryTranscriptStore(self.clock.now)
        self.mailbox = InMemoryMailbox()
        self.ids = map(str, itertools.count())
        self.replicas = []

    def create_replica(self, *, without=(), faults=None, **config):
        """Return a registry with two extra attributes: `faults` and `warning_codes`."""
        faults, warning_codes = faults or FaultQueue(), []
        stores = {
            kind: faults.injector.wrap_store(kind, getattr(self, kind))
            for kind in ("agents", "checkpoints", "tool_results", "sessions", "mailbox")
            if kind not in without
        }
        registry = AgentRegistry(
            **stores,
            config=RegistryConfig(**{"retry_delay_ms": 0, **config}),
            clock=self.clock,
            new_id=self.ids.__next__,
            on_warning=lambda warning: warning_codes.append(warning.code),
        )
        registry.faults, registry.warning_codes = faults, warning_codes
        self.replicas.append(registry)
        return registry

    def get_row(self, agent):
        return self.agents.get(agent, SCOPE)

    def update_row(self, agent, **fields):
        row = self.get_row(agent)
        assert self.agents.update(agent, SCOPE, {**row, **fields}, expect_rev=row["rev"])

    def fail_running_rows(self):
        """Fail every running row, as a stale-row sweep would."""
        self.agents.reap(SCOPE, self.clock.now() + 1, stale_running_max_age_ms=0)

    async def advance_clock(self, delay_ms):
        self.clock.advance(delay_ms)
        await drain_event_loop()

    async def spawn_running(self, registry, **fields):
        agent = registry.register(make_spec(**fields))
        await self.sessions.place(f"s-{agent}", scope=SCOPE, handle=agent)
        registry.bind_session(agent, f"s-{agent}")
        await registry.flush()
        return agent

    async def spawn_finished(self, registry, outcome=COMPLETED, **fields):
        agent = await self.spawn_running(registry, **fields)
        registry.settle(agent, outcome)
        await registry.flush()
        return agent

    def put_checkpoint(self, agent, token="t", **state):
        binding = {"token": token, "scope": SCOPE, "sessionId": f"s-{agent}"}
        record = {**binding, "status": "pending", "createdAt": 0, "state": state}
        self.checkpoints.put(token, record)
        return token

    async def spawn_parked(self, registry, token="t", **state):
        agent = await self.spawn_running(registry)
        assert registry.park(agent, self.put_checkpoint(agent, token, **state))
        await registry.flush()
        return agent

    async def approve_resume(self, registry, agent):
        """Run a resume up to `consume_parked`, and return its ticket."""
        ticket = (await registry.claim_parked(agent, PARENT_ACCESS)).ticket
        assert registry.adopt_parked(ticket.row) is not None
        assert self.checkpoints.resolve(ticket.checkpoint_token, SCOPE, {})
        return ticket


def with_harness(test):
    """Run an async test on a new harness. Closing its replicas must leave no task or timer."""

    async def run_test(**arguments):
        harness = RegistryHarness()
        async with asyncio.timeout(20):
            await test(harness, **arguments)
        for registry in harness.replicas:
            await registry.aclose()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert harness.clock.next_due() is None

    @functools.wraps(test)
    def wrapper(**arguments):
        asyncio.run(run_test(**arguments))

    signature = inspect.signature(test)
    wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return wrapper
