"""The model of a CheckpointStore."""

from collections.abc import Hashable

from pytest_sema.conformance.contract import Limits, Ruling
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.contracts.checkpoints import clauses
from pytest_sema.conformance.contracts.rows import (
    Listing,
    ListingFault,
    Row,
    RowRules,
    Rows,
    make_mismatch,
)
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.shapes import FIXED, ID, SCOPE, TEXT, Shape, normalize_value
from pytest_sema.conformance.values import Record, is_json_equal

ALREADY_EXISTS = "checkpoint.already_exists"

RESULT_TYPE = f"checkpoints.{common.RESULT_TYPE}"

_BUNDLE: dict[str, Shape] = {
    "failureTrace": TEXT,
    "diagnostics": [TEXT],
    "rejectedHypotheses": [TEXT],
    "attemptCount": FIXED,
    "oracleTier": FIXED,
    "spentMicroUsd?": FIXED,
    "activeElapsedMs?": FIXED,
}
STATE: Shape = {"repairBundle?": _BUNDLE}
CHECKPOINT: dict[str, Shape] = {
    "token": ID,
    "scope": SCOPE,
    "sessionId": ID,
    "status": FIXED,
    "createdAt": FIXED,
    "state": STATE,
    "decision?": FIXED,
}
# A decision is any object. `note` gives the engine a text field to vary, as in the records.
DECISION: dict[str, Shape] = {"note?": TEXT}

_RULES = RowRules(
    "checkpoint",
    ALREADY_EXISTS,
    RESULT_TYPE,
    clauses.UNKNOWN_NONE.id,
    clauses.STORED.id,
    clauses.ZERO.id,
    clauses.EXACT.id,
)
_COUNTS = ("attemptCount", "spentMicroUsd", "activeElapsedMs")
_JUST_DECIDED = (clauses.RESOLVES.id, clauses.EXPIRES.id)


def judge_put(rows: Rows, call: Call, limits: Limits) -> Ruling:
    token, checkpoint = call.args["token"], call.args["checkpoint"]
    stored = _RULES.get_row(rows, token).record
    duplicate_clause = (
        clauses.TOKENS_GLOBAL.id
        if stored and stored["scope"] != checkpoint["scope"]
        else clauses.CREATE_ONCE.id
    )
    return _RULES.judge_create(rows, token, checkpoint, call, duplicate_clause)


def _extract_numbers(checkpoint: Record) -> Record:
    state = checkpoint.get("state")
    bundle = state.get("repairBundle") if type(state) is dict else None
    counts = {key: bundle.get(key) for key in _COUNTS} if type(bundle) is dict else {}
    return {"createdAt": checkpoint.get("createdAt")} | counts


def judge_get(rows: Rows, call: Call, limits: Limits) -> Ruling:
    token = call.args["token"]
    row = _RULES.get_row(rows, token)
    just_decided = row.clause_id in _JUST_DECIDED
    if just_decided and call.result is None:
        rows = rows.put(token, row.with_clause(clauses.ANY_STATUS.id))
    if ruling := _RULES.judge_absence(rows, token, call):
        return ruling
    assert row.record is not None
    if not is_json_equal(row.record, call.result):
        expected, actual = (
            normalize_value(CHECKPOINT, row.record),
            normalize_value(CHECKPOINT, call.result),
        )
        if not is_json_equal(expected, actual):
            raise make_mismatch(
                _attribute_mismatch(row.clause_id, expected, actual), expected, actual
            )
    exercised = [row.clause_id, *_RULES.get_number_clauses(_extract_numbers(row.record).values())]
    return Ruling(
        [rows], exercised + [clauses.ANY_STATUS.id, clauses.KEEPS_FIELDS.id] * just_decided
    )


def _attribute_mismatch(clause_id: str, expected: Record, actual: Record) -> str:
    if clause_id in _JUST_DECIDED:
        outcome = all(
            is_json_equal(expected.get(key), actual.get(key)) for key in ("status", "decision")
        )
        return clauses.KEEPS_FIELDS.id if outcome else clause_id
    actual_numbers = _extract_numbers(actual)
    corrupted = [
        number
        for key, number in _extract_numbers(expected).items()
        if key in actual_numbers and not is_json_equal(number, actual_numbers[key])
    ]
    return (
        next(iter(_RULES.get_number_clauses(corrupted)), clause_id)
        if clause_id == clauses.STORED.id
        else clause_id
    )


def judge_resolve(rows: Rows, call: Call, limits: Limits) -> Ruling:
    return _judge_decision(
        rows, call, clauses.RESOLVES.id, {"status": "resolved", "decision": call.args["decision"]}
    )


def judge_expire(rows: Rows, call: Call, limits: Limits) -> Ruling:
    return _judge_decision(rows, call, clauses.EXPIRES.id, {"status": "expired"})


def _judge_decision(rows: Rows, call: Call, clause: str, outcome: Record) -> Ruling:
    token = call.args["token"]
    stored = _RULES.get_row(rows, token).record
    if stored is None:
        return _RULES.judge_refusal(
            rows, token, call, clauses.UNKNOWN_TOKEN.id, "there is no such checkpoint"
        )
    if stored["scope"] != call.args["scope"]:
        return _RULES.judge_refusal(
            rows, token, call, clauses.WRONG_SCOPE.id, f"it is in scope {stored['scope']!r}"
        )
    if stored["status"] != "pending":
        return _RULES.judge_refusal(
            rows, token, call, clauses.DECIDED_ONCE.id, f"it is {stored['status']} already"
        )
    return _RULES.judge_success(rows, token, call, Row(stored | outcome, clause))


def judge_list(rows: Rows, call: Call, limits: Limits) -> Ruling:
    if call.blind:
        return Ruling([rows])

    def get_excluding_clause(checkpoint: Record) -> str | None:
        if checkpoint["scope"] != call.args["scope"]:
            return clauses.LIST_SCOPE.id
        return None if checkpoint["status"] == "pending" else clauses.PENDING_ONLY.id

    def attribute_fault(fault: ListingFault, token: str) -> str:
        stored = _RULES.get_row(rows, token).record
        return (
            RESULT_TYPE
            if fault == "type"
            else (stored and get_excluding_clause(stored)) or clauses.COMPLETE.id
        )

    stored = {token: row.record for token, row in rows.items() if row.record}
    members = {
        token: record for token, record in stored.items() if not get_excluding_clause(record)
    }
    concurrent_versions: dict[Hashable, list[Record]] = {}
    for other in call.overlapping:
        if other.op in ("put", "resolve", "expire"):
            versions = concurrent_versions.setdefault(other.args["token"], [])
            written = other.args.get("checkpoint")
            if written and other.may_have_applied and not get_excluding_clause(written):
                versions.append(written)
    # Only an item's token is declared, so any other field is accepted.
    listing = Listing(
        "token", members, lambda *_: None, attribute_fault, concurrent_versions, newest_first=False
    )
    listing.judge(call.result)
    return Ruling(
        [rows],
        tuple({get_excluding_clause(record) or clauses.COMPLETE.id for record in stored.values()}),
    )
