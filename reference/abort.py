"""Cooperative cancellation, modelled on JavaScript's AbortController."""

import asyncio
import contextlib
from collections.abc import Callable


class AbortSignal:
    """The observable state of an `AbortController`. Use it on one event loop."""

    def __init__(self) -> None:
        self.reason: object = None
        self._aborted = asyncio.Event()
        self._listeners: dict[object, Callable[[], object]] = {}

    @property
    def aborted(self) -> bool:
        return self._aborted.is_set()

    async def wait(self) -> None:
        await self._aborted.wait()

    def add_listener(self, listener: Callable[[], object]) -> Callable[[], object]:
        """Call `listener` once on abort, or now if already aborted. Return an unsubscriber."""
        key = object()
        if self.aborted:
            listener()
        else:
            self._listeners[key] = listener
        return lambda: self._listeners.pop(key, None)

    def _abort(self, reason: object) -> None:
        if self.aborted:
            return
        self.reason = reason
        self._aborted.set()
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            # An abort runs during cleanup, so one failing listener must not skip the others.
            with contextlib.suppress(Exception):
                listener()


class AbortController:
    """Triggers `signal`. Calls to `abort` after the first have no effect."""

    def __init__(self) -> None:
        self.signal = AbortSignal()

    def abort(self, reason: object = None) -> None:
        self.signal._abort(reason)
