"""Retention sweeps, for every kind that has `reap`.

A sequential sweep is one step, nondeterministic only in how `keep` breaks a tie. A sweep that
overlaps other calls, or is killed, need not be a snapshot: it deletes one row at a time. Each row
must be terminal at that moment, and exceed a bound in some version that the sweep could have read.
Rows are also settled one at a time, each from its current version.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from pytest_sema.conformance.contract import IntermediateState, Ruling, UndecidedError, Violation
from pytest_sema.conformance.contracts.rows import HUGE_BOUND, Row, Rows
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.values import Record, is_number

_MAX_TIE_BREAKS = 256


@attrs.frozen
class SweepClauses:
    """A kind's clause ids for `reap`."""

    result_type: str
    count: str
    no_policy: str
    age: str
    keep: str
    both: str
    zero: str
    keeps_running: str
    scope: str
    atomic: str


@attrs.frozen
class Sweep:
    """One `reap` call. `concurrent_writes` holds, by key, the records that overlapping calls write.

    `settle` returns the replacement, if any, for a row that the sweep does not delete.
    """

    call: Call
    clauses: SweepClauses
    terminal_statuses: Collection[str]
    concurrent_writes: Mapping[Any, Sequence[Record]]
    settle: Callable[[Row], Row | None] = lambda row: None

    def judge(self, rows: Rows) -> Ruling:
        call = self.call
        if not call.blind and not is_number(call.result):
            raise Violation(self.clauses.result_type, "the number of rows deleted")
        terminal = self._select_terminal(rows)
        if call.actor is not None and (call.overlapping or call.blind):
            rest = functools.partial(self._step_one_row, terminal, call.result, ())
            return Ruling([IntermediateState(rows, rest)])
        deletion_sets = list(self._enumerate_deletion_sets(terminal))
        matching_sets = [keys for keys in deletion_sets if call.blind or len(keys) == call.result]
        if not matching_sets:
            allowed_counts = sorted({len(deleted_keys) for deleted_keys in deletion_sets})
            raise Violation(self.clauses.count, " or ".join(map(str, allowed_counts)))
        states = [rows.put_all(dict(self._apply_deletions(rows, keys))) for keys in matching_sets]
        if call.blind:
            return Ruling(states, [self._get_bound_clause()], call.args.get("keep") == HUGE_BOUND)
        return Ruling(states, [self.clauses.count] if call.result else ())

    def _is_terminal(self, record: Record) -> bool:
        in_scope = record["scope"] == self.call.args["scope"]
        return in_scope and record["status"] in self.terminal_statuses

    def _select_terminal(self, rows: Rows) -> dict[Hashable, Record]:
        return {
            key: row.record
            for key, row in rows.items()
            if row.record and self._is_terminal(row.record)
        }

    def _exceeds_max_age(self, record: Record) -> bool:
        max_age, end_time = self.call.args.get("max_age_ms"), record.get("endedAt")
        end_time = record["createdAt"] if end_time is None else end_time
        return max_age is not None and bool(end_time < self.call.args["now"] - max_age)

    def _enumerate_deletion_sets(
        self, terminal: dict[Hashable, Record]
    ) -> Iterator[frozenset[Hashable]]:
        """Yield each set of keys that the sweep may delete."""
        expired_keys = frozenset(
            key for key, record in terminal.items() if self._exceeds_max_age(record)
        )
        keep = self.call.args.get("keep")
        if keep is None or keep >= len(terminal):
            yield expired_keys
            return
        times = {key: record["createdAt"] for key, record in terminal.items()}
        cutoff_time = sorted(times.values(), reverse=True)[keep]
        older = [key for key, time in times.items() if time < cutoff_time]
        tied = [key for key, time in times.items() if time == cutoff_time]
        tie_deletion_count = len(times) - keep - len(older)
        if math.comb(len(tied), tie_deletion_count) > _MAX_TIE_BREAKS:
            raise UndecidedError
        yield from dict.fromkeys(
            expired_keys.union(older, tied_keys)
            for tied_keys in itertools.combinations(tied, tie_deletion_count)
        )

    def _get_bound_clause(self) -> str:
        max_age, keep = self.call.args.get("max_age_ms"), self.call.args.get("keep")
        if max_age is None:
            return self.clauses.no_policy if keep is None else self.clauses.keep
        return self.clauses.age if keep is None else self.clauses.both

    def _apply_deletions(
        self, rows: Rows, deleted_keys: Collection[Hashable]
    ) -> Iterator[tuple[Hashable, Row]]:
        """Yield each row that the sweep deleted, settled or kept, with the applicable clause."""
        clauses, args = self.clauses, self.call.args
        bound, keep = self._get_bound_clause(), args.get("keep")
        has_zero_bound = bound != clauses.both and 0 in (keep, args.get("max_age_ms"))
        for key, row in rows.items():
            if (record := row.record) is None:
                continue
            if key in deleted_keys:
                involves_zero = has_zero_bound or (
                    bound == clauses.age and record.get("endedAt") == 0
                )
                yield key, Row(None, clauses.zero if involves_zero else bound)
            elif settled := self.settle(row):
                yield key, settled
            elif self._is_terminal(record):
                yield key, row.with_clause(bound)
            elif keep is not None or self._exceeds_max_age(record):
                in_scope = record["scope"] == args["scope"]
                yield key, row.with_clause(clauses.keeps_running if in_scope else clauses.scope)

    def _step_one_row(
        self,
        before: dict[Hashable, Record],
        remaining: int | None,
        settled_keys: tuple[Hashable, ...],
        rows: Rows,
    ) -> Ruling:
        """Take one step, with `remaining` rows to delete and `settled_keys` already settled."""
        terminal = {
            key: record
            for key, record in self._select_terminal(rows).items()
            if key not in settled_keys or key in self.concurrent_writes
        }
        unsettled = {key: settled for key, row in rows.items() if (settled := self.settle(row))}
        states: list[Rows | IntermediateState] = [
            IntermediateState(
                rows.put(key, row),
                functools.partial(self._step_one_row, before, remaining, (*settled_keys, key)),
            )
            for key, row in unsettled.items()
        ]
        if remaining is None:
            states.append(rows)
        if remaining == 0:
            pending_changes = [
                f"{key!r} deleted too" for key in self._list_required_deletions(before, terminal)
            ]
            pending_changes += [
                f"{key!r} settled" for key in unsettled if key not in self.concurrent_writes
            ]
            if pending_changes and not states:
                raise Violation(self.clauses.atomic, pending_changes[0])
            return Ruling(states if pending_changes else [rows, *states])
        rest = functools.partial(
            self._step_one_row, before, remaining and remaining - 1, settled_keys
        )
        deleted_row = Row(None, self.clauses.atomic)
        states += [
            IntermediateState(rows.put(key, deleted_row), rest)
            for key in self._list_deletable(before, terminal)
        ]
        if not states:
            raise Violation(self.clauses.atomic, "a lower count: no more rows could be deleted")
        return Ruling(states)

    def _list_deletable(
        self, before: dict[Hashable, Record], terminal: dict[Hashable, Record]
    ) -> list[Hashable]:
        versions = [*before.items(), *terminal.items()]
        for key, records in self.concurrent_writes.items():
            versions += [(key, record) for record in records if self._is_terminal(record)]
        return [
            key
            for key in terminal
            if any(
                self._exceeds_bound(key, other_record, versions, int.__ge__)
                for other_key, other_record in versions
                if other_key == key
            )
        ]

    def _list_required_deletions(
        self, before: dict[Hashable, Record], terminal: dict[Hashable, Record]
    ) -> list[Hashable]:
        """Return the keys that the sweep must delete, because no overlapping call affects them."""
        if any(
            other.op == self.call.op and other.args["scope"] == self.call.args["scope"]
            for other in self.call.overlapping
        ):
            return []
        untouched = [
            (key, record) for key, record in before.items() if key not in self.concurrent_writes
        ]
        return [
            key
            for key, record in untouched
            if key in terminal and self._exceeds_bound(key, record, untouched, int.__gt__)
        ]

    def _exceeds_bound(
        self,
        key: Hashable,
        record: Record,
        candidates: Sequence[tuple[Hashable, Record]],
        is_newer: Callable[[int, int], bool],
    ) -> bool:
        keep = self.call.args.get("keep")
        newer_keys = {
            other_key
            for other_key, other_record in candidates
            if other_key != key and is_newer(other_record["createdAt"], record["createdAt"])
        }
        return self._exceeds_max_age(record) or (keep is not None and len(newer_keys) >= keep)
