"""The background tasks of one registry, which are awaited or cancelled together."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Tasks:
    def __init__(self) -> None:
        self.closed = False
        self._running: dict[asyncio.Task[Any], None] = {}

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError("the registry is closed")

    def start[T](self, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        self.require_open()
        task = asyncio.get_running_loop().create_task(work())
        self._running[task] = None
        task.add_done_callback(self._running.pop)
        return task

    async def join(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    def close(self) -> None:
        self.closed = True
        for task in self._running:
            task.cancel()
