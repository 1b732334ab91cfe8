"""Drives and models the table that maps each session to its ledger.

A read changes the table's LRU order, so live sessions are checked through the ledgers that the
table returned. Each ledger holds one running child, which only a disposal can release.
"""

import time
from typing import Any

import attrs

from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.machines.ttl_eviction import clauses
from pytest_sema.conformance.machines.ttl_eviction.stubs import (
    StubChild,
    StubRegistry,
    StubSink,
    capture_release_error,
)
from pytest_sema.reference.retain import RetainConfig, RetainLedgerHooks

_MAX_LEDGERS = 64
_CLOCK_TOLERANCE_MS = 60_000


@attrs.frozen
class _Session:
    id: str
    ledger: Any
    child: StubChild
    sink: StubSink


class SessionTableDriver:
    def __init__(self, part: RuntimePart) -> None:
        self._part, self._expect = part, part.expect
        self._table: Any = part.call_in_loop(part.context.components["session_ledgers"])
        self._registries = (StubRegistry(), StubRegistry())
        self._session_count = 0
        self._live: dict[str, _Session] = {}  # least recently used first
        self._disposed: list[tuple[_Session, str | None]] = []  # with the eviction trigger
        # The clause of the last operation, which is violated if a live session loses its ledger.
        self._last_clause = clauses.ONE_LEDGER_PER_SESSION

    def open_session(self, release_fails: bool) -> None:
        session_id, self._last_clause = f"s{self._session_count}", clauses.SESSION_LRU
        self._session_count += 1
        session = self._part.call_in_loop(lambda: self._create_session(session_id, release_fails))
        self._live[session_id] = session
        if len(self._live) > _MAX_LEDGERS:
            self._record_disposal(next(iter(self._live)), "session_ledger_lru")

    def _create_session(self, session_id: str, release_fails: bool) -> _Session:
        clause_id, sink = clauses.ONE_LEDGER_PER_SESSION.id, StubSink()
        ledger = self._table.get_or_create(session_id, RetainConfig(max=2), RetainLedgerHooks(sink))
        children = [StubChild(call_id, release_fails=release_fails) for call_id in "abc"]
        rows = [ledger.register(child.call_id, child.make_entry()) for child in children]
        count = sum(row is not None for row in rows)
        self._expect(clause_id, count == 2, "a new ledger that retains 2 children", count)
        # The table takes no clock, so this is the only check of a ledger's default clock.
        ledger.mark_settled("b")
        settled_at = ledger.get("b").settled_at
        holds = abs(settled_at - time.time() * 1000) < _CLOCK_TOLERANCE_MS
        self._expect(clause_id, holds, "settled_at is the current time in epoch ms", settled_at)
        ledger.abandon("b")
        return _Session(session_id, ledger, children[0], sink)

    def read_session(self, index: int, or_create: bool) -> None:
        table, session_id = self._table, self._get_session_id(index)
        self._last_clause = clause = clauses.ONE_LEDGER_PER_SESSION
        if (session := self._live.pop(session_id, None)) is None:
            ledger = self._part.call_in_loop(lambda: table.get(session_id))
            self._expect(clause.id, ledger is None, f"no ledger for {session_id!r}", "a ledger")
            return
        self._live[session_id] = session
        reads = [lambda: table.get_or_create(session_id, RetainConfig())] if or_create else []
        for read in [*reads, lambda: table.get(session_id)]:
            holds = self._part.call_in_loop(read) is session.ledger
            self._expect(clause.id, holds, f"the ledger of {session_id!r}", "another, or none")

    def end_session(self, index: int, registry_index: int | None) -> None:
        session_id, self._last_clause = self._get_session_id(index), clauses.SESSION_END
        if registry_index is None:
            self._part.run_to_end(capture_release_error(lambda: self._table.release(session_id)))
        else:
            registry = self._registries[registry_index]
            self._part.call_in_loop(lambda: self._table.ensure_reap_hook(registry))
            self._part.call_in_loop(lambda: registry.reap_session(session_id))
        if session_id in self._live:
            self._record_disposal(session_id, None if registry_index is None else "session_reap")

    def _get_session_id(self, index: int) -> str:
        return f"s{index % self._session_count}" if self._session_count else "unknown"

    def _record_disposal(self, session_id: str, trigger: str | None) -> None:
        session = self._live.pop(session_id)
        actual = {
            "disposed": session.ledger.disposed,
            "releases": session.child.release_count,
            "in_table": self._part.call_in_loop(lambda: self._table.get(session_id)) is not None,
        }
        expected = {"disposed": True, "releases": 1, "in_table": False}
        description = f"for the ledger of {session_id!r}, {expected}"
        self._expect(self._last_clause.id, actual == expected, description, actual)
        self._disposed.append((session, trigger))

    def check_reports(self) -> None:
        for session, trigger in self._disposed:
            if trigger and session.child.release_fails:
                actual = [report.trigger for report in session.sink.reports]
                expected = f"one report for {session.id!r}, with the trigger {trigger}"
                self._expect(clauses.SESSION_FAILURES.id, actual == [trigger], expected, actual)

    def check_live_ledgers(self) -> None:
        disposed_ids = [
            session.id
            for session in self._live.values()
            if session.ledger.disposed or session.child.release_count
        ]
        if disposed_ids:
            expected = f"{len(self._live)} sessions keep their ledgers"
            self._expect(self._last_clause.id, False, expected, f"{disposed_ids} were disposed")
