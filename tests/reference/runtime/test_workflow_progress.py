import pytest

from pytest_sema.reference import (
    create_workflow_run,
)
from pytest_sema.reference.clock import sleep
from tests.reference.runtime.doubles import async_test, block_forever, quiesce, raise_store_error
from tests.reference.runtime.workflow_harness import (
    RELEASE_TIMEOUT_MS,
    WorkflowHarness,
    make_sequential_script,
)


@pytest.fixture
def harness():
    return WorkflowHarness()


@async_test
async def test_progress_is_visible_during_the_run_and_after_its_failure(harness):
    async def script(ctx):
        ctx.phase(ctx.args)
        await make_sequential_script("a fail slow raise")(ctx)

    harness.journal.locator = lambda run_id, scope: f"db://{scope}/{run_id}"
    run = harness.start(script, args="one", source="src", name="n", originating_session_id="s")
    await quiesce()
    [row] = harness.runs.store.list_by_scope("default", status="running", session="s")
    assert (row["name"], row["currentPhase"], row["agentCount"]) == ("n", "one", 3)
    await harness.advance(100)
    result = await run
    [row] = harness.runs.store.list_by_scope("default", status="failed")
    assert (row["agentFailures"], row["tokens"], row["endedAt"]) == (2, 9, harness.clock.now())
    assert (type(result.error), harness.is_claim_free()) == (OSError, True)
    assert result.diagnostics[-1] == f"journal: db://default/{result.run_id}"


@async_test
async def test_a_long_run_is_written_seldom_but_never_lags_by_over_a_second(harness):
    async def script(ctx):
        for _ in range(400):
            await ctx.agent("a")
        await block_forever()

    harness.start(script, run_id="run")
    while len(harness.executed_objectives) < 400:
        await quiesce()
    await harness.advance(1000)
    assert harness.runs.store.get("run")["stats"]["tokens"] == 800
    assert harness.runs.calls.count("update") < 60


@async_test
async def test_changes_made_during_a_slow_write_wait_for_the_timer(harness):
    async def slow_update(*args, **kwargs):
        await sleep(harness.clock, 150)
        return harness.runs.store.update(*args, **kwargs)

    async def script(ctx):
        await quiesce()
        await ctx.parallel(["a"] * 20 + ["slow"])
        await block_forever()

    harness.runs.update = slow_update
    run = harness.start(script, run_id="run")
    for step in (0, 150, 150, 150, 1000, 150):
        await harness.advance(step)
    row = harness.runs.store.get("run")
    run.cancel()
    await harness.advance(RELEASE_TIMEOUT_MS)
    assert (row["status"], row["stats"]["tokens"]) == ("running", 42)


@pytest.mark.parametrize("method", ["put", "get", "update"])
@pytest.mark.parametrize("behaviour", [raise_store_error, block_forever])
@async_test
async def test_failing_run_store_only_adds_a_diagnostic(harness, method, behaviour):
    setattr(harness.runs, method, behaviour)
    run = harness.start("a b")
    await harness.advance(RELEASE_TIMEOUT_MS)
    assert run.result().value == ["A", "B"]
    assert "progress" in run.result().diagnostics[0]


@async_test
async def test_a_put_that_raised_after_it_took_effect_is_adopted(harness):
    async def put(*args):
        harness.runs.store.put(*args)
        await raise_store_error()

    harness.runs.put = put
    await harness.start("a", run_id="run")
    assert harness.runs.store.get("run")["status"] == "completed"


@async_test
async def test_the_row_of_an_earlier_run_with_the_same_id_is_not_modified(harness):
    earlier = create_workflow_run(id="run", scope="default", createdAt=harness.clock.now())
    harness.runs.store.put("run", earlier)
    result = await harness.start("a", run_id="run")
    assert "already exists" in result.diagnostics[0]
    assert harness.runs.store.get("run") == earlier


@pytest.mark.parametrize(
    ("foreign_change", "status"), [({}, "completed"), ({"createdAt": 1}, "running")]
)
@async_test
async def test_a_foreign_write_is_noticed(harness, foreign_change, status):
    run = harness.start("slow", run_id="run")
    await quiesce()
    harness.runs.store.update("run", "default", harness.runs.store.get("run") | foreign_change)
    await harness.advance(100)
    assert "progress writes failed" in run.result().diagnostics[0]
    assert harness.runs.store.get("run")["status"] == status


@async_test
async def test_update_that_always_conflicts_is_abandoned(harness):
    harness.runs.update = lambda *args, **kwargs: False
    assert "another writer" in (await harness.start("a")).diagnostics[0]
