import os
import shutil

import pytest

from tests.support.paths import ROOT


def _require_dependency(is_installed, name):
    if not is_installed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


@pytest.fixture(scope="session")
def node():
    _require_dependency(shutil.which("node"), "Node")


@pytest.fixture(scope="session")
def tsx(node):
    _require_dependency((ROOT / "node_modules/tsx").is_dir(), "tsx, which `make test` fetches,")


@pytest.fixture(scope="session")
def tsc(node):
    path = ROOT / "node_modules/typescript/bin/tsc"
    _require_dependency(path.is_file(), "TypeScript, which `make test` fetches,")
    return path
