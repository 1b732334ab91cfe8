import asyncio
import logging

import pytest

from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.agents import STALE_RUNNING_ERROR, InMemoryBackgroundAgentStore
from pytest_sema.reference.registry import (
    Access,
    AgentRegistry,
    AgentSpec,
    Outcome,
    RegistryConfig,
    can_access,
)
from tests.reference.registry.harness import (
    COMPLETED,
    PARENT_ACCESS,
    SCOPE,
    UNRELATED_ACCESS,
    make_spec,
    start_task,
    with_harness,
)


@with_harness
async def test_the_first_terminal_wins_and_is_what_settle_returns(harness):
    registry = harness.create_replica()
    agent = await harness.spawn_running(registry)
    assert registry.settle(agent, Outcome("failed", result="half", error="boom", seq=3)) == "failed"
    assert registry.settle(agent, COMPLETED) == "failed"
    assert registry.settle("unknown", COMPLETED) is None
    await registry.flush()
    assert harness.get_row(agent) == {**registry.get(agent).row, "rev": 2}
    assert (harness.get_row(agent)["resultIsPartial"], registry.cycle_seq(agent)) == (True, 3)


@with_harness
async def test_unknown_ids_are_ignored(harness):
    registry = harness.create_replica()
    for method in (
        registry.note_activity,
        registry.mark_retained,
        registry.unmark_retained,
        registry.finalize_resume,
    ):
        method("unknown")
    registry.bind_session("unknown", "s")
    registry.record_org_admission("unknown", {})
    assert [
        registry.get("unknown"),
        registry.cycle_seq("unknown"),
        registry.row_probe("unknown"),
    ] == [None] * 3
    assert (registry.size, registry.faults.list_calls("agents")) == (0, [])


@pytest.mark.parametrize(
    ("row", "access", "allowed"),
    [
        ({"owner": "o"}, Access("s", owner="o"), True),
        ({"owner": "o"}, Access("S", owner="o"), False),
        ({"owner": "o"}, Access("s", session_id="o"), False),
        ({"parentSessionId": "p", "rootSessionId": "r"}, Access("s", session_id="p"), True),
        ({"parentSessionId": "p", "rootSessionId": "r"}, Access("s", session_id="r"), True),
        ({"owner": None, "sessionId": "own"}, Access("s", session_id="own"), False),
        ({"owner": None}, Access("s"), False),
    ],
)
def test_access_needs_a_positive_match(row, access, allowed):
    assert can_access({"scope": "s", **row}, access) is allowed


@with_harness
async def test_a_delegation_tree_counts_its_running_agents_at_any_depth(harness):
    registry = harness.create_replica()
    child = registry.register(make_spec())
    grandchild = registry.register(make_spec(parent_session_id="child", root_session_id="parent"))
    registry.register(make_spec(scope="elsewhere"))
    await harness.spawn_parked(registry)
    await harness.spawn_finished(registry)
    assert registry.active_delegation_handles(SCOPE, "parent") == [child, grandchild]
    assert registry.active_delegation_handles(SCOPE, "child") == []


@with_harness
async def test_teardown_kills_before_it_aborts_and_stores_no_error(harness):
    registry = harness.create_replica()
    abort, late_results = AbortController(), []
    first = registry.register(make_spec(), abort)
    sibling, scoped = (
        registry.register(make_spec()),
        registry.register(make_spec(session_scoped=True)),
    )
    abort.signal.add_listener(
        lambda: late_results.extend(registry.settle(agent, COMPLETED) for agent in (first, sibling))
    )
    assert registry.abort_for_owner(UNRELATED_ACCESS) == 0
    assert registry.abort_for_owner(PARENT_ACCESS, skip_session_scoped=True) == 1
    await registry.flush()
    assert late_results == ["killed", "completed"]
    assert (harness.get_row(first)["stoppedBy"], harness.get_row(first).get("error")) == (
        "parent",
        None,
    )
    assert registry.get(scoped).status == "running"


@pytest.mark.parametrize("expiry_fails", [False, True])
@with_harness
async def test_teardown_kills_a_parked_agent_and_expires_its_checkpoint(harness, expiry_fails):
    registry = harness.create_replica()
    agent = await harness.spawn_parked(registry)
    registry.faults.fail_call("checkpoints.expire", times=3 * expiry_fails)
    assert registry.abort_for_owner(PARENT_ACCESS) == 1
    await registry.flush()
    claim = await harness.create_replica().claim_parked(agent, PARENT_ACCESS)
    assert (harness.get_row(agent)["status"], claim.reason) == ("killed", "not_parked")
    expected = ("pending", ["stop_failed"]) if expiry_fails else ("expired", [])
    assert (harness.checkpoints.get("t")["status"], registry.warning_codes) == expected


@with_harness
async def test_a_session_reap_kills_its_scoped_agents_and_survives_a_broken_hook(harness):
    registry = harness.create_replica()
    scoped, plain = (
        registry.register(make_spec(session_scoped=True)),
        registry.register(make_spec()),
    )
    reaped = []
    registry.on_session_reap(lambda _: 1 / 0)
    unsubscribe = registry.on_session_reap(reaped.append)
    assert registry.reap_session(SCOPE, "parent") == 1
    unsubscribe()
    assert registry.reap_session(SCOPE, "parent") == 0
    assert (reaped, registry.warning_codes) == (["parent"], ["callback_failed"] * 2)
    assert (registry.get(scoped).status, registry.get(plain).status) == ("killed", "running")


@with_harness
async def test_stall_collection_depends_on_inactivity_and_not_on_age(harness):
    registry = harness.create_replica(heartbeat_ms=10)
    inactive, active = (registry.register(make_spec(session_scoped=True)) for _ in range(2))
    unscoped = registry.register(make_spec())
    await harness.advance_clock(100)
    registry.note_activity(active)
    assert registry.collect_stalled(100) == 0
    assert registry.collect_stalled(99) == 1
    await registry.flush()
    values = [harness.get_row(inactive)[field] for field in ("status", "stoppedBy", "error")]
    assert values == ["killed", "system", STALE_RUNNING_ERROR]
    assert [registry.get(agent).signal.aborted for agent in (inactive, active, unscoped)] == [
        True,
        False,
        False,
    ]


@with_harness
async def test_collect_stalled_can_defer_its_notifications(harness):
    registry = harness.create_replica()
    registry.register(make_spec(session_scoped=True))
    watcher_calls, notifications = [], []
    registry.on_quiescent(PARENT_ACCESS, lambda: watcher_calls.append(True))
    registry.collect_stalled(0, harness.clock.now() + 1, notifications.append)
    assert watcher_calls == []
    notifications[0]()
    assert watcher_calls == [True]


@with_harness
async def test_quiescence_waits_for_parked_agents_and_fires_once(harness):
    registry = harness.create_replica()
    running, parked = await harness.spawn_running(registry), await harness.spawn_parked(registry)
    fired = []
    unsubscribe = registry.on_quiescent(PARENT_ACCESS, lambda: fired.append("parent"))
    registry.on_quiescent(PARENT_ACCESS, lambda: fired.append("cancelled"))()
    registry.on_quiescent(UNRELATED_ACCESS, lambda: fired.append("stranger"))
    registry.settle(running, COMPLETED)
    assert fired == ["stranger"]
    await registry.stop(parked, PARENT_ACCESS)
    unsubscribe()
    await harness.spawn_finished(registry)
    assert fired == ["stranger", "parent"]


@with_harness
async def test_terminal_handles_expire_unless_claimed_or_unwritten(harness):
    registry = harness.create_replica(terminal_ttl_ms=10)
    plain, claimed = await harness.spawn_finished(registry), await harness.spawn_finished(registry)
    unwritten = await harness.spawn_running(registry)
    registry.faults.fail_call("agents.update", times=3)
    registry.settle(unwritten, COMPLETED)
    assert registry.begin_claim(claimed)
    await harness.advance_clock(10)
    assert registry.collect_terminal() == 0
    await harness.advance_clock(1)
    assert registry.collect_terminal() == 1
    assert (registry.get(plain), registry.size, harness.get_row(plain)["status"]) == (
        None,
        2,
        "completed",
    )


@with_harness
async def test_registration_keeps_the_terminal_handles_bounded(harness):
    registry = harness.create_replica(max_terminal_handles=2)
    agents = [await harness.spawn_finished(registry) for _ in range(6)]
    assert [agent for agent in agents if registry.get(agent)] == agents[-3:]


@with_harness
async def test_close_ends_every_task_timer_and_poll(harness):
    registry = harness.create_replica(retry_delay_ms=5)
    agent, parked = await harness.spawn_running(registry), await harness.spawn_parked(registry)
    poll = await start_task(
        registry.poll(agent, PARENT_ACCESS, deadline=harness.clock.now() + 10**6)
    )
    registry.faults.fail_call("agents.get")
    registry.faults.fail_call("agents.update")
    claim = await start_task(registry.claim_parked(parked, PARENT_ACCESS))
    registry.write(agent, {"lost": True})
    await registry.aclose()
    assert (await poll).details.retrieval_status == "not_ready"
    with pytest.raises(asyncio.CancelledError):
        await claim
    assert registry.settle(agent, COMPLETED) == "completed"
    assert "lost" not in harness.get_row(agent)
    assert await registry.row_probe(agent)()
    with pytest.raises(RuntimeError, match="closed"):
        registry.register(make_spec())


def test_the_defaults_work_with_a_sync_store_and_log_warnings(caplog):
    store = InMemoryBackgroundAgentStore()

    async def run_agent():
        async with AgentRegistry(agents=store) as registry:
            registry.on_session_reap(lambda _: 1 / 0)
            registry.reap_session(SCOPE, "parent")
            agent = registry.register(make_spec())
            registry.settle(agent, COMPLETED)
        return agent

    with caplog.at_level(logging.WARNING):
        assert store.get(asyncio.run(run_agent()), SCOPE)["result"] == "done"
    assert "callback_failed" in caplog.text


@pytest.mark.parametrize(
    ("invalid_call", "cause"),
    [
        (lambda registry: AgentSpec(scope="s"), "needs an owner"),
        (lambda registry: make_spec(scope=""), "scope must be"),
        (lambda registry: make_spec(name="two words"), "name must be"),
        (lambda registry: Outcome("parked"), "status must be"),
        (lambda registry: RegistryConfig(heartbeat_ms=0), "heartbeat_ms must be"),
        (lambda registry: registry.register(make_spec(id="x")), "is taken"),
        (lambda registry: registry.write("x", {"status": "failed"}), "may write status"),
        (lambda registry: registry.write("x", {"name": 7}), "name must be text"),
        (lambda registry: registry.write("x", {}, "sessionId"), "collection of field names"),
        (lambda registry: registry.write("x", {"extra": object()}), "not JSON serializable"),
        (lambda registry: registry.park("x", ""), "checkpoint_token must be"),
        (lambda registry: registry.adopt_parked(registry.get("x").row), "not parked"),
        (lambda registry: registry.collect_stalled(-1), "stale_ms must be"),
        (lambda registry: registry.on_quiescent(Access(SCOPE), print), "neither owner"),
        (
            lambda registry: registry.abort_for_owner(
                PARENT_ACCESS, skip_session_scoped=True, session_scoped_only=True
            ),
            "exclude each other",
        ),
    ],
)
@with_harness
async def test_invalid_input_names_its_cause_and_changes_nothing(harness, invalid_call, cause):
    registry = harness.create_replica()
    before = registry.get(await harness.spawn_running(registry, id="x"))
    with pytest.raises((ValueError, TypeError), match=cause):
        invalid_call(registry)
    assert registry.get("x") == before
