"""A handle in a child process, where a call can be paused or killed."""

import functools
import itertools
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_sema.conformance.concurrency.clocks import StoreClock
from pytest_sema.conformance.concurrency.tracer import CallTracer
from pytest_sema.conformance.config.time_mode import TimeMode
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.handles.channel import Channel, Replies
from pytest_sema.conformance.handles.io_control import IoControl
from pytest_sema.conformance.handles.protocol import Message
from pytest_sema.conformance.history import PreemptionPoint, Raised, RemoteError
from pytest_sema.conformance.program import IO_PREFIX, ScheduleEntry
from pytest_sema.conformance.supervision.watches import IoStop, StoreFiles
from pytest_sema.conformance.values import Json

_handle_ids = itertools.count()


class KilledError(Exception):
    """The kit killed the process inside this call."""


class RemoteHandle:
    """Blocks its thread during a request, so the scheduler treats it as a sync handle.

    A `killable` handle's process ends when it closes. An `alone` handle has a dedicated process.
    """

    on_loop = False

    def __init__(
        self,
        connect: Callable[[], Channel],
        arguments: Mapping[str, Any],
        clock: StoreClock,
        *,
        killable: bool = False,
        alone: bool = True,
    ) -> None:
        self.is_open = False
        self._connect, self._killable, self._is_alone = connect, killable, alone
        self._arguments, self._clock = arguments, clock
        self._handle_id = next(_handle_ids)
        self._channel: Channel | None = None
        self._was_faulted = False
        clock.listeners.append(self._send_time)

    async def open(self, tracer: CallTracer | None = None) -> None:
        paths = [name for name, value in self._arguments.items() if isinstance(value, Path)]
        arguments = self._serialize_arguments()
        if "clock" in arguments:
            arguments["clock"] = self._clock()
        self._open({"arguments": arguments, "paths": paths}, tracer)

    async def call(
        self,
        method: str,
        args: Sequence[Json],
        kwargs: Mapping[str, Json],
        tracer: CallTracer | None = None,
        scrambled: Sequence[str] = (),
    ) -> Any:
        return self._send_request(
            {"op": "call", "method": method, "args": args, "kwargs": kwargs}, tracer
        )

    async def close(self, *, destroy: bool = False) -> None:
        try:
            self._send_request({"op": "close", "destroy": destroy}, None)
        finally:
            self._disconnect()

    def read_stderr_tail(self) -> str:
        stderr = self._channel.read_stderr_tail() if self._channel else ""
        return stderr and f"The child's last stderr:\n{stderr}"

    def _serialize_arguments(self) -> Message:
        return {
            name: str(value) if isinstance(value, Path) else value
            for name, value in self._arguments.items()
        }

    def _open(self, request: Message, tracer: CallTracer | None) -> Any:
        self._channel = self._connect()
        try:
            result = self._send_request({"op": "open", **request}, tracer)
        except RemoteError:
            self._disconnect()
            raise
        self.is_open = True
        return result

    def _get_time_fields(self) -> Message:
        clock = self._clock
        if clock.mode is TimeMode.PATCHED:
            return {"shift": clock.shift}
        return {"now": clock()} if clock.frozen else {}

    def _send_time(self) -> None:
        if (channel := self._channel) and channel.has_feature("clock"):
            channel.send({"op": "clock", "handle": self._handle_id, **self._get_time_fields()})

    def _disconnect(self) -> None:
        channel, self._channel, self.is_open = self._channel, None, False
        if channel is not None and self._killable:
            channel.send_signal(signal.SIGKILL)
            channel.reader.join()
            channel.close()

    def _send_request(self, request: Message, tracer: CallTracer | None) -> Any:
        channel = self._channel
        assert channel is not None
        replies, supervisor = Replies(), channel.supervisor
        if not (tracer and supervisor) or supervisor.unavailable_reason or tracer.stops is None:
            return self._exchange_messages(channel, request, replies, tracer, None)
        files = StoreFiles.from_arguments(self._arguments)
        pause_at = functools.partial(self._pause_at, tracer)
        io_control = IoControl(channel, supervisor, files, tracer, replies, pause_at)
        try:
            io_control.start()
            return self._exchange_messages(channel, request, replies, tracer, io_control)
        finally:
            io_control.close()
            # Processes affect each other through I/O, so its points make the child's redundant.
            if tracer.record:
                tracer.points = io_control.list_points() or tracer.points

    def _exchange_messages(
        self,
        channel: Channel,
        request: Message,
        replies: Replies,
        tracer: CallTracer | None,
        io_control: IoControl | None,
    ) -> Any:
        if tracer is not None and channel.has_feature("watch"):
            stops = tracer.stops and [s for s in tracer.stops if not s[0].startswith(IO_PREFIX)]
            if stops is None or stops or tracer.record:
                watch = {"stops": None if stops is None else sorted(stops), "record": tracer.record}
                request["watch"] = watch | {"alone": self._is_alone}
        request_id, _ = channel.request(
            {**request, "handle": self._handle_id, **self._get_time_fields()}, replies
        )
        entry = self._pause_externally(channel, replies, tracer) if tracer else None
        while not entry and (reply := replies.get()) is not None:
            if isinstance(reply, IoStop):
                assert io_control is not None
                entry = io_control.resolve_stop(reply)
                continue
            if "paused" not in reply:
                entry = io_control.resolve_return() if io_control else None
                break
            if tracer is None or tracer.on_stop is None:
                raise channel.make_protocol_error(reply)
            entry = self._pause_at(tracer, _parse_points(channel, reply, [reply["paused"]])[0])
            if entry is None or entry.then == "tear":
                channel.send(
                    {"op": "resume", "id": request_id} | ({"tear": entry.size} if entry else {})
                )
            if entry and entry.then == "tear":
                replies.get()  # the child kills itself
        if entry or not isinstance(reply, dict):
            try:
                channel.raise_internal_error()
                if entry:
                    raise KilledError
                # An exit after an injected fault is the store's way of handling it.
                raise (
                    channel.make_error()
                    if self._was_faulted
                    else self._make_disconnect_error(channel)
                )
            finally:
                self._disconnect()
        if tracer is not None:
            tracer.points = _parse_points(channel, reply, reply.get("trail", []))
        if "args" in reply:
            request["args"] = reply["args"]  # as the call left them
        if reply.get("error") is not None:
            raise RemoteError(self._normalize_error(_parse_error(channel, reply), request))
        return reply.get("result")

    def _pause_at(self, tracer: CallTracer, point: PreemptionPoint) -> ScheduleEntry | None:
        resumed = tracer.pause_at(point)
        entry: ScheduleEntry | None = None if resumed is None else resumed.result()
        self._was_faulted |= entry is not None and entry.is_fault
        return entry

    def _pause_externally(
        self, channel: Channel, replies: Replies, tracer: CallTracer
    ) -> ScheduleEntry | None:
        """Pause a call externally. A child that reports its own points does not need this."""
        return None

    def _make_disconnect_error(self, channel: Channel) -> Exception:
        return (
            UnusableError(str(channel.make_error()))
            if channel.has_protocol_error
            else channel.make_error()
        )

    def _normalize_error(self, raised: Raised, request: Message) -> Raised:
        return raised


def _parse_points(channel: Channel, reply: Message, points: Any) -> list[PreemptionPoint]:
    match points:
        case [*_] if all(map(_is_point, points)):
            return [PreemptionPoint(*point) for point in points]
    raise channel.make_protocol_error(reply)


def _is_point(point: object) -> bool:
    match point:
        case [str(), int(), str(), int() | float(), *flags]:
            return len(flags) <= 2
    return False


def _parse_error(channel: Channel, reply: Message) -> Raised:
    match reply["error"]:
        case {"message": str(message), **rest}:
            code, stack = rest.get("code"), rest.get("stack") or ""
            if isinstance(code, str | None) and isinstance(stack, str):
                return Raised(message, code or None, stack)
    raise channel.make_protocol_error(reply)
