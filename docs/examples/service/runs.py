import json
from typing import Any

from sqlalchemy import BigInteger, delete, false, func, literal, select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncEngine

from service.database import execute_statement
from service.tables import runs

Run = dict[str, Any]
_SUMMARY_FIELDS = ("id", "scope", "status", "createdAt", "startedAt", "endedAt", "name")


class RunAlreadyExists(Exception):
    code = "workflow_run.already_exists"


class Runs:
    def __init__(self, engine: AsyncEngine) -> None:
        self.engine = engine

    async def put(self, run_id: str, run: Run) -> None:
        statement = insert(runs).values(id=run_id, scope=run["scope"], rev=0, **build_columns(run))
        if not (await execute_statement(self.engine, statement.on_conflict_do_nothing())).rowcount:
            raise RunAlreadyExists(run_id)

    async def get(self, run_id: str) -> Run | None:
        query = select(runs.c.body, runs.c.rev).filter_by(id=run_id)
        row = (await execute_statement(self.engine, query)).first()
        return None if row is None else {**json.loads(row.body), "rev": row.rev}

    async def update(
        self, run_id: str, scope: str, run: Run, *, expect_rev: int | None = None
    ) -> bool:
        statement = update(runs).filter_by(id=run_id, scope=scope)
        if expect_rev is not None:
            statement = statement.filter_by(rev=expect_rev)
        statement = statement.values(rev=runs.c.rev + 1, **build_columns(run))
        return (await execute_statement(self.engine, statement)).rowcount == 1

    async def list_by_scope(
        self,
        scope: str,
        *,
        status: str | None = None,
        limit: int | None = None,
        session: str | None = None,
    ) -> list[dict[str, Any]]:
        query = select(runs.c.body).filter_by(scope=scope).order_by(runs.c.created_at.desc())
        if status is not None:
            query = query.filter_by(status=status)
        if session is not None:
            query = query.filter_by(session=json.dumps(session))
        if limit is not None:
            query = query.limit(literal(limit, BigInteger))
        result = await execute_statement(self.engine, query)
        return [summarize_run(json.loads(body)) for body in result.scalars()]

    async def reap(
        self, scope: str, now: int, *, max_age_ms: int | None = None, keep: int | None = None
    ) -> int:
        # FOR UPDATE keeps a run from going back to running between being chosen and deleted.
        finished = (
            select(runs.c.id, runs.c.created_at, runs.c.ended_at)
            .where(runs.c.scope == scope, runs.c.status != "running")
            .order_by(runs.c.id)
            .with_for_update()
            .cte()
        )
        rank = func.row_number(type_=BigInteger).over(order_by=finished.c.created_at.desc())
        ranked = select(finished, rank.label("rank")).cte()
        is_expired = false()
        if max_age_ms is not None:
            is_expired |= func.coalesce(ranked.c.ended_at, ranked.c.created_at) < now - max_age_ms
        if keep is not None:
            is_expired |= ranked.c.rank > keep
        statement = delete(runs).where(runs.c.id.in_(select(ranked.c.id).where(is_expired)))
        return (await execute_statement(self.engine, statement)).rowcount


def build_columns(run: Run) -> dict[str, object]:
    return {
        "status": run["status"],
        "created_at": run["createdAt"],
        "ended_at": run.get("endedAt"),
        "session": json.dumps(run.get("originatingSessionId")),
        "body": json.dumps(run),
    }


def summarize_run(run: Run) -> dict[str, Any]:
    fields = (*_SUMMARY_FIELDS, "description", "originatingSessionId")
    summary = {name: run[name] for name in fields if run.get(name) is not None}
    summary["phaseCount"] = len(run["phases"])
    summary["agentCount"] = len(run["agents"])
    summary["tokens"] = run["stats"]["tokens"] + run["stats"]["nested"]["tokens"]
    if run["phases"]:
        summary["currentPhase"] = run["phases"][-1]["title"]
    if run.get("agentFailures"):
        summary["agentFailures"] = run["agentFailures"]
    return summary
