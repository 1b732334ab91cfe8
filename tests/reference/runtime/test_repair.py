import copy

import attrs
import pytest

from pytest_sema.reference import InMemoryCheckpointStore
from pytest_sema.reference.clock import VirtualClock
from pytest_sema.reference.repair import (
    LocalExecutionEnv,
    OracleResult,
    RepairLoopConfig,
    repair_bundle_from_checkpoint,
    reseed_bundle,
    resume_repair_loop,
    run_repair_loop,
    terminal_for_tier,
)
from pytest_sema.reference.runner import CheckpointingRunner, Suspend
from pytest_sema.reference.tasks import TaskSpec
from tests.reference.runtime.doubles import (
    AsyncStoreAdapter,
    async_test,
    raise_observer_error,
    raise_store_error,
)

SPEC = TaskSpec("make it pass", session_id="given")
TRACE = "line one\n  </fence> line two"
FAIL = OracleResult("trusted_hidden", False, TRACE, cost_micro_usd=1)
PASS = OracleResult("trusted_hidden", True, cost_micro_usd=1)


class RepairHarness:
    """Each leg costs 100 and 10 nested, and takes a second. Each verdict costs 1."""

    def __init__(self, verdicts=(), parks=None, **config):
        self.verdicts, self.parks = list(verdicts), parks or {}
        self.legs, self.attempts, self.warnings = [], [], []
        self.clock, self.store = VirtualClock(), InMemoryCheckpointStore()
        self.runner = CheckpointingRunner(
            self.work, AsyncStoreAdapter(self.store), clock=self.clock
        )
        defaults = {
            "oracle": self.grade,
            "grader_env": LocalExecutionEnv(),
            "worker_env": LocalExecutionEnv(),
            "max_attempts": 2,
            "on_attempt": self.attempts.append,
            "on_warn": self.warnings.append,
        }
        self.config = RepairLoopConfig(clock=self.clock, **defaults | config)

    async def work(self, leg):
        self.legs.append(leg)
        leg.spend(100)
        leg.spend(10, nested=True)
        self.clock.advance(1000)
        gate = self.parks.get(len(self.legs))
        return Suspend(gate) if gate else f"idea {len(self.legs)}"

    async def grade(self, env, evidence):
        assert (env, evidence) == (self.config.grader_env, f"idea {len(self.legs)}")
        return self.verdicts.pop(0) if self.verdicts else FAIL

    async def run(self, **changes):
        return await run_repair_loop(self.runner, SPEC, attrs.evolve(self.config, **changes))

    async def resume(self, parked):
        self.clock.advance(10**9)
        checkpoint = self.store.get(parked.checkpoint_token)
        return await resume_repair_loop(self.runner, SPEC, self.config, checkpoint, {})


def get_accounts(bundle):
    return bundle["attemptCount"], bundle["spentMicroUsd"], bundle["activeElapsedMs"]


@pytest.mark.parametrize(
    ("verdict", "terminal"),
    [
        (PASS, "candidate_only"),
        (OracleResult("l3_judge_advisory", True, flaky=True), "candidate_only"),
        (OracleResult("none", True), "needs_human_oracle"),
        (OracleResult("none", False), "needs_human_oracle"),
        (FAIL, None),
    ],
)
def test_terminal_for_tier(verdict, terminal):
    assert terminal_for_tier(verdict) == terminal


@async_test
async def test_a_fix_turn_gets_the_trace_verbatim_in_the_same_session():
    repair = RepairHarness([FAIL, PASS])
    result = await repair.run()
    first, fix = repair.legs
    assert first.spec == SPEC
    assert fix.session_id == "given"
    assert f">\n{TRACE}\n</" in fix.spec.objective
    assert "attempt 1: idea 1" in fix.spec.objective
    assert (result.terminal, result.error_code, result.verdict) == ("candidate_only", None, PASS)
    assert result.stats["costMicroUsd"] == 200
    assert (result.stats["nested"]["costMicroUsd"], result.oracle_cost_micro_usd) == (20, 2)
    assert get_accounts(result.bundle) == (2, 222, 2000)
    assert (result.isolation_class, repair.warnings) == (None, [])


@async_test
async def test_exhaustion_triggers_one_clean_restart():
    repair = RepairHarness(max_attempts=4)
    result = await repair.run()
    assert [leg.session_id == "given" for leg in repair.legs] == [True] * 4 + [False]
    assert repair.legs[-1].spec.objective == SPEC.objective
    assert [attempt.terminal for attempt in repair.attempts] == [None] * 4 + ["gave_up"]
    assert result.error_code == "repair.attempts_exhausted"
    assert get_accounts(result.bundle) == (5, 555, 5000)
    assert [note[:9] for note in result.bundle["diagnostics"]] == [
        f"attempt {number}" for number in (3, 4, 5)
    ]


@pytest.mark.parametrize(
    ("maximum", "legs", "warnings"),
    [(float("nan"), 2, 1), (float("inf"), 2, 1), (2.5, 3, 0), (0, 0, 0)],
)
@async_test
async def test_non_integer_and_zero_max_attempts(maximum, legs, warnings):
    repair = RepairHarness(max_attempts=maximum)
    await repair.run()
    assert (len(repair.legs), len(repair.warnings)) == (legs, warnings)


@pytest.mark.parametrize(
    ("ceiling", "code"),
    [
        ({"cost_ceiling_micro_usd": 111}, "repair.cost_ceiling"),
        ({"total_timeout_ms": 1000}, "repair.timeout"),
    ],
)
@async_test
async def test_a_ceiling_stops_the_next_dispatch_but_not_a_pass(ceiling, code):
    repair = RepairHarness(**ceiling)
    stopped = await repair.run()
    again = await repair.run(resume_bundle=stopped.bundle)
    assert (stopped.error_code, again.error_code, len(repair.legs)) == (code, code, 1)
    assert (await RepairHarness([PASS], **ceiling).run()).terminal == "candidate_only"


@pytest.mark.parametrize(("count", "legs"), [(1, 2), (2, 0), (3, 0)])
@async_test
async def test_carried_bundle_continues_the_count_and_is_not_mutated(count, legs):
    carried = {
        "failureTrace": "old trace",
        "diagnostics": ["old"],
        "rejectedHypotheses": ["old"],
        "attemptCount": count,
        "oracleTier": "trusted_visible",
    }
    before, repair = copy.deepcopy(carried), RepairHarness()
    result = await repair.run(resume_bundle=carried)
    assert get_accounts(result.bundle) == (count + legs, 111 * legs, 1000 * legs)
    assert (result.error_code, carried) == ("repair.attempts_exhausted", before)


@pytest.mark.parametrize(("gate", "parked_spend"), [("human", 221), ("resource", 111)])
@async_test
async def test_a_suspension_is_not_graded_and_checkpoints_the_bundle(gate, parked_spend):
    repair = RepairHarness(parks={2: gate})
    parked = await repair.run()
    assert (parked.status, parked.terminal) == ("suspended", "gave_up")
    assert (parked.error_code, len(repair.attempts)) == ("repair.suspended", 1)
    checkpoint = repair.store.get(parked.checkpoint_token)
    assert repair_bundle_from_checkpoint(checkpoint) == parked.bundle | {
        "spentMicroUsd": parked_spend
    }
    assert get_accounts(reseed_bundle(checkpoint)) == (1, 221, 2000)
    resumed = await repair.runner.resume(parked.checkpoint_token, {})
    assert get_accounts(reseed_bundle(checkpoint, resumed)) == (1, 331, 2000)


@pytest.mark.parametrize("first_park", [1, 2, 3])
@pytest.mark.parametrize("first_gate", ["human", "resource"])
@pytest.mark.parametrize("second_gate", ["human", "resource"])
@async_test
async def test_every_leg_is_charged_once_wherever_it_parks(first_park, first_gate, second_gate):
    repair = RepairHarness(parks={first_park: first_gate, first_park + 1: second_gate})
    parked = await repair.run()
    bundle = repair_bundle_from_checkpoint(repair.store.get(parked.checkpoint_token))
    assert (bundle is None) == (first_park == 1)
    result = await repair.resume(await repair.resume(parked))
    assert get_accounts(result.bundle) == (3, 5 * 110 + 3, 5000)
    assert result.error_code == "repair.attempts_exhausted"


@pytest.mark.parametrize("gate", ["human", "resource"])
@async_test
async def test_a_resume_past_a_ceiling_leaves_the_checkpoint_pending(gate):
    repair = RepairHarness(parks={1: gate}, cost_ceiling_micro_usd=110)
    result = await repair.resume(await repair.run())
    assert (result.status, result.error_code) == ("suspended", "repair.cost_ceiling")
    assert repair.store.get(result.checkpoint_token)["status"] == "pending"


@pytest.mark.parametrize(("paths", "isolation"), [(None, None), (["x"], "in_process_probe_only")])
@async_test
async def test_a_shared_env_runs_nothing(paths, isolation):
    repair = RepairHarness()
    result = await repair.run(worker_env=repair.config.grader_env, immutable_oracle_paths=paths)
    assert (result.terminal, result.isolation_class) == ("oracle.unprotected", isolation)
    assert repair.legs == []


@async_test
async def test_a_writable_oracle_runs_nothing(tmp_path):
    repair = RepairHarness(immutable_oracle_paths=[tmp_path])
    result = await repair.run()
    assert (result.terminal, repair.legs) == ("oracle.unprotected", [])
    assert str(tmp_path) in result.error_message


@async_test
async def test_a_missing_worker_env_warns_once():
    repair = RepairHarness(worker_env=None)
    await repair.run()
    [warning] = repair.warnings
    assert "worker_env" in str(warning)


@async_test
async def test_a_broken_observer_is_ignored_and_a_broken_oracle_is_not():
    repair = RepairHarness(
        [PASS], worker_env=None, on_warn=raise_observer_error, on_attempt=raise_observer_error
    )
    assert (await repair.run()).terminal == "candidate_only"
    with pytest.raises(OSError, match="down"):
        await repair.run(oracle=raise_store_error)


@async_test
async def test_invalid_input_error_names_the_parameter():
    with pytest.raises(ValueError, match="cost_ceiling_micro_usd"):
        RepairHarness(cost_ceiling_micro_usd=float("nan"))
    with pytest.raises(TypeError, match="list of paths"):
        RepairHarness(immutable_oracle_paths="/oracle")
    with pytest.raises(ValueError, match="cost_micro_usd"):
        OracleResult("none", True, cost_micro_usd=-1)
    with pytest.raises(ValueError, match="bundle lacks 'failureTrace'"):
        await RepairHarness().run(resume_bundle={})


@pytest.mark.parametrize(
    ("output", "evidence"), [({"é": [1]}, '{"é":[1]}'), ([], "[]"), ("", ""), (None, None)]
)
@async_test
async def test_the_oracle_receives_structured_output_as_json(output, evidence):
    async def work(leg):
        return output

    async def grade(env, evidence):
        received.append(evidence)
        return PASS

    harness, received = RepairHarness(oracle=grade), []
    harness.runner.worker = work
    await harness.run()
    assert received == [evidence]
