"""The repair loop's state machine.

    check isolation -> dispatch -> grade -> a pass, or no usable oracle: stop
                          ^          |
                          +----------+  a fix turn; after `max_attempts` verdicts, one clean restart

All state that must survive a suspension is in the bundle, which changes only at a verdict. A
suspension therefore consumes no attempt, and a loop seeded from a checkpoint continues the previous
count. The restart needs no flag: it follows the verdict that reaches `max_attempts`, and a loop
seeded at `max_attempts` never sees that verdict.
"""

import math
from typing import Any

import attrs

from pytest_sema.reference.checkpoints import Checkpoint
from pytest_sema.reference.detached import call_guarded
from pytest_sema.reference.journal import TaskResult
from pytest_sema.reference.repair.bundle import (
    MAX_DIAGNOSTICS,
    RepairBundle,
    reseed_bundle,
    seed_bundle,
)
from pytest_sema.reference.repair.config import RepairAttempt, RepairLoopConfig, RepairResult
from pytest_sema.reference.repair.isolation import (
    SAME_ENV_REASON,
    IsolationClass,
    assert_oracle_isolation,
)
from pytest_sema.reference.repair.oracle import (
    OracleResult,
    RepairTerminal,
    format_evidence,
    terminal_for_tier,
)
from pytest_sema.reference.repair.prompts import build_fix_prompt, summarize_attempt
from pytest_sema.reference.tasks import RunInternals, Runner, TaskSpec, sum_stats, total_cost


@attrs.frozen
class Stop:
    terminal: RepairTerminal
    error_code: str | None = None
    error_message: str | None = None


_EXHAUSTED = Stop("gave_up", "repair.attempts_exhausted", "no attempts are left")
_COST_LIMIT_REACHED = Stop("gave_up", "repair.cost_ceiling", "the cost ceiling is reached")
_TIMED_OUT = Stop("gave_up", "repair.timeout", "the active time is used up")
_SUSPENDED = Stop("gave_up", "repair.suspended", "the worker is suspended at a checkpoint")


class RepairLoop:
    """One call of the loop: build it, then await `run` or `resume` once."""

    def __init__(self, runner: Runner, spec: TaskSpec, config: RepairLoopConfig) -> None:
        self.runner = runner
        self.spec = spec
        self.config = config
        self.max_attempts = self.attempt_ceiling()
        self.bundle = self.seed(config.resume_bundle)
        self._legs: list[TaskResult] = []
        self._verdicts: list[OracleResult] = []
        self._isolation_class: IsolationClass | None = None
        self._time_counted_until = config.clock.now()

    async def run(self) -> RepairResult:
        stop = await self.check_isolation() or self.ceiling_reached(self.max_attempts)
        return await self._repeat_until_stopped(stop)

    async def resume(self, checkpoint: Checkpoint, decision: dict[str, Any]) -> RepairResult:
        self.bundle = self.seed(reseed_bundle(checkpoint))
        # The suspended attempt was already allowed, and may be the restart.
        stop = await self.check_isolation() or self.ceiling_reached(self.max_attempts + 1)
        if stop:
            return attrs.evolve(
                self._result(stop), status="suspended", checkpoint_token=checkpoint["token"]
            )
        leg = await self.runner.resume(checkpoint["token"], decision)
        # The leg's stats are charged in full and include `carriedStats`, already in the bundle.
        carried_stats = checkpoint["state"].get("carriedStats") or sum_stats([])
        return await self._repeat_until_stopped(await self._settle(leg, total_cost(carried_stats)))

    def seed(self, carried: RepairBundle | None) -> RepairBundle:
        return seed_bundle(carried)

    def attempt_ceiling(self) -> int:
        if math.isfinite(self.config.max_attempts):
            return math.floor(self.config.max_attempts)
        self._warn(f"max_attempts is {self.config.max_attempts}, so 1 is used")
        return 1

    async def check_isolation(self) -> Stop | None:
        grader, worker = self.config.grader_env, self.config.worker_env
        if worker is None:
            self._warn("worker_env is not given, so the grader's isolation is not checked")
            return None
        if (paths := self.config.immutable_oracle_paths) is None:
            exposure = SAME_ENV_REASON if grader is worker else None
        else:
            verdict = await assert_oracle_isolation(grader, worker, paths)
            self._isolation_class = verdict.isolation_class
            exposure = None if verdict.ok else verdict.reason or "the oracle is not isolated"
        return Stop("oracle.unprotected", "oracle.unprotected", exposure) if exposure else None

    def ceiling_reached(self, attempts_allowed: int) -> Stop | None:
        self._count_time()
        for used, ceiling, stop in (
            (self.bundle["attemptCount"], attempts_allowed, _EXHAUSTED),
            (self.bundle["spentMicroUsd"], self.config.cost_ceiling_micro_usd, _COST_LIMIT_REACHED),
            (self.bundle["activeElapsedMs"], self.config.total_timeout_ms, _TIMED_OUT),
        ):
            if ceiling is not None and used >= ceiling:
                return stop
        return None

    def next_spec(self) -> TaskSpec:
        graded = self.bundle["attemptCount"]
        if graded == 0:
            return self.spec
        if graded >= self.max_attempts:
            return attrs.evolve(self.spec, session_id=None)
        return attrs.evolve(
            self.spec,
            objective=build_fix_prompt(self.spec.objective, self.bundle),
            session_id=self._legs[-1]["sessionId"] if self._legs else self.spec.session_id,
        )

    def internals(self) -> RunInternals:
        bundle = seed_bundle(self.bundle)
        return RunInternals(
            repair_bundle=bundle if bundle["attemptCount"] else None,
            repair_accounts={
                "spentMicroUsd": bundle["spentMicroUsd"],
                "activeElapsedMs": bundle["activeElapsedMs"],
            },
        )

    def attempt_cost(self, leg: TaskResult, verdict: OracleResult) -> int:
        return total_cost(leg["stats"]) + (verdict.cost_micro_usd or 0)

    def record(self, leg: TaskResult, verdict: OracleResult) -> None:
        bundle = self.bundle
        bundle["attemptCount"] += 1
        bundle["oracleTier"] = verdict.tier
        bundle["spentMicroUsd"] += self.attempt_cost(leg, verdict)
        if not verdict.passed:
            attempt = bundle["attemptCount"]
            bundle["failureTrace"] = verdict.trace or ""
            bundle["diagnostics"].append(summarize_attempt(attempt, verdict.trace))
            del bundle["diagnostics"][:-MAX_DIAGNOSTICS]
            bundle["rejectedHypotheses"].append(summarize_attempt(attempt, format_evidence(leg)))

    def after_verdict(self, verdict: OracleResult) -> Stop | None:
        if terminal := terminal_for_tier(verdict):
            return Stop(terminal)
        return self.ceiling_reached(self.max_attempts + 1)

    async def _repeat_until_stopped(self, stop: Stop | None) -> RepairResult:
        while stop is None:
            leg = await self.runner.run_task(self.next_spec(), self.internals())
            stop = await self._settle(leg)
        return self._result(stop)

    async def _settle(self, leg: TaskResult, already_charged: int = 0) -> Stop | None:
        self._legs.append(leg)
        if leg["status"] == "suspended":
            return _SUSPENDED
        verdict = await self.config.oracle(self.config.grader_env, format_evidence(leg))
        self._verdicts.append(verdict)
        self.bundle["spentMicroUsd"] -= already_charged
        self.record(leg, verdict)
        self._count_time()
        stop = self.after_verdict(verdict)
        terminal = stop.terminal if stop else None
        call_guarded(
            self.config.on_attempt, RepairAttempt(self.bundle["attemptCount"], verdict, terminal)
        )
        return stop

    def _count_time(self) -> None:
        now = self.config.clock.now()
        self.bundle["activeElapsedMs"] += max(0, now - self._time_counted_until)
        self._time_counted_until = now

    def _warn(self, message: str) -> None:
        call_guarded(self.config.on_warn, RuntimeWarning(message))

    def _result(self, stop: Stop) -> RepairResult:
        last = self._legs[-1] if self._legs else None
        return RepairResult(
            terminal=stop.terminal,
            status=last["status"] if last else "failed",
            bundle=self.bundle,
            stats=sum_stats(leg["stats"] for leg in self._legs),
            oracle_cost_micro_usd=sum(verdict.cost_micro_usd or 0 for verdict in self._verdicts),
            error_code=stop.error_code,
            error_message=stop.error_message,
            checkpoint_token=last.get("checkpointToken") if last else None,
            isolation_class=self._isolation_class,
            task_result=last,
            verdict=self._verdicts[-1] if self._verdicts else None,
        )


async def run_repair_loop(
    runner: Runner, impl_spec: TaskSpec, config: RepairLoopConfig
) -> RepairResult:
    """Work on `impl_spec` until the oracle passes it, a ceiling is reached, or it suspends."""
    return await RepairLoop(runner, impl_spec, config).run()


async def resume_repair_loop(
    runner: Runner,
    impl_spec: TaskSpec,
    config: RepairLoopConfig,
    checkpoint: Checkpoint,
    decision: dict[str, Any],
) -> RepairResult:
    """Finish the suspended attempt, grade it, and continue. A ceiling leaves it suspended."""
    return await RepairLoop(runner, impl_spec, config).resume(checkpoint, decision)
