import pytest

from pytest_sema.reference.agents import STALE_RUNNING_ERROR
from pytest_sema.reference.registry import ReapReport, Refused
from tests.reference.registry.harness import (
    COMPLETED,
    PARENT_ACCESS,
    SCOPE,
    make_spec,
    start_task,
    with_harness,
)

ONE_ROW_REAPED = ReapReport(rows_reaped=1, sessions_released=1)


@with_harness
async def test_reaping_a_row_deletes_its_transcript_mailbox_and_handle(harness):
    registry = harness.create_replica()
    live = [await harness.spawn_running(registry), await harness.spawn_parked(registry)]
    agent = await harness.spawn_finished(registry)
    probe = registry.row_probe(agent)
    await harness.sessions.pin(f"s-{agent}")
    await harness.mailbox.post(SCOPE, agent, "hello")
    await harness.advance_clock(10)
    assert await registry.reap(SCOPE) == await registry.reap(SCOPE, max_age_ms=10) == ReapReport()
    assert await registry.reap(SCOPE, max_age_ms=9) == ONE_ROW_REAPED
    assert [
        harness.get_row(agent),
        registry.get(agent),
        await harness.sessions.read(f"s-{agent}"),
    ] == [None] * 3
    assert (await harness.mailbox.peek(SCOPE, agent), await probe()) == ([], False)
    assert all(harness.get_row(other) for other in live)


@with_harness
async def test_a_revival_that_commits_before_the_delete_keeps_its_transcript(harness):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_finished(registry)
    resume_event = peer.faults.pause_call("agents.delete_if")
    sweep = await start_task(peer.reap(SCOPE, keep=0))
    assert await peer.revive_stored(agent, PARENT_ACCESS) == Refused("recycling")
    assert (await registry.revive(agent, PARENT_ACCESS)).ok
    resume_event.set()
    assert await sweep == ReapReport()
    assert await harness.sessions.read(f"s-{agent}") == []


@with_harness
async def test_a_claim_window_or_a_live_handle_blocks_the_reap(harness):
    registry = harness.create_replica()
    claimed, running = await harness.spawn_finished(registry), await harness.spawn_running(registry)
    registry.begin_claim(claimed)
    later = harness.clock.now() + 10
    assert await registry.reap(SCOPE, later, keep=0, stale_running_max_age_ms=0) == ReapReport()
    assert harness.get_row(running)["status"] == "running"
    harness.fail_running_rows()
    assert await registry.reap(SCOPE, keep=0) == ReapReport()


@with_harness
async def test_without_sessions_only_rows_with_no_transcript_are_deleted(harness):
    registry = harness.create_replica(without=["sessions", "mailbox"])
    anchored = await harness.spawn_finished(registry)
    registry.settle(registry.register(make_spec()), COMPLETED)
    await registry.flush()
    assert await registry.reap(SCOPE, keep=0) == ReapReport(rows_reaped=1, skipped_no_sessions=1)
    assert harness.get_row(anchored) is not None


@with_harness
async def test_a_stale_row_is_failed_and_deleted_only_by_a_later_reap(harness):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_running(registry)
    await registry.aclose()
    await harness.advance_clock(11)
    assert await peer.reap(SCOPE, keep=0, stale_running_max_age_ms=10) == ReapReport()
    values = [
        harness.get_row(agent)[field] for field in ("status", "error", "writerId", "writerEpoch")
    ]
    assert values == ["failed", STALE_RUNNING_ERROR, registry.writer_id, 1]
    assert await peer.reap(SCOPE, keep=0) == ONE_ROW_REAPED


@pytest.mark.parametrize(
    ("kind", "method", "phase", "first_report"),
    [
        ("agents", "delete_if", "after", ReapReport(errors=1)),
        ("sessions", "release", "before", ReapReport(rows_reaped=1, errors=1)),
    ],
)
@with_harness
async def test_a_leaked_transcript_is_found_as_an_orphan(
    harness, kind, method, phase, first_report
):
    registry = harness.create_replica(orphan_grace_ms=100)
    agent = await harness.spawn_finished(registry)
    registry.faults.fail_call(f"{kind}.{method}", phase)
    assert await registry.reap(SCOPE, keep=0) == first_report
    assert await harness.sessions.read(f"s-{agent}") == []
    await harness.advance_clock(101)
    assert await registry.reap(SCOPE) == ReapReport()
    assert await registry.reap(SCOPE, keep=0) == ReapReport(orphan_placed_released=1)
    assert await harness.sessions.read(f"s-{agent}") is None


@with_harness
async def test_a_transcript_that_may_be_referenced_is_not_an_orphan(harness):
    registry = harness.create_replica(orphan_grace_ms=0)
    await harness.sessions.place("unattributed")
    await harness.sessions.place("foreign", scope="elsewhere", handle="x")
    await harness.spawn_running(harness.create_replica())
    retained = await harness.spawn_finished(registry)
    registry.mark_retained(retained)
    harness.agents.reap(SCOPE, 0, keep=0)
    registry.faults.fail_call("agents.put", times=99)
    await harness.spawn_running(registry)
    await harness.advance_clock(1)
    assert await registry.reap(SCOPE, keep=0) == ReapReport()
    registry.faults.fail_call("agents.get")
    assert await registry.reap(SCOPE, keep=0) == ReapReport(errors=1)


@with_harness
async def test_advisory_steps_do_not_block_the_reap(harness):
    registry = harness.create_replica()
    await harness.spawn_finished(registry)
    registry.faults.fail_call("agents.list_by_scope")
    assert await registry.reap(SCOPE, keep=0) == ReapReport(errors=1)
    registry.faults.fail_call("mailbox.drop")
    registry.faults.fail_call("sessions.unpin")
    registry.faults.fail_call("sessions.list_placed")
    assert await registry.reap(SCOPE, keep=0) == ReapReport(
        rows_reaped=1, sessions_released=1, errors=3
    )


@with_harness
async def test_reap_rejects_invalid_input(harness):
    with pytest.raises(ValueError, match="keep must be"):
        await harness.create_replica().reap(SCOPE, keep=-1)
    with pytest.raises(ValueError, match="agents="):
        await harness.create_replica(without=["agents"]).reap(SCOPE)


@with_harness
async def test_the_in_memory_transcript_store(harness):
    sessions, message = harness.sessions, {"text": "hi"}
    await sessions.place("s")
    await sessions.append("s", message)
    message.clear()
    assert await sessions.read("s") == [{"text": "hi"}]
    assert (await sessions.list_placed("subagent"))[0]["tupleIncomplete"]
    await sessions.pin("s")
    await sessions.unpin("unknown")
    for invalid_call, cause in [
        (sessions.release("s"), "is pinned"),
        (sessions.place("s"), "already exists"),
        (sessions.append("unknown", 1), "never placed"),
        (sessions.list_placed("other"), "only kind"),
    ]:
        with pytest.raises((ValueError, LookupError), match=cause):
            await invalid_call


@with_harness
async def test_a_hung_mailbox_delays_no_release_and_the_sweep_only_once(harness):
    registry = harness.create_replica(mailbox_timeout_ms=10)
    agents = [await harness.spawn_finished(registry) for _ in range(2)]
    for _ in agents:
        registry.faults.pause_call("mailbox.drop")
    sweep = await start_task(registry.reap(SCOPE, keep=0))
    assert registry.faults.list_calls("sessions") == ["unpin", "release"]
    await harness.advance_clock(10)
    assert await sweep == ReapReport(rows_reaped=2, sessions_released=2, pending_mailbox_drops=2)
