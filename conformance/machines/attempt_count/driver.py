"""Steps a repair loop through verdicts, costs and suspensions.

The loop runs as a task whose worker and oracle wait for the driver, so one step is one attempt.
The driver also acts as the host: it resumes the worker, reads the checkpoint through another
handle, and seeds a new loop call from it. Only the store links the two calls, as after a restart.
"""

import itertools
from collections.abc import Callable
from typing import Any

import attrs

from pytest_sema.conformance.contracts.checkpoints.model import STATE
from pytest_sema.conformance.literals import format_result
from pytest_sema.conformance.machines.attempt_count import clauses
from pytest_sema.conformance.machines.attempt_count.model import (
    Expect,
    LoopCall,
    RepairLimits,
    Totals,
    expect_equal,
)
from pytest_sema.conformance.machines.attempt_count.stubs import (
    SPEC,
    TRACE_FORMATS,
    RecordingRunner,
    StubWorker,
    UnreachableEnv,
)
from pytest_sema.conformance.machines.support.fault_injection import InjectedError
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.shapes import normalize_value
from pytest_sema.conformance.values import clone, scramble, snapshot
from pytest_sema.reference.repair import OracleResult, RepairLoopConfig, reseed_bundle
from pytest_sema.reference.runner import Suspend
from pytest_sema.reference.tasks import total_cost

_DECISION = {"approved": True}
_ACCOUNT_CLAUSE_IDS = (clauses.SPEND.id, clauses.ACTIVE_TIME.id, clauses.BUDGET.id)


@attrs.frozen
class Suspension:
    token: str
    runner: RecordingRunner  # the runner that put the checkpoint
    totals: Totals


@attrs.define
class RepairDriver:
    """Runs one repair at a time. `get_store(replica)` returns a checkpoint store handle.

    With a `resume_loop`, only that function is under test: `run_loop` just begins each repair.
    """

    part: RuntimePart
    run_loop: Callable[..., Any]
    get_store: Callable[[int], Any]
    resume_loop: Callable[..., Any] | None = None
    limits: RepairLimits = attrs.Factory(RepairLimits)
    call: LoopCall | None = None
    suspension: Suspension | None = None
    _ids: itertools.count[int] = attrs.Factory(lambda: itertools.count(1))
    _replica: int = 0

    def begin_repair(self, totals: Totals, seed: Any = None) -> LoopCall:
        call = self._start_call(self.run_loop, self._expect_of_loop, totals, seed)
        if not self.limits.is_finite:
            warnings = call.worker.warnings
            call.expect(clauses.NON_FINITE_MAX.id, warnings, "a call of on_warn", "none")
        call.expect_dispatch_or_stop(self.limits.attempts, clauses.CEILING_ON_RESUME.id)
        return call

    def ensure_running_call(self) -> LoopCall | None:
        """Resume or begin a repair if none is running. None if the limits allow no attempt."""
        self.resume_worker()
        call = self.call
        if call is None or call.task.done():
            call = self.begin_repair(Totals())
        return None if call.task.done() else call

    def grade_attempt(
        self,
        verdict: OracleResult,
        cost: int,
        nested_cost: int,
        ms: int,
        worker_fails: bool,
        trace_kind: str = "short",
    ) -> None:
        """The worker takes half of `ms`, and the oracle the rest."""
        if not (call := self.ensure_running_call()):
            return
        totals = call.totals
        self.part.advance(ms // 2)
        patch = f"patch {totals.attempts + 1}"
        output = InjectedError("the worker failed") if worker_fails else patch
        self._finish_leg(call, output, cost, nested_cost)
        if worker_fails and call.task.done():  # A port need not grade a failed worker.
            terminal = call.task.result().terminal
            holds = terminal == "gave_up"
            call.expect(clauses.TERMINAL.id, holds, "'gave_up'", format_result(terminal))
            return
        self._expect_grading(call)
        self.part.advance(ms - ms // 2)
        trace = None if verdict.passed else TRACE_FORMATS[trace_kind].format(totals.attempts)
        call.worker.finish_grading(attrs.evolve(verdict, tier=clone(verdict.tier), trace=trace))
        call.has_new_verdict = True
        call.oracle_cost += verdict.cost_micro_usd or 0
        totals.attempts += 1
        totals.spend += totals.pending_spend + (verdict.cost_micro_usd or 0)
        totals.active_ms += totals.pending_ms + self._take_elapsed_ms(call)
        totals.pending_spend = totals.pending_ms = 0
        self._wait_for_loop(call)
        if verdict.tier == "none":
            call.expect_return(clauses.TERMINAL.id, "needs_human_oracle", "there is no oracle")
        elif verdict.passed:
            call.expect_return(clauses.TERMINAL.id, "candidate_only", "the attempt passed")
        else:
            call.expect_dispatch_or_stop(self.limits.attempts + 1, clauses.ONE_RESTART.id)

    def collect_evidence(self, output: object) -> object:
        """Return what the oracle receives in a new repair whose worker returns `output`."""
        self.limits = RepairLimits()
        call = self.begin_repair(Totals())
        self._finish_leg(call, output, 0, 0)
        self._expect_grading(call)
        self._discard_call()
        return call.worker.received_evidence

    def fail_oracle(self) -> None:
        if not (call := self.ensure_running_call()):
            return
        self._finish_leg(call, "patch", 0, 0)
        self._expect_grading(call)
        error = InjectedError("the oracle failed")
        call.worker.finish_grading(error)
        self.part.wait_until(call.is_done_or_waiting, "the loop to end")
        actual = call.task.exception() if call.task.done() else "it continues"
        expected = "the loop raises the oracle's error"
        call.expect(clauses.ORACLE_CALL.id, actual is error, expected, actual)

    def suspend_attempt(self, gate: Any, cost: int, nested_cost: int, ms: int) -> None:
        if not (call := self.ensure_running_call()):
            return
        self.part.advance(ms)
        call.totals.pending_ms += self._take_elapsed_ms(call)
        self._finish_leg(call, Suspend(clone(gate), card={"asks": []}), cost, nested_cost)
        call.expect_suspension(gate)
        self.suspension = Suspension(call.result.checkpoint_token, call.runner, call.totals)

    def resume_worker(self, delay_ms: int = 0, cost: int = 0, next_gate: Any = None) -> None:
        """Resume the suspended worker, if any. Unless it stops at `next_gate`, reseed the loop."""
        if not (suspension := self._take_suspension(delay_ms)):
            return
        totals, worker = suspension.totals, StubWorker()
        runner = self.make_runner(worker)
        self._read_checkpoint(suspension, runner.checkpoints)
        task = self.part.start(runner.resume(suspension.token, _DECISION))
        if not worker.is_working:
            expected = "the pending checkpoint can be resumed"
            self._expect_of_loop(clauses.ROUND_TRIP.id, False, expected, task.exception())
        worker.finish_leg(Suspend(next_gate) if next_gate else "resumed", cost, 0)
        totals.pending_spend += cost
        self.part.wait_until(task.done, "the resumed worker to end")
        result = task.result()
        checkpoint = self._read_checkpoint(suspension, runner.checkpoints)
        if next_gate:
            self.suspension = Suspension(result["checkpointToken"] or "", runner, totals)
            return
        bundle = reseed_bundle(checkpoint, result)
        totals.spend, totals.pending_spend = totals.spend + totals.pending_spend, 0
        totals.check_bundles(self._expect_of_loop, {"after the suspension": dict(bundle)})
        self.begin_repair(Totals(totals.attempts, totals.spend, bundle["activeElapsedMs"]), bundle)

    def call_resume_loop(self, delay_ms: int) -> None:
        """Have `resume_loop` resume the suspended worker, if any, and continue the repair."""
        assert self.resume_loop is not None
        if not (suspension := self._take_suspension(delay_ms)):
            return
        checkpoint = self._read_checkpoint(suspension, suspension.runner.checkpoints)
        call = self._start_call(
            self.resume_loop, self._expect_of_resume, suspension.totals, None, checkpoint, _DECISION
        )
        call.expect_dispatch_or_stop(self.limits.attempts + 1, clauses.ONE_RESTART.id)
        if call.task.done():
            token, expected = call.result.checkpoint_token, "the worker stays at its checkpoint"
            call.expect(clauses.BUDGET.id, token == suspension.token, expected, token)
            return
        [leg] = call.worker.legs
        expected = "the worker receives the decision"
        call.expect(clauses.ATTEMPT_COUNT.id, leg.decision == _DECISION, expected, leg)
        call.worker_cost = total_cost(leg.stats)

    def make_runner(self, worker: StubWorker) -> RecordingRunner:
        """Successive runners alternate between two store handles."""
        self._replica ^= 1
        mark = self.part.mark
        return RecordingRunner(
            worker.run_leg,
            self.get_store(self._replica),
            clone(f"{mark}repairs"),
            self.part.clock,
            lambda prefix: f"{mark}{prefix}-{next(self._ids)}",
        )

    def _expect_of_loop(self, clause_id: str, holds: object, expected: str, actual: object) -> None:
        if self.resume_loop is None:
            self.part.expect(clause_id, holds, expected, actual)
        elif not holds:  # `run_loop` is not under test, so its calls credit no clause.
            self._expect_of_resume(clause_id, holds, expected, actual)

    def _expect_of_resume(
        self, clause_id: str, holds: object, expected: str, actual: object
    ) -> None:
        """Report any check of a loop under one of the two clauses of `resume_loop`."""
        is_account = clause_id in _ACCOUNT_CLAUSE_IDS
        clause = clauses.RESUME_ACCOUNTS if is_account else clauses.RESUME_FINISHES
        self.part.expect(clause.id, holds, expected, actual)

    def _start_call(
        self, port: Callable[..., Any], expect: Expect, totals: Totals, seed: Any, *args: object
    ) -> LoopCall:
        self._discard_call()
        limits, worker, seed_snapshot = self.limits, StubWorker(), snapshot(seed)
        config = RepairLoopConfig(
            oracle=worker.grade_attempt,
            grader_env=worker.grader_env,
            worker_env=UnreachableEnv(),
            max_attempts=limits.attempts if limits.is_finite else float(limits.max_attempts),
            resume_bundle=seed,
            cost_ceiling_micro_usd=limits.cost,
            total_timeout_ms=limits.time_ms,
            on_attempt=worker.reports.append,
            on_warn=worker.warnings.append,
            clock=self.part.clock,
        )
        runner, start_time = self.make_runner(worker), self.part.clock.now()

        async def call_port() -> Any:
            return await port(runner, SPEC, config, *args)

        self.call = LoopCall(
            expect=expect,
            limits=limits,
            totals=totals,
            task=self.part.start(call_port()),
            worker=worker,
            runner=runner,
            seed=seed,
            seed_snapshot=seed_snapshot,
            last_reading_ms=start_time,
        )
        self._wait_for_loop(self.call)
        return self.call

    def _discard_call(self) -> None:
        if self.call and not self.call.task.done():
            self.part.call_in_loop(self.call.task.cancel)
        elif self.call:  # It may have returned during this rule, so no invariant has seen it yet.
            self.part.run_invariants()
        self.call = self.suspension = None

    def _take_suspension(self, delay_ms: int) -> Suspension | None:
        if suspension := self.suspension:
            self._discard_call()
            scramble(suspension.runner.state_argument)  # The store must have kept a copy.
            self.part.advance(delay_ms)
        return suspension

    def _take_elapsed_ms(self, call: LoopCall) -> int:
        start_time, call.last_reading_ms = call.last_reading_ms, self.part.clock.now()
        return call.last_reading_ms - start_time

    def _finish_leg(self, call: LoopCall, output: object, cost: int, nested_cost: int) -> None:
        call.worker.finish_leg(output, cost, nested_cost)
        call.has_new_verdict, call.last_leg_cost = False, cost + nested_cost
        call.worker_cost += call.last_leg_cost
        call.nested_cost += nested_cost
        call.totals.pending_spend += call.last_leg_cost
        self._wait_for_loop(call)

    def _expect_grading(self, call: LoopCall) -> None:
        worker = call.worker
        call.expect(clauses.ATTEMPT_COUNT.id, worker.is_grading, "a call of the oracle", "none")
        holds = worker.received_env is worker.grader_env
        call.expect(clauses.ORACLE_CALL.id, holds, "the oracle receives grader_env", "another env")

    def _wait_for_loop(self, call: LoopCall) -> None:
        expected = "the loop to end, or to call its worker or its oracle"
        self.part.wait_until(call.is_done_or_waiting, expected)
        if call.task.done():
            call.task.result()  # Propagate the loop's exception.

    def _read_checkpoint(self, suspension: Suspension, store: Any) -> Any:
        """Read twice, and mutate the first result in between to detect aliasing."""
        expect, clause_id = self._expect_of_loop, clauses.ROUND_TRIP.id
        expected = normalize_value(STATE, suspension.runner.state_snapshot)
        for is_first_read in (True, False):
            checkpoint = self.part.run_to_end(store.get(suspension.token))
            expect(clause_id, checkpoint, "the checkpoint that was put", checkpoint)
            actual = normalize_value(STATE, snapshot(checkpoint).get("state"))
            expect_equal(expect, clause_id, expected, actual, "state")
            if is_first_read:
                scramble(checkpoint)
        return checkpoint
