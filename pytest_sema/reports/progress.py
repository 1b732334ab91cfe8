"""The progress line of `--sema-fuzz`."""

import contextlib
import time

import pytest

from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.fuzzing.feedback import BRANCH_PREFIX
from pytest_sema.items import ItemResult

_PRINT_INTERVAL_S = 30


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}".removeprefix("0:")


class ProgressLine:
    """Overwritten on a TTY, and otherwise printed at intervals."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._start_time = self._print_time = self._elapsed_seconds = 0.0
        self._call_count = self._failure_count = 0
        self._features: set[tuple[str, str]] = set()

    def start_timer(self) -> None:
        self._start_time = self._start_time or time.monotonic()

    def add_result(self, result: ItemResult, failure_count: int) -> None:
        self._call_count += result.check_result.call_count
        self._failure_count += failure_count
        self._features.update((result.label, feature) for feature in result.features)
        now = time.monotonic()
        self._elapsed_seconds = max(now - self._start_time, 0.001)
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if terminal is None:
            return
        remaining_seconds = get_plugin_config(self._config).fuzz_seconds - self._elapsed_seconds
        line = f"fuzzing: {format_duration(remaining_seconds)} left, {self._format_statistics()}"
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            if terminal.isatty:
                width = self._config.get_terminal_writer().fullwidth - 1
                terminal.write(f"\r{line[:width]:<{width}}", flush=True)
            elif failure_count or now - self._print_time > _PRINT_INTERVAL_S:
                terminal.write_line(line)
                terminal.flush()
                self._print_time = now

    def _format_statistics(self) -> str:
        branch_count = sum(feature.startswith(BRANCH_PREFIX) for _, feature in self._features)
        return (
            f"{self._call_count / self._elapsed_seconds:,.0f} calls/s, {branch_count:,} branches, "
            f"{len(self._features) - branch_count:,} states, {self._failure_count} found"
        )

    def format_summary(self) -> str | None:
        if not self._elapsed_seconds:
            return None
        duration = format_duration(self._elapsed_seconds)
        return f"fuzzed for {duration}: {self._call_count:,} calls, {self._format_statistics()}"
