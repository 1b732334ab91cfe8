"""A bug in the kit stops the run with exit status 3 and the kit's traceback."""

import traceback
from collections.abc import Generator

import pytest

INTERNAL_ERROR = pytest.StashKey[bool]()
_REPORT_ATTRIBUTE = "sema_internal_error"
_SUMMARY = "pytest-sema: internal error. This is a bug in the kit, not a verdict on the store."


def is_internal_error(error: Exception) -> bool:
    """Whether an exception from a check is the kit's, and not pytest's or a user fixture's."""
    frames = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, pytest.exit.Exception | pytest.UsageError) and not any(
        frame.f_code is pytest.FixtureRequest.getfixturevalue.__code__ for frame, _ in frames
    )


def format_internal_error(error: Exception) -> str:
    """Not pytest's format, which prints each frame's arguments and so any password in them."""
    return f"{_SUMMARY}\n\n{''.join(traceback.format_exception(error))}"


class InternalErrors:
    """The flag travels in the item's report, so that an xdist controller sees it too."""

    def __init__(self) -> None:
        self._has_occurred = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item.stash.get(INTERNAL_ERROR, False):
            setattr(report, _REPORT_ATTRIBUTE, True)
            item.session.shouldfail = _SUMMARY
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_occurred |= hasattr(report, _REPORT_ATTRIBUTE)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._has_occurred:
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
