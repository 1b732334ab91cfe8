"""Calling a store whose methods may each be `def` or `async def`."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable

type MaybeAwaitable[T] = T | Awaitable[T]


async def call_store[**P, T](
    method: Callable[P, MaybeAwaitable[T]], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Await an async method; run a sync one on a thread, so that it never blocks the loop."""
    result: MaybeAwaitable[T]
    if inspect.iscoroutinefunction(method):
        result = method(*args, **kwargs)
    else:
        result = await asyncio.to_thread(method, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result
