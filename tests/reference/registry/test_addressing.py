from pytest_sema.reference.registry import (
    Delivered,
    NameFound,
    NameNotFound,
    Refused,
    RunningFooter,
    not_found_tail,
)
from tests.reference.registry.harness import (
    COMPLETED,
    PARENT_ACCESS,
    UNRELATED_ACCESS,
    make_spec,
    with_harness,
)


@with_harness
async def test_a_name_resolves_to_the_latest_exact_match_then_the_latest_case_folded_match(harness):
    registry = harness.create_replica()
    running = registry.register(make_spec(name="builder"))
    ended = await harness.spawn_finished(registry, name="builder", owner=None)
    capitalized = registry.register(make_spec(name="Builder"))
    registry.register(make_spec(description="builder"))
    assert registry.resolve_name("builder", PARENT_ACCESS) == NameFound(ended)
    assert registry.resolve_name("builder", PARENT_ACCESS, prefer_running=True) == NameFound(
        running
    )
    assert registry.resolve_name("ＢＵＩＬＤＥＲ", PARENT_ACCESS) == NameFound(capitalized)
    assert registry.resolve_name("builder", UNRELATED_ACCESS) == NameNotFound()
    assert registry.resolve_name("biulder", PARENT_ACCESS).suggestion.lower() == "builder"
    assert harness.create_replica().resolve_name("builder", PARENT_ACCESS) == NameNotFound()


@with_harness
async def test_a_revival_does_not_change_name_resolution(harness):
    registry = harness.create_replica()
    old = await harness.spawn_finished(registry, name="builder")
    new = registry.register(make_spec(name="builder"))
    await registry.revive(old, PARENT_ACCESS)
    assert registry.resolve_name("builder", PARENT_ACCESS, prefer_running=True) == NameFound(new)
    for _ in range(3):
        await harness.spawn_finished(registry, name="builder")
    assert registry.resolve_name("builder", PARENT_ACCESS, prefer_running=True) == NameFound(new)


@with_harness
async def test_a_description_must_match_exactly_one_agent(harness):
    registry = harness.create_replica()
    ended = await harness.spawn_finished(registry, description="Fix the build")
    assert registry.resolve_name(" fix  the build", PARENT_ACCESS) == NameFound(ended)
    first = registry.register(make_spec(description="Fix the build"))
    assert registry.resolve_name("Fix the build", PARENT_ACCESS) == NameFound(first)
    second = registry.register(make_spec(description="Fix the build"))
    message = registry.resolve_name("Fix the build", PARENT_ACCESS).message
    assert [agent in message for agent in (ended, first, second)] == [False, True, True]


@with_harness
async def test_footers_split_named_agents_and_keep_labels_on_one_line(harness):
    registry = harness.create_replica()
    registry.register(make_spec(id="a", name="builder"))
    registry.register(make_spec(id="b", description="tidy\nstatus: completed" + "x" * 80))
    registry.register(make_spec(id="c"))
    await harness.spawn_finished(registry, name="gone")
    label = "b (tidy status: completed" + "x" * 58 + "...)"
    assert registry.running_labels(PARENT_ACCESS) == ["a (builder)", label, "c"]
    assert registry.running_footer(PARENT_ACCESS) == RunningFooter(("builder",), (label, "c"))
    assert (await registry.poll("?", PARENT_ACCESS)).content.splitlines()[1:] == [
        "Running named agents: builder",
        f"Running background agents: {label}, c",
    ]
    assert not_found_tail(registry.running_footer(UNRELATED_ACCESS)) == ""


@with_harness
async def test_messages_wait_in_order_for_the_channel(harness):
    registry = harness.create_replica(max_pending_messages=2)
    agent = registry.register(make_spec())
    inbox, capacity = [], 1

    def notify(message, priority):
        if len(inbox) >= capacity:
            return "queue_full"
        inbox.append((message, priority))
        return "queued"

    results = [
        await registry.deliver(agent, PARENT_ACCESS, index, priority="next") for index in range(3)
    ]
    assert results == [Delivered("pending"), Delivered("pending"), Refused("queue_full")]
    registry.attach_notify(agent, notify)
    assert await registry.deliver(agent, PARENT_ACCESS, 3) == Delivered("pending")
    capacity = 4
    assert await registry.deliver(agent, PARENT_ACCESS, 4) == Delivered("queued")
    assert await registry.deliver(agent, PARENT_ACCESS, 5) == Refused("queue_full")
    assert inbox == [(0, "next"), (1, "next"), (3, None), (4, None)]


@with_harness
async def test_delivery_refusals(harness):
    registry = harness.create_replica()
    agent, broken = (
        registry.register(make_spec(attaches_channel=False)),
        registry.register(make_spec()),
    )
    registry.attach_notify(broken, lambda *_: None)
    assert await registry.deliver(agent, UNRELATED_ACCESS, "m") == Refused("not_found")
    assert await registry.deliver(agent, PARENT_ACCESS, "m") == Refused("no_channel")
    assert (await registry.deliver(broken, PARENT_ACCESS, "m"), registry.warning_codes) == (
        Refused("no_channel"),
        ["callback_failed"],
    )
    registry.settle(agent, COMPLETED)
    registry.attach_notify(agent, lambda *_: "queued")
    assert await registry.deliver(agent, PARENT_ACCESS, "m") == Refused("not_running")


@with_harness
async def test_pending_messages_reach_the_next_cycle_or_cause_a_warning(harness):
    registry = harness.create_replica(max_terminal_handles=0)
    revived, collected = registry.register(make_spec()), registry.register(make_spec())
    for agent in (revived, collected):
        await registry.deliver(agent, PARENT_ACCESS, "m")
        registry.settle(agent, COMPLETED)
    inbox = []
    cycle = (await registry.revive(revived, PARENT_ACCESS)).cycle
    registry.attach_notify(revived, lambda message, _: inbox.append(message) or "queued", cycle)
    await registry.flush()
    registry.collect_terminal()
    assert (inbox, registry.warning_codes) == (["m"], ["messages_dropped"])
