"""Primitives that the baseline stores share."""

import fcntl
import json
import os
import uuid
from contextlib import contextmanager

from pytest_sema.reference.files.directory import hash_ids
from pytest_sema.reference.journal import call_key_ordinal


class AlreadyExistsError(Exception):
    def __init__(self, record_type):
        self.code = f"{record_type}.already_exists"
        super().__init__(self.code)


def get_ordinal(entry):
    return call_key_ordinal(entry["callKey"])


def sort_entries(entries):
    """The last journal entry at each ordinal, by ascending ordinal."""
    latest = {get_ordinal(entry): entry for entry in entries}
    return [latest[ordinal] for ordinal in sorted(latest)]


def get_refusal(claim, new_run_id, now):
    """The result of `resume_claim` if another run holds the unexpired `claim`, else None."""
    if claim and claim["holder"] != new_run_id and now < claim["until"]:
        return {"granted": False, "holder": claim["holder"]}
    return None


class RecordTimes:
    """The ordering and the age of runs and agent records."""

    def sort_newest_first(self, records):
        return sorted(records, key=lambda record: -record["createdAt"])

    def get_end_time(self, record):
        return record["createdAt"] if record.get("endedAt") is None else record["endedAt"]


@contextmanager
def flock_path(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class JsonDirectory:
    """A partial mapping with one JSON file for each key. A write replaces the file atomically."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(exist_ok=True)

    def get_path(self, key):
        return self.directory / f"{hash_ids(key)}.json"

    def make_temporary_path(self):
        return self.directory / f"{uuid.uuid4().hex}.tmp"

    def read(self, file):
        try:
            return json.loads(file.read_text())
        except FileNotFoundError:
            return None

    def write(self, file, text):
        temporary_path = self.make_temporary_path()
        temporary_path.write_text(text)
        temporary_path.replace(file)

    def get(self, key):
        return self.read(self.get_path(key))

    def pop(self, key, default):
        value = self.get(key)
        self.get_path(key).unlink(missing_ok=True)
        return value or default

    def values(self):
        files = (file for file in sorted(self.directory.iterdir()) if file.suffix == ".json")
        return [self.read(file) for file in files]

    def __contains__(self, key):
        return self.get_path(key).exists()

    def __setitem__(self, key, value):
        self.write(self.get_path(key), json.dumps(value))

    def __delitem__(self, key):
        self.get_path(key).unlink()
