"""Thread-safe in-memory journal and run stores."""

import threading
from contextlib import contextmanager
from copy import deepcopy

from pytest_sema.reference.journal import JournalLimits
from pytest_sema.reference.runs import (
    WorkflowRunStoreError,
    next_workflow_run_on_update,
    query_workflow_runs,
    select_runs_to_reap,
)
from tests.subjects.baseline.common import get_refusal, sort_entries


class LockedJournal(JournalLimits):
    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        super().__init__(claim_ttl_ms, max_result_bytes)
        self.clock = clock
        self.lock = threading.RLock()
        self.entries = {}
        self.claims = {}

    def acquire_lock(self):
        return self.lock

    def load(self, run_id, scope):
        with self.acquire_lock():
            return sort_entries(self.read_entries((scope, run_id)))

    def append(self, run_id, scope, entry):
        if not self._is_oversize(entry):
            with self.acquire_lock():
                self.add_entry((scope, run_id), entry)

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        with self.acquire_lock():
            return self.try_claim((scope, source_run_id), new_run_id)

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        with self.acquire_lock():
            if self.get_holder((scope, source_run_id)) == new_run_id:
                del self.claims[scope, source_run_id]

    def read_entries(self, key):
        return deepcopy(self.entries.get(key, []))

    def add_entry(self, key, entry):
        if key not in self.entries:
            self.entries[key] = []
        self.entries[key].append(deepcopy(entry))

    def get_holder(self, key):
        claim = self.claims.get(key)
        return claim and claim["holder"]

    def make_claim(self, holder):
        return {"holder": holder, "until": self.clock() + self.claim_ttl_ms}

    def try_claim(self, key, new_run_id):
        if refusal := get_refusal(self.claims.get(key), new_run_id, self.clock()):
            return refusal
        self.claims[key] = self.make_claim(new_run_id)
        return {"granted": True}


class LockedRuns:
    def __init__(self):
        self.lock = threading.RLock()
        self.rows = {}

    def acquire_lock(self):
        return self.lock

    def put(self, run_id, run):
        with self.acquire_lock():
            if run_id in self.rows:
                raise WorkflowRunStoreError.already_exists(run_id)
            self.rows[run_id] = deepcopy(run)

    def get(self, run_id):
        return deepcopy(self.rows.get(run_id))

    def update(self, run_id, scope, run, *, expect_rev=None):
        with self.acquire_lock():
            row = self.build_next_row(run_id, scope, run, expect_rev)
            if row is not None:
                self.rows[run_id] = row
            return row is not None

    def list_by_scope(self, scope, **filters):
        return query_workflow_runs(self.read_all_rows(), scope, **filters)

    def reap(self, scope, now, **bounds):
        with self.acquire_lock():
            reapable_runs = select_runs_to_reap(self.rows.values(), scope, now, **bounds)
            for run in reapable_runs:
                del self.rows[run["id"]]
            return len(reapable_runs)

    def build_next_row(self, run_id, scope, run, expect_rev):
        current, run = self.rows.get(run_id), deepcopy(run)
        return next_workflow_run_on_update(current, run_id, scope, run, expect_rev=expect_rev)

    def read_all_rows(self):
        with self.acquire_lock():
            return list(self.rows.values())


class LockTimeoutJournal(LockedJournal):
    """Raises `TimeoutError` if the lock is not acquired within `lock_timeout_s`."""

    lock_timeout_s = 0.05

    @contextmanager
    def acquire_lock(self):
        if not self.lock.acquire(timeout=self.lock_timeout_s):
            raise TimeoutError("the journal lock was not acquired within lock_timeout_s")
        try:
            yield
        finally:
            self.lock.release()


class TryLockJournal(LockedJournal):
    """Refuses a claim, without naming a holder, during another claim on the same key."""

    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        super().__init__(clock, claim_ttl_ms, max_result_bytes)
        self.key_locks = {}

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        key = (scope, source_run_id)
        key_lock = self.key_locks.setdefault(key, threading.Lock())
        if not key_lock.acquire(blocking=False):
            return {"granted": self.is_live_holder(key, new_run_id)}
        try:
            with self.acquire_lock():
                return self.try_claim(key, new_run_id)
        finally:
            key_lock.release()

    def is_live_holder(self, key, run_id):
        claim = self.claims.get(key)
        return bool(claim) and claim["holder"] == run_id and self.clock() < claim["until"]


class OptimisticRuns(LockedRuns):
    """`update` builds the row outside the lock, and retries if the stored row has changed."""

    def update(self, run_id, scope, run, *, expect_rev=None):
        while True:
            snapshot = self.rows.get(run_id)
            row = self.build_next_row(run_id, scope, run, expect_rev)
            if row is None:
                return False
            if self.compare_and_swap(run_id, snapshot, row):
                return True

    def compare_and_swap(self, run_id, snapshot, row):
        with self.acquire_lock():
            is_unchanged = self.rows.get(run_id) is snapshot
            if is_unchanged:
                self.rows[run_id] = row
            return is_unchanged


class RowByRowRuns(LockedRuns):
    """Neither a listing nor a sweep is a snapshot."""

    def read_all_rows(self):
        with self.acquire_lock():
            run_ids = list(self.rows)
        rows = []
        for run_id in run_ids:
            if row := self.rows.get(run_id):
                rows.append(row)
        return rows

    def reap(self, scope, now, **bounds):
        reapable_runs = select_runs_to_reap(self.read_all_rows(), scope, now, **bounds)
        return sum(map(self.delete_unless_changed, reapable_runs))

    def delete_unless_changed(self, run):
        with self.acquire_lock():
            is_unchanged = self.rows.get(run["id"]) is run
            if is_unchanged:
                del self.rows[run["id"]]
            return is_unchanged
