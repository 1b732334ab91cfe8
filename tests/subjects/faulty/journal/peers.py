"""Later versions of `FileJournal`, to be checked with it as their peer."""

import fcntl
import json
from contextlib import contextmanager, suppress
from pathlib import Path


class FileJournal:
    """Keeps all rows in one file, under one lock."""

    lock_name = "lock"

    def __init__(self, path):
        self.file = Path(path, "rows.json")

    @contextmanager
    def _lock(self):
        with self.file.with_name(self.lock_name).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _read_rows(self):
        return json.loads(self.file.read_text()) if self.file.exists() else {}

    def _encode_entry(self, entry):
        return entry

    def _decode_entry(self, row):
        return row

    def load(self, run_id, scope):
        with self._lock():
            rows = self._read_rows().get(json.dumps([scope, run_id]), {})
        return [self._decode_entry(rows[ordinal]) for ordinal in sorted(rows, key=int)]

    def append(self, run_id, scope, entry):
        with self._lock():
            rows = self._read_rows()
            run = rows.setdefault(json.dumps([scope, run_id]), {})
            run[entry["callKey"].partition(":")[0]] = self._encode_entry(entry)
            self.file.with_suffix(".tmp").write_text(json.dumps(rows))
            self.file.with_suffix(".tmp").replace(self.file)


class ReadsOnlyNewFormat(FileJournal):
    def _encode_entry(self, entry):
        return {"version": 2, "entry": entry}

    def _decode_entry(self, row):
        return row["entry"]


class WritesFormatThatPeerCannotRead(ReadsOnlyNewFormat):
    def _decode_entry(self, row):
        return row.get("entry", row)


class ConvertsOnOpen(FileJournal):
    """A correct upgrade, with no way back."""

    def __init__(self, path):
        self.file = Path(path, "rows2.json")
        with self._lock(), suppress(FileNotFoundError):
            Path(path, "rows.json").rename(self.file)


class TakesAnotherLock(FileJournal):
    lock_name = "lock2"


class DropsNul(FileJournal):
    """Wrong by itself, as a previous release may be."""

    def _encode_entry(self, entry):
        return json.loads(json.dumps(entry).replace("\\u0000", "\\u0001"))
