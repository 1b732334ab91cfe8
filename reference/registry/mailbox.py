"""Mailboxes of agents that are not running: the protocol for `reap`, and an in-memory store."""

from copy import deepcopy
from typing import Any, Protocol

from pytest_sema.reference.calling import MaybeAwaitable


class Mailbox(Protocol):
    def drop(self, scope: str, handle: str, /) -> MaybeAwaitable[None]:
        """Discard the agent's messages. An unknown agent is not an error."""


class InMemoryMailbox:
    def __init__(self) -> None:
        self._messages: dict[tuple[str, str], list[Any]] = {}

    async def post(self, scope: str, handle: str, message: Any) -> None:
        self._messages.setdefault((scope, handle), []).append(deepcopy(message))

    async def peek(self, scope: str, handle: str) -> list[Any]:
        return deepcopy(self._messages.get((scope, handle), []))

    async def take(self, scope: str, handle: str) -> list[Any]:
        """Remove and return the messages, oldest first."""
        return self._messages.pop((scope, handle), [])

    async def drop(self, scope: str, handle: str) -> None:
        await self.take(scope, handle)
