import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT

# Loading these would double the time that each run takes to start.
_OPTIONAL_PLUGINS = ("asyncio", "anyio", "xdist", "pytest_cov", "hypothesispytest")

# PYTHONPATH must exclude the project directory, and include a checkout that is not installed.
_CHECKOUT = str(ROOT)
_PYTHONPATH = (
    [f"PYTHONPATH={_CHECKOUT}"]
    if _CHECKOUT in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    else ["-u", "PYTHONPATH"]
)


@pytest.fixture
def project(pytester, monkeypatch):
    """A user's project directory that contains `stores.py`."""
    shutil.copy(ROOT / "tests/plugin/stores.py", pytester.path)
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    return pytester


@pytest.fixture
def run(project, monkeypatch):
    """Runs the `pytest` command in `project`, with no PYTHONPATH and under the quick profile."""

    def run_pytest(*args, plugins=(), profile="quick"):
        disabled_plugins = [f"-pno:{name}" for name in _OPTIONAL_PLUGINS if name not in plugins]
        profile_options = [f"--sema-profile={profile}"] if profile else []
        command = ["env", *_PYTHONPATH, "pytest", *disabled_plugins, *profile_options, *args]
        result = project.run(*command, timeout=300)
        result.text = "\n".join([*result.outlines, *result.errlines])
        return result

    return run_pytest
