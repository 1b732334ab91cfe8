"""The file stores under I/O errors, damage, power loss and `fork`."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_sema import reference
from pytest_sema.reference import (
    FileWorkflowJournalStore,
    FileWorkflowRunStore,
    create_workflow_run,
)
from tests.reference.records import make_claim, make_entry


def raise_os_error(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def test_failed_listing_is_not_an_empty_result(tmp_path):
    """The descriptor limit lets the store open its lock, but not the directory that it lists."""
    program = """if True:
        import errno, os, resource, sys
        from pytest_sema.reference import FileWorkflowJournalStore
        store = FileWorkflowJournalStore(sys.argv[1])
        store.load("r", "s")  # Completes lazy imports, which need descriptors too.
        os.close(free_descriptor := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (free_descriptor + 1,) * 2)
        try:
            print(store.load("r", "s"))
        except OSError as error:
            print(errno.errorcode[error.errno])
    """
    FileWorkflowJournalStore(tmp_path).append("r", "s", make_entry("0:a"))
    command = [sys.executable, "-c", program, tmp_path]
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True) == "EMFILE\n"


def test_failed_fsync_is_not_a_grant(tmp_path, monkeypatch):
    store = FileWorkflowJournalStore(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_os_error(errno.EIO))
        with pytest.raises(OSError, match="Input/output error"):
            store.resume_claim(**make_claim("A"))
    assert store.resume_claim(**make_claim("B")) == {"granted": True}


def test_file_is_synced_before_its_rename_and_its_directories_after(tmp_path, monkeypatch):
    events = []
    replace = os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), events.append("rename")))

    store = FileWorkflowJournalStore(tmp_path / "new")
    assert {tmp_path.stat().st_ino, (tmp_path / "new").stat().st_ino} <= set(events)

    events.clear()
    store.append("r", "s", make_entry("0:a"))
    file = Path(store.locator("r", "s"), "0.json")
    assert events[:2] == [file.stat().st_ino, "rename"]
    assert set(events[2:]) == {directory.stat().st_ino for directory in file.parents[:3]}

    store.resume_claim(**make_claim("A"))
    events.clear()
    store.release_resume_claim(**make_claim("A"))
    assert (tmp_path / "new/journal/claims").stat().st_ino in events


@pytest.mark.parametrize("sync", [False, "off"])
def test_sync_can_be_turned_off(tmp_path, monkeypatch, sync):
    monkeypatch.setattr(os, "fsync", raise_os_error(errno.EIO))
    assert FileWorkflowJournalStore(tmp_path, sync=sync).resume_claim(**make_claim("A"))["granted"]
    runs = FileWorkflowRunStore(tmp_path, sync=sync)
    runs.put("r", create_workflow_run(scope="s"))
    assert runs.reap("s", 0, keep=0) == 1


@pytest.mark.parametrize("content", [b"null", b"", b"{}", b"[]", b"0.5", b'{"id":', b"\xff"])
@pytest.mark.parametrize(
    ("pattern", "call"),
    [
        ("journal/claims/*", lambda journal, runs: journal.resume_claim(**make_claim("B"))),
        ("journal/entries/*/*", lambda journal, runs: journal.load("r", "s")),
        ("runs/rows/*", lambda journal, runs: runs.get("r")),
        ("runs/rows/*", lambda journal, runs: runs.put("r", create_workflow_run())),
        ("runs/rows/*", lambda journal, runs: runs.list_by_scope("s")),
        (
            "runs/format.json",
            lambda journal, runs: FileWorkflowRunStore(runs._directory.root.parent),
        ),
    ],
    ids=["claim", "load", "get", "put", "list", "open"],
)
def test_damaged_file_raises_with_its_name(open_store, tmp_path, pattern, call, content):
    journal, runs = open_store("File", "WorkflowJournal"), open_store("File", "WorkflowRun")
    journal.append("r", "s", make_entry("0:a"))
    journal.resume_claim(**make_claim("A"))
    runs.put("r", create_workflow_run(scope="s"))
    [file] = tmp_path.glob(pattern)
    file.write_bytes(content)
    with pytest.raises(ValueError, match=" is damaged: ") as raised:
        call(journal, runs)
    assert str(file) in str(raised.value)
    assert raised.type is reference.DamagedDataError
    assert file.read_bytes() == content


def test_record_that_would_read_as_damaged_is_not_written(tmp_path):
    journal, runs = FileWorkflowJournalStore(tmp_path), FileWorkflowRunStore(tmp_path)
    runs.put("r", run := create_workflow_run(id="r", scope="s"))
    with pytest.raises(ValueError, match="'result' is missing"):
        journal.append("r", "s", {"callKey": "0:a", "result": None})
    with pytest.raises(ValueError, match="'createdAt' is missing"):
        runs.put("other", run | {"createdAt": None})
    with pytest.raises(ValueError, match="'status' is missing"):
        runs.update("r", "s", run | {"status": None})
    assert [journal.load("r", "s"), runs.get("other"), runs.get("r")] == [[], None, run]


def test_files_of_other_programs_are_ignored(tmp_path):
    journal, runs = FileWorkflowJournalStore(tmp_path), FileWorkflowRunStore(tmp_path)
    journal.append("r", "s", make_entry("0:a"))
    runs.put("r", create_workflow_run(scope="s"))
    for file in list(tmp_path.rglob("*.json")):
        file.with_name(f"._{file.name}").write_bytes(b"\x00\x05\x16\x07")
    (tmp_path / "runs/draft.tmp").unlink(missing_ok=True)
    assert journal.load("r", "s") == [make_entry("0:a")]
    assert runs.reap("s", 0, keep=0) == 1


@pytest.mark.parametrize("parent_action", ["return 0", "os._exit(0)"])
def test_child_forked_during_a_call_does_not_keep_the_lock(tmp_path, parent_action):
    program = f"""if True:
        import os, sys
        from pytest_sema.reference import FileWorkflowJournalStore
        def fork_child():
            if os.fork() == 0:
                print("forked", flush=True)
                sys.stdin.read()
                os._exit(0)
            {parent_action}
        store = FileWorkflowJournalStore(sys.argv[1], clock=fork_child)
        store.resume_claim(source_run_id="r", new_run_id="A", scope="s")
    """
    command = [sys.executable, "-c", program, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"forked\n"
        assert parent.wait() == 0
        descriptor = os.open(tmp_path / "journal", os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
