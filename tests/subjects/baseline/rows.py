"""Correct checkpoint, agent and tool-result stores, on a shared key-value layer."""

import json
import os
import threading
import uuid

from pytest_sema.reference.files.directory import hash_ids
from tests.subjects.baseline.common import AlreadyExistsError, RecordTimes, flock_path


class MemoryRows:
    """Rows by key, as JSON text."""

    def __init__(self):
        self.rows = {}
        self.lock = threading.Lock()

    def acquire_lock(self):
        return self.lock

    def make_key(self, *names):
        return json.dumps(names)

    def encode(self, value):
        return json.dumps(value)

    def decode(self, text):
        return json.loads(text)

    def read(self, key):
        text = self.rows.get(key)
        return None if text is None else self.decode(text)

    def write(self, key, value):
        self.rows[key] = self.encode(value)

    def remove(self, key):
        del self.rows[key]

    def scan(self):
        with self.acquire_lock():
            return self.decode_rows()

    def decode_rows(self):
        return [self.decode(text) for text in self.rows.values()]

    def create(self, key, value):
        with self.acquire_lock():
            if self.read(key) is not None:
                return False
            self.write(key, value)
            return True

    def filter_scope(self, records, scope):
        return [
            record for record in records if self.make_key(record["scope"]) == self.make_key(scope)
        ]


class FileRows(MemoryRows):
    """One file for each row, replaced atomically under an inter-process lock."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def acquire_lock(self):
        return flock_path(self.path)

    def get_path(self, key):
        return self.path / f"{hash_ids(key)}.row"

    def read(self, key):
        try:
            return self.decode(self.get_path(key).read_text())
        except FileNotFoundError:
            return None

    def make_temporary_path(self):
        return self.path / uuid.uuid4().hex

    def write(self, key, value):
        temporary_path = self.make_temporary_path()
        temporary_path.write_text(self.encode(value))
        os.replace(temporary_path, self.get_path(key))

    def remove(self, key):
        self.get_path(key).unlink()

    def decode_rows(self):
        files = (file for file in self.path.iterdir() if file.suffix == ".row")
        return [self.decode(file.read_text()) for file in files]


class ToolResults(MemoryRows):
    kind = "tool_results"

    def put(self, ref, text):
        self.create(self.make_key(ref), text)

    def get(self, ref):
        return self.read(self.make_key(ref))


class Checkpoints(MemoryRows):
    kind = "checkpoints"

    def put(self, token, checkpoint):
        if not self.create(self.make_key(token), checkpoint):
            raise AlreadyExistsError("checkpoint")

    def get(self, token):
        return self.read(self.make_key(token))

    def resolve(self, token, scope, decision):
        return self.decide(token, scope, {"status": "resolved", "decision": decision})

    def expire(self, token, scope):
        return self.decide(token, scope, {"status": "expired"})

    def decide(self, token, scope, outcome):
        with self.acquire_lock():
            current = self.read(self.make_key(token))
            if current is None or not self.can_decide(current, scope, outcome):
                return False
            self.write(self.make_key(token), self.apply_outcome(current, outcome))
            return True

    def can_decide(self, current, scope, outcome):
        return current["status"] == "pending" and bool(self.filter_scope([current], scope))

    def apply_outcome(self, current, outcome):
        return current | outcome

    def is_listed(self, checkpoint):
        return checkpoint["status"] == "pending"

    def list_by_scope(self, scope):
        return list(filter(self.is_listed, self.filter_scope(self.scan(), scope)))


class Agents(MemoryRows, RecordTimes):
    kind = "agents"
    terminal_statuses = ("completed", "failed", "killed")

    def get_record_key(self, record):
        return self.make_key(record["scope"], record["handle"])

    def put(self, record):
        if not self.create(self.get_record_key(record), self.build_initial_row(record)):
            raise AlreadyExistsError("background_agent")

    def build_initial_row(self, record):
        return record | {"rev": 0}

    def get(self, handle, scope):
        return self.read(self.make_key(scope, handle))

    def has_rev(self, current, rev):
        return current is not None and current["rev"] == rev

    def update(self, handle, scope, record, *, expect_rev):
        with self.acquire_lock():
            current = self.read(self.make_key(scope, handle))
            if not self.has_rev(current, expect_rev):
                return False
            self.write(self.make_key(scope, handle), self.build_updated_row(current, record))
            return True

    def build_updated_row(self, current, record):
        return record | {"rev": current["rev"] + 1}

    def can_delete(self, current, rev):
        return self.has_rev(current, rev)

    def delete_if(self, handle, scope, *, expect_rev):
        with self.acquire_lock():
            if not self.can_delete(self.read(self.make_key(scope, handle)), expect_rev):
                return False
            self.remove(self.make_key(scope, handle))
            return True

    def list_by_scope(self, scope):
        return self.sort_newest_first(self.filter_scope(self.scan(), scope))

    def reap(self, scope, now, *, max_age_ms=None, keep=None, stale_running_max_age_ms=None):
        with self.acquire_lock():
            deleted_count = self.delete_reapable(scope, now, max_age_ms, keep)
            self.settle_stale(scope, now, stale_running_max_age_ms)
            return deleted_count

    def delete_reapable(self, scope, now, max_age_ms, keep):
        reapable = self.select_reapable(
            self.filter_scope(self.decode_rows(), scope), now, max_age_ms, keep
        )
        for record in reapable:
            self.remove(self.get_record_key(record))
        return len(reapable)

    def select_reapable(self, records, now, max_age_ms, keep):
        finished = self.sort_newest_first(
            record for record in records if record["status"] in self.terminal_statuses
        )
        return [
            record
            for index, record in enumerate(finished)
            if (keep is not None and index >= keep)
            or (max_age_ms is not None and self.get_end_time(record) < now - max_age_ms)
        ]

    def settle_stale(self, scope, now, stale_age_ms):
        for record in self.filter_scope(self.decode_rows(), scope):
            if self.is_stale(record, now, stale_age_ms):
                self.write(self.get_record_key(record), self.build_settled_row(record, now))

    def is_stale(self, record, now, stale_age_ms):
        is_old = stale_age_ms is not None and record["updatedAt"] < now - stale_age_ms
        return is_old and record["status"] == "running"

    def build_settled_row(self, record, now):
        failure_fields = {"status": "failed", "stoppedBy": "system", "error": "went silent"}
        return (
            record | failure_fields | {"endedAt": now, "updatedAt": now, "rev": record["rev"] + 1}
        )
