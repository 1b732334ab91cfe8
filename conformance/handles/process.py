"""Starting and terminating one child process with its channel."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from pytest_sema.conformance.concurrency.watchdog import join_threads
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.handles.channel import Channel
from pytest_sema.conformance.handles.protocol import Message
from pytest_sema.conformance.supervision.supervisor import Supervisor, can_supervise
from pytest_sema.conformance.support.redaction import redact

_SAVE_TIMEOUT_S = 5
_BYTES_PER_LINE = 400
# Kills the child's process group when a pipe from the kit closes, even if the kit is killed.
_REAPER_COMMAND = ("/bin/sh", "-c", 'read _; kill -9 "-$0"')


@attrs.frozen
class LaunchSpec:
    """How to start a child.

    With `has_dedicated_pipes`, the protocol uses two descriptors passed as the last arguments, and
    stdout is redirected to stderr. With `can_fork`, the child can be a fork server. With
    `needs_reaper`, it is killed when the kit exits. Errors quote `stderr_line_count` lines.
    """

    command: Sequence[str]
    start_timeout: float
    directory: Path | None = None
    first_message: Message | None = None
    has_dedicated_pipes: bool = False
    can_fork: bool = False
    needs_reaper: bool = False
    saves_at_exit: bool = False
    stderr_line_count: int = 1


def make_fingerprint(spec: LaunchSpec) -> object:
    """Everything that a child would inherit now. Fixtures may change it between two checks."""
    environment = {**os.environ, "PYTEST_CURRENT_TEST": ""}
    return repr(spec), environment, os.stat(os.curdir).st_ino


class Process:
    """If it is `supervised`, and the platform allows it, its I/O calls are trapped.

    A fork server is sent its connections through the socket `control`.
    """

    def __init__(
        self,
        spec: LaunchSpec,
        environment: Mapping[str, str],
        *,
        supervised: bool = False,
        is_fork_server: bool = False,
    ) -> None:
        self.spec, self.fingerprint = spec, make_fingerprint(spec)
        self.control: socket.socket | None = None
        control = None
        if is_fork_server:
            self.control, control = socket.socketpair()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        (child_input, requests), (replies, child_output) = os.pipe(), os.pipe()
        inherited_fds = [child_input, child_output] if spec.has_dedicated_pipes else []
        if control:
            inherited_fds.append(control.fileno())
        command, first_message = [*spec.command, *map(str, inherited_fds)], spec.first_message
        supervisor = Supervisor() if supervised and can_supervise(command) else None
        if supervisor:
            if first_message is None:
                command = supervisor.wrap_command(command, inherited_fds)
            else:  # a Python child installs the filter itself, after its imports
                first_message = first_message | {"handoverFd": supervisor.handover.fileno()}
            inherited_fds.append(supervisor.handover.fileno())
        try:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL if spec.has_dedicated_pipes else child_input,
                stdout=self._stderr if spec.has_dedicated_pipes else child_output,
                stderr=self._stderr,
                cwd=spec.directory,
                env={**os.environ, **environment},
                pass_fds=inherited_fds,
                start_new_session=True,  # only the kit receives Ctrl-C
            )
        except OSError as error:
            os.close(requests)
            os.close(replies)
            self._stderr.close()
            if self.control:
                self.control.close()
            raise UnusableError(f"cannot run {spec.command[0]}: {error.strerror}.") from None
        finally:
            os.close(child_input)
            os.close(child_output)
            if control:
                control.close()
            if supervisor:
                supervisor.handover.close()
        self.pid = self._child.pid
        self._reaper = self._start_reaper() if spec.needs_reaper else None
        self.channel = Channel(
            os.fdopen(replies, "rb"),
            os.fdopen(requests, "wb"),
            self.read_stderr_tail,
            self.send_signal,
            supervisor,
        )
        if first_message is not None:
            self.channel.send(first_message)

    def _start_reaper(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [*_REAPER_COMMAND, str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def await_channel(self) -> Channel:
        is_new = not self.channel.hello
        channel = self.channel.await_handshake(self.spec.start_timeout)
        if is_new and channel.supervisor:
            channel.supervisor.check_access(self.pid)
            if self.spec.first_message is None and not self.spec.has_dedicated_pipes:
                # The connection of a relay, such as `ssh` or `docker run`, carries the protocol.
                channel.supervisor.ignore_connections()
        return channel

    def read_stderr_tail(self) -> str:
        if self._stderr.closed:
            return ""
        line_count, descriptor = self.spec.stderr_line_count, self._stderr.fileno()
        size = line_count * _BYTES_PER_LINE
        # `pread`, since the child shares the file offset. Twice `size` is redacted, so that
        # truncation leaves no part of a password.
        data = os.pread(descriptor, 2 * size, max(0, os.fstat(descriptor).st_size - 2 * size))
        text = redact(data.decode(errors="replace"))[-size:]
        return "\n".join(text.strip().splitlines()[-line_count:])

    def send_signal(self, signal_number: int) -> None:
        """Signal the child's process group. After SIGKILL, wait until its locks are released."""
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal_number)
        if signal_number == signal.SIGKILL:
            self._child.wait()
            if self._reaper is not None:
                with self._reaper:
                    self._reaper.kill()

    def terminate(self) -> None:
        if self.control:
            self.control.close()
        if self.spec.saves_at_exit:
            self.channel.close()
            join_threads([self.channel.reader], _SAVE_TIMEOUT_S)
        self.send_signal(signal.SIGKILL)
        self.channel.close()
        join_threads([self.channel.reader], 1)
        self._stderr.close()
