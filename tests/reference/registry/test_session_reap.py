"""A session's retain ledger, connected to the reference registry."""

from functools import partial

from pytest_sema.reference.retain import RetainConfig, SessionRetainLedgers, SubagentRetainEntry
from pytest_sema.reference.tasks import TaskSpec
from tests.reference.registry.harness import SCOPE, drain_event_loop, with_harness


@with_harness
async def test_reaping_a_session_kills_its_children_and_then_releases_what_it_retained(harness):
    registry, ledgers, released = harness.create_replica(), SessionRetainLedgers(), []

    async def release(agent):
        released.append((agent, registry.get(agent).status))

    async def spawn_retained_child(session):
        agent = await harness.spawn_running(
            registry, parent_session_id=session, session_scoped=True
        )
        entry = SubagentRetainEntry(
            child_session_id=f"s-{agent}",
            spec_snapshot=TaskSpec("work"),
            release=partial(release, agent),
            unmark_continuation=partial(registry.unmark_retained, agent),
        )
        ledgers.get_or_create(session, RetainConfig()).register(agent, entry)
        ledgers.ensure_reap_hook(registry)
        registry.mark_retained(agent)
        return agent

    ended, other = await spawn_retained_child("ended"), await spawn_retained_child("other")
    ledger = ledgers.get("ended")
    assert registry.reap_session(SCOPE, "ended") == 1
    assert (ledger.disposed, ledgers.get("ended"), registry.get(ended).retained) == (
        True,
        None,
        False,
    )
    await drain_event_loop()
    assert released == [(ended, "killed")]
    assert (registry.get(other).status, registry.get(other).retained) == ("running", True)
    assert ledgers.get("other").size == 1
    assert registry.warning_codes == []
