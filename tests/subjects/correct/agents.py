"""Correct agent stores that vary the behaviour that the contract leaves unspecified."""

import asyncio
import fcntl
import json
import threading
from contextlib import contextmanager

from tests.subjects.correct.common import ConflictError, hash_names, read_json, write_temporary_file


def _sort_newest_first(records):
    """Ties are ordered by handle."""
    return sorted(records, key=lambda record: (-record["createdAt"], record["handle"]))


def _plan_sweep(records, now, max_age_ms=None, keep=None, stale_running_max_age_ms=None):
    """Yields each record that a sweep changes, with its replacement, or None to delete it."""
    finished_count = 0
    for record in records:
        if record["status"] in ("completed", "failed", "killed"):
            finished_count += 1
            end_time = record["createdAt"] if record.get("endedAt") is None else record["endedAt"]
            is_expired = max_age_ms is not None and now - end_time > max_age_ms
            if is_expired or (keep is not None and finished_count > keep):
                yield record, None
        elif (
            record["status"] == "running"
            and stale_running_max_age_ms is not None
            and now - record["updatedAt"] > stale_running_max_age_ms
        ):
            error = record.get("error") or f"silent since {record['updatedAt']}"
            failure_fields = {
                "status": "failed",
                "stoppedBy": "system",
                "endedAt": now,
                "updatedAt": now,
            }
            yield (
                record,
                record | failure_fields | {"error": error, "rev": (record.get("rev") or 0) + 1},
            )


class RowByRowAgents:
    """Only a swap of one row is atomic, so no listing or sweep is a snapshot. Rev 0 is absent."""

    def __init__(self):
        self.rows = {}
        self.lock = threading.Lock()

    def get(self, handle, scope):
        return json.loads(self.rows.get((scope, handle), "null"))

    def _compare_and_swap(self, handle, scope, is_expected, new_record):
        with self.lock:
            if succeeded := is_expected(self.get(handle, scope)):
                self.rows[scope, handle] = json.dumps(new_record)
            return succeeded

    def _read_records(self, scope):
        return (
            self.get(handle, row_scope)
            for row_scope, handle in list(self.rows)
            if row_scope == scope
        )

    def put(self, record):
        new_record = {key: value for key, value in record.items() if key != "rev"}
        if not self._compare_and_swap(
            record["handle"], record["scope"], lambda current: current is None, new_record
        ):
            raise ConflictError("background_agent.already_exists")

    def _swap_at_rev(self, handle, scope, rev, new_record):
        return self._compare_and_swap(
            handle,
            scope,
            lambda current: bool(current) and current.get("rev", 0) == rev,
            new_record,
        )

    def update(self, handle, scope, record, *, expect_rev):
        return self._swap_at_rev(handle, scope, expect_rev, record | {"rev": expect_rev + 1})

    def delete_if(self, handle, scope, *, expect_rev):
        return self._swap_at_rev(handle, scope, expect_rev, None)

    def list_by_scope(self, scope):
        return _sort_newest_first(filter(None, self._read_records(scope)))

    def reap(self, scope, now, **bounds):
        return sum(
            self._compare_and_swap(
                snapshot["handle"],
                scope,
                lambda current, snapshot=snapshot: current == snapshot,
                new_record,
            )
            and not new_record
            for snapshot, new_record in _plan_sweep(self.list_by_scope(scope), now, **bounds)
        )


class RowByRowAgentFiles(RowByRowAgents):
    """A crash during `reap` leaves the sweep partially applied."""

    def __init__(self, path):
        self.path = path

    def _get_path(self, handle, scope):
        return self.path / f"{hash_names(scope)}-{hash_names(handle)}"

    @contextmanager
    def _acquire_lock(self):
        with open(self.path / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def get(self, handle, scope):
        return read_json(self._get_path(handle, scope))

    def _compare_and_swap(self, handle, scope, is_expected, new_record):
        with self._acquire_lock():
            if succeeded := is_expected(self.get(handle, scope)):
                write_temporary_file(self.path, new_record).replace(self._get_path(handle, scope))
            return succeeded

    def _read_records(self, scope):
        prefix = f"{hash_names(scope)}-"
        return [read_json(file) for file in self.path.iterdir() if file.name.startswith(prefix)]


class AsyncAgents:
    """Suspends around each row, and returns None for every optional field that is absent."""

    absent_fields = dict.fromkeys(
        ["endedAt", "rev", "sessionId", "checkpointToken", "parkClaimId", "stoppedBy", "error"]
    )

    def __init__(self):
        self.store = RowByRowAgents()

    async def _call(self, method, *args, **kwargs):
        await asyncio.sleep(0)
        result = method(*args, **kwargs)
        await asyncio.sleep(0)
        return result

    async def put(self, record):
        await self._call(self.store.put, record)

    async def get(self, handle, scope):
        record = await self._call(self.store.get, handle, scope)
        return record and self.absent_fields | record

    async def update(self, handle, scope, record, *, expect_rev):
        return await self._call(self.store.update, handle, scope, record, expect_rev=expect_rev)

    async def delete_if(self, handle, scope, *, expect_rev):
        return await self._call(self.store.delete_if, handle, scope, expect_rev=expect_rev)

    async def list_by_scope(self, scope):
        handles = [handle for row_scope, handle in self.store.rows if row_scope == scope]
        return _sort_newest_first(
            filter(None, [await self.get(handle, scope) for handle in handles])
        )

    async def reap(self, scope, now, **bounds):
        deleted_count = 0
        for snapshot, new_record in _plan_sweep(await self.list_by_scope(scope), now, **bounds):

            def is_unchanged(current, snapshot=snapshot):
                return current is not None and self.absent_fields | current == snapshot

            succeeded = await self._call(
                self.store._compare_and_swap, snapshot["handle"], scope, is_unchanged, new_record
            )
            deleted_count += succeeded and new_record is None
        return deleted_count
