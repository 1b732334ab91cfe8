"""The model of a WorkflowRunStore."""

from collections.abc import Hashable

from pytest_sema.conformance.contract import Limits, Ruling, Violation
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.contracts.rows import (
    HUGE_BOUND,
    MAX_FLOAT32_INTEGER,
    Listing,
    ListingFault,
    Row,
    RowRules,
    Rows,
    make_mismatch,
)
from pytest_sema.conformance.contracts.runs import clauses
from pytest_sema.conformance.contracts.sweeps import Sweep, SweepClauses
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.program import Step
from pytest_sema.conformance.shapes import FIXED, ID, SCOPE, TEXT, Shape, get_optional_fields
from pytest_sema.conformance.values import (
    Record,
    find_difference,
    is_number,
    is_record_equal,
    omit_none_fields,
)

ALREADY_EXISTS = "workflow_run.already_exists"

RESULT_TYPE = f"runs.{common.RESULT_TYPE}"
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

RUN: dict[str, Shape] = {
    "id": ID,
    "scope": SCOPE,
    "status": FIXED,
    "createdAt": FIXED,
    "startedAt": FIXED,
    "endedAt?": FIXED,
    "rev?": FIXED,
    "name?": TEXT,
    "description?": TEXT,
    "originatingSessionId?": ID,
    "agentFailures?": FIXED,
    "phases": [{"title": TEXT}],
    "agents": [{}],
    "stats": {"tokens": FIXED, "nested": {"tokens": FIXED}},
}
_OPTIONAL = get_optional_fields(RUN)
_SUMMARY_COPIED_FIELDS = ("originatingSessionId", "name", "description", "endedAt")
_SUMMARY_OPTIONAL = frozenset({*_SUMMARY_COPIED_FIELDS, "agentFailures", "currentPhase"})
_SWEEP_CLAUSES = (REAP.age, REAP.keep, REAP.both, REAP.zero, REAP.atomic)
_RULES = RowRules(
    "run",
    ALREADY_EXISTS,
    RESULT_TYPE,
    clauses.UNKNOWN_NONE.id,
    clauses.STORED.id,
    clauses.ZERO.id,
    clauses.EXACT.id,
)
_NUMBER_FIELDS = ("At']", "['tokens']", "['agentFailures']")


def resolve_rev(rows: Rows, step: Step) -> Record:
    """Replace a symbolic `expect_rev` ("live", "stale" or "ahead"): the store chooses its revs."""
    symbolic_rev = step.args.get("expect_rev")
    if type(symbolic_rev) is not str:
        return step.args
    row = _RULES.get_row(rows, step.args["run_id"])
    live = row.floor + 1 if row.rev is None else row.rev
    stale = row.floor if row.floor >= 0 else live + 2
    return step.args | {"expect_rev": {"live": live, "stale": stale}.get(symbolic_rev, live + 1)}


def judge_put(rows: Rows, call: Call, limits: Limits) -> Ruling:
    run_id, run = call.args["run_id"], call.args["run"]
    stored = _RULES.get_row(rows, run_id).record
    duplicate_clause = (
        clauses.IDS_GLOBAL.id
        if stored and stored["scope"] != run["scope"]
        else clauses.CREATE_ONCE.id
    )
    return _RULES.judge_create(rows, run_id, _strip_rev(run), call, duplicate_clause)


def _strip_rev(run: Record) -> Record:
    return {key: value for key, value in run.items() if key != "rev"} if "rev" in run else run


def judge_get(rows: Rows, call: Call, limits: Limits) -> Ruling:
    run_id, actual = call.args["run_id"], call.result
    row = _RULES.get_row(rows, run_id)
    if row.record is None and type(actual) is dict and not call.blind:
        reason = (
            "the sweep had to delete it"
            if row.clause_id in _SWEEP_CLAUSES
            else "there is no such run"
        )
        raise Violation(row.clause_id, f"None, since {reason}")
    if ruling := _RULES.judge_absence(rows, run_id, call):
        return ruling
    assert row.record is not None

    body = _strip_rev(actual)
    if not is_record_equal(row.record, body, _OPTIONAL):
        raise make_mismatch(_attribute_mismatch(row, body), row.record, body, optional=_OPTIONAL)
    rev = 0 if actual.get("rev") is None else actual["rev"]
    if not is_number(rev):
        raise Violation(RESULT_TYPE, "a number as the rev", f"result['rev']: {rev!r}")
    exercised = [
        row.clause_id,
        *([clauses.EXACT.id] if row.record["createdAt"] > MAX_FLOAT32_INTEGER else ()),
    ]
    if row.clause_id == clauses.UPDATE_STORED.id:
        exercised.append(clauses.REPLACES.id)
    if row.rev is not None:
        if rev != row.rev:
            raise Violation(
                row.clause_id, f"result['rev']: still {row.rev}", f"result['rev']: {rev}"
            )
        return Ruling([rows], exercised)
    if row.floor >= 0:
        if rev <= row.floor:
            raise Violation(
                clauses.INCREASES_REV.id,
                f"result['rev']: over {row.floor}",
                f"result['rev']: {rev}",
            )
        exercised.append(clauses.INCREASES_REV.id)
    return Ruling([rows.put(run_id, Row(row.record, row.clause_id, rev, row.floor))], exercised)


def _attribute_mismatch(row: Row, actual: Record) -> str:
    assert row.record is not None
    expected, actual = omit_none_fields(row.record, _OPTIONAL), omit_none_fields(actual, _OPTIONAL)
    common_fields = {key: actual[key] for key in expected if key in actual}
    first_difference = find_difference(expected, common_fields)
    if first_difference is None:
        return clauses.REPLACES.id if row.clause_id == clauses.UPDATE_STORED.id else row.clause_id
    if row.clause_id == clauses.STORED.id and first_difference[0].endswith(_NUMBER_FIELDS):
        return next(iter(_RULES.get_number_clauses([first_difference[1]])), clauses.STORED.id)
    return row.clause_id


def judge_update(rows: Rows, call: Call, limits: Limits) -> Ruling:
    run_id, expected_rev = call.args["run_id"], call.args.get("expect_rev")
    row = _RULES.get_row(rows, run_id)
    if refusal := _find_refusal(row, call):
        return _RULES.judge_refusal(rows, run_id, call, *refusal)

    _RULES.require_bool(call)
    must_succeed = expected_rev is None or row.rev is not None
    clause = clauses.UPDATE_STORED.id if expected_rev is None else clauses.LIVE_REV.id
    if call.result is False:
        if must_succeed:
            raise Violation(clause, "True")
        return Ruling([rows])
    known_rev = row.rev if expected_rev is None else expected_rev
    floor = row.floor + 1 if known_rev is None else known_rev
    updated = Row(_strip_rev(call.args["run"]), clauses.UPDATE_STORED.id, floor=floor)
    return Ruling(
        [rows.put(run_id, updated)],
        [clauses.LIVE_REV.id] if clause == clauses.LIVE_REV.id and must_succeed else (),
    )


def _find_refusal(row: Row, call: Call) -> tuple[str, str] | None:
    expected_rev = call.args.get("expect_rev")
    if row.record is None:
        return clauses.NEVER_INSERTS.id, "there is no such run"
    if row.record["scope"] != call.args["scope"]:
        return clauses.WRONG_SCOPE.id, f"the run is in scope {row.record['scope']!r}"
    if expected_rev is None:
        return None
    clause = clauses.ZERO.id if expected_rev == 0 else clauses.STALE_REV.id
    if row.rev is None:
        return (clause, f"the rev is past {row.floor}") if expected_rev <= row.floor else None
    return (clause, f"the rev is {row.rev}") if expected_rev != row.rev else None


def _summarize(run: Record) -> Record:
    summary = {
        "id": run["id"],
        "scope": run["scope"],
        "status": run["status"],
        "phaseCount": len(run["phases"]),
        "agentCount": len(run["agents"]),
        "tokens": run["stats"]["tokens"] + run["stats"]["nested"]["tokens"],
        "startedAt": run["startedAt"],
        "createdAt": run["createdAt"],
    }
    for field in _SUMMARY_COPIED_FIELDS:
        if run.get(field) is not None:
            summary[field] = run[field]
    if run.get("agentFailures"):
        summary["agentFailures"] = run["agentFailures"]
    if run["phases"]:
        summary["currentPhase"] = run["phases"][-1]["title"]
    return summary


def _compare_summary(run: Record, item: Record, index: int) -> Violation | None:
    expected = _summarize(run)
    if expected == item and bool not in map(type, item.values()):
        return None
    if run["status"] == "running" and item.get("endedAt") is None:
        expected.pop("endedAt", None)
    if is_record_equal(expected, item, _SUMMARY_OPTIONAL):
        return None
    return make_mismatch(clauses.SUMMARY.id, expected, item, f"result[{index}]", _SUMMARY_OPTIONAL)


def _collect_concurrent_writes(call: Call) -> dict[Hashable, list[Record]]:
    written: dict[Hashable, list[Record]] = {}
    for other in call.overlapping:
        if other.op in ("put", "update"):
            versions = written.setdefault(other.args["run_id"], [])
            versions += [other.args["run"]] if other.may_have_applied else []
    return written


def judge_list(rows: Rows, call: Call, limits: Limits) -> Ruling:
    scope, status = call.args["scope"], call.args.get("status")
    session, limit = call.args.get("session"), call.args.get("limit")
    filters = [clauses.BY_STATUS.id] * (status is not None) + [clauses.BY_SESSION.id] * (
        session is not None
    )
    limit_clause = clauses.ZERO.id if limit == 0 else clauses.LIMIT.id
    if call.blind:
        return Ruling([rows], filters if limit is None else [limit_clause], limit == HUGE_BOUND)

    def get_excluding_clause(run: Record) -> str | None:
        if run["scope"] != scope:
            return clauses.LIST_SCOPE.id
        if status is not None and run["status"] != status:
            return clauses.BY_STATUS.id
        if session is not None and run.get("originatingSessionId") != session:
            return clauses.BY_SESSION.id
        return None

    members: dict[Hashable, Record] = {}
    exercised = set()
    for run_id, row in rows.items():
        if row.record is None:
            continue
        if clause := get_excluding_clause(row.record):
            exercised.add(clause)
        else:
            members[run_id] = row.record

    def attribute_fault(fault: ListingFault, run_id: str) -> str:
        row = rows.get(run_id)
        if fault == "extra":
            return (row and row.record and get_excluding_clause(row.record)) or clauses.COMPLETE.id
        if fault == "missing" and limit is not None:
            return clauses.FILTER_FIRST.id if filters else clauses.LIMIT.id
        if fault == "missing":
            return filters[0] if filters else clauses.COMPLETE.id
        return {"type": RESULT_TYPE, "order": clauses.NEWEST_FIRST.id, "too many": limit_clause}[
            fault
        ]

    concurrent_versions = {
        run_id: [run for run in runs if not get_excluding_clause(run)]
        for run_id, runs in _collect_concurrent_writes(call).items()
    }
    if any(other.op == "reap" for other in call.overlapping):
        concurrent_versions = {
            key: [] for key, run in members.items() if run["status"] != "running"
        } | concurrent_versions
    Listing("id", members, _compare_summary, attribute_fault, concurrent_versions, limit).judge(
        call.result
    )

    if limit is not None:
        exercised.clear()  # the limit alone may have excluded those rows
    if call.result:
        exercised.update((clauses.SUMMARY.id, clauses.COMPLETE.id))
    if len(call.result) > 1:
        exercised.add(clauses.NEWEST_FIRST.id)
    if limit is not None and limit < len(members):
        exercised.add(clauses.FILTER_FIRST.id if filters and limit else limit_clause)
    return Ruling([rows], tuple(exercised))


def judge_reap(rows: Rows, call: Call, limits: Limits) -> Ruling:
    return Sweep(call, REAP, ("completed", "failed"), _collect_concurrent_writes(call)).judge(rows)
