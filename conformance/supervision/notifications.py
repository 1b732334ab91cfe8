"""One trapped system call: reading its arguments from the child, and answering it."""

import contextlib
import ctypes
import os
import re
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

import attrs

from pytest_sema.conformance.supervision.seccomp import SYSCALL_NAMES, SYSCALLS, call_libc

_IOCTL_RECEIVE, _IOCTL_SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
_CONTINUE = 1
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_AT_FDCWD = -100
_PATH_MAX = 4096


@attrs.frozen
class Notification:
    """The thread is blocked until it is answered. Reads raise `OSError` if it has been killed."""

    listener: int
    id: int
    thread_id: int
    name: str
    args: tuple[int, ...]

    @classmethod
    def receive(cls, listener: int) -> Notification:
        buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
        call_libc("ioctl", listener, _IOCTL_RECEIVE, buffer)
        notification_id, thread_id, _, number, _, _, *args = _NOTIFICATION.unpack(buffer.raw)
        return cls(listener, notification_id, thread_id, SYSCALL_NAMES[number], tuple(args))

    def allow(self) -> None:
        self._respond(0, 0, _CONTINUE)

    def fail(self, error_number: int) -> None:
        self._respond(0, -error_number, 0)

    def return_value(self, value: int) -> None:
        self._respond(value, 0, 0)

    def _respond(self, value: int, error: int, flags: int) -> None:
        response = _RESPONSE.pack(self.id, value, error, flags)
        with contextlib.suppress(OSError):  # the thread was killed or interrupted
            call_libc("ioctl", self.listener, _IOCTL_SEND, response)

    def get_int(self, index: int) -> int:
        return ctypes.c_int(self.args[index]).value

    def read_memory(self, address: int, size: int) -> bytes:
        descriptor = os.open(f"/proc/{self.thread_id}/mem", os.O_RDONLY)
        try:
            return os.pread(descriptor, size, ctypes.c_long(address).value)
        finally:
            os.close(descriptor)

    def read_link(self, descriptor: int) -> str:
        entry = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
        return os.readlink(f"/proc/{self.thread_id}/{entry}")

    def list_paths(self) -> list[str]:
        """Absolute paths, or `socket:[inode]` and the like for a descriptor that has none."""
        syscall = SYSCALLS[self.name]
        if not syscall.paths:
            return [self.read_link(self.get_int(0))]
        paths = []
        for index in syscall.paths:
            path = os.fsdecode(self.read_memory(self.args[index], _PATH_MAX).partition(b"\0")[0])
            if path and not os.path.isabs(path):
                directory_fd = self.get_int(index - 1) if syscall.has_dirfd else _AT_FDCWD
                path = os.path.join(self.read_link(directory_fd), path)
            paths.append(path)
        return paths

    def read_peer_address(self) -> str:
        """The address that a `connect` names. Empty unless it is an IP or Unix address."""
        address = self.read_memory(self.args[1], min(self.get_int(2), 128))
        family, port = int.from_bytes(address[:2], "little"), int.from_bytes(address[2:4])
        if family == socket.AF_INET and len(address) >= 8:
            return f"{socket.inet_ntop(family, address[4:8])}:{port}"
        if family == socket.AF_INET6 and len(address) >= 24:
            return f"[{socket.inet_ntop(family, address[8:24])}]:{port}"
        if family == socket.AF_UNIX:
            return os.fsdecode(address[2:].lstrip(b"\0").partition(b"\0")[0])
        return ""

    def read_written_data(self) -> bytes:
        """The bytes of a `write` or one of its variants. Empty if they are not in memory."""
        if self.name in ("write", "pwrite64"):
            return self.read_memory(*self.args[1:3])
        if "writev" not in self.name:
            return b""
        vectors = self.read_memory(self.args[1], 16 * self.get_int(2))
        return b"".join(self.read_memory(*vector) for vector in struct.iter_unpack("QQ", vectors))

    def write_prefix(self, size: int) -> int:
        """Write the first `size` bytes of this call's data on its behalf, or half if 0."""
        data = self.read_written_data()
        data = data[: min(size or len(data) // 2, len(data) - 1)]
        offset = ctypes.c_long(self.args[3]).value if self.name.startswith("pwrite") else -1
        with copy_descriptor(self.read_process_id(), self.get_int(0)) as descriptor:
            return os.write(descriptor, data) if offset < 0 else os.pwrite(descriptor, data, offset)

    def read_process_id(self) -> int:
        status = Path(f"/proc/{self.thread_id}/status").read_bytes()
        return int(re.findall(rb"^Tgid:\s*(\d+)", status, re.MULTILINE)[0])


@contextlib.contextmanager
def copy_descriptor(process_id: int, descriptor: int) -> Iterator[int]:
    """The copy shares its file offset or connection. A container may forbid this call."""
    process = call_libc("syscall", _PIDFD_OPEN, process_id, 0)
    try:
        copy = call_libc("syscall", _PIDFD_GETFD, process, descriptor, 0)
    finally:
        os.close(process)
    try:
        yield copy
    finally:
        os.close(copy)
