import asyncio

import attrs
import pytest

from pytest_sema.reference.registry import Refused
from tests.reference.registry.harness import (
    COMPLETED,
    HEARTBEAT_MS,
    PARENT_ACCESS,
    SCOPE,
    UNRELATED_ACCESS,
    start_task,
    with_harness,
)


@pytest.mark.parametrize("elsewhere", [False, True])
@with_harness
async def test_a_resume_from_park_to_settle(harness, elsewhere):
    def read_row_state():
        row = harness.get_row(agent)
        return row["status"], row["seq"], row["writerEpoch"], row.get("parkClaimId")

    registry = harness.create_replica()
    peer = harness.create_replica() if elsewhere else registry
    agent = await harness.spawn_parked(registry)
    ticket = await harness.approve_resume(peer, agent)
    peer.finalize_resume(agent)
    peer.record_org_admission(agent, {"allow": []})
    await peer.flush()
    assert (read_row_state(), peer.cycle_seq(agent)) == (("parked", 1, 1, ticket.claim_id), 2)
    assert await asyncio.gather(peer.consume_parked(ticket), peer.consume_parked(ticket)) == [
        True,
        False,
    ]
    assert (read_row_state(), peer.cycle_seq(agent)) == (("running", 2, 2, ticket.claim_id), 2)
    assert not await peer.consume_parked(ticket)
    peer.finalize_resume(agent)
    await peer.flush()
    assert read_row_state() == ("running", 2, 2, None)
    assert peer.settle(agent, COMPLETED) == "completed"
    await peer.flush()
    assert (read_row_state(), peer.warning_codes) == (("completed", 2, 2, None), [])
    assert harness.get_row(agent)["orgAdmission"] == {"allow": []}


@with_harness
async def test_a_stopped_agent_refuses_to_park(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_running(registry)
    await registry.stop(agent, PARENT_ACCESS)
    assert not registry.park(agent, "t")


@with_harness
async def test_one_of_two_reservations_wins_despite_a_lost_reply(harness):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_parked(registry)
    resume_event = registry.faults.pause_call("agents.update")
    paused_claim = await start_task(registry.claim_parked(agent, PARENT_ACCESS))
    peer.faults.fail_call("agents.update", "after")
    winning_claim = await peer.claim_parked(agent, PARENT_ACCESS)
    resume_event.set()
    assert await paused_claim == Refused("claim_lost")
    assert harness.get_row(agent)["parkClaimId"] == winning_claim.ticket.claim_id


@with_harness
async def test_a_session_rebound_during_the_reservation_breaks_the_binding(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_parked(registry)
    resume_event = registry.faults.pause_call("agents.update")
    claiming = await start_task(registry.claim_parked(agent, PARENT_ACCESS))
    harness.update_row(agent, sessionId="another")
    resume_event.set()
    assert await claiming == Refused("binding_broken")


@with_harness
async def test_a_retried_park_write_keeps_a_later_reservation(harness):
    registry, peer = harness.create_replica(store_attempts=1), harness.create_replica()
    agent = await harness.spawn_running(registry)
    registry.faults.fail_call("agents.update", "after")
    registry.park(agent, harness.put_checkpoint(agent))
    await harness.advance_clock(5)
    ticket = await harness.approve_resume(peer, agent)
    await harness.advance_clock(HEARTBEAT_MS)
    assert harness.get_row(agent) == {**ticket.row, "rev": ticket.row["rev"] + 1}
    assert await peer.consume_parked(ticket)


@with_harness
async def test_the_flip_needs_the_claim_and_a_handle(harness):
    registry, peer = harness.create_replica(), harness.create_replica()
    ticket = await harness.approve_resume(registry, await harness.spawn_parked(registry))
    assert not await peer.consume_parked(ticket)
    assert not await registry.consume_parked(attrs.evolve(ticket, claim_id="forged"))
    assert not await registry.consume_parked(attrs.evolve(ticket, checkpoint_token="forged"))
    registry.faults.fail_call("agents.update", "after")
    assert await registry.consume_parked(ticket)


@with_harness
async def test_a_settle_during_the_flip_commits_under_the_new_ownership(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_parked(registry)
    ticket = await harness.approve_resume(registry, agent)
    resume_event = registry.faults.pause_call("agents.update", "after")
    flipping = await start_task(registry.consume_parked(ticket))
    registry.settle(agent, COMPLETED)
    resume_event.set()
    assert not await flipping
    await registry.flush()
    assert harness.get_row(agent) == {**registry.get(agent).row, "rev": 5}
    assert (harness.get_row(agent)["status"], harness.get_row(agent)["seq"]) == ("completed", 2)


@with_harness
async def test_a_poisoned_lane_does_not_block_a_resume(harness):
    registry = harness.create_replica(max_redrives=1, store_attempts=1)
    agent = await harness.spawn_parked(registry)
    registry.faults.fail_call("agents.update", times=2)
    registry.write(agent, {"extra": 1})
    await registry.flush()
    await harness.advance_clock(HEARTBEAT_MS)
    assert not registry.is_armed(agent)
    assert await registry.consume_parked(await harness.approve_resume(registry, agent))
    assert registry.is_armed(agent)


@with_harness
async def test_a_probe_survives_resumes_on_alternating_replicas(harness):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_parked(registry)
    probe = registry.row_probe(agent)
    assert await peer.consume_parked(await harness.approve_resume(peer, agent))
    peer.park(agent, harness.put_checkpoint(agent, "t2"))
    await peer.flush()
    assert await registry.consume_parked(await harness.approve_resume(registry, agent))
    assert (registry.cycle_seq(agent), await probe()) == (3, True)


@pytest.mark.parametrize("adopter_stops", [False, True])
@with_harness
async def test_after_a_stop_neither_owner_nor_adopter_parks_the_row_again(harness, adopter_stops):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_parked(registry)
    ticket = (await peer.claim_parked(agent, PARENT_ACCESS)).ticket
    peer.adopt_parked(ticket.row)
    stopper, other = (peer, registry) if adopter_stops else (registry, peer)
    stopper.faults.fail_call("agents.update", "after")
    assert (await stopper.stop(agent, PARENT_ACCESS)).details.status == "killed"
    await stopper.flush()
    other.write(agent, {"late": True})
    await other.flush()
    assert (harness.get_row(agent)["status"], stopper.is_armed(agent)) == ("killed", True)
    assert stopper.adopt_parked(ticket.row) is None
    assert not await peer.consume_parked(ticket)


@with_harness
async def test_an_adopter_that_ends_the_row_keeps_the_owners_last_write(harness):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_parked(registry)
    peer.adopt_parked((await peer.claim_parked(agent, PARENT_ACCESS)).ticket.row)
    registry.record_org_admission(agent, {"allow": []})
    await registry.flush()
    await peer.stop(agent, PARENT_ACCESS)
    await peer.flush()
    assert (harness.get_row(agent)["status"], harness.get_row(agent)["orgAdmission"]) == (
        "killed",
        {"allow": []},
    )


@with_harness
async def test_a_stop_kills_a_running_agent_once(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_running(registry)
    assert (await registry.stop(agent, UNRELATED_ACCESS)).error == "not_found"
    first = await registry.stop(agent, PARENT_ACCESS)
    second = await registry.stop(agent, PARENT_ACCESS, by="system")
    assert (first.details, first.details.stopped_by) == (second.details, "user")
    assert "already ended" in second.content
    assert registry.get(agent).signal.aborted


@with_harness
async def test_a_stop_loses_to_a_decision(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_parked(registry)
    ticket = await harness.approve_resume(registry, agent)
    report = await registry.stop(agent, PARENT_ACCESS)
    assert (report.error, report.details.status) == ("resuming", "parked")
    assert await registry.consume_parked(ticket)


@with_harness
async def test_a_stop_kills_a_run_that_resumed_during_the_expire_call(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_parked(registry)
    resume_event = registry.faults.pause_call("checkpoints.expire")
    stopping = await start_task(registry.stop(agent, PARENT_ACCESS))
    assert await registry.consume_parked(await harness.approve_resume(registry, agent))
    resume_event.set()
    assert (await stopping).details.status == "killed"


@with_harness
async def test_a_stop_reads_back_an_ambiguous_expiry_and_reports_an_outage(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_parked(registry)
    registry.faults.fail_call("checkpoints.expire", times=3)
    assert (await registry.stop(agent, PARENT_ACCESS)).error == "store_unreachable"
    registry.faults.fail_call("checkpoints.expire", "after")
    assert (await registry.stop(agent, PARENT_ACCESS)).details.status == "killed"


@with_harness
async def test_a_checkpoint_in_another_scope_needs_resolve_stop(harness):
    async def expire():
        return harness.checkpoints.expire("t", SCOPE)

    registry = harness.create_replica()
    plain, arbitrated = [await harness.spawn_running(registry, scope="elsewhere") for _ in range(2)]
    registry.park(plain, harness.put_checkpoint(plain))
    registry.park(arbitrated, "t", resolve_stop=expire)
    access = attrs.evolve(PARENT_ACCESS, scope="elsewhere")
    assert (await registry.stop(plain, access)).details.status == "parked"
    assert (await registry.stop(arbitrated, access)).details.status == "killed"
    assert registry.warning_codes == ["stop_failed"]


@with_harness
async def test_without_checkpoints_a_stop_succeeds_and_a_claim_is_an_error(harness):
    registry = harness.create_replica(without=["checkpoints"])
    agent = await harness.spawn_parked(registry)
    with pytest.raises(ValueError, match="checkpoints="):
        await registry.claim_parked(agent, PARENT_ACCESS)
    assert (await registry.stop(agent, PARENT_ACCESS)).details.status == "killed"
