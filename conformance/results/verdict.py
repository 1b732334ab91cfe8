"""The verdict on one store, or on the runtime: what became of each clause, over all the checks."""

from collections.abc import Collection, Mapping

import attrs

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.failures.rendering import render_failure
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.conformance.results.clause_verdict import (
    NOT_REACHED,
    NOT_RUN,
    ClauseVerdict,
    Status,
)
from pytest_sema.conformance.results.table import (
    TableLine,
    describe_unexpected_pass,
    format_clause_table,
)

_DEFAULT_REQUIREMENTS = ("ttl",)


@attrs.define
class Verdict:
    """`requirements` maps each `--sema-require` name to its need; `require=None` is the default.

    Unless it `lists_all_clauses`, it has only those whose examples ran: most parts of the runtime
    do not concern a given store.
    """

    store: str
    kind: str
    clause_table: Mapping[str, Clause] = attrs.field(repr=False)
    requirements: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    require: Collection[str] | None = None
    xfail: Collection[str] = ()
    seed: int = 0
    lists_all_clauses: bool = attrs.field(default=True, repr=False)
    total: CheckResult = attrs.field(factory=CheckResult, repr=False)

    def add_result(self, result: CheckResult) -> list[Failure]:
        """Returns the failures that are new. Several workers may each find the same one."""
        known = {(failure.clause, failure.cause) for failure in self.total.failures}
        new_failures = [f for f in result.failures if (f.clause, f.cause) not in known]
        self.total.merge(attrs.evolve(result, failures=new_failures))
        return new_failures

    @property
    def failures(self) -> list[Failure]:
        return [failure for failure in self.total.failures if failure.clause not in self.xfail]

    @property
    def clauses(self) -> dict[str, ClauseVerdict]:
        clause_ids = self.clause_table if self.lists_all_clauses else self.total.example_clauses
        return {clause_id: self._decide_clause(clause_id) for clause_id in clause_ids}

    def _decide_clause(self, clause_id: str) -> ClauseVerdict:
        total, clause = self.total, self.clause_table[clause_id]
        count, reason = total.exercised[clause_id], total.unverified.get(clause_id)
        planned, completed = total.planned[clause_id], total.completed[clause_id]
        if any(failure.clause == clause_id for failure in total.failures):
            status: Status = "known deviation" if clause_id in self.xfail else "violated"
            return ClauseVerdict(clause, status, count, None, planned, completed)
        if not reason and (undecided_count := total.undecided[clause_id]):
            reason = UnverifiedReason(
                f"{undecided_count:,} of its cases stayed undecided",
                "fix any other violation, and run again on an idle machine",
            )
        if not reason and completed < planned:
            reason = UnverifiedReason(
                "a check stopped before all its cases had run", NOT_REACHED.fix
            )
        if not (reason or count):
            reason = NOT_REACHED if self.failures else NOT_RUN
        return ClauseVerdict(
            clause, "not verified" if reason else "held", count, reason, planned, completed
        )

    @property
    def notes(self) -> list[str]:
        count = self.total.undecided_execution_count
        undecided_note = f"Undecided executions, which count for no clause: {count:,}."
        return [*self.total.notes, undecided_note] if count else self.total.notes

    @property
    def unmet(self) -> dict[str, UnverifiedReason]:
        """The requirements that were not verified."""
        unmet, clauses = {}, self.clauses.values()
        for name in _DEFAULT_REQUIREMENTS if self.require is None else self.require:
            if (need := self.requirements.get(name)) is None:
                continue
            concerned = [verdict for verdict in clauses if need in verdict.clause.needs]
            reasons = [v.unverified_reason for v in concerned if v.unverified_reason]
            if own_reasons := [reason for reason in reasons if reason.need == need]:
                unmet[name] = own_reasons[0]
            elif self.require is not None and reasons and len(reasons) == len(concerned):
                unmet[name] = reasons[0]
        return unmet

    @property
    def unexpected_passes(self) -> list[str]:
        """Known deviations whose own example ran, and which did not occur."""
        ran = (clause_id for clause_id in self.xfail if clause_id in self.total.example_clauses)
        return [clause_id for clause_id in ran if self._decide_clause(clause_id).status == "held"]

    @property
    def passed(self) -> bool:
        return not (self.failures or self.unmet or self.unexpected_passes)

    def __bool__(self) -> bool:
        return self.passed

    def format_table(self, width: int = 100, *, list_held: bool = True) -> list[TableLine]:
        clauses = list(self.clauses.values())
        return format_clause_table(
            clauses, self.notes, self.total.call_count, self.unmet, width, list_held=list_held
        )

    def __str__(self) -> str:
        failures = [render_failure(failure) + "\n" for failure in self.failures]
        title = f"{self.store} ({self.kind}), seed {self.seed}"
        table = [line for _, line in self.format_table()]
        unexpected_passes = map(describe_unexpected_pass, self.unexpected_passes)
        return "\n".join([*failures, title, *table, *unexpected_passes])
