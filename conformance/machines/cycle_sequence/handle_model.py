"""The model of one registry's handles: their state, their visibility, and name resolution."""

import unicodedata
from collections.abc import Callable
from typing import Any

import attrs

from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.registry import Access, AgentSpec

AMBIGUOUS, NOT_FOUND = "ambiguous", "not_found"
LABELS = ("Builder", "builder", "Tester")

# The `AgentSpec` fields for each value of a rule's `family`.
LINEAGES: dict[str, dict[str, Any]] = {
    "child": {"scope": "main", "owner": "task", "parent_session_id": "chat"},
    "grandchild": {"scope": "main", "parent_session_id": "sub", "root_session_id": "chat"},
    "helper": {"scope": "main", "owner": "task"},
    "cousin": {"scope": "main", "owner": "errand", "root_session_id": "far"},
    "elsewhere": {"scope": "other", "owner": "task", "parent_session_id": "chat"},
}
CALLERS = {
    "task in chat": Access("main", "task", "chat"),
    "task": Access("main", "task"),
    "chat": Access("main", None, "chat"),
    "sub": Access("main", "errand", "sub"),
    "crossed": Access("main", "chat", "task"),
    "nobody": Access("main"),
    "elsewhere": Access("other", "task", "chat"),
}


@attrs.define(eq=False)
class HandleModel:
    id: str
    spec: AgentSpec
    last_activity_time: int
    abort: AbortController
    status: str = "running"
    seq: int = 1
    cycle: Any = None
    stop_wins: bool = True  # while parked: whether a stop would expire its checkpoint

    @property
    def root_session_id(self) -> str | None:
        return self.spec.root_session_id or self.spec.parent_session_id

    @property
    def is_live(self) -> bool:
        return self.status in ("running", "parked")

    def is_visible_to(self, access: Access) -> bool:
        is_owner = access.owner is not None and access.owner == self.spec.owner
        sessions = {self.spec.parent_session_id, self.root_session_id} - {None}
        return access.scope == self.spec.scope and (is_owner or access.session_id in sessions)


@attrs.define
class QuiescenceWatcher:
    """A callback for `on_quiescent` that counts its calls."""

    access: Access
    call_count: int = 0
    was_notified: bool = False
    is_cancelled: bool = False

    def __call__(self) -> None:
        self.call_count += 1


def filter_running(handles: list[HandleModel]) -> list[HandleModel]:
    return [handle for handle in handles if handle.status == "running"]


def filter_visible(handles: list[HandleModel], access: Access) -> list[HandleModel]:
    return [handle for handle in handles if handle.is_visible_to(access)]


def list_resolutions(query: str, handles: list[HandleModel], prefer_running: bool) -> set[str]:
    """The ids or statuses that `resolve_name` may return. `handles` is in registration order."""
    if tiers := _match_labels(query, handles, lambda spec: spec.name):
        if not prefer_running:
            return {tiers[0][-1].id}
        # Whether a running normalized match outranks a finished exact match is unspecified.
        fallbacks = tiers[0], filter_running(tiers[-1])
        return {(filter_running(tiers[0]) or pool)[-1].id for pool in fallbacks if pool}
    if tiers := _match_labels(query, handles, lambda spec: spec.description):
        # Whether a parked agent outranks a finished one is unspecified.
        fallbacks = tiers[0], [handle for handle in tiers[0] if handle.is_live]
        pools = (filter_running(tiers[0]) or pool for pool in fallbacks if pool)
        return {pool[0].id if len(pool) == 1 else AMBIGUOUS for pool in pools}
    return {NOT_FOUND}


def _match_labels(
    query: str, handles: list[HandleModel], get_label: Callable[[AgentSpec], str | None]
) -> list[list[HandleModel]]:
    """The exact matches and then the normalized matches, omitting an empty list."""
    labels = {handle: label for handle in handles if (label := get_label(handle.spec))}
    exact = [handle for handle in labels if labels[handle] == query]
    normalized = [handle for handle in labels if _normalize(labels[handle]) == _normalize(query)]
    return [tier for tier in (exact, normalized) if tier]


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()
