"""The expected state of one retain ledger, and the checks that compare the ledger with it.

After each operation, the driver names the children that must be removed and those that may be. Any
other missing child was removed wrongly. Releases are blocked until that is checked, which shows
that no removal waits for one. The model keeps removed children, to detect a late second release
or a late frame.
"""

import asyncio
import math
from collections.abc import Collection, Mapping
from typing import Any

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.machines.support.combinations import MAX_INT32, MULTI_BYTE
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.machines.ttl_eviction import clauses
from pytest_sema.conformance.machines.ttl_eviction.stubs import (
    DEFAULT_TTL_MS,
    ReleaseError,
    StubChild,
    StubSink,
    WallClock,
)
from pytest_sema.conformance.machines.ttl_eviction.tombstones import MAX_TOMBSTONES, TombstoneModel
from pytest_sema.reference.retain import RetainConfig, RetainLedgerHooks

CALL_IDS = "abcde"


class LedgerModel:
    """Creates the ledger under test, and tracks it until and after its disposal."""

    def __init__(
        self, part: RuntimePart, capacity: int, sink: StubSink | None, ttl_ms: int = DEFAULT_TTL_MS
    ) -> None:
        self._part, self._expect, self._sink = part, part.expect, sink
        self.capacity, self.ttl_ms = capacity, ttl_ms
        self.wall_clock, self.tombstones = WallClock(part.clock), TombstoneModel()
        self.retained: dict[str, StubChild] = {}
        self.removed: list[StubChild] = []
        self.release_gate = asyncio.Event()
        self.min_failures = self.max_failures = 0  # bounds on `eviction_failure_count`
        config = RetainConfig(ttl_ms=ttl_ms, max=capacity, max_tombstones=MAX_TOMBSTONES)
        hooks = RetainLedgerHooks(sink) if sink else None
        make_ledger = part.context.components["retain_ledger"]
        self.ledger: Any = part.call_in_loop(
            lambda: make_ledger(config, hooks, clock=self.wall_clock)
        )

    def read_present_ids(self) -> set[str]:
        return {call_id for call_id in self.retained if self.ledger.get(call_id) is not None}

    def find_expired(self, clause: Clause, ahead_ms: int = 0) -> dict[StubChild, Clause]:
        """Each expired child, with the clause that requires its removal."""
        return {
            child: clause if child.own_ttl_ms is None else clauses.OWN_TTL
            for child in self.retained.values()
            if child.is_expired(self.wall_clock.now() + ahead_ms)
        }

    def expect_removals(
        self,
        required: Mapping[StubChild, Clause],
        optional: Collection[StubChild] = (),
        *,
        ids_on_return: Collection[str] = (),
        retention_clause: Clause | None = None,
    ) -> list[StubChild]:
        """Check which children the ledger removed, and return them.

        `ids_on_return` were present when the synchronous call returned. Any removal that is neither
        required nor optional violates `retention_clause`, which defaults to the child's TTL clause.
        """
        present_ids = self.read_present_ids()
        for call_id, child in self.retained.items():
            is_present = call_id in present_ids
            if child in required:
                expected = f"{child} is removed"
                self._expect(required[child].id, not is_present, expected, "it is retained")
                holds, expected = call_id not in ids_on_return, f"{expected} on return"
                self._expect(clauses.SYNCHRONOUS_REMOVAL.id, holds, expected, "a later removal")
            elif child not in optional:
                self._expect_retained(child, is_present, retention_clause)
        removed = [child for child in self.retained.values() if child.call_id not in present_ids]
        self.removed += [self.retained.pop(child.call_id) for child in removed]
        return removed

    def _expect_retained(self, child: StubChild, is_present: bool, clause: Clause | None) -> None:
        if child.is_running:
            ttl_clause, state = clauses.RUNNING_NEVER_EXPIRES, "is running"
        else:
            ttl_clause = clauses.TTL_FROM_SETTLE if child.own_ttl_ms is None else clauses.OWN_TTL
            idle_ms = self.wall_clock.now() - child.settled_at
            state = f"has been idle for {idle_ms} of its {child.ttl_ms} ms"
        expected = f"{child}, which {state}, is retained"
        self._expect((clause or ttl_clause).id, is_present, expected, "it is removed")

    def record_detached_evictions(self, children: Collection[StubChild]) -> None:
        self.tombstones.add_ids([child.call_id for child in children])
        failure_count = sum(child.release_fails for child in children)
        self.min_failures += failure_count
        self.max_failures += failure_count

    def record_settlement(self, child: StubChild) -> None:
        child.is_running, child.has_settled, child.finish_event = False, True, None
        child.settled_at = self.wall_clock.now()
        # A TTL beyond the range of a timer may be left to the sweep.
        has_timer = child.ttl_ms <= MAX_INT32
        child.timer_deadline = self._part.clock.now() + child.ttl_ms if has_timer else math.inf

    def finish_releases(self) -> None:
        self.release_gate.set()
        self._part.settle()
        self.release_gate.clear()

    def apply_due_timers(self) -> None:
        """An expired child must be removed if its timer is due, and may be removed otherwise."""
        self._part.advance(0)
        now, expired = self._part.clock.now(), self.find_expired(clauses.TIMER_EXPIRES)
        due = {child: clause for child, clause in expired.items() if child.timer_deadline <= now}
        self.record_detached_evictions(self.expect_removals(due, expired))
        self.finish_releases()

    def check_size(self) -> None:
        expected, actual = len(self.retained), self.ledger.size
        self._expect(clauses.SIZE_BOUNDED.id, actual == expected, f"size {expected}", actual)

    def check_cycles(self) -> None:
        for call_id, child in self.retained.items():
            cycle, actual = child.resume_count + 1, self.ledger.get(call_id).cycle_seq
            self._expect(clauses.CYCLE.id, actual == cycle, f"{child} in cycle {cycle}", actual)

    def check_states(self) -> None:
        for call_id, child in self.retained.items():
            row = self.ledger.get(call_id)
            state = {"running": child.is_running, "settled": child.has_settled}
            actual = {"running": row.running, "settled": row.settled}
            self._expect(clauses.ROW_STATE.id, actual == state, f"{child} has {state}", actual)

    def check_releases(self) -> None:
        for child in self.retained.values():
            self._expect_release_count(clauses.RELEASES_ONCE, child, 0)
        for child in self.removed:
            if child.is_abandoned:
                clause = clauses.ABANDON_NEVER_RELEASES
                self._expect_release_count(clause, child, 0)
                expected = f"the continuation of {child} is unmarked"
                self._expect(clause.id, child.is_unmarked, expected, "it is still marked")
                continue
            self._expect_release_count(clauses.RELEASES_ONCE, child, 1)
            if child.finish_event:
                status, expected = child.resume_status, f"the resume of {child} is aborted"
                holds = status == "failed"
                self._expect(clauses.RELEASES_ONCE.id, holds, expected, status or "it is running")

    def _expect_release_count(self, clause: Clause, child: StubChild, count: int) -> None:
        actual = child.release_count
        self._expect(clause.id, actual == count, f"a release count of {count} for {child}", actual)

    def check_frames(self) -> None:
        for child in self.retained.values():
            if frame := child.frame:
                holds = not (frame.flush_count or frame.is_cancelled)
                self._expect(clauses.ONE_FRAME.id, holds, f"the frame of {child} is held", frame)
        for child in self.removed:
            if frame := child.frame:
                holds = frame.flush_count == 1 and not frame.is_cancelled
                expected = f"the frame of {child} is flushed once"
                self._expect(clauses.FLUSHES_FRAME.id, holds, expected, frame)
        for child in (*self.retained.values(), *self.removed):
            for frame in child.cancelled_frames:
                holds = frame.is_cancelled and not frame.flush_count
                expected = f"the wake of {child} cancels its frame"
                self._expect(clauses.ONE_FRAME.id, holds, expected, frame)

    def check_tombstones(self) -> None:
        actual = {
            call_id for call_id in (*CALL_IDS, MULTI_BYTE) if self.ledger.was_evicted(call_id)
        }
        holds = self.tombstones.narrow_queues(actual)
        if actual or not holds:
            candidates = sorted({str(sorted(queue)) for queue in self.tombstones.queues})
            expected = f"tombstones {' or '.join(candidates)}"
            self._expect(clauses.TOMBSTONES.id, holds, expected, sorted(actual))

    def check_failures(self) -> None:
        count = self.ledger.eviction_failure_count
        sink_count = self.ledger.eviction_sink_failure_count
        counted_id, sink_id = clauses.FAILURES_COUNTED.id, clauses.SINK_FAILURES.id
        is_in_bounds = self.min_failures <= count <= self.max_failures
        expected = f"an eviction_failure_count of {self.min_failures}"
        if self._sink is None:
            if self.max_failures or count:
                self._expect(counted_id, is_in_bounds, expected, count)
            return
        reports = self._sink.reports
        raise_count = len(reports) if self._sink.raises else 0
        if raise_count or sink_count:
            description = f"an eviction_sink_failure_count of {raise_count}"
            self._expect(sink_id, sink_count == raise_count, description, sink_count)
        if self.max_failures or count or reports:
            self._expect(
                sink_id if raise_count and count > self.max_failures else counted_id,
                is_in_bounds and count == len(reports),
                f"{expected}, and as many reports to the sink",
                f"{count} counted, {len(reports)} reported",
            )
            error = self.ledger.last_eviction_error
            holds = isinstance(error, ReleaseError) and error is reports[-1].error
            self._expect(counted_id, holds, "last_eviction_error is the release's error", error)
