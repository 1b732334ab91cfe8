"""Background tasks and callbacks whose exceptions must not propagate to their caller."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from pytest_sema.reference.clock import Clock

# The event loop keeps only weak references to its tasks.
_pending_tasks: set[asyncio.Task[Any]] = set()


def detach[T](coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that may outlive its caller. Its exception is raised only if it is awaited."""
    task = asyncio.create_task(coroutine)
    _pending_tasks.add(task)
    task.add_done_callback(_discard_task)
    return task


def _discard_task(task: asyncio.Task[Any]) -> None:
    _pending_tasks.discard(task)
    if not task.cancelled():
        task.exception()


async def wait_with_timeout(
    clock: Clock, timeout_ms: float, tasks: Collection[asyncio.Future[Any]]
) -> None:
    """Wait for `tasks` for up to `timeout_ms`, without cancelling them or raising their errors."""
    if not tasks:
        return
    waiter = asyncio.create_task(asyncio.wait(tasks))
    timer = clock.call_later(timeout_ms, waiter.cancel)
    try:
        await asyncio.wait([waiter])
    finally:
        timer.cancel()
        waiter.cancel()


def call_guarded[**P](
    callback: Callable[P, object] | None, /, *args: P.args, **kwargs: P.kwargs
) -> Exception | None:
    """Call `callback` unless it is None, and return the exception that it raised, if any."""
    try:
        if callback is not None:
            callback(*args, **kwargs)
    except Exception as error:
        return error
    return None
