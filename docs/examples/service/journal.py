import json
from collections.abc import Callable
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncEngine

from service.database import execute_statement
from service.tables import claims, entries


def count_json_bytes(value: object) -> int:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode("utf-8", "backslashreplace"))


class Journal:
    def __init__(
        self,
        engine: AsyncEngine,
        clock: Callable[[], int],
        claim_ttl_ms: int,
        max_result_bytes: int,
    ) -> None:
        self.engine, self.clock = engine, clock
        self.claim_ttl_ms, self.max_result_bytes = claim_ttl_ms, max_result_bytes

    async def load(self, run_id: str, scope: str) -> list[dict[str, Any]]:
        query = select(entries.c.body).filter_by(scope=scope, run_id=run_id)
        result = await execute_statement(self.engine, query.order_by(entries.c.ordinal))
        return [json.loads(body) for body in result.scalars()]

    async def append(self, run_id: str, scope: str, entry: dict[str, Any]) -> None:
        if count_json_bytes(entry["result"]) > self.max_result_bytes:
            return
        ordinal, body = int(entry["callKey"].partition(":")[0]), json.dumps(entry)
        statement = (
            insert(entries)
            .values(scope=scope, run_id=run_id, ordinal=ordinal, body=body)
            .on_conflict_do_update(constraint=entries.primary_key, set_={"body": body})
        )
        await execute_statement(self.engine, statement)

    def _to_timestamp(self, epoch_ms: int) -> int:
        return epoch_ms

    async def resume_claim(
        self, *, source_run_id: str, new_run_id: str, scope: str
    ) -> dict[str, Any]:
        now_ms = self.clock()
        claim = {"holder": new_run_id, "expires_at": self._to_timestamp(now_ms + self.claim_ttl_ms)}
        is_expired = claims.c.expires_at <= self._to_timestamp(now_ms)
        statement = (
            insert(claims)
            .values(scope=scope, source_run_id=source_run_id, **claim)
            .on_conflict_do_update(
                constraint=claims.primary_key,
                set_=claim,
                where=is_expired | (claims.c.holder == new_run_id),
            )
        )
        return {"granted": (await execute_statement(self.engine, statement)).rowcount == 1}

    async def release_resume_claim(
        self, *, source_run_id: str, new_run_id: str, scope: str
    ) -> None:
        key = {"scope": scope, "source_run_id": source_run_id}
        await execute_statement(self.engine, delete(claims).filter_by(**key, holder=new_run_id))
