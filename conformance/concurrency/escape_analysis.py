"""Finding the private frames of a call: those that reach no object shared with another call.

No race is possible at a preemption point of a private frame. The analysis is conservative.
"""

import gc
from collections.abc import Container, Iterable
from types import FrameType, ModuleType
from typing import Any

from pytest_sema.conformance.concurrency.introspection import get_namespace, has_type
from pytest_sema.conformance.concurrency.reachability import (
    IMMUTABLE_TYPES,
    MAX_OBJECT_COUNT,
    MemorySnapshot,
    is_own_module,
    list_referenced_globals,
)
from pytest_sema.conformance.config.own_code import OwnCode

_CONTAINER_TYPES = (dict, list, set, bytearray)
_UNVISITED_TYPES = (*IMMUTABLE_TYPES, type, ModuleType)


def _may_reach(roots: Iterable[object], *id_sets: Container[int]) -> bool:
    visited: set[int] = set()
    pending = list(roots)
    while pending:
        item = pending.pop()
        if id(item) not in visited and not has_type(item, _UNVISITED_TYPES):
            if len(visited) > MAX_OBJECT_COUNT or any(id(item) in ids for ids in id_sets):
                return True
            visited.add(id(item))
            pending += gc.get_referents(item)
    return False


class EscapeAnalysis:
    def __init__(self, store: object, own_code: OwnCode) -> None:
        self._store, self._own_code = store, own_code
        self._shared: MemorySnapshot | None = None
        # Keyed by id, since a frame reference would keep its cursors and files open.
        self._is_private_by_id: dict[int, bool] = {}

    def is_private(self, frame: FrameType) -> bool:
        return self._is_private_by_id.get(id(frame), False)

    def enter(self, frame: FrameType) -> None:
        self._is_private_by_id[id(frame)] = private = self._analyze_frame(frame)
        caller = frame.f_back
        while caller is not None and not private:
            self._is_private_by_id[id(caller)] = False  # the callee may return a shared object
            caller = caller.f_back

    def _analyze_frame(self, frame: FrameType) -> bool:
        if any(map(self._has_mutable_state, list_referenced_globals(frame))):
            return False
        values = list(frame.f_locals.values())
        if self._store is None or any(
            value is self._store or has_type(value, type) for value in values
        ):
            return False
        if all(has_type(value, _UNVISITED_TYPES) for value in values):
            return True
        if self._shared is None or (self._shared.is_bounded and self._shared.has_changed()):
            self._shared = MemorySnapshot([self._store], self._own_code)
        snapshots = [self._shared]
        if frame.f_back is not None and not self.is_private(frame.f_back):
            snapshots.append(MemorySnapshot(list_referenced_globals(frame.f_back), self._own_code))
        return all(snapshot.is_bounded for snapshot in snapshots) and not _may_reach(
            values, *(snapshot.ids for snapshot in snapshots)
        )

    def _has_mutable_state(self, value: Any) -> bool:
        if has_type(value, ModuleType):
            return is_own_module(value, self._own_code)
        if has_type(value, type):
            members = dict(get_namespace(value))
            attributes = (item for name, item in members.items() if not name.startswith("__"))
            return any(has_type(item, _CONTAINER_TYPES) for item in attributes)
        if has_type(value, tuple):
            return any(map(self._has_mutable_state, tuple.__iter__(value)))
        return not has_type(value, IMMUTABLE_TYPES)
