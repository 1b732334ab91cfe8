"""Callbacks and outages at named store calls, behind the shared `FaultInjector`."""

import contextlib
import inspect
import json
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal, NamedTuple

from pytest_sema.conformance.machines.support.fault_injection import (
    DelayedCall,
    FaultInjector,
    InjectedError,
    StoreCall,
)

type Phase = Literal["before", "after"]


class CallHook(NamedTuple):
    """`callback` runs before or after the store commits one call. It may be async, or raise."""

    phase: Phase
    callback: Callable[[], object]


class StoreInterceptor:
    """Executes the store calls of `injector`. Calls are named like "agents.update".

    Each call consumes one of the `hooks` queued under its name.
    """

    def __init__(self) -> None:
        self.injector = FaultInjector(self, 0)
        self.delayed: list[DelayedCall] = []
        self.calls: list[str] = []
        self.hooks: defaultdict[str, deque[CallHook]] = defaultdict(deque)
        self._failing_prefixes: tuple[str, ...] = ()

    def on_request(self, call: StoreCall) -> None:
        self.calls.append(f"{call.kind}.{call.method}")

    async def commit(self, call: StoreCall, method: Callable[..., Any]) -> Any:
        name = f"{call.kind}.{call.method}"
        hook = self.hooks[name].popleft() if self.hooks[name] else None
        await self.run_hook(hook, "before")
        if name.startswith(self._failing_prefixes):
            raise InjectedError(f"injected: {name}")
        # The round trip through JSON keeps a registry from sharing objects with the store.
        result = json.loads(json.dumps(await _await_if_needed(method(*call.args, **call.keywords))))
        await self.run_hook(hook, "after")
        return result

    async def run_hook(self, hook: CallHook | None, phase: Phase) -> None:
        if hook is not None and hook.phase == phase:
            await _await_if_needed(hook.callback())

    def before_next_call(self, name: str, callback: Callable[[], object]) -> None:
        """Run `callback` before the next call of `name`, in place of any queued hooks."""
        self.hooks[name] = deque([CallHook("before", callback)])

    @contextlib.contextmanager
    def inject_outage(self, *prefixes: str) -> Iterator[None]:
        """Fail each call whose name has one of `prefixes`. A propagated error ends the block."""
        self._failing_prefixes = prefixes
        with contextlib.suppress(InjectedError):
            yield
        self._failing_prefixes = ()

    @contextlib.contextmanager
    def inject_fault(self, trouble: str) -> Iterator[None]:
        """Arm `injector` with `trouble`. A propagated error ends the block."""
        self.injector.arm(trouble)
        with contextlib.suppress(InjectedError):
            yield
        self.injector.disarm()


async def _await_if_needed[T](value: Awaitable[T] | T) -> T:
    return await value if inspect.isawaitable(value) else value
