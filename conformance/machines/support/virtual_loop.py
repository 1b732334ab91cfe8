"""An event loop that never waits for anything real."""

import asyncio
import math
from typing import Any

from pytest_sema.reference.clock import VirtualClock


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its timers follow `clock` and its threads' jobs run in place, so a port may use either.

    `escaped` collects the exceptions of callbacks, which have no caller to raise them to.
    """

    def __init__(self, clock: VirtualClock) -> None:
        self._virtual, self._epoch = clock, clock.now()
        self._scheduled_calls = 0
        self.escaped: list[BaseException] = []
        super().__init__()

    def turn(self) -> bool:
        """Run what is ready. True if that made more ready."""
        self.call_soon(self.stop)
        before = self._scheduled_calls
        self.run_forever()
        return self._scheduled_calls > before

    def time(self) -> float:
        return (self._virtual.now() - self._epoch) / 1000

    def call_soon(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        self._scheduled_calls += 1
        return super().call_soon(*args, **kwargs)

    def call_at(self, when: float, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if math.isfinite(when):
            # Whole milliseconds. The clock stops there, and has the loop take another turn.
            due = math.ceil(round(when * 1000, 3))
            delay_ms = self._epoch + due - self._virtual.now()
            self._virtual.call_later(delay_ms, lambda: self.call_soon(lambda: None))
            when = math.nextafter(due / 1000, -math.inf)
        return super().call_at(when, *args, **kwargs)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        async def job() -> Any:
            return func(*args)

        return self.create_task(job())

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # A task that nobody awaited is reported when it is collected, which no program can replay.
        if "handle" in context and "exception" in context:
            self.escaped.append(context["exception"])
