"""A process's handles, with secondary indexes so that no lookup scans the whole table."""

import itertools
import unicodedata
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Literal

from pytest_sema.reference.registry.access import Access, get_audiences, get_root_session
from pytest_sema.reference.registry.handle import AgentHandle
from pytest_sema.reference.registry.rows import Row, is_terminal

type LiveStatus = Literal["running", "parked"]
type Label = tuple[str, bool, str]
"""(the row's field, whether the text is normalized, the text)"""

_INDEXED_FIELDS = ("status", "owner", "parentSessionId", "rootSessionId", "name", "description")


def normalize_label(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def make_labels(field: str, text: str) -> list[Label]:
    """Return the exact label, then the normalized one."""
    return [(field, False, text), (field, True, normalize_label(text))]


class HandleTable:
    def __init__(self) -> None:
        self._handles: dict[str, AgentHandle] = {}
        self._buckets: dict[Hashable, dict[str, AgentHandle]] = {}
        self._indexed_rows: dict[str, Row] = {}
        self.terminal: OrderedDict[str, AgentHandle] = OrderedDict()
        """The terminal handles, in the order in which they ended."""

    def __len__(self) -> int:
        return len(self._handles)

    def get(self, agent_id: str) -> AgentHandle | None:
        return self._handles.get(agent_id)

    def upsert(self, handle: AgentHandle) -> None:
        """Add the handle, or reindex it after a change to its row."""
        previous, row = self._indexed_rows.get(handle.id), handle.row
        self._handles[handle.id], self._indexed_rows[handle.id] = handle, row
        if previous is not None and all(
            previous.get(field) == row.get(field) for field in _INDEXED_FIELDS
        ):
            return
        self._reindex(handle, set(_iter_index_keys(previous)), set(_iter_index_keys(row)))
        if is_terminal(row):
            self.terminal[handle.id] = handle
        else:
            self.terminal.pop(handle.id, None)

    def remove(self, handle: AgentHandle) -> None:
        self._reindex(handle, set(_iter_index_keys(self._indexed_rows.pop(handle.id))), set())
        self.terminal.pop(handle.id, None)
        del self._handles[handle.id]

    def with_status(self, status: LiveStatus) -> list[AgentHandle]:
        return list(self._get_bucket(status).values())

    def list_running_ids(self, scope: str, root_session_id: str) -> list[str]:
        return list(self._get_bucket(("tree", scope, root_session_id)))

    def has_live_handle(self, access: Access) -> bool:
        keys = itertools.product(access.audiences, ("running", "parked"), [None])
        return any(bucket in self._buckets for bucket in keys)

    def visible(
        self, access: Access, status: LiveStatus | None, label: Label | None = None
    ) -> list[AgentHandle]:
        """Return the matching handles, oldest first. `status`, `label` or both are required."""
        matches = {**self._get_bucket((audience, status, label)) for audience in access.audiences}
        return sorted(matches.values(), key=_get_serial)

    def latest(self, access: Access, label: Label) -> AgentHandle | None:
        buckets = (self._get_bucket((audience, None, label)) for audience in access.audiences)
        newest = (next(reversed(bucket.values())) for bucket in buckets if bucket)
        return max(newest, key=_get_serial, default=None)

    def find_latest_running(self, access: Access, label: Label) -> AgentHandle | None:
        matches: list[AgentHandle] = []
        for audience in access.audiences:
            running = self._get_bucket((audience, "running", label))
            # A revival appends an old handle to the running bucket, so that bucket is not in serial
            # order. Scan the handles with this label backwards, for at most `len(running)` steps,
            # and fall back to comparing every running one.
            same_label = reversed(self._get_bucket((audience, None, label)).values())
            recent = itertools.islice(same_label, len(running))
            first = next((handle for handle in recent if handle.status == "running"), None)
            matches += running.values() if first is None else [first]
        return max(matches, key=_get_serial, default=None)

    def _get_bucket(self, key: Hashable) -> dict[str, AgentHandle]:
        return self._buckets.get(key, {})

    def _reindex(self, handle: AgentHandle, old: set[Hashable], new: set[Hashable]) -> None:
        agent_id = handle.id
        for key in old - new:
            del self._buckets[key][agent_id]
            if not self._buckets[key]:
                del self._buckets[key]
        for key in new - old:
            self._buckets.setdefault(key, {})[agent_id] = handle


def _get_serial(handle: AgentHandle) -> int:
    return handle.serial


def _iter_index_keys(row: Row | None) -> Iterator[Hashable]:
    if row is None:
        return
    audiences, status = get_audiences(row), row["status"]
    fields = (field for field in ("name", "description") if row.get(field))
    row_labels = [*make_labels(field, row[field]) for field in fields]
    yield from itertools.product(audiences, [None], row_labels)
    if not is_terminal(row):
        yield status
        yield from itertools.product(audiences, [status], [None, *row_labels])
    if status == "running":
        yield "tree", row["scope"], get_root_session(row)
