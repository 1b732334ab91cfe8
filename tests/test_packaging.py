import os
import shutil
import subprocess
import sys
import zipfile

import pytest


def run_command(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(request, tmp_path_factory):
    """The working tree as a git repository of its own."""
    directory = tmp_path_factory.mktemp("packaging") / "checkout"
    ignore = shutil.ignore_patterns(".venv*", ".git", "__pycache__", ".*_cache", "node_modules")
    shutil.copytree(request.config.rootpath, directory, symlinks=True, ignore=ignore)
    run_command("git", "init", "-q", cwd=directory)
    run_command("git", "add", "-A", cwd=directory)
    run_command(
        "git", "-c", "user.name=a", "-c", "user.email=a@a.invalid", "commit", "-qm.", cwd=directory
    )
    return directory


def test_the_wheel_and_a_git_url_each_install_and_do_the_main_job(checkout, tmp_path):
    # The wheel is built from the sdist, so both are tried.
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=checkout)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"pytest_sema"}
    assert "pytest_sema/py.typed" in names

    run_command(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(checkout / "docs/examples/sqlite_journal.py", project)
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/pytest"
    installs = {wheel: "--sema-require=all", f"git+{checkout.as_uri()}": "-msema_examples"}
    for source, selection in installs.items():
        run_command(pip, "uninstall", "-qy", "pytest-sema", cwd=tmp_path)
        run_command(pip, "install", "-q", source, cwd=tmp_path)
        store = "--sema-store=sqlite_journal:SqliteJournal"
        output = run_command(command, store, "--sema-profile=quick", selection, cwd=project)
        assert " held, 0 violated" in output

    python = tmp_path / "venv/bin/python"
    run_command(python, "-m", "pytest_sema", "init", "runs", "--typescript", cwd=project)
    assert {"runs.ts", "sema.d.ts"} <= {path.name for path in project.iterdir()}
