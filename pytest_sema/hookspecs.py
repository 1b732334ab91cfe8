"""Hooks that another package, or a `conftest.py` beside the ini file, can implement."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_sema.conformance.config.target import Target
    from pytest_sema.conformance.contract import Contract


@pytest.hookspec
def pytest_sema_stores(config: pytest.Config) -> Iterable[str | Target] | None:
    """More stores to check, as `[kind=]module:name` or `Target`. They count as set in the ini."""


@pytest.hookspec
def pytest_sema_contracts(config: pytest.Config) -> Iterable[Contract] | None:
    """More store kinds."""
