"""Scenarios for a parked agent: refused reservations, tickets and complete resumes."""

from functools import partial
from typing import Any

from pytest_sema.conformance.machines.registry.scripts.context import (
    AGENT_ID,
    OTHER_SCOPES,
    OTHER_TOKENS,
    SCOPE,
    TOKEN,
    ScriptContext,
    get_reason,
    get_session_id,
    get_status,
    make_access,
    make_outcome,
)
from pytest_sema.conformance.machines.registry.scripts.scenario import ScenarioExamples, scenario
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.registry.parking import Parking

REPLICA_ROLES = ["owner", "other"]
_BINDING_BROKEN = ("binding_broken",)
# Changes to a parked row, each with the refusal reasons that it allows.
_REFUSED_CHANGES: list[tuple[dict[str, Any], tuple[str, ...]]] = [
    *(({"status": status}, ("not_parked",)) for status in ("running", "completed")),
    ({"parentSessionId": "other", "rootSessionId": "other"}, ("not_found",)),
    ({"parkClaimId": "rival"}, ("claim_lost",)),
    ({"checkpointToken": None}, _BINDING_BROKEN),
    *(({"sessionId": session}, _BINDING_BROKEN) for session in (None, "a-session", "z-session")),
    *(
        ({"checkpointToken": token}, (*_BINDING_BROKEN, "checkpoint_not_pending"))
        for token in OTHER_TOKENS
    ),
]
# Changes to a reserved row that invalidate its ticket.
_INVALIDATING_CHANGES: list[dict[str, Any]] = [
    *({"parkClaimId": claim} for claim in (None, "!first", "~last")),
    *({"checkpointToken": token} for token in OTHER_TOKENS),
    *({"status": status} for status in ("running", "killed")),
]


async def _set_up_parked_agent(context: ScriptContext, by: str) -> Any:
    """Park the agent. Return its owner if `by` is "owner", and otherwise a new registry."""
    await context.spawn_agent(owner := context.create_registry(), "parked")
    return owner if by == "owner" else context.create_registry()


@scenario(when=["before the call", "before its write"])
async def refuse_a_reservation(context: ScriptContext, when: str) -> None:
    registry, parked_row = await _set_up_parked_agent(context, "other"), context.get_row()
    for change, reasons in _REFUSED_CHANGES:
        if when == "before the call":
            context.update_row(**change)
        elif "parentSessionId" in change:
            continue  # a row's access fields never change
        else:
            context.interceptor.before_next_call(
                "agents.update", partial(context.update_row, **change)
            )
            reasons = (*reasons, "claim_lost")
        actual = get_reason(await registry.claim_parked(AGENT_ID, make_access()))
        context.expect_one_of(f"claim_parked when the row gets {change} {when}", actual, *reasons)
        context.expect_row("after a refusal", parkClaimId=change.get("parkClaimId"))
        context.update_row(**{field: parked_row.get(field) for field in change})


@scenario(decision=["resolved", "expired"])
async def reserve_what_cannot_be_had(context: ScriptContext, decision: str) -> None:
    registry = await _set_up_parked_agent(context, "owner")
    context.expect_one_of(
        "an unknown id", get_reason(await registry.claim_parked("x", make_access())), "not_found"
    )
    for failing_call in ("agents.get", "checkpoints", "agents.update"):
        with context.interceptor.inject_outage(failing_call):
            actual = get_reason(await registry.claim_parked(AGENT_ID, make_access()))
            context.expect_one_of(
                f"claim_parked with {failing_call} down", actual, "store_unreachable"
            )
    context.interceptor.before_next_call(
        "agents.update", lambda: context.update_row(parkClaimId="rival")
    )
    with context.interceptor.inject_outage("agents.update"):
        actual = get_reason(await registry.claim_parked(AGENT_ID, make_access()))
        context.expect_one_of(
            "a failed write concurrent with another claim",
            actual,
            "store_unreachable",
            "claim_lost",
        )
    context.update_row(parkClaimId=None)
    with context.interceptor.inject_fault("error after write"):
        actual = get_reason(await registry.claim_parked(AGENT_ID, make_access()))
        context.expect_one_of("a claim that was written", actual, "ok", "store_unreachable")
    context.update_row(parkClaimId=None)
    context.decide_checkpoint(decision)
    actual = get_reason(await registry.claim_parked(AGENT_ID, make_access()))
    context.expect_one_of(
        f"claim_parked on a checkpoint that is {decision}", actual, "checkpoint_not_pending"
    )


REFUSAL_HAS_REASON = runtime_clause(
    "durable.claim.names-its-reason",
    "stated",
    "A refused reservation writes nothing, and returns the declared reason.",
    ScenarioExamples(refuse_a_reservation, reserve_what_cannot_be_had),
    rationale="The caller uses the reason to decide whether to retry, give up or report "
    "corruption.",
    implemented_by=Parking._reserve,
)


@scenario(by=REPLICA_ROLES, use=["flip", "roll back"])
async def use_a_ticket_on_a_moved_row(context: ScriptContext, by: str, use: str) -> None:
    registry = await _set_up_parked_agent(context, by)
    ticket, reserved_row = await context.reserve_agent(registry), context.get_row()
    if use == "flip":
        registry.adopt_parked(ticket.row)
        context.decide_checkpoint("resolved")
        await registry.flush()
    for change in _INVALIDATING_CHANGES:
        if use == "roll back" and "checkpointToken" in change:
            continue  # only `consume_parked` is declared to compare the token
        # Only a claim changes the status of a parked row, and it also changes the owner.
        context.update_row(
            **change, **{"writerId": "rival", "writerEpoch": 7} if "status" in change else {}
        )
        previous_row, condition = context.get_row(), f"once the row has {change}"
        if use == "flip":
            context.expect_one_of(
                f"consume_parked {condition}", await registry.consume_parked(ticket), False
            )
            context.expect(
                get_status(registry) != "running", f"no run {condition}", "it is running"
            )
        else:
            allowed = ["lost"] if "parkClaimId" in previous_row else ["lost", "rolled_back"]
            context.expect_one_of(
                f"rollback_claim {condition}", await registry.rollback_claim(ticket), *allowed
            )
        await registry.flush()
        context.expect_one_of("the row", context.get_row(), previous_row)
        context.update_row(**{field: reserved_row[field] for field in change})
    context.delete_row()
    result = await (registry.consume_parked if use == "flip" else registry.rollback_claim)(ticket)
    context.expect_one_of(
        f"the {use} after the row is deleted",
        (result, context.get_row()),
        (False, {}),
        ("lost", {}),
    )


@scenario(
    by=REPLICA_ROLES, trouble=["outage before write", "error after write", "outage after write"]
)
async def flip_in_trouble(context: ScriptContext, by: str, trouble: str) -> None:
    registry, flipped = await _set_up_parked_agent(context, by), False
    ticket, _ = await context.approve_resume(registry)
    with context.interceptor.inject_fault(trouble):
        flipped = await registry.consume_parked(ticket)
    context.expect_one_of(
        f"whether it runs after consume_parked returned {flipped}",
        get_status(registry) == "running",
        flipped,
    )
    if flipped:
        registry.finalize_resume(AGENT_ID)
        await registry.flush()
        context.expect_row("after finalize_resume", status="running", seq=2, parkClaimId=None)
        return
    # If the flip committed but its reply was lost, the row may be left to the stale-row sweep.
    allowed = ["failed", "lost"] if context.get_row()["status"] == "running" else ["failed"]
    result = await registry.rollback_claim(ticket)
    context.expect_one_of("rollback_claim after a failed flip", result, *allowed)
    await registry.flush()
    if result == "failed":
        context.expect_row("after 'failed'", status="failed", parkClaimId=None)
        context.expect_one_of("the handle after 'failed'", get_status(registry), "failed")


@scenario(decision=["pending", "resolved"])
async def roll_back_behind_an_error(context: ScriptContext, decision: str) -> None:
    """If the write's reply is lost, "retry" and "lost" are allowed, but not the opposite result."""
    registry = await _set_up_parked_agent(context, "other")
    ticket = await context.reserve_agent(registry)
    context.decide_checkpoint(decision)
    with context.interceptor.inject_fault("error after write"):
        expected = "rolled_back" if decision == "pending" else "failed"
        result = await registry.rollback_claim(ticket)
        context.expect_one_of("a rollback that was written", result, expected, "retry", "lost")


@scenario(scope=[*OTHER_SCOPES], status=["parked", "completed"])
async def use_a_ticket_beside_a_namesake(context: ScriptContext, scope: str, status: str) -> None:
    """The registry has a handle with the same id, and even token, in another scope."""
    await context.spawn_agent(registry := context.create_registry(), "running", scope=scope)
    if status == "parked":
        registry.park(AGENT_ID, TOKEN)
    else:
        registry.settle(AGENT_ID, make_outcome(status))
    await _set_up_parked_agent(context, "owner")
    context.update_row(writerEpoch=7)
    ticket = await context.reserve_agent(registry)
    context.expect_one_of(
        "adopt_parked of an id that is taken", registry.adopt_parked(ticket.row), None
    )
    context.decide_checkpoint("expired")
    context.expect_one_of("rollback_claim", await registry.rollback_claim(ticket), "failed")
    await registry.reap(SCOPE, keep=0)
    context.expect_one_of("the failed row after a reap", context.get_row(), {})
    actual = get_status(registry), context.get_row(AGENT_ID, scope).get("status")
    context.expect_one_of(
        "the handle and row with the same id in the other scope", actual, (status, status)
    )


TICKET_BINDS_TO_ROW = runtime_clause(
    "durable.ticket.binds-to-the-row",
    "stated",
    "A ticket has no effect on a row whose claim, token or status has changed, and a failed flip "
    "starts no run.",
    ScenarioExamples(
        use_a_ticket_on_a_moved_row,
        flip_in_trouble,
        roll_back_behind_an_error,
        use_a_ticket_beside_a_namesake,
    ),
    rationale="A resumer acts on the result, and would otherwise start or fail another replica's "
    "run.",
    implemented_by=Parking._matches_ticket,
)


@scenario(replicas=[[0, 0], [1, 0], [1, 1]], ends_by=["stop", "settle"])
async def resume_in_turn(context: ScriptContext, replicas: list[int], ends_by: str) -> None:
    registries = [context.create_registry(), context.create_registry()]
    await context.spawn_agent(registry := registries[0])
    for seq, replica in enumerate(replicas, 2):
        context.park_agent(owner := registry, AGENT_ID, token := f"token{seq}")
        registry, abort = registries[replica], AbortController()
        await owner.flush()
        ticket = await context.reserve_agent(registry)
        epoch = context.get_row()["writerEpoch"]
        registry.adopt_parked(ticket.row, abort)
        owner.write(AGENT_ID, {"left": seq})
        await owner.flush()
        registry.write(AGENT_ID, {"seeded": seq})
        if ends_by == "settle":  # otherwise the flip starts while that write is queued
            await registry.flush()
            context.expect_row(
                "as only the flip transfers ownership", status="parked", writerEpoch=epoch
            )
        context.decide_checkpoint("resolved", token)
        context.expect_one_of("consume_parked", await registry.consume_parked(ticket), True)
        context.expect_row("once flipped", status="running", seq=seq, writerId=f"writer{replica}")
        context.expect_row("once flipped", parkClaimId=ticket.claim_id)
        context.expect(
            context.get_row()["writerEpoch"] > epoch, f"an epoch after {epoch}", context.get_row()
        )
        context.expect_one_of("a second flip", await registry.consume_parked(ticket), False)
        registry.adopt_parked(ticket.row)
        actual = get_status(registry), registry.cycle_seq(AGENT_ID)
        context.expect_one_of("the resumed handle's status and seq", actual, ("running", seq))
        registry.finalize_resume(AGENT_ID)
        await registry.flush()
        context.expect_row(
            "once finalized", status="running", parkClaimId=None, seeded=seq, left=seq
        )
    if ends_by == "stop":
        await registry.stop(AGENT_ID, make_access())
        context.expect(
            abort.signal.aborted, "a stop to abort the resumed run", "it was not aborted"
        )
    else:
        registry.settle(AGENT_ID, make_outcome("killed"))
    await registry.flush()
    context.expect_row(
        f"after a {ends_by}", status="killed", seq=seq, sessionId=get_session_id(AGENT_ID)
    )


@scenario(by=REPLICA_ROLES, when=["before the flip", "during the flip", "before finalize"])
async def end_a_resume_early(context: ScriptContext, by: str, when: str) -> None:
    registry = await _set_up_parked_agent(context, by)
    if when == "before the flip":
        registry.adopt_parked((ticket := await context.reserve_agent(registry)).row)
        context.update_row(note="its owner's")
        await registry.stop(AGENT_ID, make_access())
        context.expect_one_of(
            "consume_parked after a stop", await registry.consume_parked(ticket), False
        )
        await registry.flush()
        if by == "other":
            context.expect_row("as another owner's write is never undone", note="its owner's")
    else:
        ticket, cycle = await context.approve_resume(registry)
        flip = await context.start_paused("agents.update", registry.consume_parked(ticket))
        if when == "before finalize":
            await flip
        result = registry.settle(AGENT_ID, make_outcome("killed"), cycle)
        await flip
        if when == "during the flip" and result != "killed":
            return  # a port may refuse to settle a handle that is still parked
    registry.adopt_parked(ticket.row)
    registry.finalize_resume(AGENT_ID)
    await registry.flush()
    context.expect_one_of(f"the handle, ended {when}", get_status(registry), "killed")
    context.expect_row(f"ended {when}", status="killed", parkClaimId=None, checkpointToken=None)


@scenario()
async def end_an_adopted_agent_that_has_ended_elsewhere(context: ScriptContext) -> None:
    registry = await _set_up_parked_agent(context, "other")
    _, cycle = await context.approve_resume(registry)
    context.update_row(status="completed", writerId="rival", writerEpoch=7, checkpointToken=None)
    previous_row = context.get_row()
    registry.settle(AGENT_ID, make_outcome("killed"), cycle)
    await registry.flush()
    context.expect_one_of("the row that another owner ended", context.get_row(), previous_row)


@scenario()
async def stop_without_the_checkpoint_store(context: ScriptContext) -> None:
    registry = await _set_up_parked_agent(context, "owner")
    with context.interceptor.inject_outage("checkpoints"):
        await registry.stop(AGENT_ID, make_access())
    context.expect_one_of(
        "an agent whose checkpoint is still pending", get_status(registry), "parked"
    )
    ticket, _ = await context.approve_resume(registry)
    report = await registry.stop(AGENT_ID, make_access())
    context.expect(report.error != "store_unreachable", "no outage to be reported", report.content)
    context.expect_one_of(
        "the flip after a stop that lost to the approval",
        await registry.consume_parked(ticket),
        True,
    )
    registry.park(AGENT_ID, "missing")
    report = await registry.stop(AGENT_ID, make_access())
    context.expect(report.error != "store_unreachable", "no outage to be reported", report.content)


RESUME_CONTINUES = runtime_clause(
    "durable.resume.carries-on",
    "stated",
    "On any replica a resumed agent keeps its writes, and can park, be stopped or end at each "
    "step.",
    ScenarioExamples(
        resume_in_turn,
        end_a_resume_early,
        end_an_adopted_agent_that_has_ended_elsewhere,
        stop_without_the_checkpoint_store,
    ),
    rationale="An approval reaches whichever replica is free, and the agent may need several "
    "before it ends.",
    implemented_by=Parking.consume_parked,
)
