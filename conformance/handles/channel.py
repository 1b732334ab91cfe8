"""The kit's end of a connection to one child process."""

import contextlib
import io
import itertools
import json
import os
import signal
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import IO

from pytest_sema.conformance.concurrency.watchdog import wait_until
from pytest_sema.conformance.errors import InternalError, UnusableError
from pytest_sema.conformance.handles.protocol import (
    MAX_LINE_BYTES,
    PROTOCOL_VERSION,
    Message,
    encode,
)
from pytest_sema.conformance.supervision.supervisor import Supervisor
from pytest_sema.conformance.supervision.watches import IoStop
from pytest_sema.conformance.support.redaction import redact


class ChildError(Exception):
    """A child process exited or violated the protocol."""


Replies = SimpleQueue[Message | IoStop | None]  # None after the child has exited


class Channel:
    """Matches replies to requests by id."""

    def __init__(
        self,
        replies: IO[bytes],
        requests: IO[bytes],
        read_stderr_tail: Callable[[], str],
        send_signal: Callable[[signal.Signals], None] | None = None,
        supervisor: Supervisor | None = None,
    ) -> None:
        self.supervisor = supervisor
        self._requests, self.read_stderr_tail = requests, read_stderr_tail
        self.send_signal = send_signal or self._signal_by_pid
        self.has_protocol_error = False
        self._request_ids = itertools.count(1)
        self._lock = threading.Lock()
        self._handshake_replies = Replies()
        self._pending: dict[int | None, Replies] = {None: self._handshake_replies}
        self._exit_reason: str | None = None
        self._internal_error: str | None = None
        self.hello: Message = {}
        self.reader = threading.Thread(
            target=self._read_replies, args=[replies], name="sema-channel", daemon=True
        )
        self.reader.start()

    @property
    def is_alive(self) -> bool:
        return self._exit_reason is None

    @property
    def features(self) -> list[str]:
        features = self.hello.get("features")
        return features if isinstance(features, list) else []

    def has_feature(self, feature: str) -> bool:
        return feature in self.features

    def _signal_by_pid(self, signal_number: signal.Signals) -> None:
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.hello["pid"], signal_number)

    def await_handshake(self, timeout: float) -> Channel:
        messages: list[Message | IoStop | None] = []

        def poll(seconds: float) -> bool:
            with contextlib.suppress(Empty):
                messages.append(self._handshake_replies.get(timeout=seconds))
            return bool(messages)

        if not self.hello:
            if not wait_until(poll, timeout):
                raise self.make_error(f'sent no "hello" message within {timeout:g} s')
            [hello] = messages
            if not isinstance(hello, dict):
                raise self.make_error()
            if hello.get("hello") != PROTOCOL_VERSION:
                raise self.make_error(f"does not support protocol version {PROTOCOL_VERSION}")
            self.hello = hello
        return self

    def raise_internal_error(self) -> None:
        """Raise `InternalError` if the child reported an exception in the kit's code."""
        if self._internal_error is not None:
            raise InternalError(
                f"the kit's code in a child process failed:\n{self._internal_error}"
            )

    def make_error(self, reason: str | None = None) -> ChildError:
        self.raise_internal_error()
        stderr = self.read_stderr_tail()
        separator = "; its last stderr:\n" if "\n" in stderr or self.has_protocol_error else ": "
        reason = reason or self._exit_reason
        return ChildError(f"the child process {reason}{stderr and separator}{stderr}")

    def make_protocol_error(self, reply: Message) -> UnusableError:
        self.has_protocol_error = True
        return UnusableError(str(self.make_error(_describe_invalid_line(encode(reply)))))

    def send(self, message: Message) -> None:
        # The reader thread reports an exited child to every pending request.
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._requests.write(encode(message))
            self._requests.flush()

    def request(self, message: Message, replies: Replies | None = None) -> tuple[int, Replies]:
        request_id = next(self._request_ids)
        replies = self._pending[request_id] = replies or Replies()
        if not self.is_alive:
            replies.put(None)
        self.send({"id": request_id, **message})
        return request_id, replies

    def _read_replies(self, stream: IO[bytes]) -> None:
        with contextlib.suppress(OSError), stream:
            reason = "exited"
            try:
                reason = self._dispatch_replies(stream) or reason
            finally:
                self._exit_reason = reason
                for replies in list(self._pending.values()):
                    replies.put(None)
            # Drain the pipe: a broken-pipe error would replace the cause in the child's stderr.
            while stream.read(io.DEFAULT_BUFFER_SIZE):
                pass

    def _dispatch_replies(self, stream: IO[bytes]) -> str | None:
        """Dispatch replies until the stream ends. Returns the protocol violation, if any."""
        while line := stream.readline(MAX_LINE_BYTES):
            try:
                message = json.loads(line)
                request_id = message.get("id")
                if request_id is None and isinstance(message.get("internalError"), str):
                    self._internal_error = message["internalError"]
                    return None
                replies = (
                    self._pending[request_id]
                    if "paused" in message
                    else self._pending.pop(request_id)
                )
            except ValueError, LookupError, AttributeError, TypeError, RecursionError:
                is_too_long = len(line) == MAX_LINE_BYTES
                if not is_too_long and line.startswith(b"{") and not line.endswith(b"\n"):
                    return None  # truncated by the child's exit
                self.has_protocol_error = True
                if is_too_long:
                    return f"sent a line that exceeds the limit of {MAX_LINE_BYTES:,} bytes"
                return _describe_invalid_line(line)
            replies.put(message)
        return None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()


def _describe_invalid_line(line: bytes) -> str:
    text = redact(line[:1024].decode(errors="replace"))[:120].rstrip("\n")
    return f"sent {text!r}, which is not a valid protocol message"
