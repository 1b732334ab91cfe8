"""An entry of the retain ledger, and the failures that the ledger reports to its host."""

from collections.abc import Awaitable, Callable
from typing import Literal

import attrs

from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.quantities import validate_optional_limit
from pytest_sema.reference.tasks import RunInternals, Runner, TaskSpec

type RetainEvictionTrigger = Literal[
    "ttl_sweep", "ttl_timer", "lru_overflow", "session_ledger_lru", "session_reap"
]


@attrs.frozen(kw_only=True)
class DeferredNotify:
    """A child's completion frame, deferred while its own background tasks still run."""

    cancel: Callable[[], object]
    """Discard the frame: the child was resumed, and the new cycle sends its own."""
    flush: Callable[[], object]
    """Send the frame now: the child is leaving the ledger."""
    seq: int | None = None


@attrs.define(kw_only=True, eq=False)
class SubagentRetainEntry:
    """The arguments describe the child. The other fields are its state in a ledger."""

    child_session_id: str
    spec_snapshot: TaskSpec
    release: Callable[[], Awaitable[object]]
    """Unpin and release the child's session."""
    internals_snapshot: RunInternals = attrs.field(factory=RunInternals)
    runner: Runner | None = None
    """The runner that owns the child's session, and so must be the one to resume it."""
    agent_name: str | None = None
    ttl_ms: float | None = attrs.field(default=None, validator=validate_optional_limit)
    """Overrides the ledger's."""
    unmark_continuation: Callable[[], object] | None = None
    """Called on every removal, also on `abandon`, which does not call `release`."""

    settled: bool = attrs.field(default=False, init=False)
    settled_at: int = attrs.field(default=0, init=False)
    resume_count: int = attrs.field(default=0, init=False)
    cycle_seq: int = attrs.field(default=1, init=False)
    deferred_notify: DeferredNotify | None = attrs.field(default=None, init=False)
    active_abort: AbortController | None = attrs.field(default=None, init=False)
    on_running_set: Callable[[], None] | None = attrs.field(default=None, init=False, repr=False)
    """Set by the ledger, which updates its indexes on each change instead of scanning."""
    _running: bool = attrs.field(default=True, init=False)

    @property
    def running(self) -> bool:
        """Whether the first run or a resume is in flight."""
        return self._running

    @running.setter
    def running(self, running: bool) -> None:
        self._running = running
        if self.on_running_set is not None:
            self.on_running_set()

    def take_deferred_notify(self) -> DeferredNotify | None:
        """Remove and return the frame, so that only one caller flushes or cancels it."""
        deferred, self.deferred_notify = self.deferred_notify, None
        return deferred


@attrs.frozen
class EvictionFailure:
    """The entry was removed, but its session may still be pinned."""

    trigger: RetainEvictionTrigger
    error: BaseException
    parent_tool_call_id: str | None = None


@attrs.frozen
class RetainLedgerHooks:
    on_eviction_error: Callable[[EvictionFailure], object] | None = None
