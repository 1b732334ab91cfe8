"""Scenarios for finished agents: revival, and the collection of their handles."""

from pytest_sema.conformance.machines.registry.cluster import HEARTBEAT_MS, MAX_AGE_MS
from pytest_sema.conformance.machines.registry.scripts.context import (
    AGENT_ID,
    TICK_MS,
    ScriptContext,
    get_reason,
    get_status,
    make_access,
    make_outcome,
)
from pytest_sema.conformance.machines.registry.scripts.scenario import ScenarioExamples, scenario
from pytest_sema.conformance.machines.registry.scripts.writes import (
    MAX_REDRIVES,
    expect_recent_heartbeat,
)
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.reference.registry.lifecycle import Lifecycle
from pytest_sema.reference.registry.revival import Revival


@scenario(row=["never stored", "lagging", "given up on", "ended elsewhere", "presumed dead"])
async def revive_despite_the_row(context: ScriptContext, row: str) -> None:
    registry, seq = context.create_registry({"max_redrives": MAX_REDRIVES}), 2
    if row != "never stored":
        await context.spawn_agent(registry, "completed" if row == "given up on" else "running")
    with context.interceptor.inject_outage("agents.put", "agents.update"):
        if row == "never stored":
            await context.spawn_agent(registry)
        probe = registry.row_probe(AGENT_ID)
        registry.write(AGENT_ID, {"note": "owed"})
        registry.settle(AGENT_ID, make_outcome("completed", result="done"))
        await context.advance_clock(
            (MAX_REDRIVES + 2) * HEARTBEAT_MS if row == "given up on" else TICK_MS
        )
        if row == "never stored":
            cycle = await context.revive_agent(registry)
    if row == "presumed dead":
        context.fail_row_as_stale()
    elif row == "ended elsewhere":
        context.update_row(status="killed", writerId="rival", writerEpoch=7, seq=5, note="theirs")
        seq = 6
    if row == "lagging" and (result := await registry.revive(AGENT_ID, make_access())).ok:
        cycle = result.cycle
    elif row != "never stored":
        if row == "lagging":  # a port may refuse until the terminal write commits
            await context.advance_clock(HEARTBEAT_MS)
        cycle = await context.revive_agent(registry)
    if row == "ended elsewhere":
        context.expect_row("as the pending write no longer owns it", note="theirs")
    await context.advance_clock(HEARTBEAT_MS + TICK_MS)
    condition = f"once revived from a row that was {row}"
    context.expect_row(
        condition, status="running", seq=seq, writerId="writer0", result=None, error=None
    )
    expect_recent_heartbeat(context)
    context.expect_one_of(
        f"cycle_seq and the probe {condition}",
        (registry.cycle_seq(AGENT_ID), await probe()),
        (seq, True),
    )
    registry.settle_revived(AGENT_ID, cycle, make_outcome("failed", result="again"))
    await registry.flush()
    context.expect_row(f"{condition} and settled", status="failed", seq=seq, result="again")


@scenario()
async def revive_again_after_an_unheard_claim(context: ScriptContext) -> None:
    await context.spawn_agent(context.create_registry(), "completed")
    registry, is_revived = context.create_registry(), False
    with context.interceptor.inject_fault("outage after write"):
        is_revived = (await registry.revive_stored(AGENT_ID, make_access())).ok
    if not is_revived:
        context.fail_row_as_stale()
        await context.revive_agent(registry)
        context.expect_row("once revived", status="running", error=None)


@scenario(row=["deleted", "running elsewhere"], lane=["sound", "stopped", "unconfirmed"])
async def refuse_a_revival(context: ScriptContext, row: str, lane: str) -> None:
    registry = context.create_registry()
    with context.interceptor.inject_fault(
        "outage after write" if lane == "unconfirmed" else "none"
    ):
        await context.spawn_agent(registry, "completed")
    if row == "running elsewhere":
        context.update_row(status="running", writerId="rival", writerEpoch=7)
    elif lane == "unconfirmed":
        return  # indistinguishable from a put that never committed
    else:
        context.delete_row()
    if lane == "stopped":
        registry.write(AGENT_ID, {"note": "late"})
        await context.advance_clock()
    previous_row, result = context.get_row(), await registry.revive(AGENT_ID, make_access())
    context.expect(not result.ok, f"a refusal, as the row is {row}", result)
    context.expect_one_of("the handle", get_status(registry), "completed", None)
    context.expect_one_of("the row", context.get_row(), previous_row)


@scenario(status=["running", "parked", "absent"])
async def revive_what_has_not_finished(context: ScriptContext, status: str) -> None:
    owner = context.create_registry()
    if status != "absent":
        await context.spawn_agent(owner, status)
    expected = "not_found" if status == "absent" else "still_running"
    for registry in (owner, context.create_registry()):
        actual = get_reason(await registry.revive_stored(AGENT_ID, make_access()))
        context.expect_one_of(f"revive_stored of an agent that is {status}", actual, expected)
    context.expect_one_of(
        "begin_claim by its owner", owner.begin_claim(AGENT_ID), status != "running"
    )


REVIVAL_FOLLOWS_ROW = runtime_clause(
    "durable.revive.follows-the-row",
    "stated",
    "A revival succeeds if the row is finished or was never stored, and is refused if it is "
    "deleted or live on another replica.",
    ScenarioExamples(
        revive_despite_the_row,
        revive_again_after_an_unheard_claim,
        refuse_a_revival,
        revive_what_has_not_finished,
    ),
    rationale="A run that has no claim on its row cannot persist any of its work.",
    implemented_by=Revival._revive_handle,
)


@scenario(bound=["terminal_ttl_ms", "max_terminal_handles"])
async def collect_handles(context: ScriptContext, bound: str) -> None:
    by_age = bound == "terminal_ttl_ms"
    registry = context.create_registry({} if by_age else {bound: 2})
    finished = ["first", "second", "third", "fourth"]
    all_agents = ["running", "parked", *finished]
    for agent in all_agents:
        await context.spawn_agent(registry, "parked" if agent == "parked" else "running", agent)
    probe = registry.row_probe("first")
    for agent in finished:
        registry.settle(agent, make_outcome("completed"))
        await context.advance_clock()
    if by_age:
        await context.advance_clock(MAX_AGE_MS - 5 * TICK_MS // 2)
    handle_count = sum(registry.get(agent) is not None for agent in all_agents)
    collected_count = registry.collect_terminal()
    kept = [agent for agent in all_agents if registry.get(agent) is not None]
    context.expect_one_of(
        f"the handles within {bound}", kept, ["running", "parked", "third", "fourth"]
    )
    context.expect_one_of(
        "the result of collect_terminal", collected_count, handle_count - len(kept)
    )
    context.expect_one_of(
        "settle once collected", registry.settle("first", make_outcome("failed")), None
    )
    context.expect_one_of("the probe of a collected handle", await probe(), True)
    context.expect_row("with its handle collected", "first", status="completed")


@scenario(revivals=[0, 1, 2])
async def revive_a_collected_agent(context: ScriptContext, revivals: int) -> None:
    await context.spawn_agent(registry := context.create_registry(), "completed")
    stamps = []  # whether a settle with no stamp ends a revived run is unspecified
    for _ in range(revivals):
        stamps.append(await context.revive_agent(registry))
        registry.settle(AGENT_ID, make_outcome("completed"), stamps[-1])
    await context.advance_clock(MAX_AGE_MS + TICK_MS)
    registry.collect_terminal()
    cycle = await context.revive_agent(registry)
    for stamp in stamps:
        registry.settle(AGENT_ID, make_outcome("killed"), stamp)
    context.expect_one_of(
        "the new cycle after settles with stale stamps", get_status(registry), "running"
    )
    context.expect_one_of(
        "settle with the new stamp",
        registry.settle(AGENT_ID, make_outcome("failed"), cycle),
        "failed",
    )


ONLY_FINISHED_COLLECTED = runtime_clause(
    "durable.collect.only-finished",
    "derived",
    "Only finished handles are collected, and collection does not affect their rows, probes or "
    "stale stamps.",
    ScenarioExamples(collect_handles, revive_a_collected_agent),
    rationale="A host's probes and a slow run's last call can both arrive long after the handle "
    "is collected.",
    implemented_by=Lifecycle._collect_terminal,
)
