import asyncio
import contextlib
import threading

import attrs
import pytest

from pytest_sema.reference import (
    JOURNAL_OVERSIZE_ERROR_CODE,
    InMemoryWorkflowJournalStore,
)
from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.clock import sleep
from pytest_sema.reference.run_error import RunError
from pytest_sema.reference.tasks import TaskSpec
from pytest_sema.reference.workflow import (
    ProcessGuard,
    ReplayStop,
    WorkflowEngine,
    WorkflowOptions,
    workflow_agent_call_key,
)
from tests.reference.runtime.doubles import async_test, block_forever, quiesce, raise_store_error
from tests.reference.runtime.workflow_harness import (
    RELEASE_TIMEOUT_MS,
    WorkflowHarness,
    make_sequential_script,
)


@pytest.fixture
def harness():
    return WorkflowHarness()


def test_a_call_key_depends_on_the_spec_and_not_on_key_order():
    specs = [TaskSpec("a", extras={"x": 1, "y": 2}), TaskSpec("a", extras={"y": 2, "x": 1})]
    specs += [TaskSpec("a"), TaskSpec("\ud800"), TaskSpec("a", "s"), TaskSpec("a", one_shot=True)]
    keys = [workflow_agent_call_key(7, spec) for spec in specs]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 5
    assert keys[0].startswith("7:")


@async_test
async def test_an_unchanged_script_replays_whole_from_a_run_or_from_its_resume(harness):
    result = await harness.start("a b")
    for _ in range(2):
        result = await harness.start("a b", source=result.run_id)
        assert (result.value, result.replayed, result.diagnostics) == (["A", "B"], 2, ())
    assert harness.executed_objectives == ["a", "b"]
    assert harness.runs.store.get(result.run_id)["stats"]["tokens"] == 0


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ("a b c", "a x c", "changed"),
        ("a", "a b c", "missing"),
        ("a fail c", "a fail c", "failed"),
        ("a huge c", "a huge c", "oversize"),
    ],
)
@async_test
async def test_the_first_miss_ends_replay_permanently(harness, before, after, reason):
    await harness.start(before, run_id="src")
    harness.executed_objectives.clear()
    result = await harness.start(after, source="src")
    assert (harness.executed_objectives, result.executed) == (after.split()[1:], 2)
    assert result.replay_stop == ReplayStop(1, reason)
    assert result.diagnostics == (str(result.replay_stop),)


@async_test
async def test_the_script_gets_an_oversize_result_and_the_journal_a_tombstone(harness):
    result = await harness.start("huge")
    [tombstone] = harness.load_results(result.run_id)
    assert (result.value, tombstone["errorCode"]) == (["é" * 500], JOURNAL_OVERSIZE_ERROR_CODE)


@async_test
async def test_another_scope_replays_nothing_and_is_not_told_that_the_source_is_active(harness):
    source = harness.start("a slow", run_id="src")
    await quiesce()
    assert (await harness.start("a", source="src", scope="other")).replayed == 0
    with pytest.raises(RunError, match="still active"):
        await harness.start("a", source="src")
    with pytest.raises(RunError, match="already active"):
        await harness.start("a", run_id="src")
    await harness.advance(100)
    assert (await source).status == "completed"


@async_test
async def test_parallel_agents_keep_their_order_and_a_gap_ends_replay(harness):
    async def script(ctx):
        return [result["result"] for result in await ctx.parallel(["a", "slow", TaskSpec("c")])]

    source = harness.start(script, run_id="src", total_timeout_ms=50)
    await harness.advance(50)
    assert (await source).error.code == "workflow.timeout"
    assert [result["result"] for result in harness.load_results("src")] == ["A", "C"]
    assert harness.runs.store.get("src")["agents"][1]["status"] == "cancelled"
    resume = harness.start(script, source="src")
    await harness.advance(100)
    assert ((await resume).value, harness.executed_objectives[3:]) == (
        ["A", "SLOW", "C"],
        ["slow", "c"],
    )


@async_test
async def test_a_run_waits_for_agents_that_its_script_did_not_and_then_takes_no_more(harness):
    async def script(ctx):
        ctx.agent("slow")
        with pytest.raises(TypeError, match="list of specs"):
            ctx.parallel("ab")
        return ctx

    run = harness.start(script, run_id="run")
    await harness.advance(100)
    assert len(harness.load_results("run")) == 1
    with pytest.raises(RunError, match="has ended"):
        (await run).value.agent("late")


@async_test
async def test_a_failed_append_fails_the_run_even_if_the_script_catches_it(harness):
    async def script(ctx):
        for objective in "ab":
            with contextlib.suppress(BaseException):
                await ctx.agent(objective)

    harness.journal.append = raise_store_error
    result = await harness.start(script)
    assert (result.status, str(result.error), harness.executed_objectives) == (
        "failed",
        "store is down",
        ["a"],
    )


@async_test
async def test_an_append_in_flight_commits_before_the_claim_is_released(harness):
    async def slow_append(*args):
        await sleep(harness.clock, 100)
        harness.journal.store.append(*args)

    harness.journal.append = slow_append
    harness.start("a", source="src", run_id="run", total_timeout_ms=10)
    await harness.advance(10)
    assert not harness.is_claim_free()
    await harness.advance(90)
    assert (len(harness.load_results("run")), harness.is_claim_free()) == (1, True)


@pytest.mark.parametrize("store_has_claims", [True, False])
@async_test
async def test_two_resumes_of_one_run_never_both_execute(harness, store_has_claims):
    competitor = (
        attrs.evolve(harness.engine, guard=ProcessGuard()) if store_has_claims else harness.engine
    )
    if not store_has_claims:
        harness.journal.resume_claim = None
    harness.start("slow", source="src", run_id="winner")
    await quiesce()
    for _ in range(2):
        with pytest.raises(RunError, match="run winner is already resuming"):
            await harness.start("b", source="src", engine=competitor)
    assert (harness.runs.store.size, harness.journal.calls.count("load")) == (1, 2)  # the winner's
    await harness.advance(100)
    await harness.start("c", source="src", engine=competitor)
    assert harness.executed_objectives == ["slow", "c"]


@async_test
async def test_the_guard_ignores_a_foreign_release():
    guard, key = ProcessGuard(), {"source_run_id": "src", "scope": "default"}
    await guard.resume_claim(new_run_id="a", **key)
    await guard.release_resume_claim(new_run_id="b", **key)
    assert await guard.resume_claim(new_run_id="b", **key) == {"granted": False, "holder": "a"}


@pytest.mark.parametrize(
    ("holder", "shown"), [(None, "another run"), ("a\n<b>" + "c" * 99, "run a??b?" + "c" * 59)]
)
@async_test
async def test_a_refusal_clamps_the_holder_and_releases_nothing(harness, holder, shown):
    harness.journal.resume_claim = lambda **key: {"granted": False, "holder": holder}
    with pytest.raises(RunError) as refusal:
        await harness.start("a", source="src")
    assert str(refusal.value) == f"cannot resume 'src': {shown} is already resuming it"
    assert harness.journal.calls == []


@pytest.mark.parametrize(
    ("broken", "calls"), [("resume_claim", []), ("load", ["resume_claim", "release_resume_claim"])]
)
@async_test
async def test_a_store_that_cannot_claim_or_load_fails_the_resume(harness, broken, calls):
    setattr(harness.journal, broken, raise_store_error)
    with pytest.raises(OSError, match="down"):
        await harness.start("a", source="src")
    assert (harness.journal.calls, harness.executed_objectives) == (calls, [])


async def start_and_interrupt(harness, script, interruption):
    abort = AbortController()
    run = harness.start(
        script, source="src", run_id="run", total_timeout_ms=50, signal=abort.signal
    )
    await quiesce()
    {"cancel": run.cancel, "abort": abort.abort, "timeout": lambda: harness.clock.advance(50)}[
        interruption
    ]()
    await quiesce()
    return run


@pytest.mark.parametrize("interruption", ["cancel", "abort", "timeout"])
@async_test
async def test_an_interrupted_run_releases_once_and_is_recorded_as_failed(harness, interruption):
    run = await start_and_interrupt(harness, "slow", interruption)
    assert run.cancelled() if interruption == "cancel" else interruption in run.result().error.code
    assert (harness.journal.calls.count("release_resume_claim"), harness.is_claim_free()) == (
        1,
        True,
    )
    assert (harness.runs.store.get("run")["status"], harness.clock.next_due()) == ("failed", None)


@pytest.mark.parametrize("interruption", ["cancel", "abort", "timeout"])
@pytest.mark.parametrize("verdict_after_ms", [100, 10 * RELEASE_TIMEOUT_MS])
@async_test
async def test_a_claim_granted_after_an_interruption_is_released(
    harness, interruption, verdict_after_ms
):
    async def slow_claim(**key):
        verdict = harness.journal.store.resume_claim(**key)
        await sleep(harness.clock, verdict_after_ms)
        return verdict

    harness.journal.resume_claim = slow_claim
    run = await start_and_interrupt(harness, "a", interruption)
    assert (run.done(), harness.is_claim_free()) == (False, False)
    await harness.advance(RELEASE_TIMEOUT_MS)
    assert run.done()
    await harness.advance(verdict_after_ms)
    assert (harness.is_claim_free(), harness.executed_objectives) == (True, [])


@async_test
async def test_neither_an_uncancellable_agent_nor_a_second_cancellation_keeps_the_claim(harness):
    run = await start_and_interrupt(harness, "uncancellable", "cancel")
    run.cancel()
    await harness.advance(RELEASE_TIMEOUT_MS - 1)
    assert (run.cancelled(), harness.is_claim_free()) == (True, False)
    await harness.advance(1)
    assert harness.is_claim_free()
    await harness.advance(10 * RELEASE_TIMEOUT_MS)
    assert harness.load_results("run") == []


@async_test
async def test_a_load_that_suppresses_its_cancellation_starts_no_agent(harness):
    async def load(run_id, scope):
        with contextlib.suppress(asyncio.CancelledError):
            await block_forever()
        return []

    harness.journal.load = load
    run = await start_and_interrupt(harness, "a", "timeout")
    assert (run.result().error.code, harness.executed_objectives) == ("workflow.timeout", [])


@async_test
async def test_a_run_aborted_beforehand_touches_no_store(harness):
    abort = AbortController()
    abort.abort()
    result = await harness.start("a", source="src", signal=abort.signal)
    assert (result.error.code, harness.journal.calls, harness.runs.calls) == (
        "workflow.aborted",
        [],
        [],
    )


@pytest.mark.parametrize(
    ("release", "notes"),
    [
        (raise_store_error, ["releasing the resume claim failed: OSError('store is down')"]),
        (block_forever, ["releasing the resume claim did not finish in time"]),
        (None, []),
    ],
)
@async_test
async def test_a_bad_release_never_replaces_the_outcome(harness, release, notes):
    harness.journal.release_resume_claim = release
    run = harness.start("", source="src")
    await harness.advance(RELEASE_TIMEOUT_MS)
    assert (run.result().status, list(run.result().diagnostics)) == ("completed", notes)


@async_test
async def test_a_sync_store_does_not_block_the_loop(harness):
    entered, proceed = threading.Event(), threading.Event()

    class Blocking(InMemoryWorkflowJournalStore):
        def append(self, *args):
            entered.set()
            assert proceed.wait(5), "the loop was blocked"

    run = asyncio.create_task(WorkflowEngine(harness, Blocking()).run(make_sequential_script("a")))
    await asyncio.to_thread(entered.wait, 5)
    proceed.set()
    assert (await run).error is None


def test_a_run_cannot_resume_itself():
    with pytest.raises(ValueError, match="run_id of its own"):
        WorkflowOptions(run_id="a", resume_from_run_id="a")


@pytest.mark.parametrize("source", [None, "src"])
@async_test
async def test_the_id_of_a_finished_run_is_refused_before_any_claim(harness, source):
    await harness.start("a b", run_id="run")
    results = harness.load_results("run")
    with pytest.raises(RunError, match="'run' already has a journal") as refusal:
        await harness.start("c", run_id="run", source=source)
    assert refusal.value.code == "workflow.duplicate_run"
    assert (harness.load_results("run"), harness.executed_objectives) == (results, ["a", "b"])
    assert "resume_claim" not in harness.journal.calls
