"""The checkpoint store in SQL. `record` is immutable; `status` and `decision` hold the outcome."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pytest_sema.reference.checkpoints import (
    Checkpoint,
    CheckpointError,
    CheckpointStatus,
    CheckpointSummary,
    summarize_checkpoint,
)
from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.sql.database import SqlStore


class SqlCheckpointStore(SqlStore):
    KIND = "checkpoints"
    TABLES: ClassVar[Mapping[str, str]] = {
        "checkpoints": """
            token TEXT NOT NULL PRIMARY KEY, scope TEXT NOT NULL,
            status TEXT NOT NULL, decision TEXT, record TEXT NOT NULL""",
    }
    INDEXES: ClassVar[Mapping[str, str]] = {
        "checkpoints_by_scope": "{ns}_checkpoints (scope, status)"
    }

    def put(self, token: str, checkpoint: Checkpoint) -> None:
        inserted = self._db.execute(
            """INSERT INTO {ns}_checkpoints (token, scope, status, record)
            VALUES (:token, :scope, :status, :record)
            ON CONFLICT (token) DO NOTHING RETURNING token""",
            token=token,
            scope=checkpoint["scope"],
            status=checkpoint["status"],
            record=compact_json(checkpoint),
        )
        if not inserted:
            raise CheckpointError.already_exists(token)

    def get(self, token: str) -> Checkpoint | None:
        rows = self._db.execute(
            "SELECT record, status, decision FROM {ns}_checkpoints WHERE token = :token",
            token=token,
        )
        if not rows:
            return None
        [(record, status, decision)] = rows
        checkpoint: Checkpoint = self._decode(record, dict, token)
        checkpoint["status"] = status
        if decision is not None:
            checkpoint["decision"] = self._decode(decision, dict, token)
        return checkpoint

    def resolve(self, token: str, scope: str, decision: dict[str, Any]) -> bool:
        return self._update_pending(token, scope, "resolved", compact_json(decision))

    def expire(self, token: str, scope: str) -> bool:
        return self._update_pending(token, scope, "expired", None)

    def list_by_scope(self, scope: str) -> list[CheckpointSummary]:
        rows = self._db.execute(
            "SELECT record FROM {ns}_checkpoints WHERE scope = :scope AND status = 'pending'",
            scope=scope,
        )
        return [summarize_checkpoint(self._decode(record, dict, scope)) for (record,) in rows]

    def _update_pending(
        self, token: str, scope: str, status: CheckpointStatus, decision: str | None
    ) -> bool:
        updated = self._db.execute(
            """UPDATE {ns}_checkpoints SET status = :status, decision = :decision
            WHERE token = :token AND scope = :scope AND status = 'pending' RETURNING token""",
            token=token,
            scope=scope,
            status=status,
            decision=decision,
        )
        return bool(updated)
