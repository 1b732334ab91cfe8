import asyncio
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_sema.reference.repair import (
    ExecResult,
    LocalExecutionEnv,
    assert_oracle_isolation,
    isolation_permits_auto_accept,
)
from tests.reference.runtime.doubles import async_test, raise_store_error

NOBODY = 65534


class UnprivilegedEnv:
    """Permission bits do not bind root, so a test run as root probes as nobody."""

    async def exec(self, command):
        user = NOBODY if os.geteuid() == 0 else None
        process = subprocess.run(["bash", "-c", command], capture_output=True, text=True, user=user)
        return ExecResult(process.returncode, process.stdout, process.stderr)


@pytest.fixture
def read_only_root():
    # Not tmp_path, which only its owner may enter.
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        (root / "oracle" / "deep").mkdir(parents=True)
        (root / "oracle" / "deep" / ".cases").write_text("secret")
        (root / "oracle" / "loop").symlink_to(".")
        for name in ("oracle/deep/.cases", "oracle/deep", "oracle", "."):
            (root / name).chmod(0o555)
        yield root


def check_isolation(worker, *paths, grader=None):
    grader = grader or LocalExecutionEnv()
    return asyncio.run(assert_oracle_isolation(grader, worker, map(str, paths)))


@pytest.mark.parametrize("attested", [False, True])
def test_only_a_protected_and_attested_grader_permits_auto_accept(read_only_root, attested):
    grader = SimpleNamespace(out_of_process=attested)
    verdict = check_isolation(
        UnprivilegedEnv(), read_only_root / "oracle", read_only_root / "absent/too", grader=grader
    )
    assert verdict.ok
    assert isolation_permits_auto_accept(verdict) is attested
    assert not isolation_permits_auto_accept(check_isolation(grader, grader=grader))


@pytest.mark.parametrize("writable_path", ["oracle/deep/.cases", "oracle/deep", "oracle", "."])
def test_one_writable_path_is_detected_and_nothing_is_changed(read_only_root, writable_path):
    (read_only_root / writable_path).chmod(0o777)
    before = set(read_only_root.rglob("*"))
    verdict = check_isolation(UnprivilegedEnv(), read_only_root / "oracle")
    assert not verdict.ok
    assert "can write" in verdict.reason
    assert set(read_only_root.rglob("*")) == before
    assert (read_only_root / "oracle/deep/.cases").read_text() == "secret"


def test_a_path_is_never_run_as_a_command(tmp_path):
    verdict = check_isolation(LocalExecutionEnv(tmp_path), "'; touch a; '$(touch b)`touch c`\n-x")
    assert "can write" in verdict.reason
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("probe_result", [ExecResult(1, "denied"), ExecResult(0, "")])
def test_a_probe_without_a_clear_answer_fails_closed(probe_result):
    async def exec(command):
        return probe_result

    assert "gave no answer" in check_isolation(SimpleNamespace(exec=exec), "/oracle").reason


def test_a_probe_that_cannot_run_fails_closed():
    assert (
        "could not run"
        in check_isolation(SimpleNamespace(exec=raise_store_error), "/oracle").reason
    )


@async_test
async def test_a_cancelled_command_is_killed(tmp_path):
    pid_file = tmp_path / "pid"
    command = "echo $$ >new; mv new pid; exec sleep 30"
    running = asyncio.create_task(LocalExecutionEnv(tmp_path).exec(command))
    while not pid_file.exists():
        await asyncio.sleep(0.005)
    running.cancel()
    await asyncio.wait([running])
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


def test_a_directory_that_cannot_be_listed_is_not_trusted(read_only_root):
    (read_only_root / "oracle/deep/.cases").chmod(0o666)
    (read_only_root / "oracle/deep").chmod(0o111)
    assert "not list" in check_isolation(UnprivilegedEnv(), read_only_root / "oracle").reason


@pytest.mark.parametrize("destination", ["../oracle", "../oracle/deep/", "../oracle/deep/.cases"])
@pytest.mark.parametrize("writable_path", [None, "oracle/deep/.cases", "oracle/deep"])
def test_symlinks_are_followed_to_any_depth(read_only_root, destination, writable_path):
    read_only_root.chmod(0o755)
    (links := read_only_root / "links").mkdir()
    (links / "first").symlink_to(destination)
    (links / "cycle").symlink_to("cycle")
    for directory in (links, read_only_root):
        directory.chmod(0o555)
    if writable_path:
        (read_only_root / writable_path).chmod(0o777)
    verdict = check_isolation(UnprivilegedEnv(), links)
    assert verdict.ok is (writable_path is None), verdict.reason
