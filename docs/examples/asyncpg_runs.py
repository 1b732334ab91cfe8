"""A workflow run store on PostgreSQL, with asyncpg.

Each method is one statement on a pooled connection, so overlapping calls share no transaction and a
cancelled call is atomic. The pool replaces a lost connection. The error propagates and the
statement is not retried, because the server may have run it.

pytest --sema-store=docs/examples/asyncpg_runs.py:open_runs --sema-option dsn=postgresql://...
"""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import asyncpg

Run = dict[str, Any]


class RunAlreadyExists(Exception):
    code = "workflow_run.already_exists"


@asynccontextmanager
async def open_runs(dsn: str, namespace: str) -> AsyncIterator[AsyncpgRuns]:
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,39}", namespace):
        raise ValueError(f"namespace {namespace!r} must be a short lower-case SQL name")
    async with asyncpg.create_pool(dsn, min_size=1, max_size=4) as pool:
        runs = AsyncpgRuns(pool, f"{namespace}_runs")
        await runs.create_table()
        yield runs


class AsyncpgRuns:
    def __init__(self, pool: asyncpg.Pool, table: str) -> None:
        self.pool = pool
        self.table = table

    async def create_table(self) -> None:
        # IF NOT EXISTS is not safe against a replica that starts at the same moment, hence the
        # lock. `body` and `session` are JSON in text columns, as jsonb rejects NUL.
        await self.pool.execute(f"""
            SELECT pg_advisory_xact_lock(hashtext('{self.table}'));
            CREATE TABLE IF NOT EXISTS {self.table} (
                id text PRIMARY KEY, scope text, status text, created_at bigint, ended_at bigint,
                session text, body text, rev bigint DEFAULT 0
            )""")

    async def put(self, run_id: str, run: Run) -> None:
        try:
            await self.pool.execute(
                f"INSERT INTO {self.table} VALUES ($1, $2, $3, $4, $5, $6, $7)",
                run_id,
                run["scope"],
                *build_columns(run),
            )
        except asyncpg.UniqueViolationError:
            raise RunAlreadyExists(run_id) from None

    async def get(self, run_id: str) -> Run | None:
        row = await self.pool.fetchrow(f"SELECT body, rev FROM {self.table} WHERE id = $1", run_id)
        return None if row is None else {**json.loads(row["body"]), "rev": row["rev"]}

    async def update(
        self, run_id: str, scope: str, run: Run, *, expect_rev: int | None = None
    ) -> bool:
        outcome: str = await self.pool.execute(
            f"""UPDATE {self.table} SET rev = rev + 1,
                (status, created_at, ended_at, session, body) = ($3, $4, $5, $6, $7)
            WHERE id = $1 AND scope = $2 AND rev = coalesce($8, rev)""",
            run_id,
            scope,
            *build_columns(run),
            expect_rev,
        )
        return outcome == "UPDATE 1"

    async def list_by_scope(
        self,
        scope: str,
        *,
        status: str | None = None,
        limit: int | None = None,
        session: str | None = None,
    ) -> list[dict[str, Any]]:
        rows = await self.pool.fetch(
            f"""SELECT body FROM {self.table}
            WHERE scope = $1 AND status = coalesce($2, status) AND session = coalesce($3, session)
            ORDER BY created_at DESC LIMIT $4""",
            scope,
            status,
            None if session is None else json.dumps(session),
            limit,
        )
        return [summarize(json.loads(row["body"])) for row in rows]

    async def reap(
        self, scope: str, now: int, *, max_age_ms: int | None = None, keep: int | None = None
    ) -> int:
        # FOR UPDATE keeps a run from going back to running between being chosen and deleted.
        # A bound that is NULL matches nothing.
        outcome: str = await self.pool.execute(
            f"""WITH finished AS (
                SELECT id, created_at, ended_at FROM {self.table}
                WHERE scope = $1 AND status <> 'running' ORDER BY id FOR UPDATE
            ), ranked AS (
                SELECT *, row_number() OVER (ORDER BY created_at DESC, id) AS rank FROM finished
            )
            DELETE FROM {self.table} WHERE id IN (
                SELECT id FROM ranked WHERE coalesce(ended_at, created_at) < $2 OR rank > $3
            )""",
            scope,
            None if max_age_ms is None else now - max_age_ms,
            keep,
        )
        return int(outcome.removeprefix("DELETE "))

    async def destroy(self) -> None:
        await self.pool.execute(f"DROP TABLE IF EXISTS {self.table}")


def build_columns(run: Run) -> tuple[object, ...]:
    session = json.dumps(run.get("originatingSessionId"))
    return run["status"], run["createdAt"], run.get("endedAt"), session, json.dumps(run)


def summarize(run: Run) -> dict[str, Any]:
    copied = ["id", "scope", "status", "createdAt", "startedAt", "endedAt", "name", "description"]
    summary = {
        key: run[key] for key in [*copied, "originatingSessionId"] if run.get(key) is not None
    }
    summary["phaseCount"] = len(run["phases"])
    summary["agentCount"] = len(run["agents"])
    summary["tokens"] = run["stats"]["tokens"] + run["stats"]["nested"]["tokens"]
    if run["phases"]:
        summary["currentPhase"] = run["phases"][-1]["title"]
    if run.get("agentFailures"):
        summary["agentFailures"] = run["agentFailures"]
    return summary
