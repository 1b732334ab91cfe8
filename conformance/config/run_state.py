"""What changes while one store is checked."""

import contextlib
from collections import Counter, deque

import attrs

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.history import Raised

_RECENT_ERROR_COUNT = 100


@attrs.define
class RunState:
    # Every failure so far, so that each is shrunk and reported once.
    failures: list[Failure] = attrs.Factory(list)
    # Those that the probe found, until a check reports them.
    unreported_failures: list[Failure] = attrs.Factory(list)
    halted: UnverifiedReason | None = None
    outage: str = ""
    cleanup_error: str = ""

    # Since the last result.
    call_count: int = 0
    undecided_count: int = 0

    reported_call_count: int = 0
    recent_errors: deque[Raised] = attrs.Factory(lambda: deque(maxlen=_RECENT_ERROR_COUNT))
    baseline_connection_count: int = 0
    # How often a call in a process of its own was stopped, by action and by location.
    stop_counts: Counter[tuple[str, str]] = attrs.Factory(Counter)

    covered_files: list[str] | None = None
    coverage_directory: str | None = None

    cleanup: contextlib.ExitStack = attrs.Factory(contextlib.ExitStack)
    _caches: dict[type, object] = attrs.Factory(dict)

    @property
    def violated(self) -> set[str]:
        return {failure.clause for failure in self.failures}

    @property
    def total_call_count(self) -> int:
        return self.reported_call_count + self.call_count

    def get_cache[T](self, cache_type: type[T]) -> T:
        """The run's one instance of a class in which a higher layer keeps work between checks."""
        cache = self._caches.get(cache_type)
        if cache is None:  # `setdefault` is atomic, and background threads call this too
            cache = self._caches.setdefault(cache_type, cache_type())
        assert isinstance(cache, cache_type)
        return cache
