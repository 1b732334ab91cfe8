"""Scenarios for the delivery of messages to an agent."""

from typing import Any

from pytest_sema.conformance.machines.registry.port import copy_string
from pytest_sema.conformance.machines.registry.scripts.context import (
    AGENT_ID,
    TOKEN,
    ScriptContext,
    make_access,
    make_outcome,
)
from pytest_sema.conformance.machines.registry.scripts.scenario import ScenarioExamples, scenario
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.reference.registry.delivery import Delivery


class _StubInbox(list[tuple[str, str | None]]):
    """A notify callback that returns `response`, and records the messages that it accepts."""

    response = "queued"

    def __call__(self, message: str, priority: str | None) -> str:
        if self.response == "raises":
            raise ConnectionError("the run's inbox is closed")
        if self.response != "queue_full":
            self.append((message, priority))
        return copy_string(self.response)


async def _deliver_message(registry: Any, message: str = "hello", **options: Any) -> str:
    result = await registry.deliver(AGENT_ID, make_access(), message, **options)
    return str(result.disposition) if result.ok else f"refused: {result.reason}"


@scenario(cap=[1, 3], run=["spawned", "revived", "revived in memory"])
async def deliver_before_the_channel(context: ScriptContext, cap: int, run: str) -> None:
    stores = {"agents": None} if run == "revived in memory" else {}
    registry = context.create_registry({"max_pending_messages": cap}, **stores)
    await context.spawn_agent(registry, **{} if run == "spawned" else {"attaches_channel": False})
    old_inbox, inbox, cycle = _StubInbox(), _StubInbox(), None
    if run != "spawned":
        context.expect_one_of(
            "a message to a run that attaches no channel",
            await _deliver_message(registry),
            "refused: no_channel",
        )
        registry.attach_notify(AGENT_ID, old_inbox)
        registry.settle(AGENT_ID, make_outcome("completed"))
        registry.attach_notify(AGENT_ID, old_inbox)
        old_cycle = registry.get(AGENT_ID).cycle
        cycle = await context.revive_agent(registry)
        registry.attach_notify(AGENT_ID, old_inbox, old_cycle)
    sent = [(f"message {index}", "now" if index % 2 else None) for index in range(cap + 1)]
    results = [await _deliver_message(registry, text, priority=priority) for text, priority in sent]
    context.expect_one_of(
        f"deliver with max_pending_messages={cap}",
        results,
        ["pending"] * cap + ["refused: queue_full"],
    )
    registry.attach_notify(AGENT_ID, inbox, cycle)
    await context.advance_clock()
    context.expect_one_of("the inbox after attach_notify", list(inbox), sent[:cap])
    context.expect_one_of(
        "a message after attach_notify",
        await _deliver_message(registry, "last", priority="now"),
        "queued",
    )
    actual = list(inbox), list(old_inbox)
    context.expect_one_of(
        "this run's inbox, and the previous run's", actual, ([*sent[:cap], ("last", "now")], [])
    )


@scenario()
async def deliver_to_a_closing_inbox(context: ScriptContext) -> None:
    await context.spawn_agent(registry := context.create_registry())
    registry.attach_notify(AGENT_ID, inbox := _StubInbox())
    inbox.response = "queue_full"
    context.expect_one_of(
        "a message to a full inbox", await _deliver_message(registry), "refused: queue_full"
    )
    refusals = "refused: not_running", "refused: no_channel"
    inbox.response = "raises"
    context.expect_one_of(
        "a message to an inbox that raises", await _deliver_message(registry), *refusals
    )
    inbox.response = "parked"
    context.expect_one_of(
        "a parked message, with nothing retained", await _deliver_message(registry), *refusals
    )
    registry.mark_retained(AGENT_ID)
    context.expect_one_of(
        "a parked message, once retained", await _deliver_message(registry), "parked"
    )
    registry.unmark_retained(AGENT_ID)
    context.expect_one_of(
        "a parked message, no longer retained", await _deliver_message(registry), *refusals
    )


@scenario()
async def deliver_across_a_park(context: ScriptContext) -> None:
    await context.spawn_agent(registry := context.create_registry())
    registry.attach_notify(AGENT_ID, old_inbox := _StubInbox())
    context.park_agent(registry, AGENT_ID, TOKEN)
    context.expect_one_of(
        "a message to a parked agent", await _deliver_message(registry), "refused: not_running"
    )
    await registry.flush()
    cycle = registry.adopt_parked((ticket := await context.reserve_agent(registry)).row)
    context.decide_checkpoint("resolved")
    await registry.consume_parked(ticket)
    await _deliver_message(registry, "early")
    registry.attach_notify(AGENT_ID, inbox := _StubInbox(), cycle)
    actual = await _deliver_message(registry), inbox[-1:], list(old_inbox)
    context.expect_one_of(
        "the result, the new inbox and the old", actual, ("queued", [("hello", None)], [])
    )


MESSAGE_REACHES_READER = runtime_clause(
    "durable.deliver.reaches-a-reader",
    "stated",
    "A message is accepted only if it will have a reader, and waits for the run's channel in a "
    "bounded, ordered queue.",
    ScenarioExamples(deliver_before_the_channel, deliver_to_a_closing_inbox, deliver_across_a_park),
    rationale="A sender who is told that a message was accepted does not send it again.",
    implemented_by=Delivery.deliver,
)
