"""Correct stores in files."""

import itertools
import json
import os

from pytest_sema.reference.files.directory import hash_ids
from tests.subjects.baseline.common import JsonDirectory, flock_path, get_refusal
from tests.subjects.baseline.memory import LockedJournal, LockedRuns


class FlockRuns(LockedRuns):
    directory_class = JsonDirectory

    def __init__(self, path):
        super().__init__()
        self.path = path
        self.rows = self.directory_class(path / "rows")

    def acquire_lock(self):
        return flock_path(self.path)


class FlockJournal(LockedJournal):
    """A run's entries are the lines of a log."""

    directory_class = JsonDirectory

    def __init__(self, path, clock, claim_ttl_ms, max_result_bytes):
        super().__init__(clock, claim_ttl_ms, max_result_bytes)
        self.path = path
        self.claims = self.directory_class(path / "claims")

    def acquire_lock(self):
        return flock_path(self.path)

    def get_log_path(self, key):
        return self.path / f"{hash_ids(key)}.log"

    def read_lines(self, key):
        return (
            self.get_log_path(key).read_text().split("\n")
            if self.get_log_path(key).exists()
            else []
        )

    def read_entries(self, key):
        return [
            entry for entry in map(self.parse_line, filter(None, self.read_lines(key))) if entry
        ]

    def parse_line(self, line):
        try:
            return json.loads(line)
        except ValueError:
            return None

    def add_entry(self, key, entry):
        # The leading newline terminates a partial line that a crash left.
        with self.get_log_path(key).open("a") as log:
            log.write("\n" + json.dumps(entry))


class LinkJournal(FlockJournal):
    """Lock-free claims: each version is a numbered file, created atomically by `os.link`."""

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        while True:
            claim, successor = self.read_latest_claim((scope, source_run_id))
            if refusal := get_refusal(claim, new_run_id, self.clock()):
                return refusal
            if self.create_claim_file(successor, self.make_claim(new_run_id)):
                return {"granted": True}

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        while True:
            claim, successor = self.read_latest_claim((scope, source_run_id))
            if (
                not claim
                or claim["holder"] != new_run_id
                or self.create_claim_file(successor, None)
            ):
                return

    def read_latest_claim(self, key):
        claim = None
        for number in itertools.count():
            file = self.claims.get_path((*key, number))
            if not file.exists():
                break
            claim = self.read_claim(file)
        return claim, file

    def read_claim(self, file):
        return self.parse_line(file.read_text())

    def create_claim_file(self, file, claim):
        temporary_path = self.claims.make_temporary_path()
        temporary_path.write_text(json.dumps(claim))
        try:
            os.link(temporary_path, file)
        except FileExistsError:
            return False
        finally:
            temporary_path.unlink()
        return True
