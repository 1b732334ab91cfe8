"""The Markdown report, for a pull request or a CI job's summary.

Text from a store is always in a code span or block, and never in a table. Escaping is not enough:
GitHub still links the URLs, issue numbers and @names in escaped text.
"""

import re
from collections.abc import Iterable, Iterator

import attrs

from pytest_sema.conformance.failures.rendering import escape_unprintable, render_race_table
from pytest_sema.conformance.results.verdict import Verdict
from pytest_sema.reports import model
from pytest_sema.reports.model import STATUS_SYMBOLS, format_count

_WIDTH = 100


def render_markdown(report: model.RunReport) -> str:
    blocks = [f"## pytest-sema. {report.headline}", report.summary]
    if report.problems:
        blocks.append(_format_block(report.problems))
    blocks += [*_render_failure(failure) for failure in report.failures]
    blocks += [*_render_verdict(report, verdict) for verdict in report.verdicts]
    if report.coverage:
        lines = [f"{code.file}: {code.describe()}" for code in report.coverage]
        blocks += ["### Store coverage", _format_block(lines)]
    return escape_unprintable("\n\n".join([*blocks, f"<sub>{model.format_versions()}</sub>\n"]))


def _make_delimiter(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _format_span(text: str) -> str:
    delimiter, line = _make_delimiter(text, 1), text.replace("\n", r"\n")
    padding = " " * (len(delimiter) > 1)
    return f"{delimiter}{padding}{line}{padding}{delimiter}"


def _format_block(lines: Iterable[str], language: str = "text") -> str:
    text = "\n".join(lines)
    delimiter = _make_delimiter(text, 3)
    return f"{delimiter}{language}\n{text}\n{delimiter}"


def _escape_markdown(text: str) -> str:
    """Only for text from a contract."""
    return re.sub(r"[\\`*_\[\]<>|~&#$]", r"\\\g<0>", " ".join(escape_unprintable(text).split()))


def _prefix_lines(prefix: str, text: str) -> list[str]:
    return [f"{prefix} {line}" for line in escape_unprintable(text).splitlines()]


def _render_failure(reported: model.ReportedFailure) -> Iterator[str]:
    failure, status = reported.failure, reported.status
    yield f"### {STATUS_SYMBOLS[status]} {_format_span(failure.clause)}: {status}"
    statement = _escape_markdown(failure.statement)
    yield f"In {_format_span(reported.store)}. {statement} ({failure.standing})"
    if failure.cause:
        yield f"Cause: {_format_span(failure.cause)}"
    yield _format_block(failure.program, "python")
    if events := [attrs.evolve(e, text=escape_unprintable(e.text)) for e in failure.race]:
        yield _format_block(render_race_table(events, _WIDTH))
    if failure.aftermath:
        yield _format_block(failure.aftermath, "python")
    expected_lines = _prefix_lines("-", f"expected: {failure.expected}")
    yield _format_block(expected_lines + _prefix_lines("+", f"got:      {failure.got}"), "diff")
    if details := [t.rstrip() for t in (failure.traceback, failure.why, failure.remark) if t]:
        yield _format_block(details)
    if reported.replay_command:
        yield _format_block([reported.replay_command], "sh")


def _render_verdict(report: model.RunReport, verdict: Verdict) -> Iterator[str]:
    yield f"### {_format_span(verdict.store)} ({_escape_markdown(verdict.kind)})"
    counts = (f"{STATUS_SYMBOLS[s]} {n} {s}" for s, n in model.count_statuses(verdict).items() if n)
    yield f"{', '.join(counts)}; {format_count(verdict.total.call_count, 'call')} checked."
    if groups := model.group_unverified_clauses(verdict):
        yield "\n".join(
            f"- {format_count(len(clause_ids), 'clause')} not verified: {_format_span(reason)}"
            for reason, clause_ids in groups.items()
        )
    yield "<details><summary>Every clause</summary>"
    header = [
        "| Clause | Standing | Verdict | Exercised | Cases completed |",
        "| --- | --- | --- | ---: | ---: |",
    ]
    rows = [
        f"| {_escape_markdown(row.clause.id)} | {row.clause.standing} "
        f"| {STATUS_SYMBOLS[row.status]} {row.status} | {row.exercised:,} "
        f"| {model.format_cases(row)} |"
        for row in verdict.clauses.values()
    ]
    yield "\n".join(header + rows)
    if costs := report.costs.get(verdict.store):
        yield _format_block(model.format_costs(costs))
    if verdict.notes:
        yield _format_block(verdict.notes)
    yield "</details>"
