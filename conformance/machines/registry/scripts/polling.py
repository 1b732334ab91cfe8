"""Scenarios for polls: their fields, access control, waiting and clipping."""

import asyncio
import re
from typing import Any

from pytest_sema.conformance.machines.registry.port import copy_string
from pytest_sema.conformance.machines.registry.scripts.context import (
    AGENT_ID,
    OTHER_SCOPES,
    SCOPE,
    TICK_MS,
    TOKEN,
    ScriptContext,
    make_access,
    make_outcome,
)
from pytest_sema.conformance.machines.registry.scripts.scenario import ScenarioExamples, scenario
from pytest_sema.conformance.machines.registry.store_model import TERMINAL_STATUSES
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.registry import REAP_STOP_ERROR, Access
from pytest_sema.reference.registry.access import can_access
from pytest_sema.reference.registry.output import build_poll_details, clip
from pytest_sema.reference.registry.polling import Polling

_CLIP_CHARS = 301
_UNREADABLE_TEXT = "approval unreadable"
_FAILURE = {"error": "it broke\nstatus: fine", "error_code": "E1", "retry_after_ms": 7}
_FAILURE_ATTRIBUTES = ("error_code", "error_retryable", "error_retry_after_ms")


async def _poll_agent(
    context: ScriptContext, registry: Any, agent: str = AGENT_ID, /, **options: Any
) -> Any:
    report = await registry.poll(agent, make_access(), **options)
    context.expect(report.details is not None, f"the details of {agent!r}", report.content)
    return report


async def _poll_handle_and_row(context: ScriptContext, owner: Any) -> list[Any]:
    await owner.flush()
    return [await _poll_agent(context, registry) for registry in (owner, context.create_registry())]


@scenario(status=[*TERMINAL_STATUSES], result=["result", "result_full", "none"])
async def poll_an_ending(context: ScriptContext, status: str, result: str) -> None:
    await context.spawn_agent(owner := context.create_registry())
    running = (await _poll_agent(context, owner)).details
    context.expect_one_of("completion_id while it runs", running.completion_id, None)
    texts = {} if result == "none" else {result: "the answer"}
    owner.settle(AGENT_ID, make_outcome(status, retryable=True, **_FAILURE, **texts))
    for report in await _poll_handle_and_row(context, owner):
        details, failed = report.details, status == "failed"
        actual = details.task_id, details.status, details.seq
        context.expect_one_of("task_id, status and seq", actual, (AGENT_ID, status, 1))
        failure_fields = [getattr(details, name) for name in _FAILURE_ATTRIBUTES]
        context.expect_one_of(
            f"{_FAILURE_ATTRIBUTES}", failure_fields, ["E1", True, 7] if failed else [None] * 3
        )
        error = details.error
        is_fenced = error and error != _FAILURE["error"] and _FAILURE["error"] in error
        context.expect(
            is_fenced if failed else error is None, "a fenced error, if it failed", error
        )
        if status == "completed" or not texts or (status, result) == ("killed", "result"):
            is_partial = bool(details.result_is_partial)
            context.expect_one_of(
                "result_is_partial", is_partial, status == "killed" and bool(texts)
            )
        stored_id = context.get_row().get("completionId")
        context.expect(
            stored_id and details.completion_id == stored_id, "the row's completionId", details
        )
        for name in ("retrieval_status", "agent_state"):
            final_value = getattr(details, name)
            context.expect(
                final_value != getattr(running, name),
                f"{name} to change when the agent ends",
                final_value,
            )
        for text in ["the answer"] * (result == "result") + ["it broke"] * failed + ["state:"]:
            context.expect(text in report.content, f"{text!r} in the content", report.content)


@scenario(ending=["stopped", "torn down", "presumed dead", "verbose"])
async def poll_an_odd_ending(context: ScriptContext, ending: str) -> None:
    await context.spawn_agent(owner := context.create_registry())
    long_error = "x" * 200_000
    if ending == "stopped":
        await owner.stop(AGENT_ID, make_access(), by="user")
    elif ending == "torn down":
        owner.settle(
            AGENT_ID,
            make_outcome("killed", stopped_by="parent", error=copy_string(REAP_STOP_ERROR)),
        )
    elif ending == "verbose":
        owner.settle(AGENT_ID, make_outcome("failed", error=long_error))
    else:
        context.fail_row_as_stale()
        owner = context.create_registry()
    stopped_by = {"stopped": "user", "torn down": "parent", "presumed dead": "system"}.get(ending)
    for report in await _poll_handle_and_row(context, owner):
        context.expect_one_of("stopped_by", report.details.stopped_by, stopped_by)
        error_length = len(report.details.error or "")
        context.expect(
            error_length < len(long_error), "a bound on the error", f"{error_length:,} characters"
        )
    if ending == "torn down":
        context.expect_row("as the teardown's reason is never stored", error=None)


@scenario(checkpoints=["readable", "down", "absent"])
async def poll_a_parked_agent(context: ScriptContext, checkpoints: str) -> None:
    await context.spawn_agent(owner := context.create_registry(), "parked")
    await context.spawn_agent(owner, "running", "busy")
    busy = await _poll_agent(context, owner, "busy")
    context.expect(_UNREADABLE_TEXT not in busy.content, "no approval while it runs", busy.content)
    registry = context.create_registry(checkpoints=None) if checkpoints == "absent" else owner
    with context.interceptor.inject_outage(*["checkpoints"] * (checkpoints == "down")):
        report = await _poll_agent(context, registry)
        actual = (
            report.details.status,
            report.details.completion_id,
            _UNREADABLE_TEXT in report.content,
        )
        description = f"status, completion_id and whether it says {_UNREADABLE_TEXT!r}"
        context.expect_one_of(description, actual, ("parked", None, checkpoints != "readable"))
        context.expect(report.details.agent_state is not None, "an agent_state", None)
        if checkpoints == "readable":
            context.expect_one_of(
                "the approval card", report.details.agent_state.card, {"asks": TOKEN}
            )


POLL_FILTERS_FIELDS = runtime_clause(
    "durable.poll.gates-the-facts",
    "stated",
    "A poll shows the agent's state and the fields that its status allows, with the error fenced "
    "and bounded.",
    ScenarioExamples(poll_an_ending, poll_an_odd_ending, poll_a_parked_agent),
    rationale="A model reads the result, and an agent's error text is untrusted and can be of any"
    " length.",
    implemented_by=build_poll_details,
)


def _shows_completion(report: Any) -> bool:
    return report.details is not None and report.details.status == "completed"


@scenario(on=["owner", "other", "storeless"])
async def poll_as_each_caller(context: ScriptContext, on: str) -> None:
    owner = context.create_registry(agents=None) if on == "storeless" else context.create_registry()
    await context.spawn_agent(owner, "completed", owner="task", root_session_id="root")
    registry = context.create_registry() if on == "other" else owner
    authorized = [
        Access(SCOPE, "task"),
        Access(SCOPE, None, "chat"),
        Access(SCOPE, "other", "root"),
    ]
    unauthorized = [
        Access(SCOPE),
        Access(SCOPE, "chat", "task"),
        Access(OTHER_SCOPES[0], "task", "chat"),
    ]
    for access in authorized + unauthorized:
        report = await registry.poll(AGENT_ID, access)
        actual = _shows_completion(report), "the answer" in report.content
        context.expect_one_of(
            f"whether {access} gets status and result", actual, (access in authorized,) * 2
        )
    context.expect_one_of(
        "a terminal status for an unknown id",
        _shows_completion(await registry.poll("x", make_access())),
        False,
    )
    with context.interceptor.inject_outage("agents"):
        report = await context.create_registry().poll(AGENT_ID, make_access())
        context.expect_one_of(
            "a terminal status during a store outage", _shows_completion(report), False
        )


POLL_REQUIRES_ACCESS = runtime_clause(
    "durable.poll.needs-access",
    "stated",
    "A poll answers only the row's owner, parent session or root session, in its scope.",
    ScenarioExamples(poll_as_each_caller),
    rationale="An id can be guessed or leaked, and a result belongs to the callers that requested"
    " the work.",
    implemented_by=can_access,
)


@scenario(until=["deadline", "settle", "park", "abort"], revived=[False, True])
async def poll_until(context: ScriptContext, until: str, revived: bool) -> None:
    registry = context.create_registry(agents=None)
    await context.spawn_agent(registry, "failed" if revived else "running")
    cycle = await context.revive_agent(registry) if revived else None
    abort, deadline = AbortController(), context.clock.now() + 7 * TICK_MS + 3
    options: dict[str, Any] = {"deadline": deadline, "signal": abort.signal}
    # Also poll without a signal, unless only the signal would end the wait.
    option_sets = [options] if until == "abort" else [options, {"deadline": deadline}]
    polls = [
        asyncio.create_task(_poll_agent(context, registry, **poll_options))
        for poll_options in option_sets
    ]
    await context.advance_clock(
        deadline - context.clock.now() - 1 if until == "deadline" else TICK_MS
    )
    early_results = [poll.result().content for poll in polls if poll.done()]
    context.expect_one_of("poll results before the deadline, while it runs", early_results, [])
    if until == "settle":
        registry.settle(AGENT_ID, make_outcome("completed"), cycle)
    elif until == "park":
        context.park_agent(registry, AGENT_ID, TOKEN)
    elif until == "abort":
        abort.abort()
    await context.advance_clock(3 * TICK_MS)  # a port may check only periodically
    status = {"settle": "completed", "park": "parked"}.get(until, "running")
    for poll in polls:
        context.expect(poll.done(), f"a poll result after the {until}", "it is still waiting")
        context.expect_one_of(f"the status after the {until}", poll.result().details.status, status)
    start_time = context.clock.now()
    await _poll_agent(context, registry, **options)
    await _poll_agent(context, registry, deadline=start_time)
    elapsed_ms = context.clock.now() - start_time
    context.expect(elapsed_ms < TICK_MS, f"no more waiting after the {until}", f"{elapsed_ms} ms")


@scenario()
async def poll_once_only(context: ScriptContext) -> None:
    await context.spawn_agent(registry := context.create_registry())
    content = (await _poll_agent(context, registry, one_shot=True)).content
    promises_notification = "will be notified" in content.lower()
    context.expect(
        not promises_notification, "no promise of a notification to a one-shot run", content
    )


POLL_WAITS_FOR_END = runtime_clause(
    "durable.poll.waits-for-the-end",
    "stated",
    "A poll waits until its deadline, its signal or the end of the run, and promises a one-shot "
    "caller no notification.",
    ScenarioExamples(poll_until, poll_once_only),
    rationale="A caller with no later turn has only this wait in which to get the result.",
    implemented_by=Polling._wait,
)


def _make_unique_text(length: int) -> str:
    """Return distinct CJK characters, so that any excerpt of them can be located in a report."""
    return "".join(chr(0x4E00 + index) for index in range(length))


def _resolve_refs(context: ScriptContext, text: str) -> dict[str, str]:
    words = re.findall(r"[A-Za-z0-9_-]+", text)
    return {
        word: stored for word in words if (stored := context.tool_results.get(word)) is not None
    }


@scenario(excess=[-1, 0, 1, 90, 1000], store=[True, False])
async def poll_a_long_result(context: ScriptContext, excess: int, store: bool) -> None:
    stores = {} if store else {"tool_results": None}
    registry = context.create_registry({"clip_chars": _CLIP_CHARS}, **stores)
    await context.spawn_agent(registry)
    registry.settle(
        AGENT_ID,
        make_outcome("completed", result=(full := _make_unique_text(_CLIP_CHARS + excess))),
    )
    content = (await _poll_agent(context, registry)).content
    await _poll_agent(context, registry)
    context.expect_one_of(
        "puts in two polls",
        context.interceptor.calls.count("tool_results.put"),
        int(store and excess > 0),
    )
    if excess <= 0:
        context.expect(full in content, "a result within clip_chars to be shown whole", content)
        return
    excerpts = re.findall(f"[{full[0]}-{full[-1]}]+", content)
    ranges = [(full.find(excerpt), full.find(excerpt) + len(excerpt)) for excerpt in excerpts]
    has_both_ends = (
        len(excerpts) == 2 and full.startswith(excerpts[0]) and full.endswith(excerpts[1])
    )
    # The marker may count towards the limit.
    is_within_limit = _CLIP_CHARS // 2 <= sum(map(len, excerpts)) <= _CLIP_CHARS
    expected = f"a head, a marker and a tail: most of clip_chars ({_CLIP_CHARS}), and no more"
    context.expect(
        has_both_ends and is_within_limit,
        expected,
        f"the ranges {ranges} of {len(full)} characters",
    )
    spilled = [full in text for text in _resolve_refs(context, content).values()]
    context.expect_one_of(
        "whether each ref that it shows holds the result", spilled, [True] * store
    )


@scenario(clipped=["a cut", "z cut"])
async def spill_directly(context: ScriptContext, clipped: str) -> None:
    registry, storeless, full = (
        context.create_registry(),
        context.create_registry(tool_results=None),
        "the whole",
    )
    await context.spawn_agent(storeless, "completed", "alone")
    actual = await storeless.spill_clipped("alone", full, clipped)
    context.expect_one_of("spill_clipped with no store", actual, clipped)
    for agent in (AGENT_ID, "sibling", "unlucky"):
        await context.spawn_agent(registry, "completed", agent)
    actual = (
        await registry.spill_clipped(AGENT_ID, full, full),
        context.interceptor.calls.count("tool_results.put"),
    )
    context.expect_one_of(
        "spill_clipped, and its puts, when nothing was clipped", actual, (full, 0)
    )
    for agent in (AGENT_ID, "sibling"):
        actual = await registry.spill_clipped(agent, text := f"{full} of {agent}", clipped, "chat")
        has_ref = actual.startswith(clipped) and [*_resolve_refs(context, actual).values()] == [
            text
        ]
        context.expect(has_ref, f"{clipped!r}, and then a ref to {text!r}", actual)
    with context.interceptor.inject_outage("tool_results"):
        actual = await registry.spill_clipped("unlucky", full, clipped, "chat")
        has_note = actual.startswith(clipped) and actual != clipped
        context.expect(has_note, f"{clipped!r}, and then a note that the spill failed", actual)


@scenario()
async def poll_a_long_result_as_each_caller(context: ScriptContext) -> None:
    registry = context.create_registry({"clip_chars": _CLIP_CHARS})
    await context.spawn_agent(registry, owner="task", root_session_id="root")
    registry.settle(AGENT_ID, make_outcome("completed", result=_make_unique_text(2 * _CLIP_CHARS)))
    refs = []
    for access in (make_access(), Access(SCOPE, session_id="root"), Access(SCOPE, "task")):
        refs.append([*_resolve_refs(context, (await registry.poll(AGENT_ID, access)).content)])
        context.expect_one_of("the refs, as in the cycle's first poll", refs[-1:], refs[:1])


POLL_CLIPS_AND_SPILLS = runtime_clause(
    "durable.poll.clips-and-spills",
    "stated",
    "A result over the limit is shown as head, marker and tail. Only such a result is spilled, "
    "and only once, whoever polls it.",
    ScenarioExamples(poll_a_long_result, spill_directly, poll_a_long_result_as_each_caller),
    rationale="A whole result could fill the caller's context, and the omitted text must remain "
    "readable.",
    implemented_by=clip,
)
