"""The TTL machine: whatever has expired is removed exactly once, and nothing else is.

In the two ledger parts, a rule checks its immediate effect, and the invariants then compare the
ledger with its model. Hypothesis runs invariants in alphabetical order, and the first violation is
the one reported. In the two store parts, the store's contract checks every call.
"""

import functools
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition

from pytest_sema.conformance.contract import Need
from pytest_sema.conformance.contracts.journal.claims import CLAIM, claim, release
from pytest_sema.conformance.contracts.runs.clauses import put
from pytest_sema.conformance.machines.support.base import rule
from pytest_sema.conformance.machines.support.claim_rules import RUNS, SCOPES, ClaimRules
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.machines.support.store_part import StorePart
from pytest_sema.conformance.machines.ttl_eviction import clauses
from pytest_sema.conformance.machines.ttl_eviction.capacity import check_eviction_order
from pytest_sema.conformance.machines.ttl_eviction.driver import LedgerDriver
from pytest_sema.conformance.machines.ttl_eviction.model import CALL_IDS, LedgerModel
from pytest_sema.conformance.machines.ttl_eviction.sessions import SessionTableDriver
from pytest_sema.conformance.machines.ttl_eviction.stubs import DEFAULT_TTL_MS, StubSink
from pytest_sema.conformance.sandbox import CheckedStore

CALLS = st.sampled_from("aaabb" + CALL_IDS)
DURATIONS = st.sampled_from([1, 49, 50, 99, 100, 200])
USUALLY_TRUE = st.sampled_from([True, True, True, False])
ENDINGS = st.sampled_from(["completed", "completed", "failed", "raised", "suspended"])
SESSION_INDEXES = st.sampled_from([0, 0, 1, -1])
CLAIM_WAITS = st.sampled_from(["over a lifetime", "nearly a lifetime", "half a lifetime"])
TIMESTAMPS = st.integers(0, 5)

has_ledger = precondition(lambda self: self._ledger_models)
has_session_table = precondition(lambda self: self._session_driver is not None)


class RetainLedger(RuntimePart):
    """A retain ledger removes a child on expiry, overflow or request, and at no other time."""

    name = "retain-ledger"
    machine = "ttl_eviction_machine"
    components = ("retain_ledger",)
    clauses = clauses.LEDGER_CLAUSES

    def __init__(self) -> None:
        super().__init__()
        self._ledger_models: list[LedgerModel] = []  # All but the last are disposed.

    @property
    def ledger(self) -> Any:
        """The current ledger. The first one holds two children, and has a TTL of 100 ms."""
        return self._ledger_model.ledger

    @property
    def _ledger_model(self) -> LedgerModel:
        if not self._ledger_models:
            self._ledger_models.append(LedgerModel(self, capacity=2, sink=StubSink()))
        return self._ledger_models[-1]

    @property
    def _ledger_driver(self) -> LedgerDriver:
        return LedgerDriver(self, self._ledger_model)

    @rule(
        call=CALLS,
        ttl_ms=st.sampled_from([None, None, None, 50, 200, 0]),
        release_fails=st.booleans(),
        settles=st.booleans(),
    )
    def spawn_child(
        self,
        call: str = "a",
        ttl_ms: int | None = None,
        release_fails: bool = False,
        settles: bool = False,
    ) -> None:
        """Register a child. A full ledger evicts its oldest idle child, or refuses the new one."""
        if call in self._ledger_model.retained:
            return  # The result of registering a retained id is unspecified.
        child = self._ledger_driver.spawn_child(call, ttl_ms, release_fails)
        if child and settles:
            self._ledger_driver.settle_child(child)

    @rule(call=CALLS, defers_frame=st.booleans(), ending=ENDINGS)
    def settle_child(
        self, call: str = "a", defers_frame: bool = False, ending: str = "completed"
    ) -> None:
        """End a child's run, which starts its TTL. A resume in flight ends as `ending`."""
        if call not in self._ledger_model.retained:
            self.call_in_loop(lambda: self.ledger.mark_settled(call))  # This must have no effect.
        child = self._ledger_driver.select_child(call)
        if defers_frame:
            self._ledger_driver.defer_frame(child)
        self._ledger_driver.settle_child(child, ending)

    @rule(
        call=CALLS,
        admitted=USUALLY_TRUE,
        times=st.sampled_from([1, 1, 2, 2, 10]),
        evicted_meanwhile=st.sampled_from([*[False] * 7, True]),
    )
    def wake_child(
        self,
        call: str = "a",
        admitted: bool = True,
        times: int = 1,
        evicted_meanwhile: bool = False,
    ) -> None:
        """Request `times` resumes. An idle, admitted child launches, at most eight times in all."""
        if call not in self._ledger_model.retained:
            self._ledger_driver.wake_unknown_id(call)
        child = self._ledger_driver.select_child(call)
        self._ledger_driver.wake_child(child, admitted, times, evicted_meanwhile)

    @rule(ms=DURATIONS)
    @has_ledger
    def ledger_is_left_alone(self, ms: int) -> None:
        """Advance the clock by `ms` and fire its timers, without calling the ledger."""
        self.advance(ms)

    @rule(ms=DURATIONS)
    @has_ledger
    def wall_clock_jumps(self, ms: int) -> None:
        """Advance the ledger's clock by `ms` without firing its timers."""
        self._ledger_model.wall_clock.offset_ms += ms

    @rule(ahead_ms=st.just(0) | DURATIONS)
    def sweep_ledger(self, ahead_ms: int = 0) -> None:
        """Sweep as of `ahead_ms` from now. Exactly the expired children are removed."""
        self._ledger_driver.sweep_expired(ahead_ms)

    @rule(call=CALLS)
    def evict_child(self, call: str = "a") -> None:
        """Evict an id. Its child is removed before the release finishes."""
        self._ledger_driver.evict_child(call)

    @rule(call=CALLS)
    def abandon_child(self, call: str = "a") -> None:
        """Abandon an id. Its child is removed before the call returns."""
        self._ledger_driver.abandon_child(call)

    @rule(
        detached=st.booleans(),
        next_size=st.sampled_from([2, 3, 1]),
        next_sink_fails=st.booleans(),
        next_has_sink=USUALLY_TRUE,
    )
    def dispose_ledger(
        self,
        detached: bool = False,
        next_size: int = 2,
        next_sink_fails: bool = False,
        next_has_sink: bool = True,
        next_ttl_ms: int = DEFAULT_TTL_MS,
    ) -> None:
        """Dispose of the ledger, which releases every child, and continue with a new ledger."""
        self._ledger_driver.dispose_ledger(detached)
        sink = StubSink(next_sink_fails) if next_has_sink else None
        self._ledger_models.append(LedgerModel(self, next_size, sink, next_ttl_ms))

    @rule(size=st.sampled_from([5, 9]))
    def ledger_is_crowded(self, size: int = 5) -> None:
        """Overflow and sweep a separate ledger of `size` children. The oldest are evicted first."""
        self.call_in_loop(lambda: check_eviction_order(self, size))

    # This invariant updates the model, so its name must sort before every `check_*`.
    @invariant()
    @has_ledger
    def apply_due_timers(self) -> None:
        """An idle child is removed when its timer fires, and a running or unexpired one is not."""
        self._ledger_model.apply_due_timers()

    @invariant()
    @has_ledger
    def check_capacity(self) -> None:
        """`size` is the number of retained children, which never exceeds the maximum."""
        self._ledger_model.check_size()

    @invariant()
    @has_ledger
    def check_child_cycles(self) -> None:
        """A row's cycle is 1 plus the number of its resumes that launched."""
        self._ledger_model.check_cycles()

    @invariant()
    @has_ledger
    def check_child_states(self) -> None:
        """A row is `running` while a run is in flight, and `settled` after its first run."""
        self._ledger_model.check_states()

    @invariant()
    @has_ledger
    def check_eviction_tombstones(self) -> None:
        """The tombstones are the most recently evicted ids, up to the cap."""
        self._ledger_model.check_tombstones()

    @invariant()
    @has_ledger
    def check_release_counts(self) -> None:
        """An evicted child is released once, and a retained or abandoned child never."""
        for model in self._ledger_models:
            model.check_releases()

    @invariant()
    @has_ledger
    def check_sent_frames(self) -> None:
        """A deferred frame is held until a removal flushes it once or a wake cancels it."""
        for model in self._ledger_models:
            model.check_frames()

    @invariant()
    @has_ledger
    def check_unawaited_failures(self) -> None:
        """A failed detached release is counted and reported, separately from a sink's failure."""
        for model in self._ledger_models:
            model.check_failures()


class SessionLedgers(RuntimePart):
    """A session keeps its ledger until it ends, or until 64 others were used more recently."""

    name = "session-ledgers"
    machine = "ttl_eviction_machine"
    components = ("session_ledgers",)
    clauses = clauses.SESSION_CLAUSES
    steps = 5
    _session_driver: SessionTableDriver | None = None

    @property
    def _sessions(self) -> SessionTableDriver:
        self._session_driver = self._session_driver or SessionTableDriver(self)
        return self._session_driver

    @rule(count=st.sampled_from([1, 1, 1, 2, 2, 63]), release_fails=st.booleans())
    def sessions_open(self, count: int = 1, release_fails: bool = False) -> None:
        """Open `count` sessions. Each beyond 64 disposes of the least recently used ledger."""
        for _ in range(count):
            self._sessions.open_session(release_fails)

    @rule(which=SESSION_INDEXES, or_create=st.booleans())
    def session_is_read(self, which: int = 0, or_create: bool = False) -> None:
        """Look up session number `which`. It has its original ledger, or none if it has ended."""
        self._sessions.read_session(which, or_create)

    @rule(which=SESSION_INDEXES, reaped_by=st.sampled_from([None, 0, 1]))
    def session_ends(self, which: int = 0, reaped_by: int | None = None) -> None:
        """Release session `which`, or reap it in registry `reaped_by`. Its ledger is disposed."""
        self._sessions.end_session(which, reaped_by)

    @invariant()
    @has_session_table
    def check_disposal_reports(self) -> None:
        """A release that fails in an LRU eviction or a reap is reported once, with its trigger."""
        self._sessions.check_reports()

    @invariant()
    @has_session_table
    def check_live_sessions(self) -> None:
        """No live session's ledger is disposed, and none of its children is released."""
        self._sessions.check_live_ledgers()


class ClaimExpiry(ClaimRules):
    """A claim is held for its lifetime, and its former holder cannot release the next claim."""

    name = "claim-expiry"
    machine = "ttl_eviction_machine"
    requires = (CLAIM, Need.TTL)
    _has_waited = False

    @rule(wait=CLAIM_WAITS)
    def time_passes(self, wait: str) -> None:
        """Advance the journal's clock by half, nearly or over a claim's lifetime."""
        self._advance_claim_clock(wait)

    @rule(holder=RUNS, wait=CLAIM_WAITS)
    def a_holder_stalls(self, holder: str, wait: str) -> None:
        """Claim as `holder` and wait. A successor then claims before `holder` releases."""
        self._call_alternately(claim(holder))
        self._advance_claim_clock(wait)
        self._call_alternately(claim("next"), release(holder), claim("rival"), release("next"))

    def _advance_claim_clock(self, wait: str) -> None:
        sandbox = self.box("journal")
        limits = sandbox.limits
        if limits.real_time and self._has_waited:
            return  # In real time, each wait takes seconds.
        self._has_waited = True
        durations = {
            "half a lifetime": limits.holds_ms // 2,
            "nearly a lifetime": limits.latest_live_ms,
            "over a lifetime": limits.earliest_free_ms,
        }
        sandbox.clock.advance(durations[wait])


class Retention(StorePart):
    """A sweep deletes only finished runs, and deletes none without a policy."""

    name = "retention"
    machine = "ttl_eviction_machine"
    kinds = ("runs",)

    @functools.cached_property
    def runs(self) -> CheckedStore:
        """The store starts with one running and one finished run, so that no sweep is vacuous."""
        store = self.store("runs")
        store.put("h", _make_run("h", "s", status="running", createdAt=0))
        store.put("x", _make_run("x", "s", createdAt=1, endedAt=1))
        # Only the running run is old enough, and the few drawn programs may never sweep so.
        store.reap("s", 1, max_age_ms=0)
        store.get("h")
        return store

    @rule(run=RUNS, scope=SCOPES, at=TIMESTAMPS)
    def start_run(self, run: str, scope: str, at: int) -> None:
        """Put a running run whose `createdAt` is `at`."""
        self.runs.put(run, _make_run(run, scope, status="running", createdAt=at))

    @rule(run=RUNS, scope=SCOPES, created=TIMESTAMPS, ended=TIMESTAMPS)
    def finish_run(self, run: str, scope: str, created: int, ended: int) -> None:
        """Update a run to a terminal status, with these timestamps."""
        self.runs.update(run, scope, _make_run(run, scope, createdAt=created, endedAt=ended))

    @rule(
        scope=SCOPES,
        now=TIMESTAMPS,
        max_age=st.none() | TIMESTAMPS,
        keep=st.none() | st.integers(0, 2),
    )
    def sweep_runs(self, scope: str, now: int, max_age: int | None, keep: int | None) -> None:
        """Sweep without a policy and then with this one, and read every run after each sweep."""
        reader = self.runs
        for policy in ({}, {"max_age_ms": max_age, "keep": keep}):
            self.store("runs", 1).reap(scope, now + 3, **policy)
            for run_id in "hxy":
                reader.get(run_id)


def _make_run(run_id: str, scope: str, **fields: Any) -> Any:
    return put(run_id, scope, **fields).args["run"]


class TtlEvictionMachine(RetainLedger, SessionLedgers, ClaimExpiry, Retention):  # type: ignore[misc]
    """Whatever has expired is removed exactly once, and nothing else is."""
