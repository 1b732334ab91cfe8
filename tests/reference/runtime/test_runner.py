import asyncio

import pytest

from pytest_sema.reference import InMemoryCheckpointStore
from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.run_error import RunError
from pytest_sema.reference.runner import CheckpointingRunner, Suspend
from pytest_sema.reference.tasks import RunInternals, TaskSpec, total_cost
from tests.reference.runtime.doubles import async_test, block_forever, quiesce, raise_store_error

SPEC = TaskSpec("work", one_shot=True, extras={"tools": ["bash"]})


def make_runner(worker):
    return CheckpointingRunner(worker, InMemoryCheckpointStore())


async def suspend_once(leg):
    if leg.decision is None:
        return Suspend(card="may I?", progress=[1])
    return {"decision": leg.decision, "progress": leg.progress, "same spec": leg.spec == SPEC}


def test_spec_extras_are_copied_on_construction_and_lookup():
    extras = {"tools": ["bash"]}
    spec = TaskSpec("work", one_shot=True, extras=extras)
    extras["tools"].clear()
    spec.extras["tools"].clear()
    assert {spec} == {SPEC}
    assert len(spec.extras) == 1
    assert "['bash']" in repr(spec)


def test_extras_must_be_json():
    with pytest.raises(ValueError, match="extras must be a JSON object"):
        TaskSpec("work", extras={"tool": print})


@pytest.mark.parametrize("cost", [-1, float("nan"), float("inf"), "3"])
def test_a_cost_that_would_defeat_a_ceiling_is_refused(cost):
    with pytest.raises(ValueError, match="costMicroUsd must be"):
        total_cost({"costMicroUsd": cost})


@async_test
async def test_one_of_two_runners_resumes_the_task_where_it_stopped():
    first = make_runner(suspend_once)
    parked = await first.run_task(SPEC)
    assert parked["status"] == "suspended"
    others = [CheckpointingRunner(suspend_once, first.checkpoints) for _ in range(2)]
    outcomes = await asyncio.gather(
        *(other.resume(parked["checkpointToken"], {"ok": 1}) for other in others),
        return_exceptions=True,
    )
    won, lost = sorted(outcomes, key=lambda outcome: isinstance(outcome, RunError))
    assert lost.code == "checkpoint.not_pending"
    assert (won["taskId"], won["sessionId"]) == (parked["taskId"], parked["sessionId"])
    assert won["structuredOutput"] == {"decision": {"ok": 1}, "progress": [1], "same spec": True}


@async_test
async def test_a_checkpoint_that_cannot_be_run_stays_pending():
    runner = make_runner(suspend_once)
    token = (await runner.run_task(SPEC))["checkpointToken"]
    store = runner.checkpoints
    store.put("bare", {**store.get(token), "token": "bare", "state": {}})
    with pytest.raises(RunError, match="lacks 'spec'"):
        await runner.resume("bare", {})
    with pytest.raises(RunError, match="no checkpoint 'unknown'"):
        await runner.resume("unknown", {})
    with pytest.raises(RunError, match="in scope 'other'"):
        await CheckpointingRunner(suspend_once, store, "other").resume(token, {})
    assert len(store.list_by_scope("default")) == 2


@async_test
async def test_a_worker_that_raises_fails_its_task():
    result = await make_runner(raise_store_error).run_task(SPEC)
    assert (result["status"], result["errorCode"]) == ("failed", "task.failed")
    assert result["errorMessage"] == "OSError: store is down"


@async_test
async def test_an_abort_fails_the_task_and_a_cancellation_propagates():
    abort = AbortController()
    internals = RunInternals(signal=abort.signal)
    aborted, cancelled = (
        asyncio.create_task(make_runner(block_forever).run_task(SPEC, internals)) for _ in range(2)
    )
    await quiesce()
    cancelled.cancel()
    abort.abort()
    assert (await aborted)["errorCode"] == "task.aborted"
    with pytest.raises(asyncio.CancelledError):
        await cancelled
