"""The workflow run store: active and finished runs, for listing and inspection."""

import threading
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Literal, NotRequired, Protocol, Self, TypedDict, cast

from pytest_sema.reference.calling import MaybeAwaitable
from pytest_sema.reference.errors import StoreError
from pytest_sema.reference.retention import newest_first, require_non_negative, select_expired_rows

type WorkflowRunStatus = Literal["running", "completed", "failed"]


class WorkflowPhase(TypedDict):
    title: str
    startedAt: NotRequired[int]


class NestedWorkflowStats(TypedDict):
    tokens: int
    costMicroUsd: NotRequired[int]


class WorkflowStats(TypedDict):
    tokens: int
    nested: NestedWorkflowStats
    costMicroUsd: NotRequired[int]


class WorkflowRun(TypedDict):
    id: str
    scope: str
    status: WorkflowRunStatus
    createdAt: int
    startedAt: int
    phases: list[WorkflowPhase]
    agents: list[dict[str, Any]]
    stats: WorkflowStats
    endedAt: NotRequired[int | None]
    rev: NotRequired[int | None]
    name: NotRequired[str | None]
    description: NotRequired[str | None]
    originatingSessionId: NotRequired[str | None]
    agentFailures: NotRequired[int | None]
    error: NotRequired[str | None]


class WorkflowRunSummary(TypedDict):
    """`phaseCount` and `agentCount` are the lengths of `phases` and `agents`, `currentPhase` is the
    title of the last phase, and `tokens` is `stats.tokens + stats.nested.tokens`. The other fields
    are copied, but an `agentFailures` of 0 is omitted. A summary has no undeclared field.
    """

    id: str
    scope: str
    status: WorkflowRunStatus
    phaseCount: int
    agentCount: int
    tokens: int
    startedAt: int
    createdAt: int
    originatingSessionId: NotRequired[str]
    name: NotRequired[str]
    description: NotRequired[str]
    agentFailures: NotRequired[int]
    currentPhase: NotRequired[str]
    endedAt: NotRequired[int]


class WorkflowRunListByScopeOptions(TypedDict, total=False):
    """The keyword arguments of `list_by_scope`."""

    status: WorkflowRunStatus
    limit: int
    session: str


class WorkflowRunStoreError(StoreError):
    @classmethod
    def already_exists(cls, run_id: str) -> Self:
        return cls("workflow_run.already_exists", f"workflow run {run_id!r} already exists")


class WorkflowRunStore(Protocol):
    def put(self, run_id: str, run: WorkflowRun, /) -> MaybeAwaitable[None]:
        """Create the run. A duplicate id in any scope raises `workflow_run.already_exists`."""

    def get(self, run_id: str, /) -> MaybeAwaitable[WorkflowRun | None]: ...

    def update(
        self, run_id: str, scope: str, run: WorkflowRun, /, *, expect_rev: int | None = None
    ) -> MaybeAwaitable[bool]:
        """Replace the run and increment its `rev`, if it exists in this scope at `expect_rev`."""

    def list_by_scope(
        self,
        scope: str,
        /,
        *,
        status: WorkflowRunStatus | None = None,
        limit: int | None = None,
        session: str | None = None,
    ) -> MaybeAwaitable[list[WorkflowRunSummary]]:
        """Return summaries by descending `createdAt`. The filters apply before `limit`."""

    def reap(
        self, scope: str, now: int, /, *, max_age_ms: int | None = None, keep: int | None = None
    ) -> MaybeAwaitable[int]:
        """Delete the terminal runs that exceed either bound, and count them."""


def is_terminal_workflow_status(status: WorkflowRunStatus) -> bool:
    return status in ("completed", "failed")


def summarize_workflow_run(run: WorkflowRun) -> WorkflowRunSummary:
    summary = {
        "id": run["id"],
        "scope": run["scope"],
        "originatingSessionId": run.get("originatingSessionId"),
        "name": run.get("name"),
        "description": run.get("description"),
        "status": run["status"],
        "agentFailures": run.get("agentFailures") or None,
        "currentPhase": run["phases"][-1]["title"] if run["phases"] else None,
        "phaseCount": len(run["phases"]),
        "agentCount": len(run["agents"]),
        "tokens": run["stats"]["tokens"] + run["stats"]["nested"]["tokens"],
        "startedAt": run["startedAt"],
        "endedAt": run.get("endedAt"),
        "createdAt": run["createdAt"],
    }
    present = {key: value for key, value in summary.items() if value is not None}
    return cast(WorkflowRunSummary, present)


def next_workflow_run_on_update(
    current: WorkflowRun | None,
    run_id: str,
    scope: str,
    run: WorkflowRun,
    *,
    expect_rev: int | None = None,
) -> WorkflowRun | None:
    """Return the row that `update` stores, or None if its preconditions do not hold."""
    if current is None or current["scope"] != scope:
        return None
    rev = current.get("rev") or 0
    if expect_rev is not None and expect_rev != rev:
        return None
    return {**run, "id": run_id, "scope": scope, "rev": rev + 1}


def query_workflow_runs(
    runs: Iterable[WorkflowRun],
    scope: str,
    *,
    status: WorkflowRunStatus | None = None,
    limit: int | None = None,
    session: str | None = None,
) -> list[WorkflowRunSummary]:
    """Return the result of `list_by_scope` for a store that holds `runs`."""
    require_non_negative(limit=limit)
    matching = (
        run
        for run in runs
        if run["scope"] == scope
        and (status is None or run["status"] == status)
        and (session is None or run.get("originatingSessionId") == session)
    )
    return [summarize_workflow_run(run) for run in newest_first(matching)[:limit]]


def select_runs_to_reap[RunOrSummary: (WorkflowRun, WorkflowRunSummary)](
    runs: Iterable[RunOrSummary],
    scope: str,
    now: int,
    *,
    max_age_ms: int | None = None,
    keep: int | None = None,
) -> list[RunOrSummary]:
    """Return the runs that `reap` deletes from a store that holds `runs`."""
    terminal = (
        run for run in runs if run["scope"] == scope and is_terminal_workflow_status(run["status"])
    )
    return select_expired_rows(terminal, now, max_age_ms=max_age_ms, keep=keep)


def create_workflow_run(**overrides: Any) -> WorkflowRun:
    """Return a deterministic completed run for tests, with `overrides` applied."""
    run = {
        "id": "run-1",
        "scope": "scope-1",
        "status": "completed",
        "createdAt": 1_000,
        "startedAt": 1_000,
        "phases": [],
        "agents": [],
        "stats": {"tokens": 0, "nested": {"tokens": 0}},
    }
    if overrides.get("status") != "running":
        run["endedAt"] = 2_000
    return cast(WorkflowRun, run | overrides)


class InMemoryWorkflowRunStore:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: dict[str, WorkflowRun] = {}

    @property
    def size(self) -> int:
        return len(self._runs)

    def put(self, run_id: str, run: WorkflowRun) -> None:
        with self._lock:
            if run_id in self._runs:
                raise WorkflowRunStoreError.already_exists(run_id)
            self._runs[run_id] = deepcopy(run)
            self._runs[run_id]["id"] = run_id

    def get(self, run_id: str) -> WorkflowRun | None:
        with self._lock:
            return deepcopy(self._runs.get(run_id))

    def update(
        self, run_id: str, scope: str, run: WorkflowRun, *, expect_rev: int | None = None
    ) -> bool:
        with self._lock:
            current = self._runs.get(run_id)
            updated = next_workflow_run_on_update(
                current, run_id, scope, run, expect_rev=expect_rev
            )
            if updated is None:
                return False
            self._runs[run_id] = deepcopy(updated)
            return True

    def list_by_scope(
        self,
        scope: str,
        *,
        status: WorkflowRunStatus | None = None,
        limit: int | None = None,
        session: str | None = None,
    ) -> list[WorkflowRunSummary]:
        with self._lock:
            return query_workflow_runs(
                self._runs.values(), scope, status=status, limit=limit, session=session
            )

    def reap(
        self, scope: str, now: int, *, max_age_ms: int | None = None, keep: int | None = None
    ) -> int:
        with self._lock:
            expired = select_runs_to_reap(
                self._runs.values(), scope, now, max_age_ms=max_age_ms, keep=keep
            )
            for run in expired:
                del self._runs[run["id"]]
            return len(expired)
