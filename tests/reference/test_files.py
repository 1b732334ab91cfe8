import json
from pathlib import Path

import pytest

from pytest_sema.reference import FileWorkflowJournalStore, FileWorkflowRunStore, UnknownFormatError
from pytest_sema.reference.disk import Disk
from tests.reference.records import make_claim, make_entry

JOURNAL = "f8ed39c43dd1361d70a734cc7b601c7a9d7f92cfe879bc27f80f893a7b16360a"
CLAIM = "cf9b1ccea33120c59a2a5e4c80ab76e35d9f6de727f402664a645e34f73ebad4"
RUN = "bfa0ea552d18e05785c2462d758a746bcde76c5e106ad81592224a50054aa37a"
FORMAT_1 = {
    "journal/format.json": "1",
    f"journal/entries/{JOURNAL}/3.json": '{"callKey":"3:h","result":{"result":"é\\u0000"}}',
    f"journal/claims/{CLAIM}.json": '{"holder":"A","expiresAt":5000}',
    "runs/format.json": "1",
    f"runs/rows/{RUN}.json": '{"id":"r","scope":"s","status":"failed","createdAt":1,"rev":2}',
}


def test_data_of_format_1_opens(tmp_path):
    for name, text in FORMAT_1.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    journal = FileWorkflowJournalStore(tmp_path, clock=lambda: 4999)
    assert journal.load("r", "s") == [{"callKey": "3:h", "result": {"result": "é\x00"}}]
    assert journal.resume_claim(**make_claim("B")) == {"granted": False, "holder": "A"}
    runs = FileWorkflowRunStore(tmp_path)
    assert runs.get("r")["rev"] == 2
    assert runs.reap("s", 0, keep=0) == 1


def test_unknown_format_is_rejected_and_not_modified(tmp_path):
    marker = tmp_path / "runs" / "format.json"
    marker.parent.mkdir()
    marker.write_text("2")
    with pytest.raises(UnknownFormatError, match=r"runs holds data of format 2, .* only format 1"):
        FileWorkflowRunStore(tmp_path)
    assert list(marker.parent.iterdir()) == [marker]
    assert marker.read_text() == "2"


def test_torn_write_corrupts_neither_the_old_entry_nor_the_next(tmp_path, monkeypatch):
    store = FileWorkflowJournalStore(tmp_path)
    store.append("r", "s", make_entry("0:old"))

    def write_half(disk, file, content):
        file.write_bytes(content[: len(content) // 2])
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Disk, "write_file", write_half)
        with pytest.raises(OSError, match="No space"):
            store.append("r", "s", make_entry("0:new", "x" * 1000))
    store.append("r", "s", make_entry("1:a"))
    assert FileWorkflowJournalStore(tmp_path).load("r", "s") == [
        make_entry("0:old"),
        make_entry("1:a"),
    ]


def test_special_ids_do_not_collide_or_escape_the_directory(tmp_path):
    store = FileWorkflowJournalStore(tmp_path)
    ids = ["a", "A", "a/../b", "b", ".", "", "\x00", "\ud83d", "x" * 1000]
    for number, run_id in enumerate(ids):
        store.append(run_id, run_id, make_entry(f"{number}:h"))
    assert [store.load(run_id, run_id) for run_id in ids] == [
        [make_entry(f"{n}:h")] for n in range(9)
    ]
    assert (
        len({directory.name.lower() for directory in (tmp_path / "journal/entries").iterdir()}) == 9
    )


def test_locator_gives_the_entries_and_corruption_names_the_file(tmp_path):
    store = FileWorkflowJournalStore(tmp_path)
    store.append("r", "s", make_entry("7:a"))
    file = Path(store.locator("r", "s"), "7.json")
    assert json.loads(file.read_bytes()) == make_entry("7:a")
    file.write_text("{")
    with pytest.raises(ValueError, match=r"7\.json is damaged"):
        store.load("r", "s")
