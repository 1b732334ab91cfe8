"""Scenarios for the reconciliation of parked rows."""

import itertools
from typing import Any

from pytest_sema.conformance.machines.registry.cluster import MAX_AGE_MS
from pytest_sema.conformance.machines.registry.scripts.context import (
    AGENT_ID,
    OTHER_SCOPES,
    SCOPE,
    TOKEN,
    ScriptContext,
    get_status,
)
from pytest_sema.conformance.machines.registry.scripts.parking import REPLICA_ROLES
from pytest_sema.conformance.machines.registry.scripts.scenario import ScenarioExamples, scenario
from pytest_sema.conformance.machines.registry.store_model import TERMINAL_STATUSES
from pytest_sema.conformance.machines.support.combinations import PAST_32_BITS
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.reference.registry import Access
from pytest_sema.reference.registry.reconciliation import Reconciliation


def _list_allowed_actions(decision: str, claim: str, by: str) -> tuple[str, ...]:
    if decision in ("expired", "missing") or (decision == "resolved" and claim != "fresh"):
        return ("failed",)
    if claim != "stale":
        return ("left",)
    # Only a registry with no handle for the row is required to roll back a stale claim.
    return ("rolled back", "left") if by == "owner" else ("rolled back",)


def _classify_action(previous_row: dict[str, Any], row: dict[str, Any]) -> str:
    if row.get("status") != "parked":
        return str(row.get("status"))
    return "left" if row.get("parkClaimId") == previous_row.get("parkClaimId") else "rolled back"


@scenario(by=REPLICA_ROLES)
async def reconcile_every_case(context: ScriptContext, by: str) -> None:
    owner, now = context.create_registry(), context.clock.now() + 2 * MAX_AGE_MS
    decisions, claims = ("pending", "resolved", "expired", "missing"), ("no", "fresh", "stale")
    cases = {"-".join([*case, "claim"]): case for case in itertools.product(decisions, claims)}
    for agent, (decision, claim) in cases.items():
        await context.spawn_agent(owner, "running" if decision == "missing" else "parked", agent)
        if decision == "missing":
            owner.park(agent, agent)
            await owner.flush()
        context.decide_checkpoint(decision, agent)
        if claim != "no":
            age = MAX_AGE_MS + (1 if claim == "stale" else -1)
            context.update_row(agent, parkClaimId="rival", updatedAt=now - age)
    registry = owner if by == "owner" else context.create_registry()
    previous_rows = {agent: context.get_row(agent) for agent in cases}
    report = await registry.reconcile_parked(SCOPE, now, stale_claim_max_age_ms=MAX_AGE_MS)
    await registry.flush()
    actions = []
    for agent, case in cases.items():
        previous_row, row = previous_rows[agent], context.get_row(agent)
        actions.append(_classify_action(previous_row, row))
        context.expect_one_of(f"the row {agent}", actions[-1], *_list_allowed_actions(*case, by))
        if actions[-1] == "failed":
            context.expect_row("once failed", agent, parkClaimId=None, checkpointToken=None, seq=1)
            is_fenced = by == "owner" or row["writerEpoch"] > previous_row["writerEpoch"]
            context.expect(
                is_fenced, f"{agent} to be failed under a later epoch", row["writerEpoch"]
            )
        if by == "owner":
            context.expect_one_of(f"the handle {agent}", get_status(owner, agent), row["status"])
    counts = actions.count("failed"), actions.count("rolled back")
    context.expect_one_of("failed and rolled_back", (report.failed, report.rolled_back), counts)


@scenario(by=REPLICA_ROLES)
async def reconcile_nothing(context: ScriptContext, by: str) -> None:
    """Other scopes, other statuses, an unfinalized resume and unreadable rows are all skipped."""
    owner = context.create_registry()
    registry = owner if by == "owner" else context.create_registry()
    keys = [
        *((scope, scope) for scope in OTHER_SCOPES),
        *((status, SCOPE) for status in ("running", *TERMINAL_STATUSES)),
    ]
    for agent, scope in keys:
        await context.spawn_agent(owner, agent if scope == SCOPE else "parked", agent, scope=scope)
        context.decide_checkpoint("expired", agent, scope)
    await context.spawn_agent(owner, "parked")
    await owner.consume_parked((await context.approve_resume(owner))[0])
    await context.spawn_agent(owner, "parked", "unread")
    keys += [(AGENT_ID, SCOPE), ("unread", SCOPE)]

    def get_statuses() -> list[object]:
        return [(context.get_row(*key).get("status"), get_status(owner, key[0])) for key in keys]

    previous_statuses = get_statuses()
    for failing_stores in ([], ["agents"], ["checkpoints"]):
        if failing_stores == ["checkpoints"]:
            context.decide_checkpoint("expired", "unread")
        with context.interceptor.inject_outage(*failing_stores):
            report = await registry.reconcile_parked(SCOPE, context.clock.now())
            context.expect_one_of(
                "failed and rolled_back", (report.failed, report.rolled_back), (0, 0)
            )
        await registry.flush()
        context.expect_one_of(
            f"the rows and handles of {[key[0] for key in keys]}", get_statuses(), previous_statuses
        )


@scenario(parked_on=[0, 1])
async def reconcile_after_a_flip_elsewhere(context: ScriptContext, parked_on: int) -> None:
    """The first owner's handle is still parked, and the resume has not finalized.

    The owner may fail that handle or evict it, since only the row is shared.
    """
    registries = [context.create_registry(), context.create_registry()]
    await context.spawn_agent(owner := registries.pop(parked_on), "parked")
    await registries[0].consume_parked((await context.approve_resume(registries[0]))[0])
    await owner.reconcile_parked(
        SCOPE, context.clock.now() + 2 * MAX_AGE_MS, stale_claim_max_age_ms=MAX_AGE_MS
    )
    await owner.flush()
    context.expect_row("as another replica runs it", status="running", seq=2)


@scenario(by=["reconcile", "roll back"], handle=["own", "adopted"])
async def fail_a_watched_agent(context: ScriptContext, by: str, handle: str) -> None:
    await context.spawn_agent(owner := context.create_registry(), "parked", owner="task")
    registry = owner if handle == "own" else context.create_registry()
    ticket = await context.reserve_agent(registry)
    registry.adopt_parked(ticket.row)
    watcher_calls: list[None] = []
    registry.on_quiescent(Access(SCOPE, owner="task"), lambda: watcher_calls.append(None))
    context.decide_checkpoint("expired", TOKEN)
    if by == "reconcile":
        await registry.reconcile_parked(SCOPE, context.clock.now())
    else:
        context.expect_one_of("rollback_claim", await registry.rollback_claim(ticket), "failed")
    await context.advance_clock()
    context.expect_one_of(
        "the handle, and its watcher's calls",
        (get_status(registry), len(watcher_calls)),
        ("failed", 1),
    )
    owner.write(AGENT_ID, {"note": "late"})
    await owner.flush()
    context.expect_row("after its first owner's late write", status="failed", parkClaimId=None)


@scenario(max_age_ms=[0, PAST_32_BITS], decision=["pending", "resolved"])
async def reconcile_with_an_extreme_age(
    context: ScriptContext, max_age_ms: int, decision: str
) -> None:
    await context.spawn_agent(context.create_registry(), "parked")
    claimed_at, registry = context.clock.now(), context.create_registry()
    context.update_row(parkClaimId="rival", updatedAt=claimed_at)
    context.decide_checkpoint(decision)
    previous_row = context.get_row()
    for claim, age in (("fresh", max_age_ms - 1), ("stale", max_age_ms + 1)):
        await registry.reconcile_parked(SCOPE, claimed_at + age, stale_claim_max_age_ms=max_age_ms)
        await registry.flush()
        context.expect_one_of(
            f"a claim of age {age} ms",
            _classify_action(previous_row, context.get_row()),
            *_list_allowed_actions(decision, claim, "other"),
        )


RECONCILE_FOLLOWS_TABLE = runtime_clause(
    "durable.reconcile.follows-the-table",
    "stated",
    "Reconciliation handles each parked row of its scope according to its checkpoint and claim, "
    "and counts its changes.",
    ScenarioExamples(
        reconcile_every_case,
        reconcile_nothing,
        reconcile_after_a_flip_elsewhere,
        fail_a_watched_agent,
        reconcile_with_an_extreme_age,
    ),
    rationale="It runs unattended over a whole scope, so one wrong case fails healthy agents or "
    "leaves dead ones parked.",
    implemented_by=Reconciliation.reconcile_parked,
)
