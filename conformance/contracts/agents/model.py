"""The model of a BackgroundAgentStore.

The contract fixes every rev, so a row's record includes its rev. The store chooses only the `error`
of a row that it settles; the model holds `_UNREAD_ERROR` there until a read returns it.
"""

import functools
from collections.abc import Hashable

from pytest_sema.conformance.contract import Limits, Ruling, Violation
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.contracts.agents import clauses
from pytest_sema.conformance.contracts.agents.steps import REGISTRY_FIELDS
from pytest_sema.conformance.contracts.rows import (
    Listing,
    ListingFault,
    Row,
    RowRules,
    Rows,
    make_mismatch,
)
from pytest_sema.conformance.contracts.sweeps import Sweep, SweepClauses
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.program import Step
from pytest_sema.conformance.shapes import FIXED, ID, SCOPE, TEXT, Shape, get_optional_fields
from pytest_sema.conformance.values import Record, is_json_equal, omit_none_fields

ALREADY_EXISTS = "background_agent.already_exists"

RESULT_TYPE = f"agents.{common.RESULT_TYPE}"
REAP = SweepClauses(
    result_type=RESULT_TYPE,
    count=clauses.REAP_COUNT.id,
    no_policy=clauses.REAP_NO_POLICY.id,
    age=clauses.REAP_MAX_AGE.id,
    keep=clauses.REAP_KEEP.id,
    both=clauses.REAP_BOTH_BOUNDS.id,
    zero=clauses.ZERO.id,
    keeps_running=clauses.REAP_KEEPS_RUNNING.id,
    scope=clauses.REAP_SCOPE.id,
    atomic=clauses.REAP_ATOMIC.id,
)

type Key = tuple[str, str]  # scope, handle

# Not a `sentinel`, because `is_json_equal` marshals the records that it compares.
_UNREAD_ERROR = ...

RECORD: dict[str, Shape] = {
    "handle": ID,
    "scope": SCOPE,
    "status": FIXED,
    "createdAt": FIXED,
    "updatedAt": FIXED,
    "seq": FIXED,
    "writerId": ID,
    "writerEpoch": FIXED,
    "endedAt?": FIXED,
    "rev?": FIXED,
    "sessionId?": ID,
    "checkpointToken?": ID,
    "parkClaimId?": ID,
    "stoppedBy?": FIXED,
    "error?": TEXT,
    "result?": TEXT,
    "name?": TEXT,
}
_OPTIONAL = get_optional_fields(RECORD).union(REGISTRY_FIELDS)
_NUMBERS = ("createdAt", "updatedAt", "endedAt", "seq", "writerEpoch")
_STAMPED = frozenset({"status", "stoppedBy", "endedAt", "updatedAt", "error", "rev"})
_TERMINAL = ("completed", "failed", "killed")
_SWEEP_CLAUSES = (REAP.no_policy, REAP.age, REAP.keep, REAP.both, REAP.keeps_running)
_RULES = RowRules(
    "agent",
    ALREADY_EXISTS,
    RESULT_TYPE,
    clauses.UNKNOWN_NONE.id,
    clauses.STORED.id,
    clauses.ZERO.id,
    clauses.EXACT.id,
)


def get_key(args: Record) -> Key:
    fields = args.get("record", args)
    return fields["scope"], fields["handle"]


def resolve_rev(rows: Rows, step: Step) -> Record:
    """Replace a symbolic `expect_rev` ("live", "stale" or "ahead"), which survives shrinking."""
    symbolic_rev = step.args.get("expect_rev")
    if symbolic_rev not in ("live", "stale", "ahead"):
        return step.args
    stored = _RULES.get_row(rows, get_key(step.args)).record
    live = stored["rev"] if stored else 0
    revs = {"live": live, "stale": live - 1 if live else 2, "ahead": live + 1}
    return step.args | {"expect_rev": revs[symbolic_rev]}


def _is_in_another_scope(rows: Rows, key: Key) -> bool:
    return any(other[1] == key[1] and other != key and row.record for other, row in rows.items())


def judge_put(rows: Rows, call: Call, limits: Limits) -> Ruling:
    key = get_key(call.args)
    if call.raised and not _RULES.get_row(rows, key).record and _is_in_another_scope(rows, key):
        raise Violation(
            clauses.KEYED_BY_SCOPE.id, "no error, since the handle is free in this scope"
        )
    return _RULES.judge_create(rows, key, _get_written_record(call), call, clauses.CREATE_ONCE.id)


def _get_written_record(call: Call) -> Record:
    rev = call.args["expect_rev"] + 1 if call.op == "update" else 0
    return {**call.args["record"], "rev": rev}


def _normalize_pair(stored: Record, actual: Record) -> tuple[Record, Record]:
    """Normalize both records, and adopt the store's `error` if it is unread and valid."""
    if stored.get("error") is _UNREAD_ERROR:
        error = actual.get("error")
        stored = stored | {"error": error if error and type(error) is str else "any non-empty text"}
    return omit_none_fields(stored, _OPTIONAL), {"rev": 0} | omit_none_fields(actual, _OPTIONAL)


def _diff_fields(stored: Record, actual: Record) -> set[str]:
    if is_json_equal(stored, actual):
        return set()
    stored, actual = _normalize_pair(stored, actual)
    return {
        field
        for field in stored | actual
        if field not in stored
        or field not in actual
        or not is_json_equal(stored[field], actual[field])
    }


def judge_get(rows: Rows, call: Call, limits: Limits) -> Ruling:
    key, actual = get_key(call.args), call.result
    row = _RULES.get_row(rows, key)
    stored = row.record
    if stored is None and type(actual) is dict and _is_in_another_scope(rows, key):
        raise Violation(clauses.KEYED_BY_SCOPE.id, "None")
    if stored and actual is None and not call.blind:
        rows = rows.put(key, row.with_clause(_attribute_missing_row(row.clause_id, stored)))
    if ruling := _RULES.judge_absence(rows, key, call):
        return ruling
    assert stored is not None
    if differences := _diff_fields(stored, actual):
        raise make_mismatch(
            _attribute_mismatch(row.clause_id, stored, actual, differences),
            *_normalize_pair(stored, actual),
        )

    exercised = [row.clause_id, *_RULES.get_number_clauses([stored.get(name) for name in _NUMBERS])]
    if row.clause_id == clauses.STORED.id:
        exercised.append(clauses.FIRST_REV.id)
        if _is_in_another_scope(rows, key):
            exercised.append(clauses.KEYED_BY_SCOPE.id)
    elif row.clause_id == clauses.UPDATE_STORED.id:
        exercised += [clauses.NEXT_REV.id, clauses.REPLACES.id]
    if stored.get("error") is _UNREAD_ERROR:
        exercised += [clauses.SETTLES.id, clauses.SETTLED_FIELDS.id, clauses.KEEPS_FIELDS.id]
        rows = rows.put(key, Row(stored | {"error": actual["error"]}, row.clause_id))
    return Ruling([rows], list(dict.fromkeys(exercised)))


def _attribute_missing_row(clause_id: str, stored: Record) -> str:
    if clause_id in (
        *_SWEEP_CLAUSES,
        clauses.FRESH_NOT_SETTLED.id,
        clauses.SETTLES_ONLY_RUNNING.id,
        clauses.SETTLES.id,
    ):
        clause_by_status = {"running": REAP.keeps_running, "parked": clauses.REAP_KEEPS_PARKED.id}
        return clause_by_status.get(stored["status"], clause_id)
    return clause_id


def _attribute_mismatch(
    clause_id: str, stored: Record, actual: Record, differences: set[str]
) -> str:
    if "scope" in differences and "handle" not in differences and type(actual.get("scope")) is str:
        return clauses.KEYED_BY_SCOPE.id
    if stored.get("error") is _UNREAD_ERROR:
        if actual.get("status") == "running":
            return clauses.SETTLES.id if clause_id == clauses.SETTLES_AFTER_DELETE.id else clause_id
        return clauses.SETTLED_FIELDS.id if differences & _STAMPED else clauses.KEEPS_FIELDS.id
    if clause_id in (*_SWEEP_CLAUSES, clauses.REAP_KEEPS_PARKED.id):
        is_running = stored["status"] == "running"
        return clauses.FRESH_NOT_SETTLED.id if is_running else clauses.SETTLES_ONLY_RUNNING.id
    if clause_id not in (clauses.STORED.id, clauses.UPDATE_STORED.id):
        return clause_id
    if differences == {"rev"}:
        return clauses.FIRST_REV.id if clause_id == clauses.STORED.id else clauses.NEXT_REV.id
    if clause_id == clauses.UPDATE_STORED.id and all(
        stored.get(name) is None for name in differences
    ):
        return clauses.REPLACES.id
    number_clauses = _RULES.get_number_clauses([stored.get(name) for name in differences])
    return number_clauses[0] if number_clauses and differences.issubset(_NUMBERS) else clause_id


def judge_update(rows: Rows, call: Call, limits: Limits) -> Ruling:
    updated = Row(_get_written_record(call), clauses.UPDATE_STORED.id)
    return _judge_conditional_write(
        rows, call, updated, missing=clauses.NEVER_INSERTS.id, stale=clauses.UPDATE_STALE.id
    )


def judge_delete(rows: Rows, call: Call, limits: Limits) -> Ruling:
    return _judge_conditional_write(
        rows,
        call,
        Row(None, clauses.DELETES.id),
        missing=clauses.DELETE_MISSING.id,
        stale=clauses.DELETE_STALE.id,
    )


def _judge_conditional_write(
    rows: Rows, call: Call, row: Row, *, missing: str, stale: str
) -> Ruling:
    key, expected = get_key(call.args), call.args["expect_rev"]
    stored = _RULES.get_row(rows, key).record
    if stored is None:
        crossed_scopes = call.result and _is_in_another_scope(rows, key)
        clause = clauses.KEYED_BY_SCOPE.id if crossed_scopes else missing
        return _RULES.judge_refusal(rows, key, call, clause, "there is no such row")
    if stored["rev"] != expected:
        # Only a literal 0 exercises the zero clause, not a "stale" that resolved to 0.
        clause = clauses.ZERO.id if call.step.args["expect_rev"] == 0 else stale
        return _RULES.judge_refusal(rows, key, call, clause, f"the rev is {stored['rev']}")
    return _RULES.judge_success(rows, key, call, row)


def _is_stale(record: Record, reap_args: Record) -> bool:
    bound = reap_args.get("stale_running_max_age_ms")
    return bound is not None and bool(record["updatedAt"] < reap_args["now"] - bound)


def _settle_record(record: Record, reap_args: Record) -> Record | None:
    """Return the replacement for `record`, if a sweep with `reap_args` settles it."""
    if (record["scope"], record["status"]) != (reap_args["scope"], "running"):
        return None
    stamps = {
        "status": "failed",
        "stoppedBy": "system",
        "error": _UNREAD_ERROR,
        "rev": record["rev"] + 1,
    }
    times = dict.fromkeys(("endedAt", "updatedAt"), reap_args["now"])
    return record | stamps | times if _is_stale(record, reap_args) else None


def _collect_concurrent_writes(rows: Rows, call: Call) -> dict[Key, list[Record]]:
    """Map each key that an overlapping call writes to the versions that it may store."""
    written: dict[Key, list[Record]] = {}
    for other in call.overlapping:
        if other.op in ("put", "update", "delete_if"):
            versions = written.setdefault(get_key(other.args), [])
            if "record" in other.args and other.may_have_applied:
                versions.append(_get_written_record(other))
    for reap_args in (other.args for other in call.overlapping if other.op == "reap"):
        stored_records = [row.record for _, row in rows.items() if row.record]
        for record in stored_records + [*versions for versions in written.values()]:
            if settled := _settle_record(record, reap_args):
                written.setdefault(get_key(record), []).append(settled)
    return written


def _compare_item(stored: Record, item: Record, index: int) -> Violation | None:
    if not _diff_fields(stored, item):
        return None
    other_scope = type(item.get("scope")) is str and item["scope"] != stored["scope"]
    clause = clauses.LIST_SCOPE.id if other_scope else clauses.WHOLE_RECORDS.id
    return make_mismatch(clause, *_normalize_pair(stored, item), f"result[{index}]")


def judge_list(rows: Rows, call: Call, limits: Limits) -> Ruling:
    if call.blind:
        return Ruling([rows])
    scope = call.args["scope"]
    stored = {key: row.record for key, row in rows.items() if row.record}
    members = {
        handle: record for (row_scope, handle), record in stored.items() if row_scope == scope
    }

    def attribute_fault(fault: ListingFault, handle: str) -> str:
        if fault == "extra" and _is_in_another_scope(rows, (scope, handle)):
            return clauses.LIST_SCOPE.id
        clause_by_fault = {"type": RESULT_TYPE, "order": clauses.NEWEST_FIRST.id}
        return clause_by_fault.get(fault, clauses.COMPLETE.id)

    concurrent_versions: dict[Hashable, list[Record]] = {}
    if any(other.op == "reap" and other.args["scope"] == scope for other in call.overlapping):
        concurrent_versions = {
            key: [] for key, record in members.items() if record["status"] in _TERMINAL
        }
    for key, versions in _collect_concurrent_writes(rows, call).items():
        if key[0] == scope:
            concurrent_versions[key[1]] = versions
    listing = Listing("handle", members, _compare_item, attribute_fault, concurrent_versions)
    listing.judge(call.result)
    exercised = [clauses.COMPLETE.id, clauses.WHOLE_RECORDS.id] * bool(members)
    exercised += [clauses.NEWEST_FIRST.id] * (len(members) > 1)
    return Ruling([rows], exercised + [clauses.LIST_SCOPE.id] * (len(stored) > len(members)))


def _settle_row(reap_args: Record, row: Row) -> Row | None:
    if not row.record or not (settled := _settle_record(row.record, reap_args)):
        return None
    if "keep" in reap_args or "max_age_ms" in reap_args:
        return Row(settled, clauses.SETTLES_AFTER_DELETE.id)
    return Row(
        settled, clauses.SETTLES.id if reap_args["stale_running_max_age_ms"] else clauses.ZERO.id
    )


def _get_protecting_clause(row: Row, reap_args: Record) -> str | None:
    """Return the agent-specific clause that requires the sweep to leave `row` unchanged."""
    if (record := row.record) is None or record.get("error") is _UNREAD_ERROR:
        return None
    if record["scope"] != reap_args["scope"]:
        return REAP.scope if _is_stale(record, reap_args) else None
    if record["status"] == "parked" and row.clause_id == REAP.keeps_running:
        return clauses.REAP_KEEPS_PARKED.id
    if record["status"] == "running":
        return clauses.FRESH_NOT_SETTLED.id if "stale_running_max_age_ms" in reap_args else None
    if _is_stale(record, reap_args) and row.clause_id != REAP.keep:
        return clauses.SETTLES_ONLY_RUNNING.id
    return None


def judge_reap(rows: Rows, call: Call, limits: Limits) -> Ruling:
    settle = functools.partial(_settle_row, call.args)
    sweep = Sweep(call, REAP, _TERMINAL, _collect_concurrent_writes(rows, call), settle)
    ruling = sweep.judge(rows)
    if call.actor is not None:
        return ruling
    states = [
        state.put_all(
            {
                key: row.with_clause(clause)
                for key, row in state.items()
                if (clause := _get_protecting_clause(row, call.args))
            }
        )
        for state in ruling.states
    ]
    return Ruling(states, ruling.clauses)
