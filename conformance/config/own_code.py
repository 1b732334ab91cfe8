"""Distinguishing the store's own source files from libraries and from the kit."""

import os
import re
import sysconfig
from collections.abc import Iterable

from pytest_sema.conformance.history import ENGINE_DIRECTORY

STDLIB_DIRECTORY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED_PACKAGE = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
_TEST_TOOLS = frozenset({"time_machine", "coverage", "_pytest", "pluggy", "hypothesis"})


def get_installed_package(filename: str) -> str | None:
    match = _INSTALLED_PACKAGE.search(filename)
    return match[1] if match else None


class OwnCode(dict[str, bool]):
    """Caches whether a file is the store's. Installed `packages` count, or all if it is `None`."""

    def __init__(self, packages: Iterable[str] | None) -> None:
        self.packages = None if packages is None else frozenset(packages)

    def __missing__(self, filename: str) -> bool:
        package = get_installed_package(filename)
        if filename.startswith((ENGINE_DIRECTORY, "<")) or package in _TEST_TOOLS:
            is_own = False
        elif package is None:
            is_own = not filename.startswith(STDLIB_DIRECTORY)
        else:
            is_own = self.packages is None or package in self.packages
        self[filename] = is_own
        return is_own
