"""The reference's stores beside those of the previous release, from its own environment."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from pytest_sema import check_store
from tests.support.paths import RELEASED_COMMIT, ROOT


@pytest.fixture(scope="module")
def released_venv(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASED_COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report(f"the git history lacks commit {RELEASED_COMMIT}")
    source, directory = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("venv")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=source, check=True)
    venv.create(directory, symlinks=True)
    # The release comes first, and then this environment for its dependencies.
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
    (site_packages / "released.pth").write_text(f"{source}\n{sysconfig.get_path('purelib')}\n")
    program = "import pytest_sema; print(pytest_sema.__file__)"
    location = subprocess.check_output([directory / "bin/python", "-I", "-c", program], text=True)
    assert Path(location.strip()).is_relative_to(source)
    return directory


@pytest.mark.parametrize(
    "name",
    [
        "FileWorkflowJournalStore",
        "FileWorkflowRunStore",
        "SqliteWorkflowJournalStore",
        "SqliteWorkflowRunStore",
    ],
)
def test_store_reads_what_the_previous_release_wrote(released_venv, name):
    target = f"pytest_sema.reference:{name}"
    clause_ids = [f"{kind}.interop.upgrade" for kind in ("journal", "runs")]
    peer = f"venv:{released_venv}:{target}"
    verdict = check_store(target, peer=peer, only=clause_ids, profile="quick", seed=0)
    assert verdict.clauses[f"{verdict.kind}.interop.upgrade"].status == "held", str(verdict)
    assert not [note for note in verdict.notes if "peer" in note]
