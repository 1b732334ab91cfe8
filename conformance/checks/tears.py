"""Finding the writes that a crash could leave incomplete, in a call that has no I/O points."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path

import attrs

from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.history import PreemptionPoint
from pytest_sema.conformance.program import ScheduleEntry

_BLOCK_BYTES = 64 * 1024
_ZERO_BLOCK = bytes(_BLOCK_BYTES)
# A file's further non-zero blocks are kept as hashes, which locate a change only to the block.
_MAX_RETAINED_BLOCKS = 512
# A file with more data than this is read again only if its metadata allows that it changed.
_MAX_UNCACHED_BLOCKS = 4
# Two writes this close together may leave the same mtime.
_MTIME_RESOLUTION_S = 0.02


@attrs.frozen
class _Content:
    """`blocks` maps the offset of each block that is not all zeros to its bytes or their hash."""

    size: int = 0
    blocks: dict[int, bytes | int] = attrs.Factory(dict)

    def get_block(self, offset: int) -> bytes | int:
        return self.blocks.get(offset, _ZERO_BLOCK[: max(0, self.size - offset)])


@attrs.frozen
class _Snapshot:
    """If `is_cacheable`, the content cannot change unless `metadata` does."""

    content: _Content
    metadata: tuple[int, ...]
    first_seen_time: float
    is_cacheable: bool


def _read_blocks(path: Path, size: int) -> Iterator[tuple[int, bytes]]:
    """Each block with its offset, except the holes of a sparse file."""
    with path.open("rb", buffering=0) as file:
        offset = 0
        while offset < size:
            try:
                offset = file.seek(offset, os.SEEK_DATA) // _BLOCK_BYTES * _BLOCK_BYTES
            except OSError as error:  # any other errno: the file system does not report holes
                if error.errno == errno.ENXIO:
                    return
            yield offset, os.pread(file.fileno(), _BLOCK_BYTES, offset)
            offset += _BLOCK_BYTES


def _take_snapshot(path: Path, previous: _Snapshot | None) -> _Snapshot:
    status, now = path.stat(), time.monotonic()
    metadata = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    first_seen_time = now
    if previous is not None and previous.metadata == metadata:
        if previous.is_cacheable:
            return previous
        first_seen_time = previous.first_seen_time
    blocks: dict[int, bytes | int] = {}
    read_count = 0
    for offset, block in _read_blocks(path, status.st_size):
        read_count += 1
        if not _ZERO_BLOCK.startswith(block):
            blocks[offset] = block if len(blocks) < _MAX_RETAINED_BLOCKS else hash(block)
    is_cacheable = read_count > _MAX_UNCACHED_BLOCKS and now - first_seen_time > _MTIME_RESOLUTION_S
    return _Snapshot(_Content(status.st_size, blocks), metadata, first_seen_time, is_cacheable)


def _find_changed_ranges(before: _Content, after: _Content) -> Iterator[tuple[int, int]]:
    """For each block that differs, the offsets of its first change and of the end of its last."""
    for offset in sorted(before.blocks.keys() | after.blocks.keys()):
        old, new = before.get_block(offset), after.get_block(offset)
        if old == new:
            continue
        if isinstance(old, bytes) and isinstance(new, bytes):
            length = min(len(old), len(new))
            xor = (int.from_bytes(old[:length]) ^ int.from_bytes(new[:length])).to_bytes(length)
            if suffix := xor.lstrip(b"\0"):
                yield offset + length - len(suffix), offset + len(xor.rstrip(b"\0"))
        elif len({hash(block) if isinstance(block, bytes) else block for block in (old, new)}) > 1:
            yield offset, offset + _BLOCK_BYTES


def _choose_tear_sizes(before: _Content, after: _Content) -> list[int]:
    """The file may have been appended to, written in place, or emptied and written again."""
    common_size = min(before.size, after.size)
    ranges = list(_find_changed_ranges(before, after))
    start = min(ranges[0][0], common_size) if ranges else common_size
    middle = (start + after.size) // 2
    sizes = {start // 2, start, middle, max(after.size - 1, 0)}
    if ranges and before.size == after.size and ranges[-1][1] <= middle:
        sizes.add((start + ranges[-1][1]) // 2)  # no other size falls inside this write
    return sorted(sizes)


class TearFinder:
    """Compares files between preemption points, and collects the tears of each write."""

    def __init__(self) -> None:
        self.schedule_entries: list[ScheduleEntry] = []
        self._snapshots: dict[Path, _Snapshot] = {}
        self._last_point: PreemptionPoint | None = None

    def scan_files(self, execution: Execution, point: PreemptionPoint) -> None:
        assert execution.instance.path is not None
        snapshots: dict[Path, _Snapshot] = {}
        for path in execution.instance.path.rglob("*"):
            with contextlib.suppress(OSError):  # another thread may just have removed it
                if path.is_file():
                    snapshots[path] = _take_snapshot(path, self._snapshots.get(path))
        if last := self._last_point:
            old_contents = {path: snapshot.content for path, snapshot in self._snapshots.items()}
            for path, snapshot in snapshots.items():
                if snapshot.content not in old_contents.values():  # a renamed file was not written
                    sizes = _choose_tear_sizes(old_contents.get(path, _Content()), snapshot.content)
                    self.schedule_entries += [
                        ScheduleEntry(0, last.at, last.nth, then="tear", size=n) for n in sizes
                    ]
        self._snapshots, self._last_point = snapshots, point
