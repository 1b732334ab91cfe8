"""The kit's side of supervision: a thread that answers the trapped system calls of one child."""

import contextlib
import os
import select
import shutil
import socket
import stat
import sys
import tempfile
import threading
import traceback
from collections.abc import Sequence

from pytest_sema.conformance.errors import InternalError
from pytest_sema.conformance.supervision import seccomp
from pytest_sema.conformance.supervision.connections import Connection
from pytest_sema.conformance.supervision.notifications import Notification, copy_descriptor
from pytest_sema.conformance.supervision.watches import IoWatch

_MIN_PRUNED_CONNECTION_COUNT = 64


def can_supervise(command: Sequence[str]) -> bool:
    """A seccomp filter would keep a set-user-ID program, such as `sudo`, from working."""
    program = shutil.which(command[0])
    is_set_id = program and os.stat(program).st_mode & (stat.S_ISUID | stat.S_ISGID)
    return seccomp.ARCHITECTURE is not None and not is_set_id


class Supervisor:
    """The child passes its copy of `handover` to `install_filter`, and the kit closes its own.

    The thread ends when the child and its descendants have exited. After `check_access`, a reason
    says why the child has no I/O points (`unavailable_reason`), or why its connections cannot be
    closed and its writes cannot be shortened (`limited_reason`).
    """

    def __init__(self) -> None:
        self._socket, self.handover = socket.socketpair()
        self.unavailable_reason: str | None = None
        self.limited_reason: str | None = None
        self._watch: IoWatch | None = None
        self._connections: dict[str, Connection] = {}
        self._temporary_prefix = os.path.realpath(os.path.join(tempfile.gettempdir(), "sema-"))
        self._lock = threading.Lock()
        self._has_started = threading.Event()
        self._internal_error: str | None = None
        threading.Thread(target=self._serve, name="sema-supervisor", daemon=True).start()

    def wrap_command(self, command: Sequence[str], exempt_fds: Sequence[int]) -> list[str]:
        launcher = [sys.executable, "-I", "-S", seccomp.__file__]
        return [*launcher, str(self.handover.fileno()), " ".join(map(str, exempt_fds)), *command]

    def check_access(self, process_id: int) -> None:
        """The child `process_id` must have sent its first message."""
        self._has_started.wait()
        try:
            os.close(os.open(f"/proc/{process_id}/mem", os.O_RDONLY))
        except OSError as error:
            self.unavailable_reason = f"the kit may not read its child's memory ({error.strerror})"
        try:
            with copy_descriptor(process_id, 2):
                pass
        except OSError as error:
            self.limited_reason = (
                f"pidfd_getfd is not permitted here ({os.strerror(error.errno or 0)})"
            )

    def set_watch(self, watch: IoWatch | None) -> None:
        """When this returns, the previous watch receives no further call."""
        with self._lock:
            self._watch = watch
        if self._internal_error:
            raise InternalError(f"supervising a child process failed:\n{self._internal_error}")

    def list_connections(self) -> list[Connection]:
        with self._lock:
            return [connection for connection in self._connections.values() if connection.is_open]

    def ignore_connections(self) -> None:
        """Never fail the connections that have been made so far."""
        with self._lock:
            self._connections.clear()

    def _serve(self) -> None:
        try:
            with self._socket:
                message, descriptors, _, _ = socket.recv_fds(self._socket, 1024, 1)
            if not descriptors:
                self.unavailable_reason = message.decode() or "the child installed no filter"
                return
        finally:
            self._has_started.set()
        [listener] = descriptors
        os.set_inheritable(listener, False)
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        try:
            while not poller.poll()[0][1] & (select.POLLHUP | select.POLLNVAL):
                with contextlib.suppress(OSError):  # the caller was killed or interrupted
                    self._answer_call(Notification.receive(listener))
        finally:
            os.close(listener)

    def _answer_call(self, call: Notification) -> None:
        try:
            with self._lock:
                if call.name == "connect":
                    self._track_connection(call)
                elif self._watch and self._watch.visit_call(call, self._connections):
                    return
            # Power loss is not tested, so the kit's temporary files need not reach the disk.
            if call.name in ("fsync", "fdatasync") and call.list_paths()[0].startswith(
                self._temporary_prefix
            ):
                call.return_value(0)
                return
        except OSError:
            pass  # an invalid descriptor or address, which the kernel reports to the caller
        except Exception:
            self._internal_error = traceback.format_exc()
        call.allow()

    def _track_connection(self, call: Notification) -> None:
        if len(self._connections) >= _MIN_PRUNED_CONNECTION_COUNT:
            self._connections = {link: c for link, c in self._connections.items() if c.is_open}
        if connection := Connection.from_connect(call):
            self._connections[connection.link] = connection
