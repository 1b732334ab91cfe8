"""The background-agent store: one row per agent, which records the replica that owns it.

The declarations use this store without declaring it, so this project defines the interface. A new
row's `rev` is 0 and each write adds exactly 1: `update` returns only a boolean, so the writer must
be able to compute the next `expect_rev`.
"""

import threading
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Literal, NotRequired, Protocol, Self, TypedDict

from pytest_sema.reference.calling import MaybeAwaitable
from pytest_sema.reference.errors import StoreError
from pytest_sema.reference.retention import newest_first, require_non_negative, select_expired_rows

STALE_RUNNING_ERROR = "The agent showed no sign of life for too long, so the system stopped it."

type AgentStatus = Literal["running", "parked", "completed", "failed", "killed"]


class AgentRecord(TypedDict):
    handle: str
    scope: str
    status: AgentStatus
    createdAt: int
    updatedAt: int
    seq: int
    writerId: str
    writerEpoch: int
    endedAt: NotRequired[int | None]
    rev: NotRequired[int | None]
    name: NotRequired[str | None]
    description: NotRequired[str | None]
    owner: NotRequired[str | None]
    sessionId: NotRequired[str | None]
    parentSessionId: NotRequired[str | None]
    rootSessionId: NotRequired[str | None]
    sessionScoped: NotRequired[bool | None]
    checkpointToken: NotRequired[str | None]
    parkClaimId: NotRequired[str | None]
    stoppedBy: NotRequired[str | None]
    result: NotRequired[str | None]
    resultFull: NotRequired[str | None]
    resultIsPartial: NotRequired[bool | None]
    error: NotRequired[str | None]
    errorCode: NotRequired[str | None]
    errorRetryable: NotRequired[bool | None]
    errorRetryAfterMs: NotRequired[int | None]
    completionId: NotRequired[str | None]
    orgAdmission: NotRequired[dict[str, Any] | None]


class BackgroundAgentStoreError(StoreError):
    @classmethod
    def already_exists(cls, handle: str, scope: str) -> Self:
        return cls(
            "background_agent.already_exists",
            f"background agent {handle!r} already exists in scope {scope!r}",
        )


class BackgroundAgentStore(Protocol):
    def put(self, record: AgentRecord, /) -> MaybeAwaitable[None]:
        """Create the row. A duplicate in its scope raises `background_agent.already_exists`."""

    def get(self, handle: str, scope: str, /) -> MaybeAwaitable[AgentRecord | None]: ...

    def update(
        self, handle: str, scope: str, record: AgentRecord, /, *, expect_rev: int
    ) -> MaybeAwaitable[bool]:
        """Replace the whole row, if it exists at `expect_rev`."""

    def delete_if(self, handle: str, scope: str, /, *, expect_rev: int) -> MaybeAwaitable[bool]:
        """Delete the row, whatever its status, if it exists at `expect_rev`."""

    def list_by_scope(self, scope: str, /) -> MaybeAwaitable[list[AgentRecord]]:
        """Return the scope's rows by descending `createdAt`."""

    def reap(
        self,
        scope: str,
        now: int,
        /,
        *,
        max_age_ms: int | None = None,
        keep: int | None = None,
        stale_running_max_age_ms: int | None = None,
    ) -> MaybeAwaitable[int]:
        """Delete and count the terminal rows past either bound; mark stale running rows failed."""


def is_terminal_agent_status(status: AgentStatus) -> bool:
    return status in ("completed", "failed", "killed")


def get_agent_rev(record: AgentRecord) -> int:
    return record.get("rev") or 0


def with_rev(record: AgentRecord, rev: int) -> AgentRecord:
    return {**record, "rev": rev}


def select_agents_to_reap(
    records: Iterable[AgentRecord],
    now: int,
    *,
    max_age_ms: int | None = None,
    keep: int | None = None,
) -> list[AgentRecord]:
    """Return the rows of one scope that `reap` deletes."""
    terminal = (record for record in records if is_terminal_agent_status(record["status"]))
    return select_expired_rows(terminal, now, max_age_ms=max_age_ms, keep=keep)


def settle_stale_agents(
    records: Iterable[AgentRecord], now: int, stale_running_max_age_ms: int | None
) -> list[AgentRecord]:
    """Return a failed replacement for each running row whose `updatedAt` is too old."""
    require_non_negative(stale_running_max_age_ms=stale_running_max_age_ms)
    if stale_running_max_age_ms is None:
        return []
    return [
        {
            **record,
            "status": "failed",
            "stoppedBy": "system",
            "error": STALE_RUNNING_ERROR,
            "endedAt": now,
            "updatedAt": now,
            "rev": get_agent_rev(record) + 1,
        }
        for record in records
        if record["status"] == "running" and record["updatedAt"] < now - stale_running_max_age_ms
    ]


class InMemoryBackgroundAgentStore:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scopes: dict[str, dict[str, AgentRecord]] = {}

    def put(self, record: AgentRecord) -> None:
        handle, scope = record["handle"], record["scope"]
        with self._lock:
            rows = self._scopes.setdefault(scope, {})
            if handle in rows:
                raise BackgroundAgentStoreError.already_exists(handle, scope)
            rows[handle] = deepcopy(with_rev(record, 0))

    def get(self, handle: str, scope: str) -> AgentRecord | None:
        with self._lock:
            return deepcopy(self._get_rows(scope).get(handle))

    def update(self, handle: str, scope: str, record: AgentRecord, *, expect_rev: int) -> bool:
        with self._lock:
            if not self._has_rev(handle, scope, expect_rev):
                return False
            self._scopes[scope][handle] = deepcopy(with_rev(record, expect_rev + 1))
            return True

    def delete_if(self, handle: str, scope: str, *, expect_rev: int) -> bool:
        with self._lock:
            if not self._has_rev(handle, scope, expect_rev):
                return False
            del self._scopes[scope][handle]
            return True

    def list_by_scope(self, scope: str) -> list[AgentRecord]:
        with self._lock:
            return deepcopy(newest_first(self._get_rows(scope).values()))

    def reap(
        self,
        scope: str,
        now: int,
        *,
        max_age_ms: int | None = None,
        keep: int | None = None,
        stale_running_max_age_ms: int | None = None,
    ) -> int:
        with self._lock:
            rows = self._get_rows(scope)
            expired = select_agents_to_reap(rows.values(), now, max_age_ms=max_age_ms, keep=keep)
            settled = settle_stale_agents(rows.values(), now, stale_running_max_age_ms)
            for record in expired:
                del rows[record["handle"]]
            for record in settled:
                rows[record["handle"]] = record
            return len(expired)

    def _get_rows(self, scope: str) -> dict[str, AgentRecord]:
        return self._scopes.get(scope, {})

    def _has_rev(self, handle: str, scope: str, rev: int) -> bool:
        record = self._get_rows(scope).get(handle)
        return record is not None and get_agent_rev(record) == rev
