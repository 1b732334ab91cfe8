"""Reading a Python child's stack from its memory, as `python -m profiling.sampling` does.

The child itself cannot report it: a driver such as libpq holds the GIL during its system calls.
"""

import contextlib
from typing import Any
lazy import _remote_debugging

from pytest_sema.conformance.config.own_code import OwnCode

# A read fails if another thread changes its stack meanwhile.
_ATTEMPT_COUNT = 3


def find_source_line(process_id: int, thread_id: int, own_code: OwnCode) -> tuple[str, int] | None:
    """The innermost line of the store's code on a blocked thread, if the stack is readable."""
    for _ in range(_ATTEMPT_COUNT):
        with contextlib.suppress(ImportError, OSError, RuntimeError, ValueError, MemoryError):
            unwinder: Any = _remote_debugging.RemoteUnwinder(process_id, all_threads=True)
            lines = (
                (frame.filename, frame.location.lineno)
                for interpreter in unwinder.get_stack_trace()
                for thread in interpreter.threads
                if thread.thread_id == thread_id
                for frame in thread.frame_info
                if frame.location and own_code[frame.filename]
            )
            return next(lines, None)
    return None
