"""The attempt-count machine: a repair's attempts, spend and active time never decrease.

A rule checks its own transition, such as whether the loop dispatches another attempt. The
invariants then compare what the latest loop call returned or checkpointed with the model's totals.
Hypothesis runs invariants in alphabetical order, and the first violation is the one reported.
"""

import functools
from typing import Any, get_args

import attrs
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.literals import format_result
from pytest_sema.conformance.machines.attempt_count import clauses
from pytest_sema.conformance.machines.attempt_count.driver import RepairDriver
from pytest_sema.conformance.machines.attempt_count.isolation import (
    ISOLATION_CLASSES,
    IsolatedRepair,
)
from pytest_sema.conformance.machines.attempt_count.model import LoopCall, RepairLimits, Totals
from pytest_sema.conformance.machines.attempt_count.retry import RetryCall
from pytest_sema.conformance.machines.attempt_count.shell import READ_ONLY, WRITABLE
from pytest_sema.conformance.machines.attempt_count.stubs import (
    AsyncCheckpointStore,
    UnreachableEnv,
    make_legacy_bundle,
)
from pytest_sema.conformance.machines.support.base import rule
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.values import clone
from pytest_sema.reference.repair import (
    OracleIsolationVerdict,
    OracleResult,
    OracleTier,
    run_repair_loop,
)

COSTS = st.sampled_from([0, 0, 0, 1, 10, 3_000_000_007])
DURATIONS = st.sampled_from([0, 0, 1, 10])
CEILINGS = st.sampled_from([None, None, None, 10, 1, 0])
GATES = st.sampled_from(["human", "resource"])

_DAY_MS = 86_400_000
_PATCH = "patch-7"
_NO_REPORTS = UnverifiedReason("the loop never calls on_attempt", "call it after each verdict")
_NO_EVIDENCE = UnverifiedReason(
    "the loop does not pass the worker's result to the oracle", "pass it as `evidence`"
)

after_loop_call = precondition(lambda self: self._repairs.call is not None)
after_resumable_call = precondition(lambda self: self._resumable_repairs.call is not None)
after_retry_call = precondition(lambda self: self._retry_calls)


class AttemptCounts(RuntimePart):
    """Attempts, spend and active time accumulate across any number of suspensions."""

    name = "attempt-counts"
    machine = "attempt_count_machine"
    kinds = ("checkpoints",)
    components = ("repair_loop",)
    clauses = clauses.REPAIR_CLAUSES
    steps = 20

    @functools.cached_property
    def _repairs(self) -> RepairDriver:
        get_store = functools.partial(self.handle, "checkpoints")
        return RepairDriver(self, self.context.components["repair_loop"], get_store)

    @property
    def _loop_call(self) -> LoopCall:
        assert self._repairs.call is not None
        return self._repairs.call

    @rule(
        max_attempts=st.sampled_from([3, 1, 2, 5, 5, "nan", "inf", "-inf"]),
        cost_ceiling=CEILINGS,
        time_limit_ms=CEILINGS,
    )
    def begin_repair(
        self,
        max_attempts: int | str = 3,
        cost_ceiling: int | None = None,
        time_limit_ms: int | None = None,
        in_memory: bool = False,
    ) -> None:
        """Cancel any running repair and begin one with these limits, which later repairs keep.

        With `in_memory`, this and later repairs use the reference's checkpoint store.
        """
        if in_memory:
            store = AsyncCheckpointStore()
            self._repairs.get_store = lambda replica: store
        self._repairs.limits = RepairLimits(max_attempts, cost_ceiling, time_limit_ms)
        self._repairs.begin_repair(Totals())

    @rule(attempts=st.integers(1, 4))
    def begin_from_old_bundle(self, attempts: int = 1) -> None:
        """Begin a repair from a bundle that has `attempts` attempts, and no spend or time."""
        self._repairs.begin_repair(Totals(attempts), make_legacy_bundle(attempts))

    @rule(
        verdict=st.sampled_from([*["fails"] * 6, "passes", "passes flakily"]),
        tier=st.sampled_from([*get_args(OracleTier.__value__)[:-1] * 2, "none"]),
        cost=COSTS,
        nested_cost=COSTS,
        oracle_cost=st.none() | COSTS,
        ms=DURATIONS,
        worker_fails=st.sampled_from([*[False] * 7, True]),
    )
    def attempt_is_graded(
        self,
        verdict: str = "fails",
        tier: OracleTier = "trusted_hidden",
        cost: int = 0,
        nested_cost: int = 0,
        oracle_cost: int | None = None,
        ms: int = 0,
        worker_fails: bool = False,
        trace: str = "short",
    ) -> None:
        """Finish and grade one attempt. The loop stops or continues, as its limits require."""
        passed, flaky = verdict.startswith("passes"), verdict.endswith("flakily")
        result = OracleResult(tier, passed, flaky=flaky, cost_micro_usd=oracle_cost)
        self._repairs.grade_attempt(result, cost, nested_cost, ms, worker_fails, trace)

    @rule()
    def worker_returns_structured_output(self) -> None:
        """Begin two repairs. If the oracle receives a text result, it receives a JSON one too."""
        if _PATCH not in str(self._repairs.collect_evidence(_PATCH)):
            self.context.unverified[clauses.EVIDENCE.id] = _NO_EVIDENCE
            return
        actual = self._repairs.collect_evidence({"patches": [_PATCH]})
        expected = f"evidence that contains {_PATCH!r}"
        self.expect(clauses.EVIDENCE.id, _PATCH in str(actual), expected, format_result(actual))

    @rule()
    def oracle_raises(self) -> None:
        """Finish one attempt and raise from the oracle. The loop propagates the exception."""
        self._repairs.fail_oracle()

    @rule(gate=GATES, cost=COSTS, nested_cost=COSTS, ms=DURATIONS)
    def attempt_suspends(
        self, gate: Any = "human", cost: int = 0, nested_cost: int = 0, ms: int = 0
    ) -> None:
        """Suspend the worker at `gate`. The loop returns the checkpoint's token."""
        self._repairs.suspend_attempt(gate, cost, nested_cost, ms)

    @rule(
        after_ms=st.sampled_from([0, 100, 7 * _DAY_MS]),
        cost=COSTS,
        again=st.none() | st.none() | GATES,
    )
    @precondition(lambda self: self._repairs.suspension is not None)
    def resume_repair(self, after_ms: int = 0, cost: int = 0, again: Any = None) -> None:
        """Resume the worker on another handle. Reseed the loop, or suspend at the gate `again`."""
        self._repairs.resume_worker(after_ms, cost, again)

    @rule(why=st.sampled_from(["one env", "probe fails"]), resumed=st.booleans())
    def repair_is_unprotected(self, why: str, resumed: bool = False) -> None:
        """Start a separate repair whose grader is not isolated. The loop runs nothing."""
        repair, shares_env = IsolatedRepair(self), why == "one env"
        repair.run_loop(
            self._repairs.make_runner(repair.worker),
            worker_env=repair.worker.grader_env if shares_env else UnreachableEnv(),
            immutable_oracle_paths=None if shares_env else ["/oracle"],
            resume_bundle=make_legacy_bundle(1) if resumed else None,
        )
        repair.expect_refused(clauses.UNPROTECTED.id)

    @invariant()
    @after_loop_call
    def check_bundle_shape(self) -> None:
        """A bundle is plain JSON, with at most three diagnostics and no `baselinePassTests`."""
        self._loop_call.check_shape()

    @invariant()
    @after_loop_call
    def check_counted_attempts(self) -> None:
        """A bundle's attempt count is the number of verdicts, across all suspensions."""
        self._loop_call.check_total("attemptCount")

    @invariant()
    @after_loop_call
    def check_counted_spend(self) -> None:
        """The bundle and the result count worker, nested and oracle spend exactly once."""
        self._loop_call.check_spend()

    @invariant()
    @after_loop_call
    def check_counted_time(self) -> None:
        """A bundle's active time excludes the time spent suspended."""
        self._loop_call.check_total("activeElapsedMs")

    @invariant()
    @after_loop_call
    def check_failure_notes(self) -> None:
        """A bundle has the last verdict's trace and tier, or else the notes of its seed."""
        self._loop_call.check_notes()

    @invariant()
    @after_loop_call
    def check_seed_unchanged(self) -> None:
        """The loop does not mutate its `resume_bundle`."""
        self._loop_call.check_seed()

    @invariant()
    @after_loop_call
    def check_verdict_reports(self) -> None:
        """`on_attempt` has received each verdict once."""
        call = self._loop_call
        call.check_reports()
        if call.worker.verdicts and not call.worker.reports:
            self.context.unverified[clauses.VERDICTS_REPORTED.id] = _NO_REPORTS


class RepairIsolation(RuntimePart):
    """A repair runs exactly when its worker cannot modify its oracle."""

    name = "repair-isolation"
    machine = "attempt_count_machine"
    components = ("repair_loop",)
    clauses = clauses.ISOLATION_CLAUSES
    steps = 1

    @rule(
        paths=st.lists(st.sampled_from([READ_ONLY, WRITABLE]), min_size=1, max_size=2),
        worker=st.sampled_from(["is killed", "has no shell", "is the grader", "has a shell"]),
        attested=st.booleans(),
    )
    def oracle_is_probed(
        self,
        paths: Any = (READ_ONLY,),
        worker: str = "has a shell",
        attested: bool = True,
        resumed: bool = False,
    ) -> None:
        """Start a repair with oracle `paths`. It runs only if a probe shows them read-only."""
        repair = IsolatedRepair(self)
        repair.run_with_probe(paths, worker, attested, make_legacy_bundle(1) if resumed else None)
        is_writable = any(path.startswith(WRITABLE) for path in paths)
        if is_writable or worker == "is the grader" or (paths and worker != "has a shell"):
            repair.expect_refused(clauses.FAILS_CLOSED.id)
        elif set(paths) - {READ_ONLY}:
            repair.expect_writable_file_found()
        elif paths:
            repair.expect_protected(attested)
        else:
            repair.expect_completed(clauses.PROTECTED_RUNS.id)

    @rule(worker_is_known=st.booleans())
    def oracle_is_not_probed(self, worker_is_known: bool = True) -> None:
        """Start a repair without oracle paths. With no `worker_env` either, it warns and runs."""
        repair = IsolatedRepair(self)
        repair.run_loop(worker_env=UnreachableEnv() if worker_is_known else None)
        repair.expect_isolation_class(None)
        if not worker_is_known:
            repair.expect_completed(clauses.UNCHECKED_WARNS.id)
            warnings = repair.worker.warnings
            self.expect(clauses.UNCHECKED_WARNS.id, len(warnings) == 1, "one warning", warnings)


class AutoAccept(RuntimePart):
    """Only a protected and attested grader permits accepting a worker's change."""

    name = "auto-accept"
    machine = "attempt_count_machine"
    components = ("auto_accept_guard",)
    clauses = (clauses.PERMITS_AUTO_ACCEPT,)
    steps = 1

    @rule(ok=st.booleans(), attested=st.booleans())
    def auto_accept_is_asked(self, ok: bool = True, attested: bool = True) -> None:
        """Pass an isolation verdict to the guard, which permits only `ok` and `attested`."""
        verdict = OracleIsolationVerdict(ok, clone(ISOLATION_CLASSES[attested]))
        actual, expected = self.context.components["auto_accept_guard"](verdict), ok and attested
        holds, description = bool(actual) == expected, f"{expected} for {verdict}"
        self.expect(clauses.PERMITS_AUTO_ACCEPT.id, holds, description, format_result(actual))


class ResumedRepairs(RuntimePart):
    """The resume function finishes the suspended attempt and preserves every total.

    The reference loop begins each repair, and the port takes over at its first suspension.
    """

    name = "resumed-repairs"
    machine = "attempt_count_machine"
    components = ("repair_resume",)
    clauses = clauses.RESUME_CLAUSES
    steps = 8

    @functools.cached_property
    def _resumable_repairs(self) -> RepairDriver:
        store, resume_loop = AsyncCheckpointStore(), self.context.components["repair_resume"]
        return RepairDriver(self, run_repair_loop, lambda replica: store, resume_loop)

    @property
    def _resumable_call(self) -> LoopCall:
        assert self._resumable_repairs.call is not None
        return self._resumable_repairs.call

    @rule(max_attempts=st.integers(1, 4), cost_ceiling=CEILINGS, time_limit_ms=CEILINGS)
    def begin_resumable_repair(
        self,
        max_attempts: int = 3,
        cost_ceiling: int | None = None,
        time_limit_ms: int | None = None,
    ) -> None:
        """Begin a repair on the reference loop with these limits, which later repairs keep."""
        self._resumable_repairs.limits = RepairLimits(max_attempts, cost_ceiling, time_limit_ms)
        self._resumable_repairs.begin_repair(Totals())

    @rule(passes=st.sampled_from([False, False, False, True]), cost=COSTS, ms=DURATIONS)
    def resumable_attempt_is_graded(self, passes: bool = False, cost: int = 0, ms: int = 0) -> None:
        """Finish and grade one attempt. The loop stops or continues, as its limits require."""
        verdict = OracleResult("trusted_hidden", passes)
        self._resumable_repairs.grade_attempt(verdict, cost, 0, ms, worker_fails=False)

    @rule(gate=GATES, cost=COSTS, ms=DURATIONS)
    def attempt_suspends_and_resumes(
        self, gate: str = "human", cost: int = 0, ms: int = 0, max_attempts: int | None = None
    ) -> None:
        """Suspend the worker, and call the port a day later, with a new `max_attempts` if given."""
        repairs = self._resumable_repairs
        repairs.suspend_attempt(gate, cost, 0, ms)
        if repairs.suspension and max_attempts is not None:
            repairs.limits = attrs.evolve(repairs.limits, max_attempts=max_attempts)
        repairs.call_resume_loop(_DAY_MS)

    @invariant()
    @after_resumable_call
    def check_resumed_attempts(self) -> None:
        """After a resume, the bundle is well formed and counts each verdict once."""
        self._resumable_call.check_shape()
        self._resumable_call.check_total("attemptCount")

    @invariant()
    @after_resumable_call
    def check_resumed_budgets(self) -> None:
        """After a resume, spend is counted once and active time excludes the suspension."""
        self._resumable_call.check_spend()
        self._resumable_call.check_total("activeElapsedMs")

    @invariant()
    @after_resumable_call
    def check_resumed_verdicts(self) -> None:
        """After a resume, each verdict reaches the bundle's notes and `on_attempt`."""
        self._resumable_call.check_notes()
        self._resumable_call.check_reports()


class RetryAttempts(RuntimePart):
    """An operation is attempted exactly as often as its retry policy specifies."""

    name = "retry-attempts"
    machine = "attempt_count_machine"
    components = ("with_retry",)
    clauses = clauses.RETRY_CLAUSES
    steps = 2

    def __init__(self) -> None:
        super().__init__()
        self._retry_calls: list[RetryCall] = []

    @rule(
        outcomes=st.text("rrrspo!", min_size=1, max_size=5),
        max_attempts=st.integers(0, 6),
        backoff_ms=st.sampled_from([None, 0, 1, 250]),
        own_sleep=st.booleans(),
    )
    def operation_is_retried(
        self,
        outcomes: str = "r",
        max_attempts: int = 3,
        backoff_ms: int | None = None,
        own_sleep: bool = True,
        retryable: str = "rs",
    ) -> None:
        """Retry a scripted operation, with a backoff of `backoff_ms` times the attempt number.

        `retry.py` defines the letters of `outcomes` and `retryable`.
        """
        call = RetryCall(self, outcomes, max_attempts, backoff_ms, own_sleep, retryable)
        self._retry_calls.append(call)

    @invariant()
    @after_retry_call
    def check_retry_attempts(self) -> None:
        """Attempts count from 1, and stop at the maximum or at an outcome that is not retryable."""
        self._retry_calls[-1].check_attempts()

    @invariant()
    @after_retry_call
    def check_retry_result(self) -> None:
        """The caller receives the outcome of the last attempt."""
        self._retry_calls[-1].check_result()

    @invariant()
    @after_retry_call
    def check_retry_waits(self) -> None:
        """The backoff is awaited between attempts, and not before the first or after the last."""
        self._retry_calls[-1].check_waits()


class AttemptCountMachine(  # type: ignore[misc]
    AttemptCounts, RepairIsolation, AutoAccept, ResumedRepairs, RetryAttempts
):
    """Attempt counts and spend never decrease, across suspensions and processes."""
