import pytest

from pytest_sema.reference.registry import ReconcileReport
from tests.reference.registry.harness import (
    COMPLETED,
    PARENT_ACCESS,
    SCOPE,
    start_task,
    with_harness,
)

NO_CHANGES, FAILED, ROLLED_BACK = ReconcileReport(), ReconcileReport(1, 0), ReconcileReport(0, 1)


def decide_checkpoint(harness, decision):
    if decision == "resolved":
        harness.checkpoints.resolve("t", SCOPE, {})
    elif decision == "expired":
        harness.checkpoints.expire("t", SCOPE)
    elif decision == "missing":
        harness.checkpoints.get = lambda token: None


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize(
    ("decision", "claim_age", "report"),
    [
        ("pending", 10, NO_CHANGES),
        ("pending", 11, ROLLED_BACK),
        ("resolved", 10, NO_CHANGES),
        ("resolved", 11, FAILED),
    ],
)
@with_harness
async def test_a_claim_becomes_stale_exactly_after_its_max_age(
    harness, live, decision, claim_age, report
):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_parked(registry)
    await peer.claim_parked(agent, PARENT_ACCESS)
    await harness.advance_clock(claim_age)
    decide_checkpoint(harness, decision)
    sweeper = registry if live else peer
    assert await sweeper.reconcile_parked("elsewhere") == NO_CHANGES
    assert await sweeper.reconcile_parked(SCOPE, stale_claim_max_age_ms=10) == report
    row = harness.get_row(agent)
    assert row["status"] == ("failed" if report.failed else "parked")
    assert ("parkClaimId" in row) == (report == NO_CHANGES)
    assert registry.get(agent).status == (row["status"] if live else "parked")


@pytest.mark.parametrize("where", ["owner", "adopter", "no handle"])
@pytest.mark.parametrize("decision", ["pending", "resolved", "expired", "missing"])
@with_harness
async def test_a_rollback_follows_the_checkpoint(harness, where, decision):
    registry = harness.create_replica()
    peer = registry if where == "owner" else harness.create_replica()
    agent = await harness.spawn_parked(registry)
    ticket = (await peer.claim_parked(agent, PARENT_ACCESS)).ticket
    if where == "adopter":
        peer.adopt_parked(ticket.row)
    decide_checkpoint(harness, decision)
    peer.faults.fail_call("checkpoints.get", times=3)
    assert (await peer.rollback_claim(ticket), harness.get_row(agent)) == ("retry", ticket.row)
    peer.faults.fail_call("agents.update", "after")
    expected = ("rolled_back", "parked") if decision == "pending" else ("failed", "failed")
    assert (await peer.rollback_claim(ticket), harness.get_row(agent)["status"]) == expected
    assert (harness.get_row(agent)["seq"], harness.get_row(agent).get("parkClaimId")) == (1, None)
    assert await peer.rollback_claim(ticket) == "lost"
    assert await peer.poll(agent, PARENT_ACCESS) == await harness.create_replica().poll(
        agent, PARENT_ACCESS
    )


@pytest.mark.parametrize("paused", ["agents", "checkpoints"])
@pytest.mark.parametrize("phase", ["before", "after"])
@with_harness
async def test_a_resume_between_the_two_reads_is_not_failed(harness, paused, phase):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_parked(registry)
    resume_event = registry.faults.pause_call(f"{paused}.get", phase)
    sweep = await start_task(registry.reconcile_parked(SCOPE))
    ticket = await harness.approve_resume(peer, agent)
    resume_event.set()
    assert await sweep == NO_CHANGES
    assert await peer.consume_parked(ticket)


@pytest.mark.parametrize("status", ["running", "completed"])
@with_harness
async def test_a_handle_resumed_elsewhere_is_evicted_and_not_failed(harness, status):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_parked(registry)
    assert await peer.consume_parked(await harness.approve_resume(peer, agent))
    if status == "completed":
        peer.settle(agent, COMPLETED)
        await peer.flush()
    resumed_row, probe, watcher_calls = harness.get_row(agent), registry.row_probe(agent), []
    registry.on_quiescent(PARENT_ACCESS, lambda: watcher_calls.append(None))
    assert await registry.reconcile_parked(SCOPE) == NO_CHANGES
    assert (await registry.poll(agent, PARENT_ACCESS)).details.status == status
    assert (harness.get_row(agent), await probe(), watcher_calls) == (resumed_row, True, [None])


@with_harness
async def test_a_flip_with_a_lost_reply_is_failed_by_its_rollback(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_parked(registry)
    ticket = await harness.approve_resume(registry, agent)
    registry.faults.fail_call("agents.update", "after")
    registry.faults.allow_call("agents.get")
    registry.faults.fail_call("agents.get", times=3)
    assert not await registry.consume_parked(ticket)
    assert await registry.reconcile_parked(SCOPE) == NO_CHANGES
    assert await registry.rollback_claim(ticket) == "failed"
    assert await registry.poll(agent, PARENT_ACCESS) == await harness.create_replica().poll(
        agent, PARENT_ACCESS
    )
    assert (harness.get_row(agent)["errorCode"], registry.is_armed(agent)) == (
        "park.outcome_unknown",
        True,
    )


@with_harness
async def test_a_rollback_after_a_won_flip_is_lost(harness):
    registry = harness.create_replica()
    ticket = await harness.approve_resume(registry, await harness.spawn_parked(registry))
    assert await registry.consume_parked(ticket)
    assert await registry.rollback_claim(ticket) == "lost"
    assert harness.get_row(ticket.agent_id)["status"] == "running"


@with_harness
async def test_unreadable_rows_are_skipped_with_a_warning(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_parked(registry)
    decide_checkpoint(harness, "expired")
    registry.faults.fail_call("checkpoints.get", times=3)
    registry.faults.fail_call("agents.list_by_scope", times=3)
    assert await registry.reconcile_parked(SCOPE) == NO_CHANGES
    assert (registry.get(agent).status, registry.warning_codes) == (
        "parked",
        ["reconcile_failed"] * 2,
    )


@with_harness
async def test_handles_are_reconciled_without_an_agent_store(harness):
    registry = harness.create_replica(without=["agents"])
    await harness.spawn_parked(registry)
    decide_checkpoint(harness, "resolved")
    assert await registry.reconcile_parked(SCOPE) == FAILED
