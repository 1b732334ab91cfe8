"""Access to an agent store whose calls may fail at any point.

A write that raises may or may not have committed. The gateway therefore never infers the outcome
from the exception: it reads the row again.
"""

from collections.abc import Awaitable, Callable
from typing import cast

import attrs

from pytest_sema.reference.agents import AgentRecord, BackgroundAgentStore, get_agent_rev
from pytest_sema.reference.calling import call_store
from pytest_sema.reference.clock import Clock, sleep
from pytest_sema.reference.registry.config import RegistryConfig
from pytest_sema.reference.registry.rows import Row, apply_patch

MAX_CONFLICTS = 8
"""The number of consecutive compare-and-swap conflicts that counts as one store error."""

_TRANSITION_FIELDS = (
    "writerId",
    "writerEpoch",
    "status",
    "checkpointToken",
    "parkClaimId",
    "completionId",
)


class StoreUnreachableError(Exception):
    """Every attempt failed. The last error is the cause."""


class ContentionError(Exception):
    def __init__(self) -> None:
        super().__init__(f"the row changed under {MAX_CONFLICTS} writes in a row")


@attrs.frozen
class StoreGateway:
    """Wraps the agent store. If `store` is None, reads behave as on an empty store."""

    store: BackgroundAgentStore | None
    clock: Clock
    config: RegistryConfig

    async def get(self, agent_id: str, scope: str) -> Row | None:
        record = None if self.store is None else await call_store(self.store.get, agent_id, scope)
        return None if record is None else _normalize_record(record)

    async def list_by_scope(self, scope: str) -> list[Row]:
        records = [] if self.store is None else await call_store(self.store.list_by_scope, scope)
        # Stores may order ties differently; sort so that sweeps are deterministic.
        return sorted(map(_normalize_record, records), key=lambda row: row["handle"])

    async def create(self, row: Row) -> bool:
        """Insert `row`. Return False if its handle already exists."""
        assert self.store is not None
        try:
            await call_store(self.store.put, cast(AgentRecord, apply_patch(row, {"rev": None})))
        except Exception as error:
            if getattr(error, "code", None) == "background_agent.already_exists":
                return False
            raise
        return True

    async def swap(self, row: Row) -> Row | None:
        """Compare-and-swap on `row["rev"]`. Return the stored row, or None on a conflict."""
        assert self.store is not None
        stored = {**row, "rev": row["rev"] + 1}
        key = row["handle"], row["scope"]
        record = cast(AgentRecord, stored)
        updated = await call_store(self.store.update, *key, record, expect_rev=row["rev"])
        return stored if updated else None

    async def delete(self, row: Row) -> bool:
        assert self.store is not None
        key = row["handle"], row["scope"]
        return await call_store(self.store.delete_if, *key, expect_rev=row["rev"])

    async def retrying[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        failures = 0
        while True:
            try:
                return await attempt()
            except Exception as error:
                failures += 1
                if failures >= self.config.store_attempts:
                    raise StoreUnreachableError(repr(error)) from error
            if self.config.retry_delay_ms:
                await sleep(self.clock, self.config.retry_delay_ms * 2 ** (failures - 1))

    async def rewrite[T](
        self, agent_id: str, scope: str, decide: Callable[[Row | None], Row | T]
    ) -> Row | T:
        """Read the row, compare-and-swap it with `decide(row)`, and return the stored row.

        If `decide` returns anything other than a row, that value is returned and nothing is
        written. `decide` runs again after each conflict. After `StoreUnreachableError`, the write
        may have committed.
        """
        in_doubt: list[Row] = []

        def is_committed(row: Row | None) -> bool:
            return row is not None and any(_is_same_transition(row, sent) for sent in in_doubt)

        async def attempt() -> Row | T:
            for _ in range(MAX_CONFLICTS):
                row = await self.get(agent_id, scope)
                if is_committed(row):
                    return cast(Row, row)
                decision = decide(row)
                if not isinstance(decision, dict):
                    return decision
                try:
                    if (stored := await self.swap(decision)) is not None:
                        return stored
                except Exception:
                    in_doubt.append(decision)
                    # Read back now, so that the outcome of the last attempt is also known.
                    if is_committed(row := await self.get(agent_id, scope)):
                        return cast(Row, row)
                    raise
            raise ContentionError

        return await self.retrying(attempt)


def _is_same_transition(stored: Row, sent: Row) -> bool:
    return all(stored.get(field) == sent.get(field) for field in _TRANSITION_FIELDS)


def _normalize_record(record: AgentRecord) -> Row:
    """Normalize a record: a store may omit a `rev` of 0 and return integers as floats."""
    return {
        **record,
        "rev": int(get_agent_rev(record)),
        "seq": int(record["seq"]),
        "writerEpoch": int(record["writerEpoch"]),
    }
