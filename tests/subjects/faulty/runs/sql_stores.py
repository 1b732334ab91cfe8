"""SQL run stores with missing or incomplete transactions."""

import json
from contextlib import contextmanager, nullcontext

from pytest_sema.reference import (
    PostgresWorkflowRunStore,
    SqliteWorkflowRunStore,
)
from pytest_sema.reference.runs import (
    WorkflowRunStoreError,
    select_runs_to_reap,
)
from tests.subjects.baseline.sql import ForUpdateRuns, ImmediateRuns
from tests.support.faults import register_store_fault


class PutSelectsThenInserts:
    """The loser of two puts gets the driver's error, which has no code."""

    def put(self, run_id, run):
        if self.get(run_id) is not None:
            raise WorkflowRunStoreError.already_exists(run_id)
        with self._db.transaction():
            self._db.execute(
                "INSERT INTO {ns}_runs VALUES (:id, :scope, -1, '', 0, '', '', '')",
                id=run_id,
                scope=run["scope"],
            )
            self.update(run_id, run["scope"], run)


class ReapSelectsThenDeletes:
    def reap(self, scope, now, **bounds):
        reapable_runs = select_runs_to_reap(self.list_by_scope(scope), scope, now, **bounds)
        delete = "DELETE FROM {ns}_runs WHERE id = :id RETURNING id"
        return sum(len(self._db.execute(delete, id=run["id"])) for run in reapable_runs)


@register_store_fault("runs.put.atomic", field_row=9)
class SqlitePutSelectsThenInserts(PutSelectsThenInserts, SqliteWorkflowRunStore):
    pass


@register_store_fault("runs.put.atomic", field_row=9)
class PostgresPutSelectsThenInserts(PutSelectsThenInserts, PostgresWorkflowRunStore):
    pass


@register_store_fault("runs.reap.atomic", check="schedules", field_row=28)
class SqliteReapSelectsThenDeletes(ReapSelectsThenDeletes, SqliteWorkflowRunStore):
    pass


@register_store_fault("runs.reap.atomic", check="schedules", field_row=28)
class PostgresReapSelectsThenDeletes(ReapSelectsThenDeletes, PostgresWorkflowRunStore):
    pass


@register_store_fault("runs.reap.atomic", check="deep-schedules")
class ReapGuardedByRevAlone(SqliteWorkflowRunStore):
    """A row that another sweep deleted, and that was then put again, is back at its first rev."""

    def reap(self, scope, now, **bounds):
        rows = self._db.execute("SELECT summary, rev FROM {ns}_runs WHERE scope = :s", s=scope)
        runs = [json.loads(summary) | {"rev": rev} for summary, rev in rows]
        delete = "DELETE FROM {ns}_runs WHERE id = :id AND rev = :rev RETURNING id"
        return sum(
            len(self._db.execute(delete, id=run["id"], rev=run["rev"]))
            for run in select_runs_to_reap(runs, scope, now, **bounds)
        )


@register_store_fault("runs.update.atomic", field_row=10)
class SqliteUpdateInAutocommit(ImmediateRuns):
    def open_transaction(self):
        return nullcontext()


@register_store_fault("runs.update.atomic")
class SqliteDeferredTransaction(ImmediateRuns):
    """Upgrading a read transaction to a write fails immediately, despite the busy timeout."""

    @contextmanager
    def open_transaction(self):
        with self._db._use_connection() as connection, connection:
            self._db.execute("BEGIN")
            yield


@register_store_fault("runs.update.atomic", check="schedules", field_row=10)
class PostgresUpdateWithoutForUpdate(ForUpdateRuns):
    row_lock = ""


@register_store_fault("runs.shared.open-race", field_row=31)
class PostgresReplicasRaceToCreateTables(PostgresWorkflowRunStore):
    def _create_or_check_tables(self):
        self._db.execute("COMMIT")  # releases the schema lock
        super()._create_or_check_tables()
