"""A background-agent store to start from: pytest --sema-store=agents.py:Store"""

import copy
import threading


class AlreadyExists(Exception):
    code = "background_agent.already_exists"


class Store:
    def __init__(self):
        self.lock = threading.RLock()
        self.rows = {}  # (scope, handle) -> record

    def put(self, record):
        key = record["scope"], record["handle"]
        with self.lock:
            if key in self.rows:
                raise AlreadyExists(record["handle"])
            self.rows[key] = copy.deepcopy(record) | {"rev": 0}

    def get(self, handle, scope):
        with self.lock:
            return copy.deepcopy(self.rows.get((scope, handle)))

    def update(self, handle, scope, record, *, expect_rev):
        with self.lock:
            if matched := self.delete_if(handle, scope, expect_rev=expect_rev):
                self.rows[scope, handle] = copy.deepcopy(record) | {"rev": expect_rev + 1}
            return matched

    def delete_if(self, handle, scope, *, expect_rev):
        with self.lock:
            if matched := self.rows.get((scope, handle), {}).get("rev") == expect_rev:
                del self.rows[scope, handle]
            return matched

    def list_by_scope(self, scope):
        with self.lock:
            rows = [row for row in self.rows.values() if row["scope"] == scope]
            return copy.deepcopy(sorted(rows, key=lambda row: -row["createdAt"]))

    def reap(self, scope, now, *, max_age_ms=None, keep=None, stale_running_max_age_ms=None):
        def is_older(time, age):
            return age is not None and time < now - age

        with self.lock:
            rows = self.list_by_scope(scope)
            finished = [row for row in rows if row["status"] not in ("running", "parked")]
            deleted = 0
            for index, row in enumerate(finished):
                end_time = row["createdAt"] if row.get("endedAt") is None else row["endedAt"]
                if is_older(end_time, max_age_ms) or (keep is not None and index >= keep):
                    deleted += self.delete_if(row["handle"], scope, expect_rev=row["rev"])
            for row in rows:
                if row["status"] == "running" and is_older(
                    row["updatedAt"], stale_running_max_age_ms
                ):
                    row.update(status="failed", stoppedBy="system", error="It stopped responding.")
                    row.update(endedAt=now, updatedAt=now)
                    self.update(row["handle"], scope, row, expect_rev=row["rev"])
            return deleted
