"""Reads the released data, and runs pytest in a user's project."""

import hashlib
import json
import re
import shutil
from pathlib import Path

DATA_DIRECTORY = Path(__file__).with_name("data")
SUBJECTS_DIRECTORY = Path(__file__).with_name("subjects")
_UNUSED_PLUGINS = ("asyncio", "anyio", "xdist", "pytest_cov", "hypothesispytest")
PYTEST_ARGUMENTS = (*(f"-pno:{name}" for name in _UNUSED_PLUGINS), "--sema-profile=quick")


def load_json(path):
    """A relative `path` is under `DATA_DIRECTORY`."""
    return json.loads((DATA_DIRECTORY / path).read_text(encoding="utf-8"))


def copy_program(name, destination):
    """Copy a program from the released docs. Its `.txt` suffix keeps refactoring tools off it."""
    shutil.copy(DATA_DIRECTORY / "programs" / f"{name}.py.txt", destination)


def run_pytest(project, *arguments):
    # Not in-process: pytester would unload the modules that the plugin imports lazily.
    return project.runpytest_subprocess(*PYTEST_ARGUMENTS, *arguments, timeout=300)


def run_with_report(project, *arguments):
    result = run_pytest(project, "--sema-report=report.json", *arguments)
    return result, load_json(project.path / "report.json")


def list_violated_clauses(store_report):
    return [clause["id"] for clause in store_report["clauses"] if clause["status"] == "violated"]


def install_saved_failure(project, store_label, replay_path):
    """Put a replay file where the released fuzzer saves the failures of `store_label`."""
    name = re.sub(r"[^A-Za-z0-9_]+", "-", store_label)[-60:].strip("-")
    digest = hashlib.sha256(store_label.encode()).hexdigest()[:8]
    directory = project.path / ".sema" / "fuzz" / f"{name}-{digest}" / "failures"
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(replay_path, directory)
