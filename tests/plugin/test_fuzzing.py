import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

from pytest_sema.config import parse_duration
from pytest_sema.conformance.fuzzing.corpus import MAX_INPUTS, Corpus
from tests.support.paths import ROOT

SEQUENCES = ("-m", "sema_sequence")


def fuzz_until(project, marker_files, *args):
    """Fuzzes until that many failures are saved, and then presses Ctrl-C."""
    command = ["pytest", "-pno:asyncio", "--sema-fuzz=4m", "--sema-seed=1", *args]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        while process.poll() is None and not marker_files():
            time.sleep(0.1)
        time.sleep(0.3)
        os.killpg(process.pid, signal.SIGINT)
        return process.communicate(timeout=60)[0]


def saved(project, clause):
    return list(project.path.glob(f".sema/fuzz/*/failures/{clause}-*.json"))


@pytest.mark.parametrize(
    ("text", "seconds"), [("30", 30), ("30s", 30), ("10m", 600), ("2H", 7200), ("1h 30m", 5400)]
)
def test_parse_duration_accepts_common_formats(text, seconds):
    assert parse_duration(text) == seconds


def test_fuzzing_goes_past_a_failure_survives_ctrl_c_and_later_runs_start_from_it(run, project):
    clauses = ["journal.release.foreign-ignored", "journal.ids.distinct"]
    store = "--sema-store=stores:AlsoFoldsCase"
    output = fuzz_until(project, lambda: all(saved(project, c) for c in clauses), store, *SEQUENCES)
    for clause in clauses:
        assert re.search(rf"^{clause} \(\w+\): \w+ answers wrongly", output, re.MULTILINE)
    assert re.search(r"fuzzed for .* [\d,]+ calls/s, [1-9]\d* branches, [1-9][\d,]* states", output)

    later = run(store, "-x", "-v")
    later.stdout.fnmatch_lines(["*::saved-journal.* FAILED*", "*1 failed in*"])


def test_a_correct_store_is_fuzzed_in_every_way_and_its_corpus_is_used_again(run, project):
    args = ["--sema-store=stores:SqliteWorkflowJournalStore", "--sema-fuzz=4s"]
    first = run(*args)
    assert first.ret == 0, first.text
    inputs = {path.name for path in project.path.glob(".sema/fuzz/*/corpus-1/*.input")}
    assert "sequence" in {name.partition(".")[0] for name in inputs}
    [directory] = {path.parent for path in project.path.glob(".sema/fuzz/*/corpus-1/*.input")}
    (directory / ".123.draft").write_bytes(b"a write that a kill cut short")
    (directory / "sequence.short.input").write_bytes(b"abc")
    assert run(*args[:1], "--sema-fuzz=1s", "-m", "sema_crash or sema_sequence").ret == 0
    assert inputs < {path.name for path in directory.iterdir()}


def test_the_corpus_stays_bounded(tmp_path):
    corpus = Corpus(tmp_path, "a:b")
    corpus.add([("sequence", bytes(str(number), "ascii")) for number in range(MAX_INPUTS + 20)])
    assert len(list(corpus.inputs.iterdir())) == MAX_INPUTS


def test_a_marker_narrows_what_is_fuzzed(project):
    clause = "journal.claim.atomic"
    fuzz_until(
        project, lambda: saved(project, clause), "--sema-store=stores:Unlocked", "-msema_race"
    )
    arms = {path.name.partition(".")[0] for path in project.path.glob(".sema/fuzz/*/*/*.input")}
    assert saved(project, clause)
    assert arms <= {"schedules", "stress"}


def test_on_a_terminal_one_line_is_rewritten(project):
    ours, theirs = pty.openpty()
    command = ["pytest", "--sema-store=stores:Journal", "--sema-fuzz=2s", *SEQUENCES]
    with (
        subprocess.Popen(command, stdout=theirs, stderr=subprocess.DEVNULL),
        open(ours, "rb") as screen,
    ):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                shown += screen.read1() or os.read(ours, 1)
    assert re.search(rb"\rfuzzing: 00:0\d left, [\d,]+ calls/s, \d+ branches", shown)


def test_remote_worker_sends_failures_and_inputs_in_reports(run, project, tmp_path):
    (tmp_path / "stores.py").write_text((project.path / "stores.py").read_text())
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = (
        "import execnet; from execnet.script import socketserver as s\n"
        "model = execnet.gateway_base.get_execmodel('thread')\n"
        f"server = s.bind_and_listen('127.0.0.1:{port}', model); print('ready', flush=True)\n"
        "s.execmodel = model; s.startserver(server, loop=False)"
    )
    command = [sys.executable, "-c", serve]
    installed = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    with subprocess.Popen(
        command, cwd=tmp_path, env=installed, stdout=subprocess.PIPE, text=True
    ) as worker:
        try:
            worker.stdout.readline()
            remote = ["--dist=load", f"--tx=socket=127.0.0.1:{port}", "--tx=popen"]
            store = "--sema-store=stores:ReleasesAnyone"
            result = run(store, "--sema-fuzz=2s", *remote, *SEQUENCES, "-v", plugins=["xdist"])
        finally:
            worker.kill()
    assert result.ret == 1, result.text
    assert set(re.findall(r"\[(gw\d)\].*::fuzz-", result.text)) == {"gw0", "gw1"}
    assert saved(project, "journal.release.foreign-ignored")
    assert not list(tmp_path.rglob(".sema"))


@pytest.mark.parametrize("workers", [[], ["-n2"]])
def test_coverage_lists_what_no_check_reached_in_any_process(run, project, workers):
    project.makepyfile(
        covered="""
        import os
        from pytest_sema.reference import SqliteWorkflowJournalStore

        class Journal(SqliteWorkflowJournalStore):
            def load(self, run_id, scope):
                if os.environ.get("PYTHONHASHSEED") == "2":
                    scope = str(scope)
                if run_id == "no such run":
                    raise KeyError(run_id)
                if run_id:
                    run_id = str(run_id)
                return super().load(run_id, scope)
        """
    )
    args = [
        "--sema-store=covered:Journal",
        "--sema-cov",
        "-k",
        "process.visible or append.concurrent",
    ]
    result = run(*args, *workers, plugins=["xdist"])
    assert result.ret == 0, result.text
    assert "covered.py: 6 of 7 lines reached; missed lines 9; branches 10->12" in result.text
