"""The expected attempts, spend and active time of a repair, and the checks of one loop call."""

import asyncio
import json
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from pytest_sema.conformance.literals import format_result
from pytest_sema.conformance.machines.attempt_count import clauses
from pytest_sema.conformance.machines.attempt_count.stubs import SPEC, RecordingRunner, StubWorker
from pytest_sema.conformance.values import Record, find_difference

# The signature of `RuntimePart.expect`.
type Expect = Callable[[str, object, str, object], None]

_NOTE_KEYS = ("failureTrace", "diagnostics", "rejectedHypotheses", "oracleTier")
_MAX_DIAGNOSTICS = 3
_EXHAUSTED_CODE = "repair.attempts_exhausted"


@attrs.frozen
class RepairLimits:
    max_attempts: int | str = 3  # or "nan", "inf" or "-inf"
    cost: int | None = None
    time_ms: int | None = None

    @property
    def is_finite(self) -> bool:
        return isinstance(self.max_attempts, int)

    @property
    def attempts(self) -> int:
        return self.max_attempts if isinstance(self.max_attempts, int) else 1


@attrs.define
class Totals:
    """Totals at the last verdict. Pending amounts belong to a running or suspended attempt."""

    attempts: int = 0
    spend: int = 0
    active_ms: int = 0
    pending_spend: int = 0
    pending_ms: int = 0

    def check_bundles(self, expect: Expect, bundles: Mapping[str, Record], *keys: str) -> None:
        """Check `keys`, or all three totals. A bundle may already include the pending amounts."""
        bounds = {
            "attemptCount": (clauses.ATTEMPT_COUNT, self.attempts, 0),
            "spentMicroUsd": (clauses.SPEND, self.spend, self.pending_spend),
            "activeElapsedMs": (clauses.ACTIVE_TIME, self.active_ms, self.pending_ms),
        }
        for key in keys or bounds:
            clause, minimum, pending = bounds[key]
            expected = f"{key} {minimum}" + (f" to {minimum + pending}" if pending else "")
            for location, bundle in bundles.items():
                actual = bundle.get(key) or 0
                holds = minimum <= actual <= minimum + pending
                expect(clause.id, holds, f"{expected} {location}", actual)


@attrs.define(kw_only=True)
class LoopCall:
    """One call of a repair loop. `expect_*` checks a transition, and `check_*` an invariant."""

    expect: Expect
    limits: RepairLimits
    totals: Totals
    task: asyncio.Task[Any]
    worker: StubWorker
    runner: RecordingRunner
    seed: Any  # the object passed as `resume_bundle`
    seed_snapshot: Record | None
    last_reading_ms: int  # the clock time up to which `totals` counts active time
    worker_cost: int = 0
    nested_cost: int = 0  # included in worker_cost
    oracle_cost: int = 0
    has_new_verdict: bool = False  # no leg has finished since the last verdict
    result: Any = None  # set when the loop returns as expected
    bundles: dict[str, Any] = attrs.Factory(dict)  # what the loop returned or stored, by location
    gate: str | None = None  # set when a checkpoint holds a bundle
    last_leg_cost: int = 0

    def is_done_or_waiting(self) -> bool:
        return self.task.done() or self.worker.is_working or self.worker.is_grading

    def expect_dispatch_or_stop(self, attempts_allowed: int, clause_id: str) -> None:
        """The loop dispatches another attempt exactly when every limit allows one."""
        limits, totals = self.limits, self.totals
        clause_id = clause_id if limits.is_finite else clauses.NON_FINITE_MAX.id
        reason = f"{totals.attempts} attempts are graded, of a maximum of {limits.max_attempts}"
        for budget, used, ceiling in (
            ("spend", totals.spend + totals.pending_spend, limits.cost),
            ("active time", totals.active_ms + totals.pending_ms, limits.time_ms),
        ):
            if ceiling is not None and used >= ceiling:
                self.expect_return(clauses.BUDGET.id, "gave_up", f"{budget} is {used} of {ceiling}")
                return
        if totals.attempts >= attempts_allowed:
            self.expect_return(clause_id, "gave_up", reason)
            if not self.worker.legs:
                code, expected = self.result.error_code, f"the error code {_EXHAUSTED_CODE}"
                self.expect(clause_id, code == _EXHAUSTED_CODE, expected, code)
            return
        if self.task.done():  # An early return is attributed to a wrong total, if there is one.
            totals.check_bundles(self.expect, {"in the result": self.task.result().bundle})
        clause_id = (clauses.ONE_RESTART if limits.is_finite else clauses.NON_FINITE_MAX).id
        self.expect(clause_id, self.worker.is_working, f"another attempt, since {reason}", "none")
        self._expect_objective(clause_id)

    def _expect_objective(self, restart_clause_id: str) -> None:
        *previous_legs, leg = self.worker.legs
        objective = leg.spec.objective
        if self.totals.attempts == self.limits.attempts:
            used_sessions = {SPEC.session_id, *(previous.session_id for previous in previous_legs)}
            session = "a used" if leg.session_id in used_sessions else "a fresh"
            actual = f"{session} session, with {objective!r}"
            expected = f"a fresh session, with {SPEC.objective!r}"
            self.expect(restart_clause_id, actual == expected, expected, actual)
        elif not self.totals.attempts:
            holds = objective == SPEC.objective
            self.expect(clauses.FEEDBACK.id, holds, repr(SPEC.objective), objective)
        elif self.worker.verdicts and (trace := self.worker.verdicts[-1].trace):
            holds = trace in objective or ascii(trace)[1:-1] in ascii(dict(leg.spec.extras))
            self.expect(clauses.FEEDBACK.id, holds, f"a fix turn with {trace!a}", ascii(objective))

    def expect_return(self, clause_id: str, terminal: str, reason: str) -> None:
        self.expect(clause_id, self.task.done(), f"the loop ends, since {reason}", "it continues")
        result = self.task.result()
        actual = format_result(result.terminal)
        self.expect(clauses.TERMINAL.id, result.terminal == terminal, repr(terminal), actual)
        self.result, self.bundles["in the result"] = result, result.bundle

    def expect_suspension(self, gate: str) -> None:
        clause_id = clauses.ATTEMPT_COUNT.id
        self.expect_return(clause_id, "gave_up", "the worker is suspended")
        token = self.result.checkpoint_token
        self.expect(clause_id, token, "a suspended result has its checkpoint's token", token)
        status, code = getattr(self.result, "status", "suspended"), self.result.error_code
        holds = status == "suspended" and code not in (None, _EXHAUSTED_CODE)
        expected = f"status 'suspended', and an error code other than {_EXHAUSTED_CODE}"
        self.expect(clauses.TERMINAL.id, holds, expected, (status, code))
        if self.totals.attempts:
            bundle = self.runner.state_snapshot.get("repairBundle")
            self.expect(clause_id, bundle, "the checkpoint has the loop's bundle", bundle)
            self.gate, self.bundles["in the checkpoint"] = gate, bundle

    def check_shape(self) -> None:
        for location, bundle in self.bundles.items():
            is_json = json.loads(json.dumps(bundle, default=repr, skipkeys=True)) == bundle
            holds = is_json and "baselinePassTests" not in bundle
            self.expect(clauses.BUNDLE_SHAPE.id, holds, f"a plain bundle {location}", bundle)
            diagnostics, expected = bundle["diagnostics"], f"at most {_MAX_DIAGNOSTICS} diagnostics"
            holds = len(diagnostics) <= _MAX_DIAGNOSTICS
            self.expect(clauses.BUNDLE_SHAPE.id, holds, expected, diagnostics)

    def check_total(self, key: str) -> None:
        self.totals.check_bundles(self.expect, self.bundles, key)

    def check_spend(self) -> None:
        self.check_total("spentMicroUsd")
        clause_id = clauses.SPEND.id
        if self.result is not None and self.worker.legs:
            stats = self.result.stats
            nested_cost = (stats.get("nested") or {}).get("costMicroUsd") or 0
            worker_cost = (stats.get("costMicroUsd") or 0) + nested_cost
            actual = worker_cost, self.result.oracle_cost_micro_usd
            costs = self.worker_cost, self.oracle_cost
            self.expect(clause_id, actual == costs, f"worker and oracle spend of {costs}", actual)
            if nested_cost:  # A port may instead report nested spend as the worker's own.
                expected = f"nested spend of {self.nested_cost}"
                self.expect(clause_id, nested_cost == self.nested_cost, expected, nested_cost)
        if self.gate:
            spend = self.bundles["in the checkpoint"].get("spentMicroUsd") or 0
            total, leg_cost = self.totals.spend + self.totals.pending_spend, self.last_leg_cost
            is_human = self.gate == "human"
            holds = spend == total if is_human else spend <= total - leg_cost
            expected = f"spend {'with' if is_human else 'without'} this leg's {leg_cost}"
            self.expect(clause_id, holds, f"at a {self.gate} gate, {expected}", spend)

    def check_notes(self) -> None:
        seed, verdicts = self.seed_snapshot, self.worker.verdicts
        expected: Record
        if verdicts:
            clause, expected = clauses.FEEDBACK, {"oracleTier": verdicts[-1].tier}
            if verdicts[-1].trace:
                expected["failureTrace"] = verdicts[-1].trace
        elif seed is not None:
            clause, expected = clauses.RESEEDED_BY_COPY, {key: seed.get(key) for key in _NOTE_KEYS}
        else:
            return
        for location, bundle in self.bundles.items():
            actual = {key: bundle.get(key) for key in expected}
            expect_equal(self.expect, clause.id, expected, actual, f"the bundle {location}: ")
            # The restart may clear the diagnostics.
            if seed is not None and self.totals.attempts < self.limits.attempts:
                minimum, diagnostics = len(seed["diagnostics"]), bundle["diagnostics"]
                holds, description = len(diagnostics) >= minimum, f"{minimum} diagnostics or more"
                self.expect(clauses.RESEEDED_BY_COPY.id, holds, description, diagnostics)

    def check_seed(self) -> None:
        if self.result is not None and self.seed is not None:
            clause_id = clauses.RESEEDED_BY_COPY.id
            expect_equal(self.expect, clause_id, self.seed_snapshot, self.seed, "resume_bundle")

    def check_reports(self) -> None:
        reports, verdicts = self.worker.reports, self.worker.verdicts
        if not (self.has_new_verdict and reports):
            return
        clause_id, attempts = clauses.VERDICTS_REPORTED.id, self.totals.attempts
        reported = [report.oracle for report in reports]
        self.expect(clause_id, reported == verdicts, f"the {len(verdicts)} verdicts", reported)
        number = reports[-1].attempt
        self.expect(clause_id, number in {attempts, len(verdicts)}, f"attempt {attempts}", number)
        terminal = None if self.result is None else self.result.terminal
        actual = getattr(reports[-1], "terminal", None)
        self.expect(clause_id, actual in (None, terminal), f"the terminal {terminal}", actual)


def expect_equal(expect: Expect, clause_id: str, expected: Any, actual: Any, name: str) -> None:
    """Compare two JSON values, and report only their first difference."""
    path, left, right = find_difference(expected, actual) or ("", None, None)
    expect(clause_id, left is right, f"{name}{path} is {left!a}", format_result(right))
