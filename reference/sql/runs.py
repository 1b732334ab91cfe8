"""The workflow run store in SQL. Each row keeps its summary, so that a listing reads no run."""

from collections.abc import Mapping
from typing import ClassVar

from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.retention import require_non_negative
from pytest_sema.reference.runs import (
    WorkflowRun,
    WorkflowRunStatus,
    WorkflowRunStoreError,
    WorkflowRunSummary,
    select_runs_to_reap,
    summarize_workflow_run,
)
from pytest_sema.reference.sql.database import SqlStore

# The databases have different syntax for "no limit", but both accept the largest BIGINT.
_NO_LIMIT = 2**63 - 1


class SqlWorkflowRunStore(SqlStore):
    KIND = "runs"
    TABLES: ClassVar[Mapping[str, str]] = {
        "runs": """
            id TEXT NOT NULL PRIMARY KEY, scope TEXT NOT NULL, rev BIGINT NOT NULL,
            status TEXT NOT NULL, created_at BIGINT NOT NULL, session TEXT NOT NULL,
            summary TEXT NOT NULL, run TEXT NOT NULL""",
    }
    INDEXES: ClassVar[Mapping[str, str]] = {"runs_by_scope": "{ns}_runs (scope, created_at)"}

    def put(self, run_id: str, run: WorkflowRun) -> None:
        inserted = self._db.execute(
            """INSERT INTO {ns}_runs (id, scope, rev, status, created_at, session, summary, run)
            VALUES (:id, :scope, :rev, :status, :created_at, :session, :summary, :run)
            ON CONFLICT (id) DO NOTHING RETURNING id""",
            rev=run.get("rev") or 0,
            **_build_columns({**run, "id": run_id}),
        )
        if not inserted:
            raise WorkflowRunStoreError.already_exists(run_id)

    def get(self, run_id: str) -> WorkflowRun | None:
        rows = self._db.execute("SELECT run, rev FROM {ns}_runs WHERE id = :id", id=run_id)
        if not rows:
            return None
        [(stored, rev)] = rows
        run: WorkflowRun = self._decode(stored, dict, run_id)
        return {**run, "rev": rev}

    def update(
        self, run_id: str, scope: str, run: WorkflowRun, *, expect_rev: int | None = None
    ) -> bool:
        updated = self._db.execute(
            """UPDATE {ns}_runs SET rev = rev + 1, status = :status, created_at = :created_at,
                session = :session, summary = :summary, run = :run
            WHERE id = :id AND scope = :scope AND rev = COALESCE(:expect_rev, rev) RETURNING id""",
            expect_rev=expect_rev,
            **_build_columns({**run, "id": run_id, "scope": scope}),
        )
        return bool(updated)

    def list_by_scope(
        self,
        scope: str,
        *,
        status: WorkflowRunStatus | None = None,
        limit: int | None = None,
        session: str | None = None,
    ) -> list[WorkflowRunSummary]:
        require_non_negative(limit=limit)
        rows = self._db.execute(
            """SELECT summary FROM {ns}_runs WHERE scope = :scope
                AND status = COALESCE(:status, status) AND session = COALESCE(:session, session)
            ORDER BY created_at DESC LIMIT :limit""",
            scope=scope,
            status=status,
            session=None if session is None else compact_json(session),
            limit=_NO_LIMIT if limit is None else limit,
        )
        return [self._decode(summary, dict, scope) for (summary,) in rows]

    def reap(
        self, scope: str, now: int, *, max_age_ms: int | None = None, keep: int | None = None
    ) -> int:
        with self._db.transaction():
            # Rows are locked in id order, so concurrent reaps cannot deadlock.
            rows = self._db.execute(
                """SELECT summary FROM {ns}_runs WHERE scope = :scope AND status <> 'running'
                ORDER BY id {for_update}""",
                scope=scope,
            )
            runs: list[WorkflowRunSummary] = [
                self._decode(summary, dict, scope) for (summary,) in rows
            ]
            expired = select_runs_to_reap(runs, scope, now, max_age_ms=max_age_ms, keep=keep)
            self._db.execute_many("DELETE FROM {ns}_runs WHERE id = :id", expired)
        return len(expired)


def _build_columns(run: WorkflowRun) -> dict[str, object]:
    return {
        "id": run["id"],
        "scope": run["scope"],
        "status": run["status"],
        "created_at": run["createdAt"],
        # JSON-encoded because it may contain NUL. A missing id is `null`, which matches no filter.
        "session": compact_json(run.get("originatingSessionId")),
        "summary": compact_json(summarize_workflow_run(run)),
        "run": compact_json(run),
    }
