"""The I/O points of one store call: which system calls count, and where the call stops."""

import errno
import os
import re
import struct
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import attrs

from pytest_sema.conformance.history import PreemptionPoint
from pytest_sema.conformance.program import ANY_IO, IO_PREFIX, ScheduleEntry
from pytest_sema.conformance.supervision.connections import Connection
from pytest_sema.conformance.supervision.notifications import Notification
from pytest_sema.conformance.supervision.seccomp import SYSCALLS

_CODE_OR_LOG = re.compile(r"\.(pyc?|so|[cm]?[jt]s|node|log)$|/(__pycache__|node_modules)/")
_FLOCK_STRUCT = struct.Struct("hhqq")
_F_UNLCK = 2


@attrs.frozen
class StoreFiles:
    """The store's files are under its `path`, or are named by its namespace or by an option."""

    directories: tuple[str, ...]
    name_parts: tuple[str, ...]

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, object]) -> StoreFiles:
        texts = {
            name: os.fspath(value)
            for name, value in arguments.items()
            if isinstance(value, str | os.PathLike) and "\0" not in str(value)
        }
        path, namespace = texts.pop("path", None), texts.pop("namespace", None)
        options = [re.sub(r"^(sqlite[^:]*:///|file:)", "", text) for text in texts.values()]
        paths = [os.path.realpath(text) for text in options if os.sep in text.strip(os.sep)]
        return cls(
            (f"{path}/", f"{os.path.realpath(path)}/") if path else (),
            (*paths, *filter(None, [namespace])),
        )

    def get_name(self, path: str) -> str | None:
        """A short name for `path`, if it is one of the store's files."""
        for directory in self.directories:
            if f"{path}/".startswith(directory):
                return os.path.basename(path[len(directory) :].rstrip("/")) or "."
        is_named = any(part in path for part in self.name_parts)
        return os.path.basename(path) if is_named and not _CODE_OR_LOG.search(path) else None


@attrs.frozen
class IoStop:
    """A system call that is blocked at `point` until it is resumed."""

    point: PreemptionPoint
    call: Notification
    connection: Connection | None


class IoWatch:
    """`on_stop` is called on the supervisor's thread, so it must not block."""

    def __init__(
        self,
        files: StoreFiles,
        stops: Collection[tuple[str, int]],
        on_stop: Callable[[IoStop], None],
    ) -> None:
        self.points: list[PreemptionPoint] = []
        self._files, self._stops, self._on_stop = files, stops, on_stop
        self._start_time = time.perf_counter()
        self._hit_counts = Counter[str]()
        self._awaiting_reply: set[Connection] = set()
        self._locked_offsets: set[tuple[str, int]] = set()
        self._failed_open: tuple[list[str], int] | None = None

    def visit_call(self, call: Notification, connections: Mapping[str, Connection]) -> bool:
        """Return whether `call` was answered or stopped. Otherwise the caller allows it."""
        paths, is_in_lock = call.list_paths(), bool(self._locked_offsets)
        if connection := connections.get(paths[0]):
            operation = self._classify_socket_call(call, connection)
            target = f"{'from' if operation == 'receive' else 'to'} {connection.peer}"
        elif names := [name for path in paths if (name := self._files.get_name(path))]:
            if self._is_fallback_open(call, paths):
                call.fail(errno.EMFILE)
                return True
            operation, target = self._classify_file_call(call, paths[0]), " to ".join(names)
        else:
            return False
        if operation is None:
            return False
        location = IO_PREFIX + operation
        self._hit_counts[location] += 1
        nth, elapsed = self._hit_counts[location], time.perf_counter() - self._start_time
        # The calls of one transaction under record locks, such as SQLite's, form one segment.
        point = PreemptionPoint(
            location, nth, "", elapsed, not is_in_lock, io_call=f"{operation} {target}"
        )
        self.points.append(point)
        if (location, nth) not in self._stops and (ANY_IO, len(self.points)) not in self._stops:
            return False
        self._on_stop(IoStop(point, call, connection))
        return True

    def inject_fault(self, stop: IoStop, entry: ScheduleEntry) -> None:
        """Raises `OSError` if the kit may not access the child's descriptor."""
        call = stop.call
        if stop.connection:
            stop.connection.shut_down(after_reply=SYSCALLS[call.name].operation == "read")
            call.allow()
        elif entry.then == "short-write":
            if written_count := call.write_prefix(entry.size):
                call.return_value(written_count)
            else:
                call.fail(errno.ENOSPC)
        else:
            if entry.then == "EMFILE" and SYSCALLS[call.name].operation == "open":
                self._failed_open = call.list_paths(), _get_open_flags(call)
            call.fail(getattr(errno, entry.then, errno.EIO))

    def _is_fallback_open(self, call: Notification, paths: list[str]) -> bool:
        """SQLite retries a failed open as read-only. With no free descriptor, that fails too."""
        if self._failed_open is None or SYSCALLS[call.name].operation != "open":
            return False
        (failed_paths, flags), self._failed_open = self._failed_open, None
        return paths == failed_paths and _get_open_flags(call) != flags

    def _classify_socket_call(self, call: Notification, connection: Connection) -> str | None:
        """Only the first read after a request counts, since timing decides how many follow."""
        operation = SYSCALLS[call.name].operation
        if operation == "write":
            self._awaiting_reply.add(connection)
            return "send"
        if operation == "read" and connection in self._awaiting_reply:
            self._awaiting_reply.remove(connection)
            return "receive"
        return None

    def _classify_file_call(self, call: Notification, path: str) -> str | None:
        operation = SYSCALLS[call.name].operation
        flags = _get_open_flags(call) if operation == "open" else 0
        if flags & os.O_TRUNC or (flags & os.O_CREAT and not os.path.lexists(path)):
            return "create"
        if operation == "mkdir" and os.path.lexists(path):
            return "stat"  # it needs no disk space
        if call.name == "fcntl" and not self._track_record_lock(call, path):
            return None
        return operation

    def _track_record_lock(self, call: Notification, path: str) -> bool:
        """Return whether `call` acquires a lock."""
        data = call.read_memory(call.args[2], _FLOCK_STRUCT.size)
        lock_type, _, start, length = _FLOCK_STRUCT.unpack(data)
        if lock_type != _F_UNLCK:
            self._locked_offsets.add((path, start))
            return True
        self._locked_offsets = {
            (other, offset)
            for other, offset in self._locked_offsets
            if other != path or offset < start or 0 < length <= offset - start
        }
        return False


def _get_open_flags(call: Notification) -> int:
    return call.get_int(SYSCALLS[call.name].paths[0] + 1)
