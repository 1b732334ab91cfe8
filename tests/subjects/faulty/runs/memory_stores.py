"""In-memory run stores with races between threads."""

from contextlib import contextmanager
from copy import deepcopy

from pytest_sema.reference.runs import (
    WorkflowRunStoreError,
    query_workflow_runs,
    select_runs_to_reap,
)
from tests.subjects.baseline.memory import LockedRuns, OptimisticRuns, RowByRowRuns
from tests.support.faults import register_store_fault


@register_store_fault("runs.put.atomic", field_row=9)
class PutChecksThenSets(LockedRuns):
    def put(self, run_id, run):
        if run_id in self.rows:
            raise WorkflowRunStoreError.already_exists(run_id)
        with self.acquire_lock():
            self.rows[run_id] = deepcopy(run)


@register_store_fault("runs.update.atomic", field_row=10)
class RevComparedOutsideTheLock(OptimisticRuns):
    def compare_and_swap(self, run_id, snapshot, row):
        return super().compare_and_swap(run_id, self.rows.get(run_id), row)


@register_store_fault("runs.update.atomic", check="schedules")
class BlindUpdateGivesUp(OptimisticRuns):
    """An update without `expect_rev` must succeed, but this one does not retry."""

    def update(self, run_id, scope, run, *, expect_rev=None):
        snapshot, row = self.rows.get(run_id), self.build_next_row(run_id, scope, run, expect_rev)
        return row is not None and self.compare_and_swap(run_id, snapshot, row)


@register_store_fault("runs.reap.atomic", check="schedules", field_row=28)
class ReapsARunThatRestarted(RowByRowRuns):
    def delete_unless_changed(self, run):
        with self.acquire_lock():
            return self.rows.pop(run["id"], None) is not None


@register_store_fault("runs.reap.atomic")
class TwoSweepsCountOneRun(RowByRowRuns):
    def delete_unless_changed(self, run):
        with self.acquire_lock():
            return super().delete_unless_changed(run) or run["id"] not in self.rows


@register_store_fault("runs.race.whole-reads", check="schedules")
class ListsWhileTheDictChanges(LockedRuns):
    def list_by_scope(self, scope, **filters):
        return query_workflow_runs(self.rows.values(), scope, **filters)


@register_store_fault("runs.race.whole-reads", check="schedules")
class CacheFilledAfterItWasCleared(LockedRuns):
    """A slow reader puts back in the cache the row that an update has just replaced."""

    def __init__(self):
        super().__init__()
        self.cache = {}

    def get(self, run_id):
        row = self.cache.get(run_id) or self.rows.get(run_id)
        self.cache[run_id] = row
        return deepcopy(row)

    @contextmanager
    def acquire_lock(self):
        with self.lock:
            yield
            self.cache.clear()


@register_store_fault("runs.reap.atomic")
class SurplusCountedThenDeleted(LockedRuns):
    """Two sweeps each count one run too many, and each delete the oldest."""

    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        if max_age_ms is not None or not keep:
            return super().reap(scope, now, max_age_ms=max_age_ms, keep=keep)
        surplus_count = len(select_runs_to_reap(self.read_all_rows(), scope, now, keep=keep))
        with self.acquire_lock():
            finished_count = len(select_runs_to_reap(self.read_all_rows(), scope, now, keep=0))
            return super().reap(scope, now, keep=max(0, finished_count - surplus_count))
