"""The exception boundary around hooks: kit code that runs inside a store's call.

An exception from a hook would propagate into the store's frames, where it could be suppressed or
attributed to the store. The guard saves it, and raises it after the call has returned.
"""

import traceback
from collections.abc import Callable
from typing import Any

from pytest_sema.conformance.errors import InternalError, UnusableError

# A `RecursionError` with a shorter traceback means that the store's frames filled the stack.
_MAX_HOOK_FRAMES = 50


class HookGuard:
    """`active_count` is the number of hooks that are running. After an error, no more run."""

    def __init__(self) -> None:
        self.active_count = 0
        self.error: Exception | None = None

    def run_hook[T](self, hook: Callable[..., T], *args: Any) -> T | None:
        if self.error is not None:
            return None
        self.active_count += 1
        try:
            return hook(*args)
        except Exception as error:
            self.error = error
            return None
        finally:
            self.active_count -= 1

    def raise_error(self) -> None:
        if (error := self.error) is None:
            return
        if isinstance(error, UnusableError | InternalError):
            raise error
        frame_count = sum(1 for _ in traceback.walk_tb(error.__traceback__))
        if not isinstance(error, RecursionError) or frame_count > _MAX_HOOK_FRAMES:
            raise InternalError(f"a hook inside a store's call raised {error!r}") from error
        self.error = None
