"""Updating a row's fields after registration, and probing whether the row is stored."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from pytest_sema.reference.registry.core import RegistryCore
from pytest_sema.reference.registry.handle import AgentHandle
from pytest_sema.reference.registry.lane import DropReason, WriteLane
from pytest_sema.reference.registry.rows import CLEAR_PARK_FIELDS, Patch

_GUARDED_FIELDS = frozenset(
    (
        *("handle", "scope", "rev", "writerId", "writerEpoch"),
        *("status", "seq", "completionId", "createdAt", "updatedAt", "endedAt"),
        *CLEAR_PARK_FIELDS,
    )
)
_TEXT_FIELDS = frozenset(
    (
        *("name", "description", "owner", "sessionId", "parentSessionId", "rootSessionId"),
        *("stoppedBy", "result", "resultFull", "error"),
    )
)

_ADMISSION_WARNINGS: dict[DropReason, str] = {
    "refused": "was not recorded, because this agent's durable writes have stopped",
    "unwritten": "is not recorded yet, because the store kept failing",
}


class Durability(RegistryCore):
    def write(self, agent_id: str, patch: Patch, clear: Iterable[str] = ()) -> None:
        """Set and clear fields now, and queue the same for the store. Unknown ids are ignored."""
        if isinstance(clear, str):
            raise TypeError(f"clear must be a collection of field names, such as [{clear!r}]")
        patch = {**patch, **dict.fromkeys(clear)}
        if guarded := sorted(_GUARDED_FIELDS.intersection(patch)):
            raise ValueError(f"only the registry's own transitions may write {', '.join(guarded)}")
        for field, value in patch.items():
            if field in _TEXT_FIELDS and not isinstance(value, str | None):
                raise TypeError(f"{field} must be text, not {value!r}")
        if (handle := self._table.get(agent_id)) is not None:
            self._write(handle, patch)

    def bind_session(self, agent_id: str, session_id: str) -> None:
        """Anchor the row to the agent's transcript, which is created after registration."""
        self.write(agent_id, {"sessionId": session_id})

    def release_transcript_anchor(self, agent_id: str) -> None:
        """Call this when releasing a transcript, or a late write stores a dangling sessionId."""
        self.write(agent_id, {}, clear=["sessionId"])

    def record_org_admission(self, agent_id: str, verdict: dict[str, Any]) -> None:
        """Store `verdict`. Warn if the write fails: a revival would use a more permissive one."""

        def warn_dropped(reason: DropReason) -> None:
            message = f"the org-memory admission verdict {_ADMISSION_WARNINGS[reason]}"
            self._warn(f"admission_{reason}", agent_id, message)

        if (handle := self._table.get(agent_id)) is not None:
            self._write(handle, {"orgAdmission": verdict}, warn_dropped)

    def is_armed(self, agent_id: str) -> bool:
        """Whether writes are being attempted. Only `row_probe` confirms that one committed."""
        handle = self._table.get(agent_id)
        return handle is not None and handle.lane is not None and not handle.lane.retired

    def row_probe(self, agent_id: str) -> Callable[[], Awaitable[bool]] | None:
        """Return a function that flushes the agent's writes and reports whether its row exists.

        It keeps working after the handle has been collected, and across revivals.
        """
        handle = self._table.get(agent_id)
        if handle is None or handle.lane is None:
            return None
        return self._make_row_probe(handle)

    def _make_row_probe(self, handle: AgentHandle) -> Callable[[], Awaitable[bool]]:
        return partial(self._row_exists, lambda: handle.lane)

    async def _row_exists(self, current_lane: Callable[[], WriteLane | None]) -> bool:
        lane = None
        # A revival that was in flight replaces the lane while it is being drained.
        while (latest := current_lane()) is not None and latest is not lane:
            lane = latest
            await lane.drain()
            if lane.behind:
                lane.write({})
                await lane.drain()
        return lane is not None and lane.created and not lane.retired
