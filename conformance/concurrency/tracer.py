"""Preemption points: where a call to an unmodified store can be paused while another runs.

A thread can be paused before each line of store code, and before each library call from it. A
check-then-set without calls needs the first, and a race within one line needs the second. A
coroutine can be paused wherever it suspends, once what it awaited is ready. It can also be
cancelled as it suspends, at a point whose location starts with `SUSPENSION_PREFIX`.
"""

import asyncio
import contextvars
import functools
import io
import os
import time
from collections.abc import Callable, Collection, Coroutine, Generator
from concurrent.futures import Future
from types import FrameType, FunctionType, MethodType
from typing import Any

from pytest_sema.conformance.concurrency.code_events import CALLS, LINES_AND_CALLS, run_monitored
from pytest_sema.conformance.concurrency.effects import BUILTIN_TYPES, EffectDetector
from pytest_sema.conformance.concurrency.escape_analysis import EscapeAnalysis
from pytest_sema.conformance.concurrency.guard import HookGuard
from pytest_sema.conformance.concurrency.introspection import has_type
from pytest_sema.conformance.concurrency.memory_watch import MemoryWatch
from pytest_sema.conformance.config.own_code import (
    STDLIB_DIRECTORY,
    OwnCode,
    get_installed_package,
)
from pytest_sema.conformance.history import MemoryState, PreemptionPoint

ANY_LOCATION = "*"
SUSPENSION_PREFIX = "await "
_WRITE_METHODS = frozenset({"write", "writelines"})
# Stores spend many calls in these, which do no I/O.
_PURE_FILES = tuple(
    os.path.join(STDLIB_DIRECTORY, *parts)
    for parts in (["copy.py"], ["json", "encoder.py"], ["json", "decoder.py"], ["re", ""])
)
# A call with more points is presumably an infinite loop, which tracing must not slow down.
_MAX_POINTS = 1_000_000


# Propagates the tracer to the tasks and executor jobs that a traced call starts.
CURRENT_TRACER: contextvars.ContextVar[CallTracer | None] = contextvars.ContextVar(
    "tracer", default=None
)


class CallTracer:
    """Counts the preemption points of one call, and pauses the call at each of `stops`.

    `on_stop` receives the point and returns a future that resumes the call. `stops=None` pauses at
    every point. `record` saves the points in `points`. Every hook runs under `guard`.
    `find_private_points` enables the escape analysis. `watch_memory` gives each point a `memory`
    state, and sets `has_changed_memory` to whether the call left a change behind. With
    `at_suspensions`, the only points are those at which a coroutine suspends.
    """

    def __init__(
        self,
        own_code: OwnCode,
        stops: Collection[tuple[str, int]] | None = (),
        on_stop: Callable[[PreemptionPoint], Future[Any]] | None = None,
        *,
        record: bool = False,
        find_private_points: bool = False,
        watch_memory: bool = False,
        lines_in_coroutines: bool = False,
        at_suspensions: bool = False,
    ) -> None:
        self.own_code, self.on_stop, self.record = own_code, on_stop, record
        self.stops = None if stops is None else set(stops)
        self.lines_in_coroutines, self.at_suspensions = lines_in_coroutines, at_suspensions
        self._find_private_points, self._watches_memory = find_private_points, watch_memory
        self.has_changed_memory = self.ends_with_io = True
        self.points: list[PreemptionPoint] = []
        self.is_enabled = True
        self._hit_counts: dict[str, int] = {}
        self._point_count = 0
        self._start_time = time.perf_counter()
        self._effects = EffectDetector()
        self._escape_analysis: EscapeAnalysis | None = None
        self._memory_watch: MemoryWatch | None = None
        self._resumed: Future[Any] | None = None
        self.guard = HookGuard()

    @property
    def is_paused_or_in_hook(self) -> bool:
        """Whether the call is paused or in a hook. That time does not count toward its timeout."""
        is_paused = self._resumed is not None and not self._resumed.done()
        return is_paused or (self.is_enabled and self.guard.active_count > 0)

    def pause_at(self, point: PreemptionPoint) -> Future[Any] | None:
        """Call `on_stop`. Returns `None` if it raised."""
        self._resumed = resumed = self.on_stop and self.guard.run_hook(self.on_stop, point)
        return resumed

    def visit_point(self, frame: FrameType) -> Future[Any] | None:
        if not self.is_enabled:
            return None
        file = frame.f_code.co_filename
        location = f"{_get_basename(file)}:{frame.f_lineno}"
        if self.at_suspensions:
            location = SUSPENSION_PREFIX + location
        nth = self._hit_counts[location] = self._hit_counts.get(location, 0) + 1
        self._point_count += 1
        if self._point_count > _MAX_POINTS:
            self.is_enabled = False
        matching_stops = {(location, nth), (ANY_LOCATION, self._point_count)}
        should_pause = self.stops is None or not self.stops.isdisjoint(matching_stops)
        if should_pause and self.stops:
            self.stops -= matching_stops
        if not (should_pause or self.record):
            return None
        after_effect = not self.record or self._effects.record_point(frame)
        private = self._escape_analysis is not None and self._escape_analysis.is_private(frame)
        elapsed = time.perf_counter() - self._start_time
        memory = None
        if watch := self._memory_watch:
            is_changed = not private and (not self._escape_analysis or watch.has_changed())
            memory = MemoryState(self._effects.has_io, watch.get_held_locks(), is_changed)
        point = PreemptionPoint(location, nth, file, elapsed, after_effect, private, "", 0, memory)
        if self.record:
            self.points.append(point)
        elif self.stops is not None and not self.stops:
            self.is_enabled = False
        return self.pause_at(point) if should_pause else None

    async def trace_coroutine[T](
        self, call: Coroutine[Any, Any, T], store: object, *, on_loop: bool
    ) -> T:
        if self._find_private_points:
            self._escape_analysis = self.guard.run_hook(EscapeAnalysis, store, self.own_code)
        if self._watches_memory:
            self._memory_watch = self.guard.run_hook(MemoryWatch, store, self.own_code)
        self._start_time = time.perf_counter()
        token = CURRENT_TRACER.set(self)
        try:
            return await TracedCoroutine(call, self, lines=self.lines_in_coroutines or not on_loop)
        finally:
            self.is_enabled = False
            CURRENT_TRACER.reset(token)
            if watch := self._memory_watch:
                self.has_changed_memory = self.guard.run_hook(watch.has_changed) is not False
                self.ends_with_io = self._effects.has_io
            self._memory_watch = self._escape_analysis = None  # they refer to the store's objects

    def trace_function[T](self, function: Callable[..., T], *args: Any) -> T:
        """Run `function`, blocking this thread at the stops."""
        if not self.is_enabled or self.at_suspensions:
            return function(*args)
        return run_monitored(self, function, *args)

    def on_entry(self, frame: FrameType) -> int:
        return self.guard.run_hook(self._enter_frame, frame) or 0 if self.is_enabled else 0

    def on_line(self, frame: FrameType) -> None:
        if self.is_enabled:
            self.guard.run_hook(self._pause_if_scheduled, frame)

    def on_call(self, frame: FrameType, callee: object, first_argument: object) -> None:
        if self.is_enabled and (self.record or type(callee) is not FunctionType):
            self.guard.run_hook(self._visit_call, frame, callee, first_argument)

    def _pause_if_scheduled(self, frame: FrameType | None) -> None:
        if frame is not None and self.own_code[frame.f_code.co_filename]:
            if resumed := self.visit_point(frame):
                resumed.result()
            if self.record:
                self._effects.restart(frame)

    def _enter_frame(self, frame: FrameType) -> int:
        code = frame.f_code
        if self.own_code[code.co_filename]:
            start_time = time.perf_counter()
            if self._escape_analysis:
                self._escape_analysis.enter(frame)
            if self._memory_watch:
                self._memory_watch.enter(frame)
            self._start_time += time.perf_counter() - start_time
            return LINES_AND_CALLS
        self._pause_if_scheduled(frame.f_back)
        if code.co_filename.startswith(_PURE_FILES):
            return 0
        is_stdlib = _is_stdlib(code.co_filename)
        if self.record:
            self._effects.record_call(pure=is_stdlib)
        may_be_effect = self.record and not self._effects.has_io
        may_write = not _WRITE_METHODS.isdisjoint(code.co_names)
        return CALLS if is_stdlib and (may_be_effect or may_write) else 0

    def _visit_call(self, frame: FrameType, callee: Any, first_argument: object) -> None:
        is_own = self.own_code[frame.f_code.co_filename]
        if type(callee) is MethodType:
            callee, first_argument = callee.__func__, callee.__self__
        if not has_type(callee, BUILTIN_TYPES):
            if is_own and self.record:
                self._effects.record_callee(callee)
            return
        owner = getattr(callee, "__self__", first_argument)
        if is_own:
            self._pause_if_scheduled(frame)
        elif callee.__name__ in _WRITE_METHODS and has_type(owner, io.IOBase):
            # `Path.write_text` truncates and writes within one library call.
            caller: FrameType | None = frame
            while caller and caller.f_code.co_filename.startswith(STDLIB_DIRECTORY):
                caller = caller.f_back
            self._pause_if_scheduled(caller)
        if is_own and self._memory_watch and self._memory_watch.is_watched_lock(owner):
            self._effects.record_lock_use()
        elif self.record:
            self._effects.record_builtin_call(callee)


@functools.cache
def _is_stdlib(file: str) -> bool:
    return file.startswith((STDLIB_DIRECTORY, "<")) and not get_installed_package(file)


_get_basename = functools.cache(os.path.basename)


class TracedCoroutine[T](Coroutine[Any, Any, T]):
    """Traces a coroutine line by line if `lines`, and otherwise each time it is resumed."""

    def __init__(self, inner: Coroutine[Any, Any, T], tracer: CallTracer, *, lines: bool) -> None:
        self._inner, self._tracer, self._lines = inner, tracer, lines
        self._suspended = False

    def send(self, value: Any) -> Any:
        if self._lines:
            return self._tracer.trace_function(self._inner.send, value)
        if self._tracer.at_suspensions:
            awaited = self._inner.send(value)
            self._tracer.guard.run_hook(self._visit_store_frame)
            return awaited
        if self._suspended and self._tracer.is_enabled:
            resumed = self._tracer.guard.run_hook(self._pause_at_await)
            if resumed is not None:
                self._suspended = False
                return resumed
        self._suspended = True
        return self._inner.send(value)

    def _visit_store_frame(self) -> Future[Any] | None:
        frame = self._find_store_frame()
        return None if frame is None else self._tracer.visit_point(frame)

    def _pause_at_await(self) -> Any:
        """Return the future to yield to the task, or `None` if the coroutine is not to pause."""
        resumed = self._visit_store_frame()
        if resumed is None or resumed.done():
            return None
        # Another thread may resume the call before the future is wrapped.
        return next(asyncio.wrap_future(resumed).__await__(), None)

    def throw(self, *error: Any) -> Any:
        self._suspended = True
        return self._inner.throw(*error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def _find_store_frame(self) -> FrameType | None:
        """Return the innermost suspended frame of store code."""
        store_frame = None
        awaitable: Any = self._inner
        # By type, since any other awaitable's `__getattr__` is the store's code.
        while (type(awaitable) is TracedCoroutine or hasattr(type(awaitable), "cr_frame")) and (
            frame := getattr(awaitable, "cr_frame", None)
        ):
            if self._tracer.own_code[frame.f_code.co_filename]:
                store_frame = frame
            awaitable = awaitable.cr_await
        return store_frame
