"""The background-agent store in SQL."""

from collections.abc import Mapping
from typing import ClassVar

from pytest_sema.reference.agents import (
    AgentRecord,
    BackgroundAgentStoreError,
    get_agent_rev,
    select_agents_to_reap,
    settle_stale_agents,
    with_rev,
)
from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.retention import newest_first
from pytest_sema.reference.sql.database import SqlStore

_SELECT_SCOPE = "SELECT record FROM {ns}_agents WHERE scope = :scope"


class SqlBackgroundAgentStore(SqlStore):
    KIND = "agents"
    TABLES: ClassVar[Mapping[str, str]] = {
        "agents": """
            scope TEXT NOT NULL, handle TEXT NOT NULL, rev BIGINT NOT NULL, record TEXT NOT NULL,
            PRIMARY KEY (scope, handle)""",
    }

    def put(self, record: AgentRecord) -> None:
        inserted = self._db.execute(
            """INSERT INTO {ns}_agents (scope, handle, rev, record)
            VALUES (:scope, :handle, 0, :record)
            ON CONFLICT (scope, handle) DO NOTHING RETURNING handle""",
            scope=record["scope"],
            handle=record["handle"],
            record=compact_json(with_rev(record, 0)),
        )
        if not inserted:
            raise BackgroundAgentStoreError.already_exists(record["handle"], record["scope"])

    def get(self, handle: str, scope: str) -> AgentRecord | None:
        records = self._select_records(
            _SELECT_SCOPE + " AND handle = :handle", scope=scope, handle=handle
        )
        return records[0] if records else None

    def update(self, handle: str, scope: str, record: AgentRecord, *, expect_rev: int) -> bool:
        updated = self._db.execute(
            """UPDATE {ns}_agents SET rev = rev + 1, record = :record
            WHERE scope = :scope AND handle = :handle AND rev = :expect_rev RETURNING handle""",
            scope=scope,
            handle=handle,
            expect_rev=expect_rev,
            record=compact_json(with_rev(record, expect_rev + 1)),
        )
        return bool(updated)

    def delete_if(self, handle: str, scope: str, *, expect_rev: int) -> bool:
        deleted = self._db.execute(
            """DELETE FROM {ns}_agents
            WHERE scope = :scope AND handle = :handle AND rev = :expect_rev RETURNING handle""",
            scope=scope,
            handle=handle,
            expect_rev=expect_rev,
        )
        return bool(deleted)

    def list_by_scope(self, scope: str) -> list[AgentRecord]:
        return newest_first(self._select_records(_SELECT_SCOPE, scope=scope))

    def reap(
        self,
        scope: str,
        now: int,
        *,
        max_age_ms: int | None = None,
        keep: int | None = None,
        stale_running_max_age_ms: int | None = None,
    ) -> int:
        with self._db.transaction():
            # Comparing `rev` is not enough: a row that is deleted and recreated returns to rev 0.
            records = self._select_records(
                _SELECT_SCOPE + " ORDER BY handle {for_update}", scope=scope
            )
            expired = select_agents_to_reap(records, now, max_age_ms=max_age_ms, keep=keep)
            self._db.execute_many(
                "DELETE FROM {ns}_agents WHERE scope = :scope AND handle = :handle", expired
            )
            for settled in settle_stale_agents(records, now, stale_running_max_age_ms):
                self.update(
                    settled["handle"], scope, settled, expect_rev=get_agent_rev(settled) - 1
                )
        return len(expired)

    def _select_records(self, statement: str, scope: str, **values: str) -> list[AgentRecord]:
        rows = self._db.execute(statement, scope=scope, **values)
        return [self._decode(record, dict, scope) for (record,) in rows]
