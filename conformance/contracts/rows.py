"""Model code for the kinds that store records: rows, single-row calls, and listings."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Literal

import attrs

from pytest_sema.conformance.contract import Ruling, Violation
from pytest_sema.conformance.contracts.table import Table
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.literals import format_value
from pytest_sema.conformance.values import (
    Json,
    Record,
    find_difference,
    is_number,
    omit_none_fields,
)

# Above this, a single-precision or 32-bit column may corrupt a number.
MAX_FLOAT32_INTEGER = 2**24
# A store may reject a `limit` or `keep` this large, but must not truncate it to 32 bits.
HUGE_BOUND = 2**32 + 1


@attrs.define
class Row:
    """A key's record (`None` if absent), and the clause that an incorrect read of it violates.

    `rev` is `None` until a read returns it; until then the model knows only `rev > floor`.
    """

    record: Record | None
    clause_id: str
    rev: int | None = None
    floor: int = -1

    def with_clause(self, clause: str) -> Row:
        return Row(self.record, clause, self.rev, self.floor)


type Rows = Table[Any, Row]


def make_mismatch(
    clause: str,
    expected: Json,
    actual: Json,
    location: str = "result",
    optional: Collection[str] = (),
) -> Violation:
    """Build a violation that reports the first path at which `expected` and `actual` differ."""
    if type(expected) is dict and type(actual) is dict:
        expected, actual = omit_none_fields(expected, optional), omit_none_fields(actual, optional)
    path, expected, actual = find_difference(expected, actual) or ("", expected, actual)
    prefix = f"{location}{path}: " if path or location != "result" else ""
    return Violation(clause, prefix + format_value(expected), prefix + format_value(actual))


@attrs.frozen
class RowRules:
    """Judges the creation, read and conditional write of one row, given a kind's clause ids."""

    noun: str
    error_code: str
    result_type: str
    unknown: str
    stored: str
    zero: str
    exact: str

    def get_row(self, rows: Rows, key: Hashable) -> Row:
        return rows.get(key) or Row(None, self.unknown)

    def judge_create(
        self, rows: Rows, key: Hashable, record: Record, call: Call, duplicate_clause: str
    ) -> Ruling:
        """Judge a put. `duplicate_clause` requires an error if `key` already has a record."""
        row = rows.get(key)
        if row is None or row.record is None:
            if call.raised:
                clause_id = row.clause_id if row else self.stored
                raise Violation(clause_id, f"no error, since there is no {self.noun} {key!r}")
            return Ruling([rows.put(key, Row(record, self.stored))])
        if not call.raised and not call.blind:
            raise Violation(duplicate_clause, f"an error whose code is {self.error_code!r}")
        return Ruling([rows.put(key, row.with_clause(duplicate_clause))], [duplicate_clause])

    def judge_absence(self, rows: Rows, key: Hashable, call: Call) -> Ruling | None:
        """Judge whether a read found the row. Return `None` if two records remain to compare."""
        row, actual = self.get_row(rows, key), call.result
        if call.blind:
            return Ruling([rows], () if row.record else [self.unknown])
        if actual is not None and type(actual) is not dict:
            raise Violation(self.result_type, "a dict or None")
        if row.record is not None and actual is not None:
            return None
        if row.record is not actual:
            raise Violation(
                row.clause_id, "None" if actual is not None else f"the {self.noun} {key!r}"
            )
        return Ruling([rows], [row.clause_id])

    def require_bool(self, call: Call) -> None:
        if not call.blind and type(call.result) is not bool:
            raise Violation(self.result_type, "True or False")

    def judge_refusal(
        self, rows: Rows, key: Hashable, call: Call, clause: str, reason: str
    ) -> Ruling:
        self.require_bool(call)
        if call.result:
            raise Violation(clause, f"False, since {reason}")
        return Ruling([rows.put(key, self.get_row(rows, key).with_clause(clause))], [clause])

    def judge_success(self, rows: Rows, key: Hashable, call: Call, row: Row) -> Ruling:
        """Judge a write that must return True. Only a later read of `row` credits its clause."""
        self.require_bool(call)
        if call.result is False:
            raise Violation(row.clause_id, "True")
        return Ruling([rows.put(key, row)])

    def get_number_clauses(self, numbers: Collection[Json]) -> list[str]:
        """Return the ids of the number clauses that storing `numbers` exercises."""
        numeric_values = [number for number in numbers if is_number(number)]
        return [self.zero] * (0 in numeric_values) + [self.exact] * (
            max(numeric_values, default=0) > MAX_FLOAT32_INTEGER
        )


type ListingFault = Literal["type", "extra", "missing", "order", "too many"]


@attrs.frozen
class Listing:
    """The expected contents of a listing.

    `members` are the matching records by key, and `concurrent_versions` the versions that
    overlapping calls write: such a row may be old, new or missing. `compare_item` returns the
    violation, if any, of an item against its record. `attribute_fault` returns the clause id for a
    fault and the affected key.
    """

    key_field: str
    members: Mapping[Hashable, Record]
    compare_item: Callable[[Record, Record, int], Violation | None]
    attribute_fault: Callable[[ListingFault, Any], str]
    concurrent_versions: Mapping[Hashable, Sequence[Record]] = attrs.Factory(dict)
    limit: int | None = None
    newest_first: bool = True

    def judge(self, actual: Json) -> None:
        field = self.key_field
        if type(actual) is not list or not all(
            type(item) is dict and type(item.get(field)) is str for item in actual
        ):
            raise Violation(
                self.attribute_fault("type", None), f"a list of dicts, each with its {field!r}"
            )
        listed: dict[str, int] = {}
        for index, item in enumerate(actual):
            key = item[field]
            versions = [self.members[key]] if key in self.members else []
            versions += self.concurrent_versions.get(key, ())
            if key in listed and key not in self.concurrent_versions:
                raise self._make_violation("extra", key, f"{key!r} listed once", actual)
            if not versions:
                raise self._make_violation("extra", key, f"{key!r} not listed", actual)
            violations = [self.compare_item(version, item, index) for version in versions]
            if violations[0] and all(violations):
                raise violations[0]
            listed[key] = versions[0]["createdAt"]
        if self.limit is not None and len(actual) > self.limit:
            raise self._make_violation("too many", None, f"at most {self.limit} listed", actual)
        times = [time for key, time in listed.items() if key not in self.concurrent_versions]
        if self.newest_first and times != sorted(times, reverse=True):
            raise self._make_violation("order", None, "the newest createdAt first", actual)
        omitted_keys = [
            key for key in self.members if key not in listed and key not in self.concurrent_versions
        ]
        if omitted_keys:
            newest = max(omitted_keys, key=lambda key: self.members[key]["createdAt"])
            newer_count = sum(time >= self.members[newest]["createdAt"] for time in times)
            if self.limit is None or newer_count + len(self.concurrent_versions) < self.limit:
                raise self._make_violation("missing", newest, f"{newest!r} listed", actual)

    def _make_violation(
        self, fault: ListingFault, key: Hashable, expected: str, actual: list[Record]
    ) -> Violation:
        keys = [item[self.key_field] for item in actual]
        return Violation(
            self.attribute_fault(fault, key), expected, f"{len(keys)} listed: {format_value(keys)}"
        )
