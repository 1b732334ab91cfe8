"""Admission control: a guard within one process, and the resume claim across processes.

A claim call cannot be cancelled: a sync store runs on another thread, and a request may already
have reached the server. A run that stops waiting can therefore still be granted the claim. So the
call runs as a task that is never cancelled, and the release waits for its verdict without a
timeout.
"""

import asyncio
import re
import threading

from pytest_sema.reference.calling import call_store
from pytest_sema.reference.detached import detach
from pytest_sema.reference.journal import ClaimVerdict, ResumeClaimArgs, WorkflowJournalStore
from pytest_sema.reference.run_error import RunError

_MAX_HOLDER_CHARS = 64


class ProcessGuard:
    """Tracks a process's active runs, and holds claims for journals that do not support them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_run_scopes: dict[str, str] = {}
        self._holders: dict[tuple[str, str], str] = {}

    def enter(self, run_id: str, scope: str, source_run_id: str | None) -> None:
        with self._lock:
            if run_id in self._active_run_scopes:
                raise RunError("workflow.duplicate_run", f"run {run_id!r} is already active")
            if source_run_id is not None and self._active_run_scopes.get(source_run_id) == scope:
                raise RunError(
                    "workflow.source_active", f"cannot resume {source_run_id!r}: it is still active"
                )
            self._active_run_scopes[run_id] = scope

    def leave(self, run_id: str) -> None:
        with self._lock:
            del self._active_run_scopes[run_id]

    async def resume_claim(
        self, *, source_run_id: str, new_run_id: str, scope: str
    ) -> ClaimVerdict:
        with self._lock:
            holder = self._holders.setdefault((scope, source_run_id), new_run_id)
        return {"granted": holder == new_run_id, "holder": holder}

    async def release_resume_claim(
        self, *, source_run_id: str, new_run_id: str, scope: str
    ) -> None:
        with self._lock:
            if self._holders.get((scope, source_run_id)) == new_run_id:
                del self._holders[scope, source_run_id]


class ClaimLease:
    """One resume's claim, from the request to the release."""

    def __init__(
        self, journal: WorkflowJournalStore, guard: ProcessGuard, key: ResumeClaimArgs
    ) -> None:
        self.key = key
        claim = getattr(journal, "resume_claim", None)
        self._claim = claim or guard.resume_claim
        self._release = getattr(journal if claim else guard, "release_resume_claim", None)
        self._verdict: asyncio.Task[ClaimVerdict] | None = None

    async def acquire(self) -> None:
        """Raises `RunError` on a refusal, and whatever the store raises."""
        self._verdict = detach(call_store(self._claim, **self.key))
        await asyncio.wait([self._verdict])
        verdict = self._verdict.result()
        if not verdict["granted"]:
            raise RunError(
                "workflow.resume_refused",
                f"cannot resume {self.key['source_run_id']!r}: "
                f"{_format_holder(verdict.get('holder'))} is already resuming it",
            )

    async def release(self) -> None:
        """Wait for the claim's verdict, and release the claim if it was granted."""
        if self._verdict is None or self._release is None:
            return
        await asyncio.wait([self._verdict])
        if self._verdict.exception() is None and self._verdict.result()["granted"]:
            await call_store(self._release, **self.key)


def _format_holder(holder: object) -> str:
    """Truncate and sanitize `holder`, which is untrusted text that reaches logs and prompts."""
    if not holder:
        return "another run"
    return "run " + re.sub(r"[^A-Za-z0-9_-]", "?", str(holder)[:_MAX_HOLDER_CHARS])
