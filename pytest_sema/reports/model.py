"""The typed results that every report file renders, and the text that the formats share."""

import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import metadata

import attrs

from pytest_sema.artifacts import ReplayCommands
from pytest_sema.conformance.checks.costs import GROWTH_FACTOR, MethodCost
from pytest_sema.conformance.checks.store_coverage import FileCoverage
from pytest_sema.conformance.config.settings import Settings
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.results.clause_verdict import ClauseVerdict, Status
from pytest_sema.conformance.results.table import describe_unexpected_pass, describe_unmet
from pytest_sema.conformance.results.verdict import Verdict

# No status is distinguished by color alone.
STATUS_SYMBOLS: dict[Status, str] = {
    "held": "✓",
    "violated": "✗",
    "known deviation": "△",
    "not verified": "○",
}


@attrs.frozen
class ReportedFailure:
    store: str
    failure: Failure
    status: Status
    replay_command: str | None


@attrs.frozen
class RunReport:
    """`errors` prevented checks from running. `references` are the verdicts on the kit's code."""

    settings: Settings
    verdicts: Sequence[Verdict]
    unexpected_passes: Sequence[str] = ()
    errors: Sequence[str] = ()
    replay_commands: ReplayCommands = attrs.Factory(dict)
    references: Sequence[Verdict] = ()
    coverage: Sequence[FileCoverage] = ()
    costs: Mapping[str, Sequence[MethodCost]] = attrs.Factory(dict)

    @property
    def result(self) -> str:
        if self.unexpected_passes or any(v.failures or v.unmet for v in self.verdicts):
            return "failed"
        return "incomplete" if self.errors else "passed"

    @property
    def problems(self) -> list[str]:
        unmet = [
            f"{verdict.store}: {describe_unmet(name, reason)}"
            for verdict in self.verdicts
            for name, reason in verdict.unmet.items()
        ]
        return [*self.errors, *unmet, *map(describe_unexpected_pass, self.unexpected_passes)]

    @property
    def headline(self) -> str:
        if violation_count := count_statuses(*self.verdicts)["violated"]:
            return f"Failed: {format_count(violation_count, 'violation')}"
        if self.result == "passed":
            return "Passed: no violation found"
        return "Failed" if self.result == "failed" else "Incomplete: the checks did not all run"

    @property
    def summary(self) -> str:
        counts = [f"{n:,} {status}" for status, n in count_statuses(*self.verdicts).items() if n]
        calls = format_count(sum(verdict.total.call_count for verdict in self.verdicts), "call")
        return (
            f"Clauses: {', '.join(counts) or 'none'}. {calls} checked, with profile "
            f"{self.settings.profile.name} and seed {self.settings.seed}."
        )

    @property
    def failures(self) -> list[ReportedFailure]:
        """Of all stores. Violations precede known deviations."""
        failures = [*self.list_failures(verdict) for verdict in self.verdicts]
        return sorted(failures, key=lambda failure: failure.status != "violated")

    def list_failures(self, verdict: Verdict) -> list[ReportedFailure]:
        store, clauses, commands = verdict.store, verdict.clauses, self.replay_commands
        return [
            ReportedFailure(
                store, f, clauses[f.clause].status, commands.get((store, f.clause, f.cause))
            )
            for f in verdict.total.failures
        ]


def count_statuses(*verdicts: Verdict) -> dict[Status, int]:
    counts = Counter(clause.status for verdict in verdicts for clause in verdict.clauses.values())
    return {status: counts[status] for status in STATUS_SYMBOLS}


def group_unverified_clauses(verdict: Verdict) -> dict[str, list[str]]:
    """Return clause ids, keyed by the reason and its fix."""
    groups: dict[str, list[str]] = {}
    for clause_id, clause in verdict.clauses.items():
        if reason := clause.unverified_reason:
            groups.setdefault(f"{reason.reason}; fix: {reason.fix}", []).append(clause_id)
    return groups


def tabulate_costs(costs: Sequence[MethodCost]) -> list[tuple[str, str, str, str]]:
    """The headings, and then a row for each method."""
    row_count = costs[0].row_count
    growth_heading = f"other scopes at {row_count:,} -> {GROWTH_FACTOR * row_count:,} rows"
    return [("method", "I/O calls", "ms per call", growth_heading)] + [
        (
            cost.method,
            "-".join(map(str, dict.fromkeys(cost.io_calls or ["n/a"]))),
            f"{cost.seconds * 1000:.3f}",
            f"{cost.growth:.1f}x",
        )
        for cost in costs
    ]


def format_costs(costs: Sequence[MethodCost]) -> list[str]:
    width = max(len("method"), *(len(cost.method) for cost in costs))
    return [
        f"{method:<{width}}  {io_calls:>9}  {time:>11}  {growth}"
        for method, io_calls, time, growth in tabulate_costs(costs)
    ]


def format_cases(clause: ClauseVerdict) -> str:
    return f"{clause.completed_count:,} of {clause.planned_count:,}" if clause.planned_count else ""


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def get_versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("pytest-sema", "pytest", "hypothesis")}
    return packages | {"python": platform.python_version()}


def format_versions() -> str:
    return ", ".join(f"{name} {version}" for name, version in get_versions().items())
