"""A released fuzzing directory is still found and used."""

import shutil
import subprocess
import sys
import time

import pytest

from pytest_sema.reference import FileWorkflowJournalStore
from tests.released.introspection import count_decoded_steps
from tests.released.project import (
    DATA_DIRECTORY,
    PYTEST_ARGUMENTS,
    list_violated_clauses,
    load_json,
    run_pytest,
    run_with_report,
)

STORE_OPTION = "--sema-store=fuzzed:Journal"


@pytest.fixture
def project(project):
    shutil.copytree(DATA_DIRECTORY / "fuzz", project.path / ".sema" / "fuzz")
    return project


def test_saved_failure_fails_until_the_store_is_fixed(project):
    (project.path / "faulty").touch()
    _, report = run_with_report(project, STORE_OPTION, "-k", "saved-")
    assert list_violated_clauses(report["stores"][0]) == ["journal.release.frees"]
    (project.path / "faulty").unlink()
    run_pytest(project, STORE_OPTION, "-k", "saved-").assert_outcomes(passed=1)


def test_every_corpus_input_has_a_fuzz_target_that_decodes_it():
    paths = DATA_DIRECTORY.glob("fuzz/*/corpus-1/*.input")
    inputs = {path.name.partition(".")[0]: path.read_bytes() for path in paths}
    step_counts = count_decoded_steps(FileWorkflowJournalStore, inputs)
    assert set(step_counts) == {"sequence", "ttl", "schedules", "stress", "processes", "crashes"}
    assert all(step_counts.values())


def test_corpus_inputs_reach_the_store_with_the_same_payloads(project):
    """Each payload is random data that only its input decodes to."""
    missing = list(load_json("corpus_payloads.json").values())
    log_path = project.path / "appended.jsonl"
    log_path.touch()
    command = [sys.executable, "-m", "pytest", *PYTEST_ARGUMENTS, STORE_OPTION, "--sema-seed=0"]
    command += ["--sema-fuzz=60s", "-m", "sema_sequence or sema_ttl"]
    with subprocess.Popen(command) as fuzzer:
        try:
            while missing and fuzzer.poll() is None:
                time.sleep(0.1)
                appended = log_path.read_text()
                missing = [payload for payload in missing if payload not in appended]
        finally:
            fuzzer.terminate()
    assert missing == []
