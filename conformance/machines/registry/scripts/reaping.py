"""Scenarios for the joint reap: the rows and data that it deletes, and its report."""

import asyncio
from types import SimpleNamespace
from typing import Any

from pytest_sema.conformance.machines.registry.cluster import MAX_AGE_MS
from pytest_sema.conformance.machines.registry.scripts.context import (
    AGENT_ID,
    OTHER_SCOPES,
    SCOPE,
    TICK_MS,
    ScriptContext,
    get_session_id,
    get_status,
)
from pytest_sema.conformance.machines.registry.scripts.scenario import (
    ScenarioExamples,
    pairwise_scenario,
    scenario,
)
from pytest_sema.conformance.machines.support.combinations import PAST_32_BITS
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.reference.registry.reaping import Reaping

_MAX_MAILBOX_WAIT_MS = 600_000
# The age of each finished agent's `endedAt`, newest first.
_FINISHED_AGES = {
    "young": MAX_AGE_MS - 1,
    "limit": MAX_AGE_MS,
    "old": MAX_AGE_MS + 1,
    "bare": MAX_AGE_MS + 2,
}
_POLICIES: dict[str, tuple[dict[str, int], list[str]]] = {
    "age": ({"max_age_ms": MAX_AGE_MS}, ["old", "bare"]),
    "keep": ({"keep": 1}, ["limit", "old", "bare"]),
    "both": ({"max_age_ms": MAX_AGE_MS, "keep": 3}, ["old", "bare"]),
}


def _expect_counts(context: ScriptContext, report: Any, **counts: int) -> None:
    names = ("rows_reaped", "sessions_released", "skipped_no_sessions", "orphan_placed_released")
    for name in names:
        context.expect_one_of(name, getattr(report, name), counts.get(name, 0))


async def _spawn_with_data(context: ScriptContext, registry: Any, status: str, agent: str) -> None:
    await context.spawn_agent(registry, status, agent)
    await context.sessions.place(get_session_id(agent), scope=SCOPE, handle=agent)
    await context.mailbox.post(SCOPE, agent, "mail")


async def _has_transcript(context: ScriptContext, agent: str) -> bool:
    return await context.sessions.read(get_session_id(agent)) is not None


async def _create_finished_rows(context: ScriptContext, now: int) -> Any:
    owner = context.create_registry()
    for agent, age in _FINISHED_AGES.items():
        await _spawn_with_data(context, owner, "completed", agent)
        context.update_row(agent, createdAt=now - 2 * age, updatedAt=now - age, endedAt=now - age)
    context.update_row("bare", sessionId=None)
    await context.sessions.release(get_session_id("bare"))
    return owner


@scenario(policy=[*_POLICIES], by=["owner", "other"])
async def reap_by_policy(context: ScriptContext, policy: str, by: str) -> None:
    now, (bounds, expired_agents) = context.clock.now() + TICK_MS * 10, _POLICIES[policy]
    owner = await _create_finished_rows(context, now)
    await context.sessions.pin(get_session_id("old"))
    report = await (owner if by == "owner" else context.create_registry()).reap(
        SCOPE, now, **bounds
    )
    for agent in _FINISHED_AGES:
        messages = await context.mailbox.peek(SCOPE, agent)
        actual = bool(context.get_row(agent)), bool(messages), await _has_transcript(context, agent)
        is_kept = agent not in expired_agents
        expected = is_kept, is_kept, is_kept and agent != "bare"
        context.expect_one_of(
            f"under {bounds}, the row, mail and transcript of {agent!r}", actual, expected
        )
        if is_kept:
            context.expect_one_of(f"the handle of {agent!r}", get_status(owner, agent), "completed")
    _expect_counts(
        context, report, rows_reaped=len(expired_agents), sessions_released=len(expired_agents) - 1
    )


@scenario(lacking=["sessions", "unpin and list_placed", "mailbox"])
async def reap_with_less(context: ScriptContext, lacking: str) -> None:
    await _create_finished_rows(context, context.clock.now())
    minimal_stores = {"sessions": SimpleNamespace(release=context.sessions.release)}
    registry = context.create_registry(
        **minimal_stores if lacking.startswith("unpin") else {lacking: None}
    )
    report = await registry.reap(SCOPE, keep=0)
    remaining = [agent for agent in _FINISHED_AGES if context.get_row(agent)]
    if lacking == "sessions":
        # A row with no `sessionId` may be deleted or kept.
        context.expect_one_of(
            "the remaining rows", remaining, [*_FINISHED_AGES], [*_FINISHED_AGES][:-1]
        )
        reaped_count = len(_FINISHED_AGES) - len(remaining)
        _expect_counts(
            context, report, rows_reaped=reaped_count, skipped_no_sessions=len(remaining)
        )
    else:
        context.expect_one_of("the remaining rows", remaining, [])
        _expect_counts(context, report, rows_reaped=4, sessions_released=3)


@scenario(mishap=["mailbox", "sessions.release", "agents.delete_if", "a lost delete"])
async def reap_in_trouble(context: ScriptContext, mishap: str) -> None:
    await _spawn_with_data(context, context.create_registry(), "completed", AGENT_ID)
    if mishap == "a lost delete":
        context.interceptor.before_next_call(
            "agents.delete_if", lambda: context.update_row(status="running")
        )
    registry = context.create_registry()
    with context.interceptor.inject_outage(mishap):
        report = await registry.reap(SCOPE, keep=0)
        reaped, released = mishap in ("mailbox", "sessions.release"), mishap == "mailbox"
        actual = not context.get_row(), not await _has_transcript(context, AGENT_ID)
        context.expect_one_of(
            f"whether row and transcript were deleted, despite a fault in {mishap}",
            actual,
            (reaped, released),
        )
        _expect_counts(context, report, rows_reaped=int(reaped), sessions_released=int(released))
    context.expect_one_of("begin_claim after the reap", registry.begin_claim(AGENT_ID), True)


@scenario()
async def reap_under_a_live_run(context: ScriptContext) -> None:
    await _spawn_with_data(context, registry := context.create_registry(), "running", AGENT_ID)
    context.update_row(status="failed", stoppedBy="system", endedAt=context.clock.now())
    _expect_counts(context, await registry.reap(SCOPE, keep=0))
    kept = bool(context.get_row()), await _has_transcript(context, AGENT_ID)
    context.expect_one_of(
        "the row and transcript of an agent that runs in this process", kept, (True, True)
    )


@pairwise_scenario(
    max_age_ms=[None, 0, PAST_32_BITS],
    keep=[None, 0, 2, PAST_32_BITS],
    stale_running_max_age_ms=[None, 0, PAST_32_BITS],
)
async def reap_with_extreme_bounds(context: ScriptContext, **bounds: int | None) -> None:
    owner, now = context.create_registry(), context.clock.now() + TICK_MS * 10
    ages = [1, PAST_32_BITS - 1, PAST_32_BITS + 1]
    for age in ages:
        await _spawn_with_data(context, owner, "completed", f"ended-{age}")
        await context.spawn_agent(owner, "running", f"running-{age}")
    await context.close_registry(owner)
    for age in ages:
        times = dict.fromkeys(("createdAt", "updatedAt"), now - age)
        context.update_row(f"ended-{age}", **times, endedAt=now - age)
        context.update_row(f"running-{age}", **times)
    policy = {name: bound for name, bound in bounds.items() if bound is not None}
    await context.create_registry().reap(SCOPE, now, **policy)

    def exceeds(name: str, amount: int) -> bool:
        return amount > policy.get(name, amount)

    for rank, age in enumerate(ages, 1):
        is_deleted = exceeds("max_age_ms", age) or exceeds("keep", rank)
        status = None if is_deleted else "completed"
        context.expect_row(f"under {policy}", f"ended-{age}", status=status)
        status = "failed" if exceeds("stale_running_max_age_ms", age) else "running"
        context.expect_row(f"under {policy}", f"running-{age}", status=status)


@scenario()
async def reap_with_a_hung_mailbox(context: ScriptContext) -> None:
    """The reap itself may wait for the drop, provided that it has released the transcript."""
    await _spawn_with_data(context, owner := context.create_registry(), "completed", AGENT_ID)
    await context.close_registry(owner)
    recovery = asyncio.Event()
    context.interceptor.before_next_call("mailbox.drop", recovery.wait)
    sweep = asyncio.create_task(context.create_registry().reap(SCOPE, keep=0))
    await context.advance_clock(_MAX_MAILBOX_WAIT_MS)
    is_kept = await _has_transcript(context, AGENT_ID)
    context.expect(
        not is_kept, "the transcript to be released while mailbox.drop hangs", "it is kept"
    )
    recovery.set()
    await sweep


REAP_APPLIES_POLICY = runtime_clause(
    "durable.reap.applies-the-policy",
    "stated",
    "The joint reap deletes exactly the rows that exceed a bound, keeps those whose transcript it"
    " cannot release, and counts both.",
    ScenarioExamples(
        reap_by_policy,
        reap_with_less,
        reap_in_trouble,
        reap_under_a_live_run,
        reap_with_extreme_bounds,
        reap_with_a_hung_mailbox,
    ),
    rationale="A row that is deleted without its transcript leaks data that nothing refers to.",
    implemented_by=Reaping._reap_row,
)


@scenario(writes=[0, 1, 4])
async def reap_silent_rows(context: ScriptContext, writes: int) -> None:
    """`writes` varies the rev under which a row is failed."""
    closed_registry, now = context.create_registry(), context.clock.now() + TICK_MS * 10
    ages = {"parked": MAX_AGE_MS + 1, "limit": MAX_AGE_MS, "silent": MAX_AGE_MS + 1}
    for agent in ages:
        await context.spawn_agent(
            closed_registry, "parked" if agent == "parked" else "running", agent
        )
    await context.close_registry(closed_registry)
    for agent, age in [*ages.items()] * (1 + writes):
        context.update_row(agent, updatedAt=now - age)
    previous_row, registry = context.get_row("silent"), context.create_registry()
    _expect_counts(context, await registry.reap(SCOPE, now, stale_running_max_age_ms=MAX_AGE_MS))
    context.expect_row("as it is parked", "parked", status="parked")
    context.expect_row("at exactly the age limit", "limit", status="running")
    context.expect_row("past the age limit", "silent", status="failed", stoppedBy="system")
    context.expect_row(
        "so that its owner can overwrite it",
        "silent",
        **{field: previous_row[field] for field in ("writerId", "writerEpoch")},
    )
    await context.spawn_agent(registry, session_scoped=True)
    registry.collect_stalled(0, now + MAX_AGE_MS)
    await registry.flush()
    context.expect_row(
        "stalled, with the reap's error text", error=context.get_row("silent").get("error", "?")
    )


REAP_FAILS_STALE_ROWS = runtime_clause(
    "durable.reap.fails-the-silent",
    "stated",
    "The joint reap fails a running row that has had no update within the limit, under the same "
    "owner and with the error text of a stall.",
    ScenarioExamples(reap_silent_rows),
    rationale="A dead process's agents must reach a terminal status, and an owner that was only "
    "slow must be able to correct it.",
    implemented_by=Reaping._fail_stale_row,
)


@scenario(policy=[{}, {"keep": 9}, {"max_age_ms": 0}, {"max_age_ms": MAX_AGE_MS}])
async def reap_orphans(context: ScriptContext, policy: dict[str, int]) -> None:
    registry, sessions = context.create_registry(), context.sessions
    await _spawn_with_data(context, context.create_registry(), "parked", "anchored")
    for orphan in ("orphan", "pinned"):
        await sessions.place(get_session_id(orphan), scope=SCOPE, handle=orphan)
    await sessions.pin(get_session_id("pinned"))
    await sessions.place(get_session_id("untraced"))
    for scope in OTHER_SCOPES:
        await sessions.place(get_session_id(scope), scope=scope, handle=scope)
    with context.interceptor.inject_outage("agents.put"):
        await _spawn_with_data(context, registry, "running", "unwritten")
        await context.advance_clock()
        await sessions.place(get_session_id("recent"), scope=SCOPE, handle="recent")
        await context.advance_clock(MAX_AGE_MS - TICK_MS // 2)
        report = await registry.reap(SCOPE, **policy)
    all_agents = ["orphan", "pinned", "anchored", "untraced", "unwritten", "recent", *OTHER_SCOPES]
    released = [agent for agent in all_agents if not await _has_transcript(context, agent)]
    context.expect_one_of(
        f"the transcripts released under {policy}", released, all_agents[:2] if policy else []
    )
    _expect_counts(context, report, orphan_placed_released=len(released))


REAP_RELEASES_ORPHANS = runtime_clause(
    "durable.reap.releases-orphans",
    "stated",
    "Under a policy, the joint reap releases the old transcripts of its scope that have no row, "
    "and no others.",
    ScenarioExamples(reap_orphans),
    rationale="No row refers to an orphan, but the same is true of a new transcript until its row"
    " is committed.",
    implemented_by=Reaping._release_if_orphan,
)
