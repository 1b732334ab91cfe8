"""What one check found."""

from collections import Counter

import attrs

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.failure import Failure


@attrs.define
class CheckResult:
    """Only `ResultRecorder` fills one in."""

    kind: str = ""
    check: str = ""
    call_count: int = 0
    # The clauses whose own examples the check consists of.
    example_clauses: list[str] = attrs.Factory(list)
    exercised: Counter[str] = attrs.Factory(Counter)
    # By clause: its planned cases, those that ran and were decided, and those that were not.
    planned: Counter[str] = attrs.Factory(Counter)
    completed: Counter[str] = attrs.Factory(Counter)
    undecided: Counter[str] = attrs.Factory(Counter)
    undecided_execution_count: int = 0
    unverified: dict[str, UnverifiedReason] = attrs.Factory(dict)
    failures: list[Failure] = attrs.Factory(list)
    # The clauses that were violated again, after another check had reported them.
    recurred: list[str] = attrs.Factory(list)
    notes: list[str] = attrs.Factory(list)
    skipped: UnverifiedReason | None = None
    # Why a replay proved nothing.
    inconclusive: str = ""
    # How the backend failed, after the check had found a failure.
    outage: str = ""

    @property
    def violated(self) -> list[str]:
        return [*(failure.clause for failure in self.failures), *self.recurred]

    def merge(self, other: CheckResult) -> None:
        self.call_count += other.call_count
        self.example_clauses = list(dict.fromkeys(self.example_clauses + other.example_clauses))
        self.exercised += other.exercised
        self.planned += other.planned
        self.completed += other.completed
        self.undecided += other.undecided
        self.undecided_execution_count += other.undecided_execution_count
        self.unverified |= other.unverified
        self.failures += other.failures
        self.recurred = list(dict.fromkeys(self.recurred + other.recurred))
        self.notes = list(dict.fromkeys(self.notes + other.notes))
        self.outage = self.outage or other.outage
