import os
import signal
import subprocess
import time

import pytest

from pytest_sema.conformance.fuzzing.corpus import Corpus
from pytest_sema.options import read_ini
from pytest_sema.reference import SqliteWorkflowRunStore, create_workflow_run

JOURNAL = "--sema-store=stores:Journal"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--sema-store=stores"], "write it as module:name"),
        (["--sema-store=storse:Journal"], "there is no module 'storse'"),
        (["--sema-store=nowhere/stores.py:Journal"], "there is no Python file"),
        (["--sema-store=stores:Jornal"], "Did you mean Journal?"),
        (["--sema-store=stores:NOT_CALLABLE"], "is not callable"),
        (["--sema-store=failing:Store"], "importing failing raised ModuleNotFoundError"),
        (["--sema-store=diary=stores:Journal"], "unknown kind 'diary'"),
        (["--sema-store=stores:Empty"], "journal: lacks load, append"),
        (["--sema-store=runs=stores:Journal"], "as a runs store it lacks get"),
        (["--sema-store=stores:Both"], "fit the kinds journal and runs"),
        (["--sema-store=stores:CamelCase"], "it has resumeClaim but no resume_claim"),
        (["--sema-store=stores:WrongSignature"], "make it resume_claim(self, *, source_run_id"),
        (["--sema-store=stores:unreachable"], "needs 'dsn': pass --sema-option dsn=VALUE"),
        (["--sema-store=stores:lazily_unreachable"], "every call fails: load raised Connection"),
        (["--sema-store=stores:ignores_its_path"], "keep its data under the `path`"),
        ([JOURNAL, "--sema-option=colour=red"], "no store's factory takes the option 'colour'"),
        ([JOURNAL, "--sema-option=clock=1"], "the kit sets 'clock' itself"),
        ([JOURNAL, "--sema-option=pg://me:hunter2pw@db"], "not in the form [kind.]name=value"),
        ([JOURNAL, "--sema-xfail=journal.claim.expire"], "Did you mean journal.claim.expires?"),
        ([JOURNAL, "--sema-require=speed"], "cannot require 'speed'"),
        ([JOURNAL, "--sema-profile=fast"], "there is no profile 'fast'"),
        ([JOURNAL, "--sema-timeout=0"], "give a number of seconds above 0"),
        ([JOURNAL, "--sema-seed=x"], "give a whole number"),
        ([JOURNAL, "--sema-replay=absent.json"], "cannot read the replay file"),
        ([JOURNAL, "--sema-replay=cut.json"], "is damaged"),
        ([JOURNAL, "--sema-replay=newer.json"], "has format 2"),
        ([JOURNAL, "--sema-replay=odd.json"], "its format is '1', not a whole number"),
        (["--sema-explain=nonsense"], "there is no clause 'nonsense'"),
        (["--sema"], "found no store"),
        (["--sema-fuzz=1s"], "found no store"),
        ([JOURNAL, "--sema-fuzz=1h30"], "give a duration such as"),
        ([JOURNAL, "--sema-fuzz=1s", "-msema_volume"], "none of the selected checks can be fuzzed"),
    ],
)
def test_bad_input_gets_one_short_message_and_status_4(run, project, args, message):
    project.makepyfile(failing="import no_such_driver")
    project.makefile(".json", cut='{"format": 1, "sto', newer='{"format": 2}')
    project.makefile(".json", odd='{"format": "1"}')
    result = run(*args)
    assert result.ret == 4, result.text
    assert result.text.count(message) == 1, result.text
    assert len(result.errlines) < 10
    assert "hunter2pw" not in result.text
    assert "conformance/" not in result.text


@pytest.mark.parametrize("workers", [[], ["-n2"]])
def test_unreachable_server_is_reported_once_without_its_password(run, workers):
    dsn = "--sema-option=dsn=pg://me:hunter2pw@db.invalid"
    result = run("--sema-store=stores:unreachable", dsn, *workers, plugins=["xdist"])
    assert result.ret == 4
    assert result.text.count("raised ConnectionError: cannot reach *** with password ***") == 1
    assert "hunter2pw" not in result.text


def test_existing_data_is_rejected_or_ignored_and_never_modified(run, project):
    store = SqliteWorkflowRunStore(project.path / "theirs")
    runs = [create_workflow_run(id=name, scope=scope) for name, scope in ("as", "bt", "cs")]
    for row in runs:
        store.put(row["id"], row)
    before = [store.get(row["id"]) for row in runs]
    args = ["--sema-store=stores:open_existing_data", "--sema-option=directory=theirs"]

    refused = run(*args)
    assert refused.ret == 4
    assert "--sema-disposable" in refused.text
    judged = run(*args, "--sema-disposable", "-v")
    assert judged.ret == 0, judged.text
    judged.stdout.fnmatch_lines(["held *runs.reap.keep *", "held *runs.crash.rows-whole *"])
    assert [store.get(row["id"]) for row in runs] == before
    store.close()


@pytest.mark.parametrize(
    ("marker", "signal_number"),
    [
        ("sema_sequence", signal.SIGINT),
        ("sema_race", signal.SIGINT),
        ("sema_process", signal.SIGINT),
        ("sema_sequence", signal.SIGHUP),
        ("sema_process", signal.SIGTERM),
    ],
)
def test_ctrl_c_closes_stores_and_leaves_nothing_behind(project, marker, signal_number):
    project.makeconftest(
        """
        import threading
        def pytest_unconfigure():
            print("threads:", [thread.name for thread in threading.enumerate()])
        """
    )
    scratch = project.mkdir("scratch")
    events = project.path / "events.txt"
    with subprocess.Popen(
        ["pytest", "--sema-store=stores:SlowToClaim", "--sema-profile=thorough", "-m", marker],
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and (
            not events.exists() or events.read_text().count("open") < 12
        ):
            time.sleep(0.02)
        time.sleep(0.05)
        process.send_signal(signal_number)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert "threads: ['MainThread']" in output
    assert list(scratch.iterdir()) == []
    lines = [line.split()[:2] for line in events.read_text().splitlines()]
    assert lines.count(["open", str(process.pid)]) == lines.count(["close", str(process.pid)])
    assert not [pid for _, pid in lines if os.path.exists(f"/proc/{pid}")]


def test_a_projects_own_signal_handlers_and_tests_are_unaffected(run, project):
    project.makepyfile(
        test_handlers="""
        import signal
        signal.signal(signal.SIGHUP, print)
        def test_handlers():
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            assert signal.getsignal(signal.SIGHUP) is print
        """
    )
    run(JOURNAL, "-k", "test_handlers").assert_outcomes(passed=1)


def test_only_regular_files_that_are_not_dotfiles_are_saved_failures(run, project):
    directory = Corpus(project.path / ".sema", "stores:Journal").failures
    (directory / "directory.json").mkdir(parents=True)
    (directory / ".#a.json").symlink_to("absent")
    (directory / "._a.json").write_bytes(b"\0\5\26\7")
    assert run(JOURNAL, "--collect-only").ret == 0
    (directory / "a.json").write_text("[" * 2500)
    result = run(JOURNAL, "--collect-only")
    assert result.ret == 4
    assert result.text.count("a.json is not a replay file") == 1


@pytest.mark.parametrize(
    ("file_name", "header"),
    [
        ("pytest.ini", "[pytest]"),
        ("pyproject.toml", "[tool.pytest]"),
        ("pyproject.toml", "[tool.pytest.ini_options]"),
    ],
)
def test_a_boolean_setting_may_be_quoted(pytester, file_name, header):
    def read_setting(text):
        (pytester.path / file_name).write_text(f"{header}\nsema_disposable = {text}\n")
        return read_ini(pytester.parseconfig(), "disposable")

    for text in ('"false"', "'No'", "false", '"false" # production', "0"):
        assert read_setting(text) is False
    for text in ('"true"', "true", "1"):
        assert read_setting(text) is True
    with pytest.raises(pytest.UsageError, match="sema_disposable is 'maybe': give true or false"):
        read_setting('"maybe"')
