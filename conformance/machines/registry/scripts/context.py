"""The stores, setup steps and assertions that one run of a scenario uses."""

import asyncio
import itertools
from collections.abc import Coroutine
from typing import Any

import attrs

from pytest_sema import reference
from pytest_sema.conformance.machines.registry.cluster import CONFIG
from pytest_sema.conformance.machines.registry.port import ClauseChecker, PortProxy, copy_string
from pytest_sema.conformance.machines.registry.scripts.interceptor import StoreInterceptor
from pytest_sema.conformance.machines.registry.scripts.scenario import Script
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.values import Record
from pytest_sema.reference.clock import sleep
from pytest_sema.reference.registry import (
    Access,
    AgentSpec,
    InMemoryMailbox,
    InMemoryTranscriptStore,
    Outcome,
)

AGENT_ID, SCOPE, TOKEN = "agent", "main", "main-token"
# These sort before and after `SCOPE` and `TOKEN`, which exposes a comparison by order.
OTHER_SCOPES = ("another", "strange")
OTHER_TOKENS = ("another-token", "strange-token")
TICK_MS = 100
"""Longer than a port's retries and short timers, and much shorter than the heartbeat interval."""

_CONFIG = attrs.evolve(CONFIG, retry_delay_ms=5)


class ScriptContext(ClauseChecker):
    """New in-memory stores, and the registries that a scenario creates over them."""

    def __init__(self, part: RuntimePart, clause_id: str) -> None:
        super().__init__(part, clause_id)
        self.clock = part.clock
        self.agents: Any = reference.InMemoryBackgroundAgentStore()
        self.checkpoints: Any = reference.InMemoryCheckpointStore()
        self.tool_results = reference.InMemoryToolResultStore()
        self.sessions = InMemoryTranscriptStore(self.clock.now)
        self.mailbox = InMemoryMailbox()
        self.interceptor = StoreInterceptor()
        self.warnings: list[object] = []
        self._registries: list[Any] = []
        self._id_counter = itertools.count()

    async def run_script(self, script: Script, arguments: dict[str, Any]) -> None:
        with self:
            await script(self, **arguments)
        for registry in self._registries:
            if registry is not None:
                await self.close_registry(registry)

    def create_registry(self, config: dict[str, int] | None = None, **overrides: Any) -> Any:
        """Create a replica. `overrides` replaces stores by keyword, and None omits one."""
        stores = {
            "agents": self.agents,
            "checkpoints": self.checkpoints,
            "tool_results": self.tool_results,
            "sessions": self.sessions,
            "mailbox": self.mailbox,
        } | overrides
        injector = self.interceptor.injector
        registry = self.part.context.components["registry"](
            **{kind: injector.wrap_store(kind, store) for kind, store in stores.items() if store},
            config=attrs.evolve(_CONFIG, **config or {}),
            clock=self.clock,
            new_id=lambda: f"id{next(self._id_counter)}",
            writer_id=f"writer{len(self._registries)}",
            on_warning=self.warnings.append,
        )
        self._registries.append(PortProxy(registry, "registry"))
        return self._registries[-1]

    async def close_registry(self, registry: Any) -> None:
        self._registries[self._registries.index(registry)] = None
        await registry.aclose()

    async def advance_clock(self, duration_ms: int = TICK_MS) -> None:
        await sleep(self.clock, duration_ms)

    async def start_paused[T](
        self, call_name: str, coroutine: Coroutine[Any, Any, T]
    ) -> asyncio.Task[T]:
        """Start `coroutine`, and return while its store call `call_name` is in flight."""
        self.interceptor.before_next_call(call_name, lambda: self.advance_clock(2 * TICK_MS))
        task = asyncio.create_task(coroutine)
        await self.advance_clock()
        return task

    def get_row(self, agent: str = AGENT_ID, scope: str = SCOPE) -> Record:
        """Return the stored row, or an empty dict if there is none."""
        return dict(self.agents.get(agent, scope) or {})

    def expect_row(self, condition: str, agent: str = AGENT_ID, **fields: object) -> None:
        """Assert that the stored row has `fields`. None also matches an absent field."""
        __tracebackhide__ = True
        row = self.get_row(agent)
        expected = {field: value for field, value in fields.items() if row.get(field) != value}
        actual = row and {field: row.get(field) for field in expected}
        self.expect(not expected, f"{condition}, the row of {agent!r} with {expected}", actual)

    def update_row(self, agent: str = AGENT_ID, /, **fields: object) -> None:
        """Update the stored row as another process would. None clears a field."""
        self.expect_row("after its writes are flushed", agent, handle=agent)
        merged = self.get_row(agent) | fields
        row = {field: value for field, value in merged.items() if value is not None}
        self.agents.update(agent, SCOPE, row, expect_rev=row["rev"])

    def fail_row_as_stale(self) -> None:
        """Update the row as another process's stale-row sweep would."""
        now = self.clock.now()
        self.update_row(status="failed", stoppedBy="system", error="silent", endedAt=now)

    def delete_row(self) -> None:
        self.agents.delete_if(AGENT_ID, SCOPE, expect_rev=self.get_row().get("rev", 0))

    async def spawn_agent(
        self, registry: Any, status: str = "running", agent: str = AGENT_ID, /, **spec: Any
    ) -> None:
        """Register `agent`, bind its session, bring it to `status` and flush."""
        spec = {"scope": SCOPE, "parent_session_id": "chat", **spec}
        registry.register(AgentSpec(id=agent, **spec))
        registry.bind_session(agent, get_session_id(agent))
        if status == "parked":
            self.park_agent(registry, agent, TOKEN if agent == AGENT_ID else agent, spec["scope"])
        elif status != "running":
            registry.settle(agent, make_outcome(status, result="the answer"))
        await registry.flush()

    def park_agent(self, registry: Any, agent: str, token: str, scope: str = SCOPE) -> None:
        binding = {"token": token, "scope": scope, "sessionId": get_session_id(agent)}
        state = {"gate": "human", "card": {"asks": token}}
        record = {**binding, "status": "pending", "createdAt": self.clock.now(), "state": state}
        self.checkpoints.put(token, record)
        self.expect(registry.park(agent, token), "a running agent to park", "a refusal")

    def decide_checkpoint(self, decision: str, token: str = TOKEN, scope: str = SCOPE) -> None:
        if decision == "resolved":
            self.checkpoints.resolve(token, scope, {})
        elif decision == "expired":
            self.checkpoints.expire(token, scope)

    async def reserve_agent(self, registry: Any) -> Any:
        """Return the ticket of a `claim_parked` that must succeed."""
        result = await registry.claim_parked(AGENT_ID, make_access())
        self.expect(result.ok, "an unclaimed parked agent to be reserved", result)
        return result.ticket

    async def approve_resume(self, registry: Any) -> tuple[Any, Any]:
        """Run a resume up to `consume_parked`. Return the ticket and the new cycle's stamp."""
        ticket = await self.reserve_agent(registry)
        cycle = registry.adopt_parked(ticket.row)
        self.expect(cycle is not None, "a reserved row to be adopted", cycle)
        self.decide_checkpoint("resolved", ticket.checkpoint_token)
        return ticket, cycle

    async def revive_agent(self, registry: Any) -> Any:
        """Return the new cycle's stamp from a `revive_stored` that must succeed."""
        result = await registry.revive_stored(AGENT_ID, make_access())
        self.expect(result.ok, "a finished agent to be revived", result)
        return result.cycle


def make_access() -> Access:
    """Return the access of the parent session of every spawned agent."""
    return Access(copy_string(SCOPE), session_id="chat")


def get_session_id(agent: str) -> str:
    return f"{agent}-session"


def make_outcome(status: Any, **fields: Any) -> Outcome:
    return Outcome(copy_string(status), **fields)  # type: ignore[arg-type]


def get_status(registry: Any, agent: str = AGENT_ID) -> str | None:
    view = registry.get(agent)
    return None if view is None else str(view.status)


def get_reason(result: Any) -> str:
    return "ok" if result.ok else str(result.reason)
