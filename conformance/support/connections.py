"""Counting open connections, to tell a store's leak or deadlock from a failed server."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterable
from pathlib import Path

# A child's standard streams and its event loop may be sockets.
_CHILD_OWN_SOCKET_COUNT = 5


def count_connections(child_pids: Iterable[int] = ()) -> int:
    """Count the connected sockets of this process and, on Linux, of `child_pids`."""
    connection_count = 0
    with contextlib.suppress(OSError):
        connection_count += sum(_is_connection(int(name)) for name in os.listdir("/dev/fd"))
    for pid in child_pids:
        with contextlib.suppress(OSError):
            socket_count = sum(path.is_socket() for path in Path(f"/proc/{pid}/fd").iterdir())
            connection_count += max(0, socket_count - _CHILD_OWN_SOCKET_COUNT)
    return connection_count


def _is_connection(descriptor: int) -> bool:
    with contextlib.suppress(OSError):  # closed meanwhile, or not connected
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            # SOCK_NONBLOCK keeps a default timeout from changing the descriptor's blocking mode.
            socket_type = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
            with socket.socket(type=socket_type, fileno=os.dup(descriptor)) as duplicate:
                return bool(duplicate.getpeername())  # empty for a socket pair
    return False
