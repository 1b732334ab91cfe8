"""The child processes of one check, and their cleanup."""

import contextlib
import socket
import threading
import weakref

import attrs

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.handles.channel import Channel
from pytest_sema.conformance.handles.hosts import get_launch_spec
from pytest_sema.conformance.handles.idle_processes import IdleProcesses
from pytest_sema.conformance.handles.process import Process, make_fingerprint
from pytest_sema.conformance.supervision.supervisor import Supervisor, can_supervise

# POSIX zone strings, which need no zone database. They are 20 h 45 min apart.
_TIME_ZONES = ("EAST-11:45", "WEST+9")
_FORK_SERVER, _CRASH_PROCESS = "fork server", "crash process"


@attrs.define
class _SharedProcess:
    process: Process | None = None
    cleanup: contextlib.ExitStack = attrs.Factory(contextlib.ExitStack)


class ProcessPool:
    """One persistent peer process per handle slot, and one crash process per crash.

    The other handles of a foreign store use the shared process, which persists across checks.
    Unless `is_reusable` is cleared, `release` offers the others to later checks.
    """

    def __init__(self, subject: StoreUnderTest) -> None:
        self.is_reusable = True
        self._subject = subject
        self._shared = subject.state.get_cache(_SharedProcess)
        self._idle = subject.state.get_cache(IdleProcesses)
        self._lock = threading.Lock()
        self._peer_processes: dict[int, Process] = {}
        self._fork_server: Process | None = None
        self._crash_processes: list[Process] = []

    def _acquire_process(self, role: int | str) -> Process:
        """`role` is a peer's slot, `_FORK_SERVER` or `_CRASH_PROCESS`."""
        slot, is_fork_server = role if isinstance(role, int) else 0, role == _FORK_SERVER
        environment = {"TZ": _TIME_ZONES[slot % 2], "PYTHONHASHSEED": str(slot + 1)}
        spec = get_launch_spec(self._subject, killable=isinstance(role, str))
        return self._idle.take_process(role, make_fingerprint(spec)) or Process(
            spec, environment, supervised=not is_fork_server, is_fork_server=is_fork_server
        )

    def get_pids(self) -> list[int]:
        processes = [*self._peer_processes.values(), self._shared.process]
        return [process.pid for process in processes if process]

    def connect_shared(self) -> Channel:
        subject, shared = self._subject, self._shared
        with self._lock:
            if (process := shared.process) is None or not process.channel.is_alive:
                shared.cleanup.close()
                if process is not None:
                    process.channel.raise_internal_error()
                process = shared.process = Process(get_launch_spec(subject), {})
                shared.cleanup.callback(weakref.finalize(subject, process.terminate))
                shared.cleanup.callback(setattr, shared, "process", None)
                subject.state.cleanup.callback(shared.cleanup.close)
            return process.await_channel()

    def start(self, *slots: int) -> None:
        """Start the peer processes of `slots` without waiting, so that they load in parallel."""
        with self._lock:
            for slot in slots:
                if slot in self._peer_processes and not self._peer_processes[slot].channel.is_alive:
                    previous = self._peer_processes.pop(slot)
                    previous.terminate()
                    previous.channel.raise_internal_error()
                if slot not in self._peer_processes:
                    self._peer_processes[slot] = self._acquire_process(slot)

    def connect_peer(self, slot: int) -> Channel:
        self.start(slot)
        return self._peer_processes[slot].await_channel()

    def start_fork_server(self) -> None:
        """Without waiting. A store in another language has none."""
        if self._fork_server is None and get_launch_spec(self._subject).can_fork:
            self._fork_server = self._acquire_process(_FORK_SERVER)

    def connect_killable(self) -> Channel:
        """Only one crash process is in use at a time."""
        self.start_fork_server()
        if (server := self._fork_server) is None or not server.await_channel().hello["canFork"]:
            return self._spawn_crash_process()
        assert server.control is not None
        local_socket, child_socket = socket.socketpair()
        with local_socket, child_socket:
            supervisor = Supervisor() if can_supervise(server.spec.command) else None
            with supervisor.handover if supervisor else contextlib.nullcontext() as handover:
                sockets = filter(None, (child_socket, handover))
                socket.send_fds(server.control, [b"."], [each.fileno() for each in sockets])
            streams = local_socket.makefile("rb"), local_socket.makefile("wb")
            channel = Channel(*streams, server.read_stderr_tail, supervisor=supervisor)
        try:
            channel.await_handshake(server.spec.start_timeout)
        except BaseException:
            channel.close()
            raise
        if supervisor:
            supervisor.check_access(channel.hello["pid"])
        return channel

    def _spawn_crash_process(self) -> Channel:
        """Also starts the next crash process, which loads in the meantime."""
        if self._crash_processes:
            self._crash_processes.pop(0).terminate()
        while len(self._crash_processes) < 2:
            self._crash_processes.append(self._acquire_process(_CRASH_PROCESS))
        return self._crash_processes[0].await_channel()

    def release(self) -> None:
        """Every handle must be closed. The first crash process has been used, so it is ended."""
        if self.is_reusable:
            peers, self._peer_processes = self._peer_processes, {}
            for slot, process in peers.items():
                self._idle.put_process(slot, process)
            if server := self._fork_server:
                self._fork_server = None
                self._idle.put_process(_FORK_SERVER, server)
            while len(self._crash_processes) > 1:
                self._idle.put_process(_CRASH_PROCESS, self._crash_processes.pop())
        self.close()

    def close(self) -> None:
        processes = [*self._peer_processes.values(), *self._crash_processes, self._fork_server]
        self._peer_processes, self._fork_server, self._crash_processes = {}, None, []
        for process in filter(None, processes):
            process.terminate()

    def abandon(self) -> None:
        """Terminate the shared process too, since a call may be blocked in it."""
        self.close()
        self._shared.cleanup.close()
