"""The one place where clauses are credited and failures are collected."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.failures.attribution import attribute_clause, find_known_cause
from pytest_sema.conformance.failures.description import describe_counterexample
from pytest_sema.conformance.failures.diagnosis import Diagnosis, diagnose, rule_out_outage
from pytest_sema.conformance.failures.interop import get_interop_clause, move_to_one_side
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.conformance.results.credit import count_exercised_clauses


class ResultRecorder:
    """Fills in the result of one check. `known_failures` is shared with the checks before it."""

    def __init__(
        self, check_name: str, xfail: Collection[str], known_failures: list[Failure]
    ) -> None:
        self.result = CheckResult(check=check_name)
        self._xfail, self._known_failures = xfail, known_failures

    @property
    def has_new_failure(self) -> bool:
        """Whether it has a failure that is neither a duplicate nor a known deviation."""
        return any(failure.clause not in self._xfail for failure in self.result.failures)

    def is_known(self, clause_id: str, cause: str = "") -> bool:
        return any(
            failure.clause == clause_id and cause in ("", failure.cause)
            for failure in self._known_failures
        )

    def credit_clauses(self, clause_ids: Iterable[str] | Mapping[str, int]) -> None:
        self.result.exercised.update(clause_ids)

    def count_planned(self, clause_ids: Iterable[str]) -> None:
        """A clause is not held until `count_completed` has been called as often for it."""
        self.result.planned.update(clause_ids)

    def count_completed(self, clause_ids: Iterable[str]) -> None:
        self.result.completed.update(clause_ids)

    def count_undecided(self, clause_ids: Iterable[str]) -> None:
        self.result.undecided.update(clause_ids)

    def mark_unverified(self, clause_id: str, reason: UnverifiedReason) -> None:
        self.result.unverified[clause_id] = reason

    def mark_skipped(self, reason: UnverifiedReason) -> None:
        self.result.skipped = reason

    def mark_inconclusive(self, clause_id: str, reason: str) -> None:
        self.result.inconclusive = reason
        self.count_undecided([clause_id])

    def add_note(self, note: str) -> None:
        self.result.notes.append(note)

    def record_failure(self, failure: Failure) -> None:
        if self.is_known(failure.clause, failure.cause):
            self.record_recurrence(failure.clause)
        else:
            self._known_failures.append(failure)
            self.result.failures.append(failure)

    def record_recurrence(self, clause_id: str) -> None:
        if clause_id not in self.result.recurred:
            self.result.recurred.append(clause_id)

    def take_result(self, kind: str, subjects: Iterable[StoreUnderTest]) -> CheckResult:
        """The result so far, with the counts of `subjects` since the last. A new one is begun."""
        result, self.result = self.result, CheckResult(check=self.result.check)
        result.kind = kind
        for subject in subjects:
            state, redact = subject.state, subject.config.make_redactor()
            result.call_count += state.call_count
            result.undecided_execution_count += state.undecided_count
            state.reported_call_count += state.call_count
            state.call_count = state.undecided_count = 0
            result.outage = result.outage or state.outage
            result.notes = list(map(redact, result.notes))
        return result


class StoreRecorder(ResultRecorder):
    """Records executions, and diagnoses their counterexamples on `executor`."""

    def __init__(self, check_name: str, executor: CaseExecutor) -> None:
        subject = executor.subject
        super().__init__(check_name, subject.settings.xfail, subject.state.failures)
        self._executor, self._subject = executor, subject

    @property
    def should_stop(self) -> bool:
        return self.has_new_failure or self._subject.state.halted is not None

    def record_execution(self, execution: Execution, planned_for: Sequence[str] = ()) -> None:
        """`planned_for` names the clauses that its case was planned to test."""
        self.count_planned(planned_for)
        self.credit_execution(execution, planned_for)
        if not execution.undecided:
            self.count_completed(planned_for)
        if execution.counterexample:
            # A known deviation must not be taken for the violation of another clause's example.
            is_example = bool(planned_for) and not execution.case.actors
            self.record_counterexample(execution.counterexample, shrink_known=is_example)
        elif execution.undecided:
            self.count_undecided(planned_for)

    def credit_execution(self, execution: Execution, planned_for: Sequence[str] = ()) -> None:
        exercised = count_exercised_clauses(execution, planned_for)
        if clause_id := get_interop_clause(self._subject.contract, execution.case):
            # A call on the peer shows nothing about the store's other clauses.
            self.credit_clauses([clause_id] if exercised and not execution.has_stopped else [])
        else:
            self.credit_clauses(exercised)

    def record_counterexample(
        self, counterexample: Counterexample, *, shrink: bool = True, shrink_known: bool = False
    ) -> None:
        """One that resembles a known violation is taken for that, and is not shrunk.

        With `shrink_known`, one that resembles a known deviation is shrunk all the same.
        """
        if interop_clause := get_interop_clause(self._subject.contract, counterexample.case):
            self._record_peer_counterexample(counterexample, interop_clause)
            return
        clause_id = attribute_clause(self._subject.contract, counterexample)
        if (cause := find_known_cause(self._subject, counterexample)) and cause != clause_id:
            self.result.unverified.setdefault(clause_id, UnverifiedReason.blocked_by(cause))
            clause_id = cause
        if shrink and (not self.is_known(clause_id) or (shrink_known and clause_id in self._xfail)):
            diagnosis = diagnose(self._executor, counterexample)
        else:
            rule_out_outage(self._executor, counterexample)
            diagnosis = Diagnosis(counterexample, clause_id)
        self.record_diagnosis(diagnosis)

    def _record_peer_counterexample(self, counterexample: Counterexample, clause_id: str) -> None:
        """It violates `clause_id` only if each implementation passes the same case by itself."""
        executor, contract, case = self._executor, self._subject.contract, counterexample.case
        if own := executor.run(move_to_one_side(case, is_peer=False)).counterexample:
            self.record_counterexample(own)
        elif foreign := executor.run(move_to_one_side(case, is_peer=True)).counterexample:
            rule_out_outage(executor, foreign)
            violated = attribute_clause(contract, attrs.evolve(foreign, case=case))
            note = f"The peer violates {violated} by itself, so such cases were left out."
            if note not in self.result.notes:
                self.add_note(note)
        elif self.is_known(clause_id):
            self.record_recurrence(clause_id)
        else:
            diagnosis = diagnose(executor, counterexample)
            if shrunk_clause := get_interop_clause(contract, diagnosis.counterexample.case):
                diagnosis = attrs.evolve(diagnosis, clause_id=shrunk_clause)
            self.record_diagnosis(diagnosis)

    def record_diagnosis(self, diagnosis: Diagnosis, cause: str = "") -> None:
        """Failures of one clause that differ in `cause` are each reported."""
        subject, clause_id = self._subject, diagnosis.clause_id
        if diagnosis.is_leak:
            halt_checks(subject, "it leaks", clause_id)
        if not diagnosis.is_conclusive:
            self.count_undecided([clause_id])
            self.add_note(
                f"{clause_id} failed once, on data that an earlier violation may have damaged, "
                "and not again on fresh data."
            )
        elif self.is_known(clause_id, cause):
            self.record_recurrence(clause_id)
        else:
            counterexample = diagnosis.counterexample
            failure = describe_counterexample(subject, counterexample, clause_id, diagnosis.remark)
            self.record_failure(attrs.evolve(failure, cause=cause))
            if counterexample.is_hang and clause_id not in self._xfail:
                halt_checks(subject, "a call hung", clause_id)

    def take_store_result(self) -> CheckResult:
        """With what is known of the store as a whole, so that any one result makes a verdict."""
        subject, state = self._subject, self._subject.state
        self.result.failures += state.unreported_failures
        state.unreported_failures = []
        for clause in subject.contract.clauses.values():
            if reason := subject.get_unverified_reason(clause.needs):
                self.mark_unverified(clause.id, reason)
        self.result.notes[:0] = subject.capabilities.notes
        if state.cleanup_error:
            self.add_note(f"Cleaning up a store failed: {state.cleanup_error}")
        return self.take_result(subject.contract.kind, [subject])


def halt_checks(subject: StoreUnderTest, cause: str, clause_id: str) -> None:
    reason = f"{cause}, so the remaining checks were not run"
    subject.state.halted = UnverifiedReason(reason, f"fix {clause_id}")
