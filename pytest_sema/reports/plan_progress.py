"""Progress through the planned checks: a status line on a TTY, and periodic lines elsewhere."""

import contextlib
import os
import statistics
import threading
import time
from collections.abc import Generator, Iterator, Mapping

import attrs
import pytest

from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.concurrency.watchdog import is_debugger_active
from pytest_sema.items import ItemResult
from pytest_sema.measurements import ESTIMATE_LISTENER
from pytest_sema.reports.progress import format_duration

_REFRESH_INTERVAL_S = 1
_PRINT_INTERVAL_S = 60
_LONG_RUN_S = 600
# The observed ratio has half the weight once this fraction of the plan has run.
_SMOOTHING_FRACTION = 0.15
_MAX_RUNNING_FRACTION = 0.9
# Scroll if needed, save the cursor, write on the next line, and restore the cursor.
_STATUS_TEMPLATE = "\x1bD\x1bM\x1b7\x1bE{}\x1b[K\x1b8"
_ERASE_STATUS = "\x1b7\x1bE\x1b[K\x1b8"


@attrs.define
class PlanTracker:
    """Times are in seconds, by node id. An estimate of 0 is unknown, and counts as the mean."""

    worker_count: int = 1
    estimates: dict[str, float] = attrs.Factory(dict)
    start_times: dict[str, float] = attrs.Factory(dict)
    durations: dict[str, float] = attrs.Factory(dict)

    def add_estimates(self, estimates: Mapping[str, float]) -> None:
        for node_id, seconds in estimates.items():
            self.estimates[node_id] = self.estimates.get(node_id) or seconds

    def finish_check(self, node_id: str, now: float) -> None:
        if node_id in self.start_times:
            self.durations[node_id] = now - self.start_times.pop(node_id)

    @property
    def is_running(self) -> bool:
        return not self.estimates.keys().isdisjoint(self.start_times)

    def estimate_progress(self, now: float) -> tuple[float, float]:
        """Return the completed fraction of the plan, and the remaining seconds."""
        mean = statistics.fmean([*filter(None, self.estimates.values())] or [1])
        estimates = {node_id: seconds or mean for node_id, seconds in self.estimates.items()}
        if not (total := sum(estimates.values())):
            return 0, 0
        finished = self.durations.keys() & estimates.keys()
        completed = sum(estimates[node_id] for node_id in finished)
        elapsed = sum(self.durations[node_id] for node_id in finished)
        smoothing = _SMOOTHING_FRACTION * total
        ratio = (elapsed + smoothing) / (completed + smoothing)
        for node_id in self.start_times.keys() & estimates.keys():
            seconds = now - self.start_times[node_id]
            completed += min(seconds / ratio, _MAX_RUNNING_FRACTION * estimates[node_id])
            elapsed += seconds
        ratio = (elapsed + smoothing) / (completed + smoothing)
        return completed / total, ratio * (total - completed) / self.worker_count

    def format_status(self, now: float) -> str:
        fraction, remaining = self.estimate_progress(now)
        finished_count = len(self.durations.keys() & self.estimates.keys())
        return (
            f"sema: {fraction:.0%} of the plan, {finished_count} of {len(self.estimates)} checks, "
            f"about {format_duration(remaining)} left"
        )


class PlanProgress:
    """A timer thread exists only while a check runs, so a user's own tests never see it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._tracker = PlanTracker(len(config.getoption("tx", None) or ()) or 1)
        self._lock = threading.RLock()
        self._timer: tuple[threading.Thread, threading.Event] | None = None
        self._descriptor: int | None = None
        self._is_interactive = self._is_status_visible = self._has_warned = False
        self._print_time = 0.0
        config.stash[ESTIMATE_LISTENER] = self._add_estimates

    def _open_terminal(self) -> None:
        config = self._config
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            self._descriptor = os.dup(1)  # pytest redirects descriptor 1 while a check runs
            # Uncaptured output and live logs would be written over the status line.
            has_live_output = config.getoption("capture", "no") in ("no", "tee-sys") or (
                config.getoption("log_cli_level", None)
                or (config.pluginmanager.has_plugin("logging") and config.getini("log_cli"))
            )
            is_capable = terminal.isatty and os.environ.get("TERM") != "dumb"
            self._is_interactive = bool(is_capable and not has_live_output)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        self._open_terminal()
        try:
            return (yield)
        finally:
            with self._hide_status():
                self._tracker.start_times.clear()
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logstart(self, nodeid: str) -> Generator[None]:
        with self._hide_status():
            self._tracker.start_times[nodeid] = time.monotonic()
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        with self._hide_status():
            if report.when in ("call", "teardown") or not report.passed:
                self._tracker.finish_check(report.nodeid, time.monotonic())
            yield
        if (result := ItemResult.from_report(report)) and result.estimates:
            self._add_estimates(result.estimates)

    def pytest_enter_pdb(self) -> None:
        with self._lock:
            self._erase_status()

    def _add_estimates(self, estimates: Mapping[str, float]) -> None:
        with self._hide_status():
            self._tracker.add_estimates(estimates)
            self._print_time = self._print_time or time.monotonic()
            seconds = sum(self._tracker.estimates.values()) / self._tracker.worker_count
            if seconds > _LONG_RUN_S and not self._has_warned:
                self._has_warned = True
                self._print_line(self._describe_long_run(seconds))

    def _describe_long_run(self, seconds: float) -> str:
        settings = get_plugin_config(self._config).settings
        smaller_profile = {"thorough": "default", "default": "quick"}.get(settings.profile.name)
        options = [f"--sema-profile={smaller_profile}"] if smaller_profile else []
        options += [f"a --sema-concurrency above {settings.concurrency}"]
        options += ["-n auto"] * (self._tracker.worker_count == 1)
        return (
            f"sema: this run will take about {seconds / 60:.0f} minutes. To shorten it, use "
            f"{', '.join(options)} or a backend with less latency, or select checks with -m."
        )

    @contextlib.contextmanager
    def _hide_status(self) -> Iterator[None]:
        """In the block, pytest may write to the terminal and the tracker may be modified."""
        try:
            with self._lock:
                self._erase_status()
                yield
                self._refresh_status()
        finally:
            self._update_timer()

    def _update_timer(self) -> None:
        if self._tracker.is_running and not self._timer:
            stopped = threading.Event()
            thread = threading.Thread(
                target=self._run_timer, args=[stopped], name="sema-progress", daemon=True
            )
            self._timer = thread, stopped
            thread.start()
        elif self._timer and not self._tracker.is_running:
            (thread, stopped), self._timer = self._timer, None
            stopped.set()
            thread.join()

    def _run_timer(self, stopped: threading.Event) -> None:
        while not stopped.wait(_REFRESH_INTERVAL_S):
            with self._lock:
                if not is_debugger_active():
                    self._refresh_status()

    def _refresh_status(self) -> None:
        now = time.monotonic()
        if not self._tracker.is_running:
            return
        if self._is_interactive:
            width = self._config.get_terminal_writer().fullwidth - 1
            self._write_text(_STATUS_TEMPLATE.format(self._tracker.format_status(now)[:width]))
            self._is_status_visible = True
        elif now - self._print_time >= _PRINT_INTERVAL_S:
            self._print_time = now
            self._print_line(self._tracker.format_status(now))

    def _erase_status(self) -> None:
        if self._is_status_visible:
            self._is_status_visible = False
            self._write_text(_ERASE_STATUS)

    def _print_line(self, text: str) -> None:
        self._write_text(f"\n{text}\n")  # pytest's own line may be unfinished

    def _write_text(self, text: str) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # pytest reports a closed pipe
                self._config.get_terminal_writer().flush()
                os.write(self._descriptor, text.encode())
