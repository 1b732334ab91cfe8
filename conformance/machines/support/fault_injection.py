"""Injects faults between a replica and its stores.

A fault is a type and an injection point, such as "error after write". It is triggered by the first
store call that reaches that point, whatever the method, so it means the same for every port.

    error     the call raises; after a write, the write has committed
    outage    that call and all later calls of the replica raise, until `disarm`
    delay     the call, or its reply, blocks until the machine releases it
    death     that call and all later calls of the replica block forever
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

import attrs

NO_FAULT = "none"
_FAULT_TYPES = ("error", "outage", "delay", "death")
_INJECTION_POINTS = ("before write", "after write", "before read", "after read")
FAULTS = [f"{fault_type} {point}" for fault_type in _FAULT_TYPES for point in _INJECTION_POINTS]

_READ_METHODS = ("get", "list_by_scope")


class InjectedError(ConnectionError):
    """A failure that a machine injects. A component may propagate it to its caller."""


@attrs.frozen
class StoreCall:
    replica: int
    kind: str
    method: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]


@attrs.define(eq=False)
class DelayedCall:
    call: StoreCall
    released: asyncio.Event = attrs.Factory(asyncio.Event)
    age_in_rules: int = 0


class StoreBackend(Protocol):
    """Executes the calls that pass a `FaultInjector`, and holds the delayed ones."""

    delayed: list[DelayedCall]

    def on_request(self, call: StoreCall) -> None:
        """Observe `call` before any fault. It may never reach the store."""

    async def commit(self, call: StoreCall, method: Callable[..., Any]) -> Any:
        """Execute `call` on the store."""


class FaultInjector:
    """One replica's connection to every store."""

    def __init__(self, backend: StoreBackend, replica: int) -> None:
        self._backend, self._replica = backend, replica
        self._fault_type = self._armed_point = ""
        self._has_outage = self.is_dead = False

    def arm(self, fault: str) -> None:
        if fault != NO_FAULT and fault not in FAULTS:
            raise ValueError(f"trouble must be {NO_FAULT!r} or one of {FAULTS}, not {fault!r}")
        self._fault_type, _, self._armed_point = fault.partition(" ")

    def disarm(self) -> bool:
        """End any outage, and return whether the armed fault was triggered."""
        was_triggered = self._fault_type != NO_FAULT and not self._armed_point
        self._armed_point, self._has_outage = "", False
        return was_triggered

    def wrap_store(self, kind: str, store: Any) -> Any:
        """Return a proxy of `store` whose calls pass through this injector."""
        return _StoreProxy(self, kind, store)

    async def forward_call(
        self, kind: str, name: str, method: Callable[..., Any], /, *args: Any, **keywords: Any
    ) -> Any:
        call = StoreCall(self._replica, kind, name, args, keywords)
        access_type = "read" if name in _READ_METHODS else "write"
        self._backend.on_request(call)
        await self._inject_fault(f"before {access_type}", call)
        result = await self._backend.commit(call, method)
        await self._inject_fault(f"after {access_type}", call)
        return result

    async def _inject_fault(self, point: str, call: StoreCall) -> None:
        fault_type = None
        if point == self._armed_point:
            fault_type, self._armed_point = self._fault_type, ""
        self.is_dead |= fault_type == "death"
        self._has_outage |= fault_type == "outage"
        if self.is_dead:
            await asyncio.Event().wait()
        if self._has_outage or fault_type == "error":
            raise InjectedError(f"injected {point}: {call.kind}.{call.method}")
        if fault_type == "delay":
            self._backend.delayed.append(delayed := DelayedCall(call))
            await delayed.released.wait()


@attrs.frozen
class _StoreProxy:
    _injector: FaultInjector
    _kind: str
    _store: Any

    def __getattr__(self, name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        method = getattr(self._store, name)

        async def call_store(*args: Any, **keywords: Any) -> Any:
            return await self._injector.forward_call(self._kind, name, method, *args, **keywords)

        return call_store
