"""`--sema-report`: validating each path before the run, and writing each file after it."""

import contextlib
from pathlib import Path

import pytest

from pytest_sema.aggregation import SessionResults
from pytest_sema.artifacts import ReplayCommands
from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.checks.store_coverage import summarize_coverage
from pytest_sema.conformance.failures.rendering import escape_unprintable
from pytest_sema.items import ItemResult
from pytest_sema.options import get_base_directory, read_ini, strip_quotes
from pytest_sema.reports.document import render_json
from pytest_sema.reports.markdown import render_markdown
from pytest_sema.reports.model import RunReport
from pytest_sema.reports.page import render_page
from pytest_sema.reports.parity import check_references

_RENDERERS = {".json": render_json, ".md": render_markdown, ".html": render_page}


class ReportFiles:
    def __init__(
        self, config: pytest.Config, results: SessionResults, replay_commands: ReplayCommands
    ) -> None:
        self._config, self._results, self._replay_commands = config, results, replay_commands
        self._paths = _resolve_paths(config)
        self._errored_node_ids: list[str] = []
        self._summary_lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and "sema" in report.keywords and ItemResult.from_report(report) is None:
            self._errored_node_ids.append(report.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._paths or self._config.getoption("collectonly"):
            return
        report = self._make_report(session)
        for path in self._paths:
            try:
                path.write_text(_RENDERERS[path.suffix.lower()](report), encoding="utf-8")
                self._summary_lines.append(f"sema report: {path}")
            except OSError as error:
                self._summary_lines.append(_describe_write_error(str(path), error))
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._summary_lines:
            terminalreporter.line(escape_unprintable(line))

    def _make_report(self, session: pytest.Session) -> RunReport:
        results, settings = self._results, get_plugin_config(self._config).settings
        verdicts = [verdict for verdict in results.verdicts.values() if verdict.clauses]
        is_complete = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        errors = list(results.usage_errors.values())
        if node_ids := self._errored_node_ids:
            errors.append(f"{node_ids[0]} ended in an error, which pytest's output shows.")
        if session.shouldfail or not is_complete:
            errors.append("The run stopped early.")
        if not verdicts:
            errors.append("No store was checked.")
        references = []
        # Only the HTML report shows the references, and checking them would delay a Ctrl-C.
        if is_complete and any(path.suffix.lower() == ".html" for path in self._paths):
            with contextlib.suppress(KeyboardInterrupt):
                references = list(check_references(verdicts, settings.seed))
        return RunReport(
            settings,
            verdicts,
            results.unexpected_passes,
            errors,
            self._replay_commands,
            references,
            summarize_coverage(results.arcs),
            results.costs,
        )


def _resolve_paths(config: pytest.Config) -> list[Path]:
    names = config.getoption("sema_report") or list(map(strip_quotes, read_ini(config, "report")))
    for name in names:
        if Path(name).suffix.lower() not in _RENDERERS:
            raise pytest.UsageError(
                f"pytest-sema: the report {name!r} has no known format: end its name in "
                f"{', '.join(_RENDERERS)}."
            )
    directory = get_base_directory(config, "report")
    return list(dict.fromkeys(_resolve_writable_path(directory, name) for name in names))


def _resolve_writable_path(directory: Path, name: str) -> Path:
    """Open the file without changing it, since permission bits do not predict every error."""
    try:
        path = directory / Path(name).expanduser()
        existed = path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except (OSError, RuntimeError, ValueError) as error:
        raise pytest.UsageError(_describe_write_error(name, error)) from None
    return path


def _describe_write_error(name: str, error: Exception) -> str:
    return f"pytest-sema: the report {name!r} cannot be written: {error}"
