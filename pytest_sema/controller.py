"""The main process's hooks: distributing items, and merging, saving and reporting results."""

import itertools
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling  # type: ignore[import-untyped]

from pytest_sema.aggregation import SessionResults
from pytest_sema.artifacts import ARTIFACTS_KEY, ArtifactWriter, pack_artifacts
from pytest_sema.config import SEED_KEY, get_plugin_config
from pytest_sema.conformance.failures.rendering import escape_unprintable
from pytest_sema.debugging import StoreDebugger
from pytest_sema.items import ItemResult
from pytest_sema.reports.files import ReportFiles
from pytest_sema.reports.plan_progress import PlanProgress
from pytest_sema.reports.terminal import TerminalReport
from pytest_sema.running import WORK_UNITS_KEY, make_unit_finder
from pytest_sema.sources import get_configured_sources

# A worker starts an item only when it has received the next one.
_MIN_QUEUE_LENGTH = 2


class WorkUnitScheduling(LoadScheduling):  # type: ignore[misc]
    """`--dist=load`, except that the store checks go first, and the largest units first of all.

    Its chunks of consecutive items would give several long checks to one worker.
    """

    def __init__(self, config: pytest.Config, log: Any) -> None:
        super().__init__(config, log)
        self._find_unit = make_unit_finder(config)
        self._is_sorted = False

    def _get_unit(self, index: int) -> object:
        assert self.collection is not None
        return self._find_unit(self.collection[index])

    def _sort_pending(self) -> None:
        units = list(map(self._get_unit, self.pending))
        by_size = Counter(filter(None, units)).most_common()
        ranks = {unit: rank for rank, (unit, _) in enumerate(by_size)}
        self.pending.sort(key=lambda index: ranks.get(self._get_unit(index), len(ranks)))
        self._is_sorted = True

    def _send_tests(self, node: Any, num: int) -> None:
        if not self._is_sorted:
            self._sort_pending()
        queue = self.node2pending[node]
        requested_length = len(queue) + num
        while self.pending and self._get_unit(self.pending[0]):
            if len(queue) >= min(requested_length, _MIN_QUEUE_LENGTH):
                return
            _, indexes = next(itertools.groupby(self.pending, self._get_unit))
            super()._send_tests(node, len(list(indexes)))
        super()._send_tests(node, max(0, requested_length - len(queue)))


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._results = SessionResults(config)
        self._artifacts = ArtifactWriter(config)
        self._terminal = TerminalReport(config, self._results)
        config.pluginmanager.register(self._terminal, "sema-terminal")
        config.pluginmanager.register(PlanProgress(config), "sema-progress")
        if config.getoption("usepdb", False):
            config.pluginmanager.register(StoreDebugger(), "sema-debugger")
        files = ReportFiles(config, self._results, self._artifacts.replay_commands)
        config.pluginmanager.register(files, "sema-report-files")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        get_configured_sources(self._config)  # raises a usage error once, before workers start

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[SEED_KEY] = str(get_plugin_config(self._config).settings.seed)
        node.workerinput[ARTIFACTS_KEY] = pack_artifacts(self._config)
        node.workerinput[WORK_UNITS_KEY] = self._uses_work_units

    @property
    def _uses_work_units(self) -> bool:
        is_fuzzing = get_plugin_config(self._config).fuzz_seconds
        return self._config.getoption("dist") == "load" and not is_fuzzing

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_xdist_make_scheduler(self, log: Any) -> WorkUnitScheduling | None:
        return WorkUnitScheduling(self._config, log) if self._uses_work_units else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        if result := ItemResult.from_report(report):
            new_failures = self._results.add_result(result)
            self._artifacts.save_inputs(report, result)
            commands = [self._artifacts.save_failure(report, result, f) for f in new_failures]
            self._terminal.add_result(report, result, zip(new_failures, commands, strict=True))
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if messages := self._results.usage_errors.values():
                raise pytest.UsageError(
                    *(f"pytest-sema: {escape_unprintable(m)}" for m in messages)
                )

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        has_unmet_requirement = any(verdict.unmet for verdict in self._results.verdicts.values())
        if has_unmet_requirement or self._results.unexpected_passes:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
