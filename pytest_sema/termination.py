"""SIGTERM and SIGHUP end a session as Ctrl-C does, except during the project's own tests."""

import contextlib
from collections.abc import Generator

import pytest

from pytest_sema.conformance.concurrency.interrupts import (
    interrupt_on_termination,
    suspend_termination_handlers,
)
from pytest_sema.items import StoreChecks


class Termination:
    def __init__(self, config: pytest.Config) -> None:
        self._exit_stack = contextlib.ExitStack()
        config.add_cleanup(self._exit_stack.close)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        """Not earlier, so that a module which installs a handler on import finds the default."""
        self._exit_stack.enter_context(interrupt_on_termination(resend_signal=False))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        fixture_names = getattr(item, "fixturenames", ())
        if isinstance(item.parent, StoreChecks) or "sema_store_factory" in fixture_names:
            return (yield)
        with suspend_termination_handlers():
            return (yield)
