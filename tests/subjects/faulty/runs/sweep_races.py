"""Sweeps that race inside one SQL statement."""

from pytest_sema.reference.runs import select_runs_to_reap
from tests.subjects.baseline.sql import ForUpdateRuns
from tests.support.faults import register_store_fault


@register_store_fault("runs.reap.atomic", check="schedules")
class ChecksStatusInASubquery(ForUpdateRuns):
    """After waiting for a row lock, PostgreSQL rechecks only the outer condition."""

    def reap(self, scope, now, **policy):
        deleted_count = 0
        for run in select_runs_to_reap(self.list_by_scope(scope), scope, now, **policy):
            rows = self._db.execute(
                """DELETE FROM {ns}_runs WHERE id IN
                (SELECT id FROM {ns}_runs WHERE id = :id AND status <> 'running') RETURNING id""",
                id=run["id"],
            )
            deleted_count += len(rows)
        return deleted_count
