"""A verdict as lines of text."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from pytest_sema.conformance.config.capabilities import NO_FIX_NEEDED, UnverifiedReason
from pytest_sema.conformance.failures.rendering import escape_unprintable
from pytest_sema.conformance.results.clause_verdict import (
    NOT_REACHED,
    NOT_RUN,
    ClauseVerdict,
    Status,
)

# The width of a row's columns other than the clause id.
_OTHER_COLUMNS_WIDTH = 35

type TableLine = tuple[Status | None, str]


def format_clause_table(
    clauses: Sequence[ClauseVerdict],
    notes: Sequence[str],
    call_count: int,
    unmet: Mapping[str, UnverifiedReason],
    width: int,
    *,
    list_held: bool,
) -> list[TableLine]:
    """Each line comes with the status that it is about. What needs attention comes last.

    Without `list_held`, unverified clauses that share a reason are also reduced to a count.
    """
    id_width = max((len(verdict.clause.id) for verdict in clauses), default=0)

    def format_row(verdict: ClauseVerdict) -> TableLine:
        clause, status = verdict.clause, verdict.status
        count = f"  {verdict.exercised:>7,}x" if status == "held" else ""
        if width < id_width + _OTHER_COLUMNS_WIDTH:
            return status, f"{status} {clause.id} {count.strip()}".rstrip()
        return status, f"{status:<15} {clause.id:<{id_width}}  {clause.standing:<7}{count}".rstrip()

    def wrap_text(text: str, indent: str = "", status: Status | None = None) -> list[TableLine]:
        wrapper = textwrap.TextWrapper(width, indent, indent, break_on_hyphens=False)
        return [(status, line) for line in wrapper.wrap(escape_unprintable(text))]

    lines = [format_row(verdict) for verdict in clauses if verdict.status == "held" and list_held]
    reasons = [verdict.unverified_reason for verdict in clauses if verdict.unverified_reason]
    if not list_held and (count := sum(reason.fix == NO_FIX_NEEDED for reason in reasons)):
        lines.append(("not verified", f"{'not verified':<15} {count} not applicable (see -v)"))
        reasons = [reason for reason in reasons if reason.fix != NO_FIX_NEEDED]
    for reason in dict.fromkeys(reasons):
        group = [verdict for verdict in clauses if verdict.unverified_reason == reason]
        if reason in (NOT_RUN, NOT_REACHED):
            lines.append(("not verified", f"{'not verified':<15} {len(group)} not run"))
        elif len(group) > 1 and not list_held:
            lines.append(("not verified", f"{'not verified':<15} {len(group)} clauses (see -v)"))
        else:
            lines += map(format_row, group)
        lines += wrap_text(f"reason: {reason.reason}; fix: {reason.fix}", "  ")
    lines += [format_row(v) for v in clauses if v.status in ("known deviation", "violated")]
    lines += [*wrap_text(note) for note in notes]
    counts = Counter(dict.fromkeys(("held", "violated", "not verified"), 0))
    counts.update(verdict.status for verdict in clauses)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    lines += wrap_text(f"{summary}; {call_count:,} calls checked")
    return lines + [
        *wrap_text(describe_unmet(name, reason), status="violated")
        for name, reason in unmet.items()
    ]


def describe_unmet(name: str, reason: UnverifiedReason) -> str:
    return (
        f"{name} is required but not verified: {reason.reason}. Fix: {reason.fix}, or leave "
        f"{name} out of --sema-require (which takes `none`)."
    )


def describe_unexpected_pass(clause_id: str) -> str:
    return f"{clause_id} no longer occurs as a deviation: take it out of --sema-xfail."
