"""The terminal output: each item's outcome, and the table of verdicts."""

import textwrap
from collections.abc import Iterable
from typing import Any, Self

import attrs
import pytest

from pytest_sema.aggregation import SessionResults
from pytest_sema.artifacts import ARTIFACT_DIRECTORY
from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.checks.store_coverage import summarize_coverage
from pytest_sema.conformance.contract import RUNTIME
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.failures.rendering import escape_unprintable, render_failure
from pytest_sema.conformance.fuzzing.corpus import Corpus
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.conformance.results.table import describe_unexpected_pass, describe_unmet
from pytest_sema.conformance.results.verdict import Verdict
from pytest_sema.items import PROGRESS_PHASE, ItemResult
from pytest_sema.reports.model import format_costs
from pytest_sema.reports.progress import ProgressLine

_COLORS = {
    "held": "green",
    "violated": "red",
    "known deviation": "yellow",
    "not verified": "yellow",
}


@attrs.frozen
class _FailureRepr:
    """A report's `longrepr`. pytest's short summary prints `reprcrash.message`."""

    text: str
    message: str = ""

    @property
    def reprcrash(self) -> Self:
        return self

    def __str__(self) -> str:
        return self.text

    def toterminal(self, writer: Any) -> None:
        for line in self.text.splitlines():
            is_error = line.startswith(("expected:", "got:")) or line.endswith("<- wrong")
            writer.line(line, red=is_error)


class TerminalReport:
    def __init__(self, config: pytest.Config, results: SessionResults) -> None:
        self._config, self._results = config, results
        self._progress = ProgressLine(config)
        self._reported_requirements: set[tuple[str, str]] = set()
        # Each failure's clause id and text, keyed by node id, until that item ends.
        self._unreported_failures: dict[str, list[tuple[str, str]]] = {}

    @property
    def _width(self) -> int:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        return max(40, self._config.get_terminal_writer().fullwidth) if reporter else 100

    def add_result(
        self,
        report: pytest.TestReport,
        result: ItemResult,
        new_failures: Iterable[tuple[Failure, str]],
    ) -> None:
        """`new_failures` pairs each failure with its replay command."""
        texts = [(f.clause, render_failure(f, self._width, command)) for f, command in new_failures]
        self._unreported_failures.setdefault(report.nodeid, []).extend(texts)
        if report.when == PROGRESS_PHASE:
            self._progress.add_result(result, len(texts))
        elif not result.usage_error:
            self._set_outcome(report, self._results.verdicts[result.label], result.check_result)

    def _set_outcome(
        self, report: pytest.TestReport, verdict: Verdict, result: CheckResult
    ) -> None:
        """Rewrite `report` so that each violation is printed in full only once."""
        violated = [clause for clause in result.violated if clause not in verdict.xfail]
        need = result.skipped and result.skipped.need
        unmet = next((n for n, reason in verdict.unmet.items() if need and reason.need == need), "")

        def fail(text: str, message: str) -> None:
            report.outcome, report.longrepr = "failed", _FailureRepr(text, message)  # type: ignore[assignment]

        def skip(reason: str) -> None:
            report.outcome = "skipped"
            report.longrepr = (verdict.store, 0, escape_unprintable(reason))

        if failures := self._unreported_failures.pop(report.nodeid):
            fail("\n\n".join(text for _, text in failures), f"violates {', '.join(dict(failures))}")
        elif result.check in violated:
            fail(f"{result.check} is violated, as shown above.", "as above")
        elif reason := self._get_inconclusive_reason(result):
            fail(self._describe_inconclusive(report, reason), "the replay is inconclusive")
        elif violated:
            skip(f"stopped by {violated[0]}, which is shown once")
        elif result.violated and (result.failures or result.check in result.unverified):
            report.wasxfail = f"known deviation: {result.violated[0]}"
            skip(report.wasxfail)
        elif unmet and (verdict.store, unmet) not in self._reported_requirements:
            self._reported_requirements.add((verdict.store, unmet))
            text = escape_unprintable(describe_unmet(unmet, verdict.unmet[unmet]))
            fail(text, f"{unmet} is required but not verified")
        elif result.skipped:
            skip(f"not verified: {result.skipped.reason}")

    def _get_inconclusive_reason(self, result: CheckResult) -> str:
        """A `--sema-replay` that was skipped is inconclusive too."""
        is_replay, skipped = get_plugin_config(self._config).replay, result.skipped
        if is_replay and skipped and skipped.fix != "none needed" and not result.violated:
            return f"it could not run, since {skipped.reason} (fix: {skipped.fix})"
        return result.inconclusive

    def _describe_inconclusive(self, report: pytest.TestReport, reason: str) -> str:
        text = f"The replay is inconclusive: {reason}. That does not show that the bug is fixed."
        label, _, name = report.nodeid.rpartition("::")
        if name.startswith("saved-"):
            stem = name.removeprefix("saved-").partition("[")[0]
            path = Corpus(ARTIFACT_DIRECTORY, label).failures / f"{stem}.json"
            advice = f"If it is, confirm that with --sema-fuzz, and delete this file:\n{path}"
        else:
            advice = "To look for it again, run the checks with --sema-profile=thorough."
        return escape_unprintable(f"{textwrap.fill(text, self._width)}\n{advice}")

    def pytest_report_header(self) -> str:
        settings = get_plugin_config(self._config).settings
        return f"sema: profile {settings.profile.name}, seed {settings.seed}"

    def pytest_runtest_logstart(self) -> None:
        self._progress.start_timer()

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        result = ItemResult.from_report(report)
        is_hidden = result and (result.usage_error or report.when == PROGRESS_PHASE)
        return ("", "", "") if is_hidden else None

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for failures in self._unreported_failures.values():  # only if fuzzing was interrupted
            for clause, text in failures:
                terminalreporter.section(clause, "_", red=True)
                _FailureRepr(text).toterminal(terminalreporter)
        for verdict in self._results.verdicts.values():
            if verdict.clauses and not get_plugin_config(self._config).replay:
                self._print_verdict(terminalreporter, verdict)
        self._print_coverage(terminalreporter)
        for clause in self._results.unexpected_passes:
            terminalreporter.line(describe_unexpected_pass(clause), red=True)
        if summary := self._progress.format_summary():
            terminalreporter.line(summary)

    def _print_verdict(self, terminal: pytest.TerminalReporter, verdict: Verdict) -> None:
        kind = "" if verdict.kind == RUNTIME else f" ({verdict.kind})"
        terminal.section(f"{escape_unprintable(verdict.store)}{kind}, seed {verdict.seed}")
        for status, line in verdict.format_table(self._width, list_held=terminal.verbosity > 0):
            terminal.line(line, **{_COLORS[status]: True} if status else {})
        if terminal.verbosity > 0 and (costs := self._results.costs.get(verdict.store)):
            for line in ["", *format_costs(costs)]:
                terminal.line(line)

    def _print_coverage(self, terminal: pytest.TerminalReporter) -> None:
        if files := summarize_coverage(self._results.arcs):
            terminal.section("store coverage")
        wrapper = textwrap.TextWrapper(
            self._width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        for code in files:
            terminal.line(wrapper.fill(escape_unprintable(f"{code.file}: {code.describe()}")))
