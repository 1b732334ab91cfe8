"""A store beside another implementation of its data."""

import re
import subprocess

import pytest

from pytest_sema import UnusableError, check_store
from tests.subjects.backends import sqlite
from tests.subjects.faulty.journal import peers

PYTHON_JOURNAL = "docs/examples/sqlite_journal.py:SqliteJournal"
TYPESCRIPT_JOURNAL = "tests/subjects/correct/sqlite_journal.ts:SqliteJournal"


def check_interop(factory, peer, only="sema_interop", **settings):
    return check_store(factory, peer=peer, only=only, profile="quick", seed=0, **settings)


@pytest.mark.parametrize(
    ("factory", "name"),
    [
        (peers.ReadsOnlyNewFormat, "upgrade"),
        (peers.WritesFormatThatPeerCannotRead, "mixed"),
        (peers.TakesAnotherLock, "atomic"),
    ],
)
def test_incompatible_store_is_rejected_with_both_sides_named(factory, name):
    verdict = check_interop(factory, peers.FileJournal, f"journal.interop.{name}")
    [failure] = verdict.failures
    assert failure.clause == f"journal.interop.{name}"
    assert "store1." in str(verdict)
    assert "peer." in str(verdict)
    if not failure.race:
        with pytest.raises(AssertionError, match=failure.clause):
            exec("\n".join(failure.program), {})


def test_fault_of_the_peer_alone_is_not_a_violation_of_the_store():
    verdict = check_interop(peers.ConvertsOnOpen, peers.DropsNul, "journal.interop.upgrade")
    assert verdict.passed, str(verdict)
    assert verdict.clauses["journal.interop.upgrade"].status == "held"
    assert any("The peer violates" in note for note in verdict.notes)
    assert not verdict.total.exercised.keys() - {"journal.interop.upgrade"}


def test_peer_that_is_not_isolated_is_refused(tmp_path):
    with pytest.raises(UnusableError, match=r"ignoring_namespace.*may be someone's"):
        check_interop(
            "pytest_sema.reference:FileWorkflowRunStore",
            sqlite.open_runs_ignoring_namespace,
            options={"directory": tmp_path},
        )


@pytest.mark.usefixtures("node")
@pytest.mark.parametrize(
    ("factory", "peer"),
    [(PYTHON_JOURNAL, TYPESCRIPT_JOURNAL), (TYPESCRIPT_JOURNAL, PYTHON_JOURNAL)],
    ids=["python", "typescript"],
)
def test_python_and_typescript_stores_on_one_database_pass(factory, peer):
    verdict = check_interop(factory, peer, options={"sync": "off"})
    assert verdict.passed, str(verdict)
    for name in ("upgrade", "mixed", "atomic"):
        assert verdict.clauses[f"journal.interop.{name}"].status == "held", str(verdict)
    assert not [note for note in verdict.notes if "peer" in note]


@pytest.mark.usefixtures("node")
def test_program_of_a_node_store_with_a_python_peer_runs():
    verdict = check_interop(
        "docs/examples/file_stores.ts:FileJournal", peers.FileJournal, "journal.interop.upgrade"
    )
    [failure] = verdict.failures
    assert "peer.append(" in "\n".join(failure.program)
    with pytest.raises(AssertionError, match=failure.clause):
        exec("\n".join(failure.program), {})


@pytest.mark.usefixtures("node")
def test_program_of_a_node_store_with_a_node_peer_runs(tmp_path, monkeypatch):
    """Both releases export `Backend`, and only the peer's is a class."""
    monkeypatch.chdir(tmp_path)
    store_source = """import fs from "node:fs";
        const open = ({ path }, suffix) => {
          const getFile = (ref) => `${path}/${Buffer.from(ref).toString("hex")}${suffix}`;
          return {
            get: (ref) =>
              fs.existsSync(getFile(ref)) ? fs.readFileSync(getFile(ref), "utf8") : null,
            put(ref, text) { if (this.get(ref) === null) fs.writeFileSync(getFile(ref), text); },
          };
        };
    """
    (tmp_path / "new.mjs").write_text(
        store_source + "export const Backend = (o) => ({ toolResults: open(o, '.v2') });"
    )
    (tmp_path / "old.mjs").write_text(
        store_source + "export class Backend { constructor(o) { this.texts = open(o, ''); } }"
    )
    verdict = check_interop(
        "new.mjs:Backend.toolResults",
        "old.mjs:Backend.texts",
        "tool_results.interop.upgrade",
        kind="tool_results",
    )
    [failure] = verdict.failures
    *statements, failing_call = failure.program
    read = failing_call.partition("  //")[0]
    peer_read = re.sub(r"await \w+", "await peer", read)
    statements.append(f"console.log({read}, typeof {peer_read})")
    (tmp_path / "program.mjs").write_text("\n".join(statements))
    assert subprocess.check_output(["node", "program.mjs"], text=True) == "null string\n"
