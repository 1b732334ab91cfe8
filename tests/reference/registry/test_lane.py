import pytest

from tests.reference.registry.harness import (
    COMPLETED,
    HEARTBEAT_MS,
    PARENT_ACCESS,
    FaultQueue,
    drain_event_loop,
    make_spec,
    with_harness,
)


@with_harness
async def test_patches_are_captured_at_the_call_and_applied_in_order(harness):
    registry = harness.create_replica()
    agent = registry.register(make_spec())
    patch = {"tags": ["first"], "gone": 1}
    registry.write(agent, patch)
    patch["tags"].append("later")
    registry.write(agent, {"zero": 0}, clear=["gone"])
    assert await registry.flush()
    row = harness.get_row(agent)
    assert (row["tags"], row["zero"], "gone" in row, row["rev"]) == (["first"], 0, False, 2)


@pytest.mark.parametrize("method", ["put", "update"])
@pytest.mark.parametrize("phase", ["before", "after"])
@with_harness
async def test_a_failed_or_ambiguous_write_is_retried_until_it_commits(harness, method, phase):
    registry = harness.create_replica()
    registry.faults.fail_call(f"agents.{method}", phase, times=2)
    agent = await harness.spawn_finished(registry)
    assert (harness.get_row(agent)["status"], harness.get_row(agent)["sessionId"]) == (
        "completed",
        f"s-{agent}",
    )
    assert (registry.is_armed(agent), registry.warning_codes) == (True, [])


@with_harness
async def test_retries_back_off_on_the_clock(harness):
    registry = harness.create_replica(retry_delay_ms=10)
    registry.faults.fail_call("agents.put", times=2)
    agent = registry.register(make_spec())
    await drain_event_loop()
    for delay, calls in [(9, 1), (1, 2), (19, 2), (1, 3)]:
        await harness.advance_clock(delay)
        assert len(registry.faults.list_calls("agents")) == calls
    assert harness.get_row(agent)["updatedAt"] == harness.clock.now()


@with_harness
async def test_a_heartbeat_commits_an_exhausted_terminal_write_and_then_stops(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_running(registry)
    registry.faults.fail_call("agents.update", times=3)
    registry.settle(agent, COMPLETED)
    assert not await registry.flush()
    assert harness.get_row(agent)["status"] == "running"
    await harness.advance_clock(HEARTBEAT_MS)
    assert (harness.get_row(agent)["status"], await registry.flush()) == ("completed", True)
    await harness.advance_clock(HEARTBEAT_MS)
    assert harness.clock.next_due() is None


@with_harness
async def test_heartbeats_refresh_only_running_rows_and_do_not_accumulate(harness):
    registry = harness.create_replica()
    running, parked = await harness.spawn_running(registry), await harness.spawn_parked(registry)
    start_time = harness.clock.now()
    resume_event = registry.faults.pause_call("agents.update")
    registry.faults.calls.clear()
    await harness.advance_clock(HEARTBEAT_MS)
    await harness.advance_clock(5 * HEARTBEAT_MS)
    resume_event.set()
    await registry.flush()
    assert registry.faults.list_calls("agents") == ["update"]
    assert [harness.get_row(agent)["updatedAt"] for agent in (running, parked)] == [
        start_time + HEARTBEAT_MS,
        start_time,
    ]


@with_harness
async def test_a_lane_is_poisoned_after_max_redrives(harness):
    registry = harness.create_replica(max_redrives=2, store_attempts=1)
    registry.faults.fail_call("agents.put", times=99)
    agent = registry.register(make_spec())
    await drain_event_loop()
    await harness.advance_clock(HEARTBEAT_MS)
    assert registry.is_armed(agent)
    await harness.advance_clock(HEARTBEAT_MS)
    assert (registry.is_armed(agent), registry.warning_codes[-1]) == (False, "lane_poisoned")
    await harness.advance_clock(HEARTBEAT_MS)
    assert harness.clock.next_due() is None


@pytest.mark.parametrize("foreign_fields", [{"writerId": "other"}, {"writerEpoch": 2}])
@with_harness
async def test_a_foreign_row_poisons_the_lane_and_is_never_overwritten(harness, foreign_fields):
    registry = harness.create_replica()
    agent = await harness.spawn_running(registry)
    harness.update_row(agent, **foreign_fields)
    foreign_row = harness.get_row(agent)
    registry.settle(agent, COMPLETED)
    registry.record_org_admission(agent, {"allow": []})
    await registry.flush()
    assert harness.get_row(agent) == foreign_row
    assert registry.warning_codes == ["lane_poisoned", "admission_refused"]
    assert not await registry.row_probe(agent)()


@with_harness
async def test_only_an_unwritten_admission_causes_a_warning(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_running(registry)
    registry.record_org_admission(agent, {"allow": ["a", "b"]})
    assert (await registry.flush(), registry.warning_codes) == (True, [])
    registry.faults.fail_call("agents.update", times=3)
    registry.record_org_admission(agent, {"allow": ["a"]})
    await registry.flush()
    assert (registry.warning_codes, registry.is_armed(agent)) == (
        ["write_failed", "admission_unwritten"],
        True,
    )


@with_harness
async def test_a_row_that_commits_late_omits_a_released_transcript(harness):
    registry = harness.create_replica()
    registry.faults.fail_call("agents.put", times=99)
    agent = await harness.spawn_finished(registry)
    assert registry.is_armed(agent)
    assert not await registry.row_probe(agent)()
    registry.release_transcript_anchor(agent)
    await registry.flush()
    registry.faults.hooks.clear()
    await harness.advance_clock(HEARTBEAT_MS)
    assert (harness.get_row(agent)["result"], harness.get_row(agent).get("sessionId")) == (
        "done",
        None,
    )


@with_harness
async def test_without_a_store_nothing_is_armed(harness):
    registry = harness.create_replica(without=["agents"])
    agent = await harness.spawn_running(registry)
    assert (registry.is_armed(agent), registry.row_probe(agent), harness.clock.next_due()) == (
        False,
        None,
        None,
    )


@with_harness
async def test_endless_contention_is_bounded(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_finished(registry)
    harness.agents.update = lambda *args, **kwargs: False
    registry.write(agent, {"extra": 1})
    assert not await registry.flush()
    assert (await registry.revive(agent, PARENT_ACCESS)).reason == "recycling"


class SparseRows(FaultQueue):
    """Returns rows with nulls for absent fields, floats for integers, and no `rev` of 0."""

    async def commit(self, call, method):
        result = await super().commit(call, method)
        if (call.kind, call.method) != ("agents", "get") or result is None:
            return result
        row = dict.fromkeys(("parkClaimId", "endedAt", "error", "rootSessionId", "resultFull"))
        row.update(
            {key: float(value) if type(value) is int else value for key, value in result.items()}
        )
        return {key: value for key, value in row.items() if (key, value) != ("rev", 0)}


@with_harness
async def test_nulls_doubles_and_an_absent_rev_are_accepted(harness):
    registry, peer = (
        harness.create_replica(faults=SparseRows()),
        harness.create_replica(faults=SparseRows()),
    )
    registry.faults.fail_call("agents.put", "after")
    agent = await harness.spawn_parked(registry)
    assert await peer.consume_parked(await harness.approve_resume(peer, agent))
    peer.settle(agent, COMPLETED)
    await peer.flush()
    assert await peer.poll(agent, PARENT_ACCESS) == await harness.create_replica().poll(
        agent, PARENT_ACCESS
    )
    assert (registry.warning_codes, peer.warning_codes, harness.get_row(agent)["seq"]) == (
        [],
        [],
        2,
    )
