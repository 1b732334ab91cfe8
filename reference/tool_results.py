"""The tool-result store: the full text of output that was clipped for a model.

The declarations use this store without declaring it, so this project defines the interface.
"""

import threading
from typing import Protocol

from pytest_sema.reference.calling import MaybeAwaitable


class ToolResultStore(Protocol):
    def put(self, ref: str, text: str, /) -> MaybeAwaitable[None]:
        """Store the text once. A second put of the ref changes nothing and does not raise."""

    def get(self, ref: str, /) -> MaybeAwaitable[str | None]: ...


class InMemoryToolResultStore:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._texts: dict[str, str] = {}

    def put(self, ref: str, text: str) -> None:
        with self._lock:
            self._texts.setdefault(ref, text)

    def get(self, ref: str) -> str | None:
        with self._lock:
            return self._texts.get(ref)
