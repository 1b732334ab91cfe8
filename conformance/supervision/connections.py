"""A child's connection to its backend, which the kit can close from outside.

It uses libc, since a `socket` object may change the blocking mode that it shares with the child.
"""

import contextlib
import ctypes
import os
import re
import select
import socket

import attrs

from pytest_sema.conformance.supervision.notifications import Notification, copy_descriptor
from pytest_sema.conformance.supervision.seccomp import call_libc

# Name resolution and system logging are not the store's backend.
_SYSTEM_SERVICE = re.compile(r":53$|^/dev/log$|/run/(nscd|systemd|dbus)/|/sss/")
_REPLY_TIMEOUT_MS = 500


@attrs.frozen
class Connection:
    """`link` is the descriptor's `socket:[inode]`."""

    process_id: int
    descriptor: int
    link: str
    peer: str

    @classmethod
    def from_connect(cls, call: Notification) -> Connection | None:
        """`None` for a datagram socket or a system service."""
        peer, descriptor = call.read_peer_address(), call.get_int(0)
        if not peer or _SYSTEM_SERVICE.search(peer):
            return None
        process_id = call.read_process_id()
        socket_type, size = ctypes.c_int(socket.SOCK_STREAM), ctypes.c_int(4)
        with contextlib.suppress(OSError), copy_descriptor(process_id, descriptor) as copy:
            option = (socket.SOL_SOCKET, socket.SO_TYPE)
            call_libc("getsockopt", copy, *option, ctypes.byref(socket_type), ctypes.byref(size))
        if socket_type.value != socket.SOCK_STREAM:
            return None
        return cls(process_id, descriptor, call.read_link(descriptor), peer)

    @property
    def is_open(self) -> bool:
        try:
            return os.readlink(f"/proc/{self.process_id}/fd/{self.descriptor}") == self.link
        except OSError:
            return False

    def shut_down(self, *, after_reply: bool = False) -> None:
        """With `after_reply`, wait until the server has answered. Unread data is discarded."""
        with copy_descriptor(self.process_id, self.descriptor) as copy:
            if os.readlink(f"/proc/self/fd/{copy}") != self.link:
                return
            if after_reply:
                poller = select.poll()
                poller.register(copy, select.POLLIN)
                poller.poll(_REPLY_TIMEOUT_MS)
            buffer = ctypes.create_string_buffer(65536)
            with contextlib.suppress(OSError):  # the peer has closed it already
                call_libc("shutdown", copy, socket.SHUT_RDWR)
                while call_libc("recv", copy, buffer, len(buffer), socket.MSG_DONTWAIT):
                    pass
