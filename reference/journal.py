"""The workflow journal: each agent's result, stored so that a resume can replay it.

The journal also admits resumes. Two resumes of one run would each repeat the side effects after the
replayed prefix, so a resume first takes a claim on (source run, scope). Its engine releases the
claim at the end; if the engine crashes, the claim expires.
"""

import re
import threading
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple, NotRequired, Protocol, TypedDict, runtime_checkable

from pytest_sema.reference.calling import MaybeAwaitable
from pytest_sema.reference.clock import get_epoch_ms
from pytest_sema.reference.encoding import compact_json, get_utf8_size

MAX_JOURNAL_RESULT_BYTES = 1024 * 1024
IN_MEMORY_RESUME_CLAIM_TTL_MS = 60 * 60 * 1000
JOURNAL_OVERSIZE_ERROR_CODE = "workflow.journal_oversize"


class NestedTaskStats(TypedDict, total=False):
    tokens: int
    costMicroUsd: int | None


class TaskStats(TypedDict, total=False):
    tokens: int
    turns: int
    costMicroUsd: int | None
    nested: NestedTaskStats | None


class TaskResult(TypedDict):
    taskId: str
    sessionId: str
    status: str
    stats: TaskStats
    result: NotRequired[str | None]
    structuredOutput: NotRequired[Any]
    errorCode: NotRequired[str | None]
    errorMessage: NotRequired[str | None]
    checkpointToken: NotRequired[str | None]


class WorkflowJournalEntry(TypedDict):
    callKey: str
    result: TaskResult


class ResumeClaimArgs(TypedDict):
    """The keyword arguments of both claim methods."""

    source_run_id: str
    new_run_id: str
    scope: str


class ClaimVerdict(TypedDict):
    granted: bool
    holder: NotRequired[str | None]


class WorkflowJournalStore(Protocol):
    def load(self, run_id: str, scope: str, /) -> MaybeAwaitable[list[WorkflowJournalEntry]]:
        """Return the run's entries in this scope, by ascending ordinal."""

    def append(
        self, run_id: str, scope: str, entry: WorkflowJournalEntry, /
    ) -> MaybeAwaitable[None]:
        """Store the entry, replacing any with the same ordinal. Skip an oversize result."""


@runtime_checkable
class LocatingJournalStore(WorkflowJournalStore, Protocol):
    def locator(self, run_id: str, scope: str, /) -> MaybeAwaitable[str | None]:
        """Return a human-readable location of the run's journal."""


@runtime_checkable
class ClaimingJournalStore(WorkflowJournalStore, Protocol):
    def resume_claim(
        self, *, source_run_id: str, new_run_id: str, scope: str
    ) -> MaybeAwaitable[ClaimVerdict]:
        """Grant the claim if it is free, has expired, or is already held by `new_run_id`."""

    def release_resume_claim(
        self, *, source_run_id: str, new_run_id: str, scope: str
    ) -> MaybeAwaitable[None]:
        """Free the claim if `new_run_id` holds it, and otherwise do nothing."""


def call_key_ordinal(call_key: str) -> int:
    """Return the ordinal of `<ordinal>:<hash>`, or 0 if the key has no numeric prefix."""
    digits = re.match(r"[0-9]+", call_key)
    return int(digits[0]) if digits else 0


def oversize_journal_result(serialized: str, max_bytes: int = MAX_JOURNAL_RESULT_BYTES) -> bool:
    """Whether a result, as `compact_json` writes it, is too large to journal."""
    return get_utf8_size(serialized) > max_bytes


def journal_oversize_tombstone(result: TaskResult, size: int) -> TaskResult:
    """Return the substitute for an oversize result. Its failed status prevents its replay."""
    return {
        "taskId": result["taskId"],
        "sessionId": result["sessionId"],
        "status": "failed",
        "errorCode": JOURNAL_OVERSIZE_ERROR_CODE,
        "errorMessage": f"The result was too large to journal ({size} bytes).",
        "stats": deepcopy(result["stats"]),
    }


class ResumeClaim(NamedTuple):
    holder: str
    expires_at: int

    def excludes(self, new_run_id: str, now: int) -> bool:
        return self.holder != new_run_id and now < self.expires_at


class JournalLimits:
    """The two limits that every reference journal has."""

    def __init__(self, claim_ttl_ms: int, max_result_bytes: int) -> None:
        self.claim_ttl_ms = _require_positive("claim_ttl_ms", claim_ttl_ms)
        self.max_result_bytes = _require_positive("max_result_bytes", max_result_bytes)

    def _is_oversize(self, entry: WorkflowJournalEntry) -> bool:
        return oversize_journal_result(compact_json(entry["result"]), self.max_result_bytes)


def _require_positive(name: str, value: int) -> int:
    if not isinstance(value, int) or value <= 0:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return value


class InMemoryWorkflowJournalStore(JournalLimits):
    def __init__(
        self,
        clock: Callable[[], int] = get_epoch_ms,
        claim_ttl_ms: int = IN_MEMORY_RESUME_CLAIM_TTL_MS,
        max_result_bytes: int = MAX_JOURNAL_RESULT_BYTES,
    ) -> None:
        super().__init__(claim_ttl_ms, max_result_bytes)
        self._clock = clock
        self._lock = threading.Lock()
        self._journals: dict[tuple[str, str], dict[int, WorkflowJournalEntry]] = {}
        self._claims: dict[tuple[str, str], ResumeClaim] = {}

    def load(self, run_id: str, scope: str) -> list[WorkflowJournalEntry]:
        with self._lock:
            journal = self._journals.get((scope, run_id), {})
            return [deepcopy(journal[ordinal]) for ordinal in sorted(journal)]

    def append(self, run_id: str, scope: str, entry: WorkflowJournalEntry) -> None:
        if self._is_oversize(entry):
            return
        with self._lock:
            journal = self._journals.setdefault((scope, run_id), {})
            journal[call_key_ordinal(entry["callKey"])] = deepcopy(entry)

    def resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> ClaimVerdict:
        with self._lock:
            now = self._clock()
            claim = self._claims.get((scope, source_run_id))
            if claim and claim.excludes(new_run_id, now):
                return {"granted": False, "holder": claim.holder}
            self._claims[scope, source_run_id] = ResumeClaim(new_run_id, now + self.claim_ttl_ms)
            return {"granted": True}

    def release_resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> None:
        with self._lock:
            claim = self._claims.get((scope, source_run_id))
            if claim and claim.holder == new_run_id:
                del self._claims[scope, source_run_id]
