"""A handle on a store in another language.

A call without preemption points is paused externally, at one of a series of delays after the
request. A dedicated process is stopped with SIGSTOP. In a shared process the call continues, and
the delay only determines when the next call is sent.
"""

import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from pytest_sema.conformance.concurrency.clocks import StoreClock
from pytest_sema.conformance.concurrency.tracer import ANY_LOCATION, CallTracer
from pytest_sema.conformance.config.naming import (
    remove_absent_fields,
    to_camel_case,
    to_options_object,
)
from pytest_sema.conformance.config.store_config import KIT_PARAMETERS
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.handles.channel import Channel, ChildError, Replies
from pytest_sema.conformance.handles.protocol import Message
from pytest_sema.conformance.handles.remote import RemoteHandle
from pytest_sema.conformance.history import PreemptionPoint, Raised
from pytest_sema.conformance.program import ScheduleEntry
from pytest_sema.conformance.values import Json, clone, is_json_equal

TIMED_LOCATION = "time"
_ATTRIBUTES = ("claim_ttl_ms", "claim_ttl_slack_ms", "max_result_bytes", "thread_safe", "shared")
_DELAYS_S = [20e-6 * 1.35**n for n in range(32)]
_BUSY_WAIT_S = 0.001
_REPLY_LATENCY_S = 0.0005


@attrs.frozen
class StoreDescription:
    """The child's description of its store. `methods` is `None` if it listed none."""

    methods: Sequence[str] | None
    attributes: Mapping[str, Json]
    features: Sequence[str]
    is_class: bool

    def create_stub(self, all_methods: Sequence[str]) -> object:
        """Create an object with the store's methods and attributes, for interface probing."""
        names = all_methods if self.methods is None else self.methods
        store = type("value", (), {})()
        vars(store).update(dict.fromkeys(names, _stub_method) | dict(self.attributes))
        return store


def _stub_method(*args: object, **kwargs: object) -> None:
    """Accepts any arguments."""


def _copy_argument_changes(args: Sequence[Json], sent: Sequence[Json], reported: Json) -> None:
    """Change `args` as the child's store changed its copies, so that the caller can see it."""
    reported = reported if isinstance(reported, list) else [None] * len(args)
    for argument, before, after in zip(args, sent, reported, strict=False):
        if isinstance(argument, dict) and not is_json_equal(before, after):
            argument.clear()
            argument.update(after if isinstance(after, dict) else {})


class ForeignHandle(RemoteHandle):
    def __init__(
        self,
        subject: StoreUnderTest,
        connect: Callable[[], Channel],
        arguments: Mapping[str, Any],
        clock: StoreClock,
        **options: bool,
    ) -> None:
        super().__init__(connect, arguments, clock, **options)
        self._subject = subject
        self.description: StoreDescription | None = None

    async def open(self, tracer: CallTracer | None = None) -> None:
        arguments = {
            to_camel_case(name) if name in KIT_PARAMETERS else name: value
            for name, value in self._serialize_arguments().items()
            if name != "clock"
        }
        request: Message = {"arguments": arguments}
        if not self._subject.capabilities.is_identified:
            request["describe"] = list(map(to_camel_case, _ATTRIBUTES))
        try:
            result = self._open(request, tracer)
        except ChildError as error:
            raise UnusableError(str(error)) from None
        if "describe" in request:
            self.description = self._read_description(result)

    def _read_description(self, result: Json) -> StoreDescription:
        channel, fields = self._channel, result if isinstance(result, dict) else {}
        assert channel is not None
        methods, attributes = fields.get("methods"), fields.get("attributes") or {}
        is_name_list = isinstance(methods, list) and all(isinstance(name, str) for name in methods)
        if not (is_name_list or methods is None) or not isinstance(attributes, dict):
            raise channel.make_protocol_error({"result": result})
        return StoreDescription(
            methods, attributes, channel.features, fields.get("isClass") is True
        )

    async def call(
        self,
        method: str,
        args: Sequence[Json],
        kwargs: Mapping[str, Json],
        tracer: CallTracer | None = None,
        scrambled: Sequence[str] = (),
    ) -> Any:
        command = self._subject.contract.commands[method]
        wire_args = [*clone(list(args)), *([to_options_object(kwargs)] if kwargs else [])]
        request: Message = {"op": "call", "method": to_camel_case(method), "args": wire_args}
        if absent_paths := [
            [index, *path]
            for index, shape in enumerate(command.positional.values())
            for path in remove_absent_fields(shape, wire_args[index])
        ]:
            request["undefined"] = absent_paths
        if scrambled:
            request["scramble"] = scrambled
        try:
            return self._send_request(request, tracer)
        finally:
            if request["args"] is not wire_args:
                _copy_argument_changes(args, wire_args, request["args"])

    def _send_request(self, request: Message, tracer: CallTracer | None) -> Any:
        start_time = time.perf_counter()
        try:
            return super()._send_request(request, tracer)
        finally:
            if tracer is not None and tracer.record and not tracer.points:
                duration = time.perf_counter() - start_time
                delays = [delay for delay in _DELAYS_S if delay < duration] or _DELAYS_S[:1]
                tracer.points = [
                    PreemptionPoint(TIMED_LOCATION, nth, "", delay)
                    for nth, delay in enumerate(delays, 1)
                ]

    def _pause_externally(
        self, channel: Channel, replies: Replies, tracer: CallTracer
    ) -> ScheduleEntry | None:
        locations = (
            (TIMED_LOCATION,) if channel.has_feature("watch") else (TIMED_LOCATION, ANY_LOCATION)
        )
        ordinals = [
            nth
            for location, nth in tracer.stops or ()
            if location in locations and 0 < nth <= len(_DELAYS_S)
        ]
        if not ordinals or tracer.on_stop is None:
            return None
        point = PreemptionPoint(TIMED_LOCATION, min(ordinals), "", _DELAYS_S[min(ordinals) - 1])
        deadline = time.perf_counter() + point.elapsed
        while (remaining := deadline - time.perf_counter()) > 0 and replies.empty():
            if remaining > _BUSY_WAIT_S:  # busy-wait for the remainder, since sleep is imprecise
                time.sleep(_BUSY_WAIT_S / 2)
        if not self._is_alone:
            return self._pause_at(tracer, point) if replies.empty() else None
        channel.send_signal(signal.SIGSTOP)
        entry: ScheduleEntry | None = None
        try:
            time.sleep(_REPLY_LATENCY_S)
            entry = self._pause_at(tracer, point) if replies.empty() else None
            return entry
        finally:
            channel.send_signal(signal.SIGKILL if entry else signal.SIGCONT)

    def _make_disconnect_error(self, channel: Channel) -> Exception:
        return UnusableError(str(channel.make_error()))

    def _normalize_error(self, raised: Raised, request: Message) -> Raised:
        """The engine treats an error without a traceback as one that the contract specifies."""
        is_specified = "method" in request and any(
            raised.code
            and (to_camel_case(name), command.error_code) == (request["method"], raised.code)
            for name, command in self._subject.contract.commands.items()
        )
        return attrs.evolve(
            raised, traceback="" if is_specified else raised.traceback or "(no stack)"
        )
