"""Transcript sessions: the protocol that the joint reap needs, and an in-memory store."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NotRequired, Protocol, TypedDict

import attrs

from pytest_sema.reference.calling import MaybeAwaitable
from pytest_sema.reference.clock import get_epoch_ms


class PlacedSession(TypedDict):
    """A transcript and the row it was made for, or `tupleIncomplete` if that is unknown."""

    sessionId: str
    placedAt: int
    scope: NotRequired[str]
    handle: NotRequired[str]
    tupleIncomplete: NotRequired[bool]


class TranscriptSessions(Protocol):
    """It may also have `unpin` and `list_placed`, as `InMemoryTranscriptStore` does."""

    def release(self, session_id: str, /) -> MaybeAwaitable[None]:
        """Delete the transcript for every process. An unknown id is not an error."""


@attrs.define
class _Transcript:
    placement: PlacedSession
    messages: list[Any] = attrs.Factory(list)
    pinned: bool = False


class InMemoryTranscriptStore:
    def __init__(self, clock: Callable[[], int] = get_epoch_ms) -> None:
        self._clock = clock
        self._transcripts: dict[str, _Transcript] = {}

    async def place(
        self, session_id: str, *, scope: str | None = None, handle: str | None = None
    ) -> None:
        """Start an empty transcript for the agent `handle`."""
        if session_id in self._transcripts:
            raise ValueError(f"transcript session {session_id!r} already exists")
        placement: PlacedSession = {"sessionId": session_id, "placedAt": self._clock()}
        if scope is None or handle is None:
            placement["tupleIncomplete"] = True
        else:
            placement["scope"], placement["handle"] = scope, handle
        self._transcripts[session_id] = _Transcript(placement)

    async def append(self, session_id: str, message: Any) -> None:
        self._require_transcript(session_id).messages.append(deepcopy(message))

    async def read(self, session_id: str) -> list[Any] | None:
        transcript = self._transcripts.get(session_id)
        return None if transcript is None else deepcopy(transcript.messages)

    async def pin(self, session_id: str) -> None:
        """Make `release` fail until `unpin`."""
        self._require_transcript(session_id).pinned = True

    async def unpin(self, session_id: str) -> None:
        if session_id in self._transcripts:
            self._transcripts[session_id].pinned = False

    async def release(self, session_id: str) -> None:
        if session_id in self._transcripts and self._transcripts[session_id].pinned:
            raise ValueError(f"transcript session {session_id!r} is pinned; unpin it first")
        self._transcripts.pop(session_id, None)

    async def list_placed(
        self, kind: str, *, older_than_ms: int | None = None, scope: str | None = None
    ) -> list[PlacedSession]:
        """A placement of unknown scope is listed under every scope."""
        if kind != "subagent":
            raise ValueError(f"the only kind of placed session is 'subagent', not {kind!r}")
        placements = (transcript.placement for transcript in self._transcripts.values())
        return [
            placed.copy()
            for placed in placements
            if (scope is None or placed.get("scope", scope) == scope)
            and (older_than_ms is None or placed["placedAt"] < self._clock() - older_than_ms)
        ]

    def _require_transcript(self, session_id: str) -> _Transcript:
        if session_id not in self._transcripts:
            raise LookupError(f"transcript session {session_id!r} was released or never placed")
        return self._transcripts[session_id]
