"""Mixins with faults in shared handles, concurrency, processes and crash recovery."""

import asyncio
import os
import threading

from tests.subjects.baseline.rows import FileRows, MemoryRows
from tests.subjects.faulty.generic.mixins import RECORD_KINDS, register_mixin_fault

_PROCESS_LOCK = threading.Lock()


@register_mixin_fault("shared.visible", field_row=17)
class TrustingItsCache(FileRows):
    def read(self, key):
        if key not in self.rows:
            self.rows[key] = self.encode(super().read(key))
        return self.decode(self.rows[key])

    def write(self, key, value):
        super().write(key, value)
        self.rows.pop(key, None)

    def remove(self, key):
        super().remove(key)
        self.rows.pop(key, None)


@register_mixin_fault("shared.visible", field_row=13)
class NeverCommitting(MemoryRows):
    def __init__(self, path):
        super().__init__()


@register_mixin_fault("shared.reopen")
class ClearingUpOnClose(FileRows):
    def close(self):
        for file in self.path.glob("*.row"):
            file.unlink()


@register_mixin_fault("shared.open-race", field_row=31)
class RacingToCreateItsFolder(FileRows):
    def __init__(self, path):
        super().__init__(path / "rows")
        if not self.path.exists():
            self.path.mkdir()


@register_mixin_fault("put.atomic", field_row=9)
class CheckingThenInserting(MemoryRows):
    def create(self, key, value):
        if self.read(key) is not None:
            return False
        with self.acquire_lock():
            self.write(key, value)
        return True


@register_mixin_fault("race.independent-keys", field_row=16)
class SharingOneDraftFile(FileRows):
    """Each row has a lock of its own, but all writers share one temporary file."""

    def create(self, key, value):
        with self.rows.setdefault(key, threading.Lock()):
            if self.read(key) is not None:
                return False
            self.write(key, value)
            return True

    def make_temporary_path(self):
        return self.path / "write.tmp"


@register_mixin_fault("race.whole-reads", RECORD_KINDS, check="schedules")
class PagingByOffset(MemoryRows):
    """A row that leaves the listing moves the later ones up, past the next offset."""

    def list_by_scope(self, scope):
        listed = []
        while page := super().list_by_scope(scope)[len(listed) : len(listed) + 1]:
            listed += page
        return listed


class WritingInPlace(FileRows):
    def write(self, key, value):
        with self.get_path(key).open("w") as file:
            file.write(self.encode(value))


@register_mixin_fault("race.whole-reads", field_row=15)
class ReadingDuringAWriteInPlace(WritingInPlace):
    pass


@register_mixin_fault("crash.rows-whole", field_row=15)
class DyingDuringAWriteInPlace(WritingInPlace):
    def get(self, *key):
        with self.acquire_lock():
            return super().get(*key)


@register_mixin_fault("crash.later-calls-work")
class LeavingItsDraftInTheWay(FileRows):
    def write(self, key, value):
        temporary_path = self.path / "write.tmp"
        with temporary_path.open("x") as file:
            file.write(self.encode(value))
        os.replace(temporary_path, self.get_path(key))


@register_mixin_fault("race.cancel", field_row=30)
class CancelledBetweenReservingAndFilling(MemoryRows):
    """Its put is async, and marks the key as taken before it writes the row."""

    def __init__(self):
        super().__init__()
        self.write_lock = asyncio.Lock()
        self.reserved = set()

    def create(self, key, value):
        return key not in self.reserved and super().create(key, value)

    async def put(self, first, *rest):
        key = self.make_key(first) if rest else self.get_record_key(first)
        async with self.write_lock:
            if key not in self.reserved:
                self.reserved.add(key)
                await asyncio.sleep(0)
                self.reserved.discard(key)
            super().put(first, *rest)


@register_mixin_fault("process.visible")
class NamingFilesByHash(FileRows):
    def get_path(self, key):
        return self.path / f"{hash(key)}.row"


@register_mixin_fault("process.atomic")
class LockingOnlyItsOwnProcess(FileRows):
    def acquire_lock(self):
        return _PROCESS_LOCK
