"""The `sys.monitoring` events of one thread, for as long as it has a listener.

Monitoring events fire on every thread, and a change to the global ones deoptimizes all code, as
`sys.settrace` does. So only the entry into a frame is a global event, and it stays on between
traced calls. The others are switched on for the code objects that a traced call enters.
"""

import atexit
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Protocol

from pytest_sema.conformance.concurrency import clocks
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.history import ENGINE_DIRECTORY

_EVENTS = sys.monitoring.events
CALLS = _EVENTS.CALL
LINES_AND_CALLS = _EVENTS.LINE | _EVENTS.JUMP | CALLS
_ENTRIES = _EVENTS.PY_START | _EVENTS.PY_RESUME | _EVENTS.PY_THROW
# First the ids that are not reserved for a debugger, a coverage tool, a profiler or an optimizer.
_TOOL_IDS = (4, 3, 2, 5)
_KIT_FILES = (ENGINE_DIRECTORY, "<attrs generated methods pytest_sema.conformance.")
# After this many frames with no listener on any thread, the global events are switched off.
_MAX_IDLE_ENTRY_COUNT = 20_000


class Listener(Protocol):
    """Its methods must not raise, since the exception would propagate into the monitored code."""

    def on_entry(self, frame: FrameType) -> int:
        """A frame starts or resumes, in the kit's clock or outside the kit.

        Returns the events to report for its code.
        """

    def on_line(self, frame: FrameType) -> None: ...

    def on_call(self, frame: FrameType, callee: object, first_argument: object) -> None: ...


class _ThreadState(threading.local):
    listener: Listener | None = None
    codes: dict[int, CodeType]


_thread = _ThreadState()
# Reentrant, since a signal handler or a finalizer can enter a frame while it is held.
_lock = threading.RLock()
_listener_counts = Counter[int]()  # by the id of a code object
_listener_count = _idle_entry_count = 0


def _dispatch_entry(code: CodeType, offset: int, error: object = None) -> object:
    global _idle_entry_count
    if code.co_filename.startswith(_KIT_FILES) and code.co_filename != clocks.__file__:
        return sys.monitoring.DISABLE if error is None else None
    if listener := _thread.listener:
        if (events := listener.on_entry(sys._getframe(1))) and id(code) not in _thread.codes:
            _thread.codes[id(code)] = code
            _add_code(code, events)
    elif (_idle_entry_count := _idle_entry_count + 1) > _MAX_IDLE_ENTRY_COUNT:
        _idle_entry_count = 0
        with _lock:
            if not _listener_count:
                sys.monitoring.set_events(_acquire_tool_id(), _EVENTS.NO_EVENTS)
    return None


def _dispatch_line(code: CodeType, line_number: int) -> None:
    if listener := _thread.listener:
        listener.on_line(sys._getframe(1))


def _dispatch_jump(code: CodeType, source: int, destination: int) -> object:
    """A loop within one line has no line event."""
    if destination > source or _find_line(code, source) != _find_line(code, destination):
        return sys.monitoring.DISABLE
    if listener := _thread.listener:
        listener.on_line(sys._getframe(1))
    return None


def _dispatch_call(code: CodeType, offset: int, callee: object, first_argument: object) -> None:
    if listener := _thread.listener:
        listener.on_call(sys._getframe(1), callee, first_argument)


@functools.lru_cache(maxsize=4096)
def _find_line(code: CodeType, offset: int) -> int | None:
    return next(line for start, end, line in code.co_lines() if start <= offset < end)


@functools.cache
def _acquire_tool_id() -> int:
    tool_id = next((n for n in _TOOL_IDS if sys.monitoring.get_tool(n) is None), None)
    if tool_id is None:
        raise UnusableError("tracing needs a sys.monitoring tool id, and other tools use them all.")
    sys.monitoring.use_tool_id(tool_id, "pytest-sema")
    atexit.register(sys.monitoring.clear_tool_id, tool_id)  # before this module is finalized
    register = functools.partial(sys.monitoring.register_callback, tool_id)
    for event in (_EVENTS.PY_START, _EVENTS.PY_RESUME, _EVENTS.PY_THROW):
        register(event, _dispatch_entry)
    register(_EVENTS.LINE, _dispatch_line)
    register(_EVENTS.JUMP, _dispatch_jump)
    register(_EVENTS.CALL, _dispatch_call)
    return tool_id


def _add_code(code: CodeType, events: int) -> None:
    with _lock:
        _listener_counts[id(code)] += 1
        tool_id = _acquire_tool_id()
        events |= sys.monitoring.get_local_events(tool_id, code)
        sys.monitoring.set_local_events(tool_id, code, events)


def run_monitored[T](listener: Listener, function: Callable[..., T], *args: object) -> T:
    """Not a context manager, since the listener would be told of the frames of `contextlib`."""
    global _listener_count, _idle_entry_count
    with _lock:
        tool_id = _acquire_tool_id()
        _listener_count, _idle_entry_count = _listener_count + 1, 0
        sys.monitoring.set_events(tool_id, _ENTRIES)
    codes: dict[int, CodeType] = {}
    previous = _thread.listener, getattr(_thread, "codes", {})
    try:
        _thread.listener, _thread.codes = listener, codes
        return function(*args)
    finally:
        _thread.listener, _thread.codes = previous
        with _lock:
            _listener_count -= 1
            for code_id, code in codes.items():
                _listener_counts[code_id] -= 1
                if not _listener_counts[code_id]:
                    del _listener_counts[code_id]
                    sys.monitoring.set_local_events(tool_id, code, _EVENTS.NO_EVENTS)
