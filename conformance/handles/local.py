"""One handle on a store: building it from any form of factory, calling it, and closing it."""

import asyncio
import contextlib
import contextvars
import inspect
import operator
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from typing import Any

from pytest_sema.conformance.concurrency.tracer import CallTracer
from pytest_sema.conformance.concurrency.workers import run_synchronously
from pytest_sema.conformance.config.backends import split_attribute
from pytest_sema.conformance.config.loading import Factory
from pytest_sema.conformance.errors import InternalError
from pytest_sema.conformance.values import Json


class NeedsLoopError(Exception):
    """A store that was classified as sync returned an awaitable."""


def has_async_methods(store: object) -> bool:
    store_type = store if isinstance(store, type) else type(store)
    names = (name for name in dir(store_type) if not name.startswith("_"))
    return any(inspect.iscoroutinefunction(getattr(store_type, name, None)) for name in names)


def _is_awaitable(result: object) -> bool:
    """Tests the type, as `await` does, since the result's `__getattr__` may raise."""
    return hasattr(type(result), "__await__")


class LocalHandle:
    """A handle in this process. With `on_loop`, it runs on an event loop.

    The factory and its clean-up run in one `contextvars.Context`. Each call, on whichever thread or
    task, sees the variables that the factory set.
    """

    def __init__(self, factory: Factory, arguments: Mapping[str, Any], *, on_loop: bool) -> None:
        self.on_loop = on_loop
        self.is_open = False
        self.store: Any = None
        self.backend: Any = None  # set if the store is an attribute of it
        self.variables: dict[contextvars.ContextVar[Any], Any] = {}  # those that the factory set
        self._factory, self._arguments = factory, arguments
        self._cleanup = contextlib.AsyncExitStack()
        self._context = contextvars.Context()

    async def open(self, tracer: CallTracer | None = None) -> None:
        self._context = contextvars.copy_context()
        work = (
            self._open_on_loop()
            if self.on_loop
            else self._run_in_context(self._build_store(self._cleanup))
        )
        await self._run_traced(work, tracer)
        self.is_open = True

    @contextlib.contextmanager
    def bind_variables(self) -> Iterator[None]:
        """Give the current context the values that the factory set."""
        tokens = [variable.set(value) for variable, value in self.variables.items()]
        try:
            yield
        finally:
            for token in tokens:
                with contextlib.suppress(ValueError):  # an abandoned call is finalized elsewhere
                    token.var.reset(token)

    async def call(
        self,
        method: str,
        args: Sequence[Json],
        kwargs: Mapping[str, Json],
        tracer: CallTracer | None = None,
        scrambled: Sequence[str] = (),
    ) -> Any:
        if tracer is not None:
            return await self._run_traced(self.call(method, args, kwargs), tracer)
        if not self.variables:
            return await self.resolve_result(method, getattr(self.store, method)(*args, **kwargs))
        with self.bind_variables():
            return await self.resolve_result(method, getattr(self.store, method)(*args, **kwargs))

    async def resolve_result(self, method: str, result: object) -> Any:
        """Await what `method` returned, if it is awaitable."""
        try:
            is_awaitable = _is_awaitable(result)
        except Exception as error:
            raise InternalError(f"handling the result of {method} raised {error!r}") from error
        return await self._await_result(result) if is_awaitable else result

    async def close(self, *, destroy: bool = False) -> None:
        async def clean_up() -> None:
            async with self._cleanup:
                if destroy:
                    if hasattr(self.backend, "destroy"):
                        self.store = self.backend
                    await self.call("destroy", (), {})

        self.is_open = False
        try:
            await (clean_up() if self.on_loop else self._run_in_context(clean_up()))
        finally:
            self.store, self.variables, self._context = None, {}, contextvars.Context()
            self.backend = None

    async def _run_in_context(self, work: Coroutine[Any, Any, None]) -> None:
        self._context.run(run_synchronously, work)

    def read_stderr_tail(self) -> str:
        return ""

    async def _run_traced[T](self, work: Coroutine[Any, Any, T], tracer: CallTracer | None) -> T:
        if tracer is None:
            return await work
        return await tracer.trace_coroutine(work, self.store, on_loop=self.on_loop)

    def _require_loop(self, pending: object = None) -> None:
        if not self.on_loop:
            if inspect.iscoroutine(pending):
                pending.close()
            raise NeedsLoopError("the store returned an awaitable, but its earlier calls were sync")

    async def _await_result(self, awaitable: Any) -> Any:
        self._require_loop(awaitable)
        return await awaitable

    async def _open_on_loop(self) -> None:
        """Enter and exit the factory in one task, as task groups and cancel scopes require."""
        built, closing = asyncio.Event(), asyncio.Event()

        async def hold_open() -> None:
            try:
                async with contextlib.AsyncExitStack() as cleanup:
                    await self._build_store(cleanup)
                    built.set()
                    await closing.wait()
            finally:
                built.set()

        async def close_store() -> None:
            closing.set()
            await owner_task

        owner_task = asyncio.create_task(hold_open())
        await built.wait()
        if owner_task.done():
            await owner_task
        self._cleanup.push_async_callback(close_store)

    async def _build_store(self, cleanup: contextlib.AsyncExitStack) -> None:
        inherited = contextvars.copy_context()
        created = self._factory(**self._arguments)
        if inspect.isgenerator(created):
            created = contextlib.contextmanager(lambda generator: generator)(created)
        elif inspect.isasyncgen(created):
            created = contextlib.asynccontextmanager(lambda generator: generator)(created)

        is_sync_context = isinstance(created, contextlib.AbstractContextManager)
        if isinstance(created, contextlib.AbstractAsyncContextManager) and (
            not is_sync_context or has_async_methods(created)
        ):
            self._require_loop()
            entered = await cleanup.enter_async_context(created)
        elif inspect.isawaitable(created):
            entered = await self._await_result(created)
            cleanup.push_async_callback(self._close_store, entered)
        elif is_sync_context:
            entered = cleanup.enter_context(created)
        else:
            entered = created
            cleanup.push_async_callback(self._close_store, entered)
        self.store = created if entered is None else entered
        if attribute := split_attribute(self._factory)[1]:
            self.backend, self.store = self.store, operator.attrgetter(attribute)(self.store)
        self.variables = {
            variable: value
            for variable, value in contextvars.copy_context().items()
            if variable not in inherited or inherited[variable] is not value
        }

    async def _close_store(self, store: object) -> None:
        names = ("aclose", "close") if self.on_loop else ("close", "aclose")
        close_method = next((getattr(store, name) for name in names if hasattr(store, name)), None)
        if callable(close_method) and _is_awaitable(result := close_method()):
            await self._await_result(result)
