"""Matching the calls of a resumed script against the journal."""

import hashlib
from collections.abc import Iterable
from typing import Literal

import attrs

from pytest_sema.reference.journal import (
    JOURNAL_OVERSIZE_ERROR_CODE,
    TaskResult,
    WorkflowJournalEntry,
    call_key_ordinal,
)
from pytest_sema.reference.tasks import TaskSpec, canonical_json

type ReplayStopReason = Literal["missing", "changed", "oversize", "failed"]

_EXPLANATIONS: dict[ReplayStopReason, str] = {
    "missing": "the journal has no result for it",
    "changed": "its spec has changed",
    "oversize": "its result was too large to journal",
    "failed": "it did not complete",
}


def workflow_agent_call_key(ordinal: int, spec: TaskSpec) -> str:
    digest = hashlib.sha256(canonical_json(spec.to_record()).encode()).hexdigest()
    return f"{ordinal}:{digest[:32]}"


@attrs.frozen
class ReplayStop:
    ordinal: int
    reason: ReplayStopReason

    def __str__(self) -> str:
        return f"replay stopped at agent {self.ordinal}: {_EXPLANATIONS[self.reason]}"


class Replay:
    """Replay ends at the first miss: a later call may match yet depend on a re-executed one."""

    def __init__(self, entries: Iterable[WorkflowJournalEntry]) -> None:
        self._entries = {call_key_ordinal(entry["callKey"]): entry for entry in entries}
        self.stop: ReplayStop | None = None

    def take(self, call_key: str) -> TaskResult | None:
        """Return the recorded result, or None if the agent must run. Call in ordinal order."""
        if self.stop is not None:
            return None
        ordinal = call_key_ordinal(call_key)
        if reason := self.get_stop_reason(call_key, self._entries.get(ordinal)):
            self.stop = ReplayStop(ordinal, reason)
            return None
        return self._entries.pop(ordinal)["result"]

    def get_stop_reason(
        self, call_key: str, entry: WorkflowJournalEntry | None
    ) -> ReplayStopReason | None:
        if entry is None:
            return "missing"
        if entry["callKey"] != call_key:
            return "changed"
        if entry["result"]["status"] == "completed":
            return None
        oversize = entry["result"].get("errorCode") == JOURNAL_OVERSIZE_ERROR_CODE
        return "oversize" if oversize else "failed"
