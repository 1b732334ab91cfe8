"""Following the locks that a call holds, and its changes to the memory that other calls share."""

import threading
from types import FrameType

from pytest_sema.conformance.concurrency.reachability import (
    MemorySnapshot,
    list_referenced_globals,
)
from pytest_sema.conformance.config.own_code import OwnCode

# With more references than this, comparing them at each point would cost more than it saves.
_MAX_REFERENCE_COUNT = 3000


class MemoryWatch:
    """Covers what `store` reaches, and the globals of each frame that is entered."""

    def __init__(self, store: object, own_code: OwnCode) -> None:
        self._own_code = own_code
        self._snapshots: list[MemorySnapshot] = []
        self._locks: list[threading.Lock] = []
        self._ids: set[int] = set()
        self._reference_count = 0
        self._add_roots([store])

    def enter(self, frame: FrameType) -> None:
        if id(frame.f_code) not in self._ids:
            self._ids.add(id(frame.f_code))
            snapshot = self._add_roots(list_referenced_globals(frame))
            if id(frame.f_globals) not in self._ids:
                self._ids.add(id(frame.f_globals))
                snapshot.watch_shallowly(frame.f_globals)
            if not len(snapshot) and snapshot.is_complete:
                self._snapshots.pop()

    def has_changed(self) -> bool:
        """Also true if that cannot be told."""
        return self._reference_count > _MAX_REFERENCE_COUNT or any(
            snapshot.has_changed() for snapshot in self._snapshots
        )

    def is_watched_lock(self, candidate: object) -> bool:
        return any(candidate is lock for lock in self._locks)

    def get_held_locks(self) -> int:
        """A bit for each lock."""
        return sum(lock.locked() << index for index, lock in enumerate(self._locks))

    def _add_roots(self, roots: list[object]) -> MemorySnapshot:
        snapshot = MemorySnapshot(roots, self._own_code, self._ids)
        self._snapshots.append(snapshot)
        self._locks += snapshot.locks
        self._ids = snapshot.ids
        self._reference_count += len(snapshot)
        return snapshot
