"""The model of journal entries."""

import json

import attrs

from pytest_sema.conformance.contract import (
    MAX_PAYLOAD_BYTES,
    Limits,
    Ruling,
    Violation,
)
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.contracts.journal import entries
from pytest_sema.conformance.contracts.journal.entries import TASK_RESULT
from pytest_sema.conformance.contracts.rows import make_mismatch
from pytest_sema.conformance.contracts.table import Table
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.shapes import normalize_value
from pytest_sema.conformance.values import Json, Record, get_max_json_bytes, is_json_equal

_encode_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@attrs.define
class Slot:
    """The entry at one ordinal, and the clause that an incorrect load of it violates."""

    entry: Record | None
    clause_id: str


@attrs.define
class Journal:
    """One run's entries.

    Once a second scope appends to the run, all appends go to `mixed_entries`. The only remaining
    guarantee is that no other scope loads an entry that is in `slots` but not in `mixed_entries`.
    """

    scope: str
    slots: Table[int, Slot]
    mixed_entries: tuple[Record, ...] = ()


type Journals = Table[str, Journal]


def _parse_ordinal(entry: Record) -> int:
    return int(entry["callKey"].partition(":")[0])


def judge_append(journals: Journals, call: Call, limits: Limits) -> Ruling:
    run_id, scope, entry = call.args["run_id"], call.args["scope"], call.args["entry"]
    journal = journals.get(run_id) or Journal(scope, Table())
    if journal.scope != scope or journal.mixed_entries:
        mixed = Journal(journal.scope, journal.slots, (*journal.mixed_entries, entry))
        return Ruling([journals.put(run_id, mixed)], may_raise=True)

    ordinal = _parse_ordinal(entry)
    slot = journal.slots.get(ordinal)
    earlier = slot.entry if slot else None
    kept = Slot(entry, entries.OVERWRITES.id if earlier else entries.RECORDED.id)

    cap = limits.max_result_bytes
    max_ordinary_bytes = cap // 4 if cap else MAX_PAYLOAD_BYTES
    # Encoding costs as much as the rest of this function, and nearly every result is small.
    text, size = "", get_max_json_bytes(entry["result"])
    if size > max_ordinary_bytes:
        text = _encode_compact(entry["result"])
        size = len(text.encode(errors="surrogatepass"))
    if size <= max_ordinary_bytes:
        outcomes, exercised = [kept], [entries.OVERWRITES.id] if earlier else []
    elif cap and size > cap * 1.05:
        skipped = Slot(earlier, entries.KEEPS_EARLIER.id if earlier else entries.SKIPPED.id)
        outcomes, exercised = [skipped], [entries.SKIPPED.id]
    elif cap and len(text.encode(errors="backslashreplace")) < cap * 0.95:  # escaped surrogates
        outcomes, exercised = [Slot(entry, entries.UNDER_CAP.id)], [entries.UNDER_CAP.id]
    else:
        outcomes, exercised = [kept, Slot(earlier, entries.RECORDED.id)], []
    states = [
        journals.put(run_id, Journal(scope, journal.slots.put(ordinal, outcome)))
        for outcome in outcomes
    ]
    return Ruling(states, exercised if call.blind else ())


def _is_same_entry(expected: Record, actual: Record) -> bool:
    expected_result, result = expected["result"], actual.get("result")
    if expected["callKey"] != actual["callKey"] or type(result) is not dict:
        return False
    # Normalizing is slow, and two entries nearly always differ in their task ids.
    return expected_result.get("taskId") == result.get("taskId") and is_json_equal(
        normalize_value(TASK_RESULT, expected_result), normalize_value(TASK_RESULT, result)
    )


def judge_load(journals: Journals, call: Call, limits: Limits) -> Ruling:
    journal = journals.get(call.args["run_id"])
    is_own_scope = journal is not None and journal.scope == call.args["scope"]
    empty_clause = entries.UNKNOWN_EMPTY.id if journal is None else entries.SCOPE_ISOLATED.id
    if call.blind:
        return Ruling(
            [journals],
            () if is_own_scope else [empty_clause],
            bool(journal and journal.mixed_entries),
        )
    actual = call.result
    if type(actual) is not list or not _are_entries(actual):
        raise Violation(
            f"journal.{common.RESULT_TYPE}", "a list of {'callKey': ..., 'result': ...}"
        )
    if journal is not None and journal.mixed_entries:
        return Ruling([journals], () if is_own_scope else _judge_mixed(journal, actual))
    concurrent_entries = [
        other.args["entry"]
        for other in call.overlapping
        if other.op == "append" and call.args.items() <= other.args.items()
    ]
    if journal is not None and is_own_scope:
        return Ruling([journals], _judge_entries(journal.slots, actual, concurrent_entries))
    if concurrent_entries:
        return Ruling([journals], _judge_entries(Table(), actual, concurrent_entries))
    if actual:
        raise Violation(empty_clause, "[]")
    return Ruling([journals], [empty_clause])


def _are_entries(values: list[Json]) -> bool:
    for value in values:
        if type(value) is not dict or type(value.get("callKey")) is not str:
            return False
    return True


def _judge_mixed(journal: Journal, actual: list[Record]) -> list[str]:
    private_entries = [
        slot.entry
        for _, slot in journal.slots.items()
        if slot.entry
        and not any(_is_same_entry(slot.entry, other) for other in journal.mixed_entries)
    ]
    if any(_is_same_entry(entry, loaded) for entry in private_entries for loaded in actual):
        raise Violation(
            entries.CROSS_SCOPE_APPEND.id, f"none of the entries of scope {journal.scope!r}"
        )
    return [entries.CROSS_SCOPE_APPEND.id] if private_entries else []


def _judge_entries(
    slots: Table[int, Slot], actual: list[Record], concurrent_entries: list[Record]
) -> list[str]:
    """An ordinal that an overlapping append writes may be old, new or missing."""
    ordered = sorted(slots.items())
    expected = [slot.entry for _, slot in ordered if slot.entry]
    exercised = [slot.clause_id for _, slot in ordered] + [entries.ASCENDING.id] * (
        len(expected) > 1
    )
    if is_json_equal(expected, actual):
        return exercised

    loaded: dict[int, Record] = {}
    for entry in actual:
        number = entry["callKey"].partition(":")[0]
        ordinal = int(number) if number.isdecimal() and len(number) < 20 else -1
        slot = slots.get(ordinal)
        versions = [slot.entry] if slot and slot.entry else []
        versions += [other for other in concurrent_entries if _parse_ordinal(other) == ordinal]
        clause_id = slot.clause_id if slot else entries.RECORDED.id
        if ordinal in loaded:
            raise Violation(entries.OVERWRITES.id, f"one entry at ordinal {ordinal}")
        if not versions:
            raise Violation(clause_id, f"no entry {entry['callKey']!r}")
        if not any(_is_same_entry(version, entry) for version in versions):
            raise make_mismatch(clause_id, versions[0], entry, f"result[{len(loaded)}]")
        loaded[ordinal] = entry
    concurrent_ordinals = set(map(_parse_ordinal, concurrent_entries))
    for ordinal, slot in ordered:
        if slot.entry and ordinal not in loaded and ordinal not in concurrent_ordinals:
            raise Violation(slot.clause_id, f"the entry {slot.entry['callKey']!r} among them")
    if list(loaded) != sorted(loaded):
        raise Violation(
            entries.ASCENDING.id, f"ordinals {sorted(loaded)}", f"ordinals {list(loaded)}"
        )
    return exercised


def judge_locator(journals: Journals, call: Call, limits: Limits) -> Ruling:
    if not call.blind and not isinstance(call.result, str | None):
        raise Violation(entries.LOCATOR_TYPE.id, "a str or None")
    return Ruling([journals], [entries.LOCATOR_TYPE.id])
