import asyncio

import pytest

from pytest_sema.reference.registry import Outcome, Refused, Revived
from tests.reference.registry.harness import (
    COMPLETED,
    HEARTBEAT_MS,
    PARENT_ACCESS,
    SCOPE,
    UNRELATED_ACCESS,
    start_task,
    with_harness,
)


@with_harness
async def test_a_revival_claims_the_row_and_clears_the_terminal_fields(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_finished(
        registry, Outcome("failed", result="half", error="x", retryable=False)
    )
    assert await registry.revive(agent, UNRELATED_ACCESS) == Refused("not_found")
    assert await registry.revive(agent, PARENT_ACCESS) == Revived(1)
    row = harness.get_row(agent)
    assert (row["status"], row["seq"], row["writerEpoch"], registry.cycle_seq(agent)) == (
        "running",
        2,
        2,
        2,
    )
    assert not {"result", "error", "errorRetryable", "endedAt", "completionId"} & set(row)
    assert await registry.revive(agent, PARENT_ACCESS) == Refused("still_running")
    assert await registry.revive(await harness.spawn_parked(registry), PARENT_ACCESS) == Refused(
        "still_running"
    )


@pytest.mark.parametrize("without", [[], ["agents"]])
@with_harness
async def test_an_earlier_cycles_calls_do_nothing(harness, without):
    registry = harness.create_replica(without=without)
    agent = await harness.spawn_finished(registry)
    cycle = (await registry.revive(agent, PARENT_ACCESS)).cycle
    for stale in (None, cycle - 1):
        assert registry.settle(agent, COMPLETED, stale) is None
        registry.attach_notify(agent, lambda *_: "queued", stale)
    assert not registry.park(agent, "t", cycle=cycle - 1)
    assert (await registry.deliver(agent, PARENT_ACCESS, "hello")).disposition == "pending"
    assert (registry.settle_revived(agent, cycle, COMPLETED), registry.cycle_seq(agent)) == (
        "completed",
        2,
    )


@with_harness
async def test_one_of_two_replicas_wins_and_the_losers_handle_is_unchanged(harness):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_finished(registry)
    resume_event = registry.faults.pause_call("agents.update")
    paused_revival = await start_task(registry.revive(agent, PARENT_ACCESS))
    assert registry.get(agent).status == "completed"
    assert await registry.revive(agent, PARENT_ACCESS) == Refused("recycling")
    assert await peer.revive_stored(agent, UNRELATED_ACCESS) == Refused("not_found")
    assert await peer.revive_stored(agent, PARENT_ACCESS) == Revived(1)
    resume_event.set()
    assert await paused_revival == Refused("still_running")
    assert (registry.get(agent).status, harness.get_row(agent)["writerId"]) == (
        "completed",
        peer.writer_id,
    )


@with_harness
async def test_a_write_queued_during_the_claim_is_dropped_and_the_probe_follows(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_finished(registry)
    probe = registry.row_probe(agent)
    resume_event = registry.faults.pause_call("agents.update", "after")
    reviving = await start_task(registry.revive(agent, PARENT_ACCESS))
    registry.write(agent, {"late": True})
    probing = await start_task(probe())
    resume_event.set()
    assert (await reviving).ok
    assert await probing
    await harness.advance_clock(HEARTBEAT_MS)
    assert "late" not in {**harness.get_row(agent), **registry.get(agent).row}


@with_harness
async def test_an_ambiguous_claim_is_recognised(harness):
    registry = harness.create_replica(store_attempts=1)
    agent = await harness.spawn_finished(registry)
    registry.faults.fail_call("agents.update", "after")
    assert (await registry.revive(agent, PARENT_ACCESS)).ok
    assert harness.get_row(agent)["seq"] == 2


@with_harness
async def test_a_claim_with_a_lost_reply_is_recovered_by_the_next_attempt(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_finished(registry)
    registry.faults.fail_call("agents.update", "after")
    registry.faults.allow_call("agents.get")
    registry.faults.fail_call("agents.get", times=3)
    assert await registry.revive(agent, PARENT_ACCESS) == Refused("recycling")
    assert (registry.get(agent).status, harness.get_row(agent)["status"]) == (
        "completed",
        "running",
    )
    assert await registry.revive(agent, PARENT_ACCESS) == Revived(1)
    assert harness.get_row(agent)["seq"] == 2


@with_harness
async def test_a_cancelled_revival_closes_its_window(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_finished(registry)
    registry.faults.pause_call("agents.update", "after")
    reviving = await start_task(registry.revive(agent, PARENT_ACCESS))
    reviving.cancel()
    await asyncio.wait([reviving])
    assert await registry.revive_stored(agent, PARENT_ACCESS) == Revived(1)


@with_harness
async def test_the_claim_includes_the_pending_writes_of_the_lane(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_running(registry)
    registry.faults.fail_call("agents.update", times=6)
    registry.record_org_admission(agent, {"allow": []})
    registry.settle(agent, COMPLETED)
    assert (await registry.revive(agent, PARENT_ACCESS)).ok
    assert (harness.get_row(agent)["orgAdmission"], harness.get_row(agent)["seq"]) == (
        {"allow": []},
        2,
    )


@with_harness
async def test_a_poisoned_lane_claims_through_the_store_or_refuses(harness):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_running(registry)
    harness.fail_running_rows()
    peer_revival = await peer.revive_stored(agent, PARENT_ACCESS)
    registry.settle(agent, COMPLETED)
    assert await registry.revive(agent, PARENT_ACCESS) == Refused("still_running")
    peer.settle(agent, COMPLETED, peer_revival.cycle)
    await peer.flush()
    assert not registry.is_armed(agent)
    assert await registry.revive(agent, PARENT_ACCESS) == Revived(1)
    assert (registry.is_armed(agent), registry.cycle_seq(agent)) == (True, 3)


@with_harness
async def test_a_reaped_row_cannot_be_revived(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_finished(registry)
    harness.agents.reap(SCOPE, 0, keep=0)
    assert await registry.revive(agent, PARENT_ACCESS) == Refused("not_found")


@with_harness
async def test_the_claim_window_admits_one_and_never_a_running_agent(harness):
    registry = harness.create_replica()
    assert not registry.begin_claim(await harness.spawn_running(registry))
    assert (registry.begin_claim("x"), registry.begin_claim("x")) == (True, False)
    registry.end_claim("x")
    registry.end_claim("x")
    assert registry.begin_claim("x")


@with_harness
async def test_a_revival_does_not_take_a_row_adopted_while_it_waited(harness):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_finished(registry)
    await peer.revive_stored(agent, PARENT_ACCESS)
    peer.park(agent, harness.put_checkpoint(agent))
    await peer.flush()
    ticket = (await registry.claim_parked(agent, PARENT_ACCESS)).ticket
    resume_event = registry.faults.pause_call("agents.update")
    registry.write(agent, {"late": True})
    reviving = await start_task(registry.revive(agent, PARENT_ACCESS))
    assert registry.adopt_parked(ticket.row) == 1
    resume_event.set()
    assert await reviving == Refused("still_running")
    assert (harness.get_row(agent), registry.warning_codes) == (ticket.row, [])
