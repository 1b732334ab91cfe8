import re

import attrs
import pytest

from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.registry import (
    SPILL_FAILED_NOTE,
    SPILL_NOTE,
    AgentState,
    Outcome,
    PollFacts,
    agent_state_of,
    build_poll_details,
    clip,
    serve_row,
)
from pytest_sema.reference.untrusted import delimit_untrusted
from tests.reference.registry.harness import (
    COMPLETED,
    PARENT_ACCESS,
    SCOPE,
    UNRELATED_ACCESS,
    start_task,
    with_harness,
)

LONG_OUTCOME, LONGER_OUTCOME = (
    Outcome("completed", "short", "a" * 50),
    Outcome("completed", "b" * 60),
)


def parse_spill_ref(report):
    return re.search(re.escape(SPILL_NOTE) + r"([\w-]{1,64})$", report.content)[1]


@pytest.mark.parametrize(
    "outcome",
    [
        COMPLETED,
        Outcome("failed", error="x", error_code="rate", retryable=False, retry_after_ms=0),
        Outcome("killed", result="half", error="crash", stopped_by="user"),
    ],
)
@with_harness
async def test_a_stored_row_reads_exactly_as_its_live_handle(harness, outcome):
    registry, peer = harness.create_replica(), harness.create_replica()
    agent = await harness.spawn_finished(registry, outcome)
    row = harness.get_row(agent)
    live = await registry.poll(agent, PARENT_ACCESS)
    assert live == await peer.poll(agent, PARENT_ACCESS) == serve_row(row, agent_state_of(row))
    assert (live.details.retrieval_status, live.details.status) == ("success", outcome.status)
    assert live.details.error_retry_after_ms == outcome.retry_after_ms
    assert "state:" not in serve_row(row).content


def test_details_filter_failure_fields_and_fence_the_error():
    def build_details(status):
        fields = {"error": "e" * 9000, "error_code": "c", "stopped_by": "system"}
        fields.update(task_id="x", retrieval_status="success", completion_id="1")
        return build_poll_details(PollFacts(status=status, **fields))

    assert build_details("failed").error == delimit_untrusted("agent error", clip("e" * 9000, 2000))
    assert (build_details("failed").error_code, build_details("failed").stopped_by) == (
        "c",
        "system",
    )
    assert (build_details("killed").error, build_details("killed").error_code) == (None, None)
    assert (build_details("parked").completion_id, build_details("parked").stopped_by) == (
        None,
        "system",
    )


def test_clipping_keeps_both_ends():
    assert clip("abcde", 5) == "abcde"
    assert clip("abcdefgh", 5) == "abc\n[... 3 characters omitted ...]\ngh"


@with_harness
async def test_an_inaccessible_agent_is_not_found_and_an_outage_is_store_unreachable(harness):
    registry = harness.create_replica()
    missing = await registry.poll("x", UNRELATED_ACCESS)
    await harness.spawn_running(registry, id="x")
    assert (await registry.poll("x", UNRELATED_ACCESS), missing.error) == (missing, "not_found")
    registry.faults.fail_call("agents.get", times=3)
    assert (await registry.poll("y", PARENT_ACCESS)).error == "store_unreachable"


@pytest.mark.parametrize(
    ("event", "retrieval"), [("settle", "success"), ("wait", "timeout"), ("abort", "not_ready")]
)
@with_harness
async def test_a_poll_waits_for_a_settle_its_deadline_or_an_abort(harness, event, retrieval):
    registry, abort = harness.create_replica(), AbortController()
    agent = await harness.spawn_running(registry)
    signal = None if event == "wait" else abort.signal
    poll = await start_task(
        registry.poll(agent, PARENT_ACCESS, deadline=harness.clock.now() + 10, signal=signal)
    )
    await harness.advance_clock(9)
    assert not poll.done()
    {
        "settle": lambda: registry.settle(agent, COMPLETED),
        "wait": lambda: harness.clock.advance(1),
    }.get(event, abort.abort)()
    assert (await poll).details.retrieval_status == retrieval


@with_harness
async def test_a_one_shot_run_is_promised_no_notification(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_running(registry)
    assert "will be notified" in (await registry.poll(agent, PARENT_ACCESS)).content
    assert (
        "will be notified" not in (await registry.poll(agent, PARENT_ACCESS, one_shot=True)).content
    )


@with_harness
async def test_the_state_of_a_parked_agent_follows_its_checkpoint(harness):
    async def poll_state(agent):
        return (await registry.poll(agent, PARENT_ACCESS)).details.agent_state

    registry = harness.create_replica()
    human = await harness.spawn_parked(registry, gate="human", card="rm -r?")
    assert await poll_state(human) == AgentState("awaiting approval", "rm -r?")
    assert await poll_state(
        await harness.spawn_parked(registry, "t2", gate="resource")
    ) == AgentState("awaiting resources")
    registry.faults.fail_call("checkpoints.get")
    assert await poll_state(human) == AgentState("approval unreadable")
    harness.checkpoints.expire("t", SCOPE)
    assert await poll_state(human) == AgentState("approval closed")
    registry.bind_session(human, "another")
    assert await poll_state(human) == AgentState("approval unreadable")


@with_harness
async def test_a_ref_is_stable_in_a_cycle_and_differs_across_cycles_and_replicas(harness):
    registry, peer = harness.create_replica(clip_chars=10), harness.create_replica(clip_chars=10)
    await registry.poll(await harness.spawn_finished(registry), PARENT_ACCESS)
    agent = await harness.spawn_finished(registry, LONG_OUTCOME)
    first = parse_spill_ref(await registry.poll(agent, PARENT_ACCESS))
    assert (
        parse_spill_ref(await registry.poll(agent, PARENT_ACCESS)),
        registry.faults.list_calls("tool_results"),
    ) == (first, ["put"])
    refs = [first]
    for index, replica in enumerate([peer, registry]):
        cycle = (await replica.revive_stored(agent, PARENT_ACCESS)).cycle
        replica.settle(agent, Outcome("completed", str(index) * 20), cycle)
        await replica.flush()
        refs.append(parse_spill_ref(await replica.poll(agent, PARENT_ACCESS)))
    assert [harness.tool_results.get(ref) for ref in refs] == ["a" * 50, "0" * 20, "1" * 20]


@with_harness
async def test_a_failed_spill_latches_for_its_cycle_only(harness):
    registry = harness.create_replica(clip_chars=10)
    agent = await harness.spawn_finished(registry, LONG_OUTCOME)
    registry.faults.fail_call("tool_results.put")
    for _ in range(2):
        assert (await registry.poll(agent, PARENT_ACCESS)).content.endswith(SPILL_FAILED_NOTE)
    assert (registry.faults.list_calls("tool_results"), registry.warning_codes) == (
        ["put"],
        ["spill_failed"],
    )
    registry.settle(agent, LONGER_OUTCOME, (await registry.revive(agent, PARENT_ACCESS)).cycle)
    assert (
        harness.tool_results.get(parse_spill_ref(await registry.poll(agent, PARENT_ACCESS)))
        == "b" * 60
    )


@with_harness
async def test_a_spill_that_outlasts_its_cycle_affects_only_its_own_poll(harness):
    registry = harness.create_replica(clip_chars=10)
    agent = await harness.spawn_finished(registry, LONG_OUTCOME)
    resume_event = registry.faults.pause_call("tool_results.put")
    paused_poll = await start_task(registry.poll(agent, PARENT_ACCESS))
    registry.settle(agent, LONGER_OUTCOME, (await registry.revive(agent, PARENT_ACCESS)).cycle)
    resume_event.set()
    old, new = await paused_poll, await registry.poll(agent, PARENT_ACCESS)
    assert (old.details.seq, harness.tool_results.get(parse_spill_ref(old))) == (1, "a" * 50)
    assert (new.details.seq, harness.tool_results.get(parse_spill_ref(new))) == (2, "b" * 60)


@with_harness
async def test_spill_clipped_adds_a_note_only_when_it_spills(harness):
    registry, storeless = harness.create_replica(), harness.create_replica(without=["tool_results"])
    agent = await harness.spawn_finished(registry)
    assert await registry.spill_clipped(agent, "full", "full") == "full"
    assert (
        await storeless.spill_clipped(await harness.spawn_finished(storeless), "full", "f") == "f"
    )
    one, other = [await registry.spill_clipped(agent, "full", "f", session) for session in "xy"]
    assert one.startswith(f"f\n{SPILL_NOTE}")
    assert one == other


@with_harness
async def test_every_caller_gets_the_same_spill_ref(harness):
    registry = harness.create_replica(clip_chars=10)
    agent = await harness.spawn_finished(registry, Outcome("completed", result="a" * 60))
    callers = PARENT_ACCESS, attrs.evolve(PARENT_ACCESS, session_id=None)
    refs = {parse_spill_ref(await registry.poll(agent, access)) for access in callers}
    assert (len(refs), registry.faults.list_calls("tool_results")) == (1, ["put"])
