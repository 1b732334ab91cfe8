"""The checkpoint store: suspended tasks, each waiting for one decision.

The declarations use this store without declaring it, so this project defines the interface.
"""

import threading
from copy import deepcopy
from typing import Any, Literal, NotRequired, Protocol, Self, TypedDict

from pytest_sema.reference.calling import MaybeAwaitable
from pytest_sema.reference.errors import StoreError

type CheckpointStatus = Literal["pending", "resolved", "expired"]


class Checkpoint(TypedDict):
    token: str
    scope: str
    sessionId: str
    status: CheckpointStatus
    createdAt: int
    state: dict[str, Any]
    decision: NotRequired[dict[str, Any] | None]


class CheckpointSummary(TypedDict):
    token: str
    sessionId: NotRequired[str]
    createdAt: NotRequired[int]


class CheckpointError(StoreError):
    @classmethod
    def already_exists(cls, token: str) -> Self:
        return cls("checkpoint.already_exists", f"checkpoint {token!r} already exists")


class CheckpointStore(Protocol):
    def put(self, token: str, checkpoint: Checkpoint, /) -> MaybeAwaitable[None]:
        """Create the checkpoint. A duplicate in any scope raises `checkpoint.already_exists`."""

    def get(self, token: str, /) -> MaybeAwaitable[Checkpoint | None]:
        """Return the checkpoint, regardless of its status."""

    def resolve(self, token: str, scope: str, decision: dict[str, Any], /) -> MaybeAwaitable[bool]:
        """Store the decision, if the checkpoint is pending in this scope."""

    def expire(self, token: str, scope: str, /) -> MaybeAwaitable[bool]:
        """Mark the checkpoint expired, if it is pending in this scope."""

    def list_by_scope(self, scope: str, /) -> MaybeAwaitable[list[CheckpointSummary]]:
        """Return the pending checkpoints, in any order."""


def is_pending_in(checkpoint: Checkpoint, scope: str) -> bool:
    return checkpoint["scope"] == scope and checkpoint["status"] == "pending"


def summarize_checkpoint(checkpoint: Checkpoint) -> CheckpointSummary:
    return {
        "token": checkpoint["token"],
        "sessionId": checkpoint["sessionId"],
        "createdAt": checkpoint["createdAt"],
    }


class InMemoryCheckpointStore:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._checkpoints: dict[str, Checkpoint] = {}

    def put(self, token: str, checkpoint: Checkpoint) -> None:
        with self._lock:
            if token in self._checkpoints:
                raise CheckpointError.already_exists(token)
            self._checkpoints[token] = deepcopy(checkpoint)

    def get(self, token: str) -> Checkpoint | None:
        with self._lock:
            return deepcopy(self._checkpoints.get(token))

    def resolve(self, token: str, scope: str, decision: dict[str, Any]) -> bool:
        with self._lock:
            checkpoint = self._checkpoints.get(token)
            if checkpoint is None or not is_pending_in(checkpoint, scope):
                return False
            checkpoint["decision"] = deepcopy(decision)
            checkpoint["status"] = "resolved"
            return True

    def expire(self, token: str, scope: str) -> bool:
        with self._lock:
            checkpoint = self._checkpoints.get(token)
            if checkpoint is None or not is_pending_in(checkpoint, scope):
                return False
            checkpoint["status"] = "expired"
            return True

    def list_by_scope(self, scope: str) -> list[CheckpointSummary]:
        with self._lock:
            return [
                summarize_checkpoint(checkpoint)
                for checkpoint in self._checkpoints.values()
                if is_pending_in(checkpoint, scope)
            ]
