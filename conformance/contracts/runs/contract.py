"""The `runs` kind: the commands and programs of a WorkflowRunStore."""

from collections.abc import Sequence

from pytest_sema.conformance.contract import Command, Introduction
from pytest_sema.conformance.contracts.common import collect_clauses, define_contract
from pytest_sema.conformance.contracts.runs import clauses, model
from pytest_sema.conformance.contracts.runs.clauses import FULL, get, listing, put, reap, update
from pytest_sema.conformance.contracts.table import Table
from pytest_sema.conformance.program import Case, Step, step
from pytest_sema.conformance.shapes import FIXED, ID, SCOPE
from pytest_sema.conformance.values import Record
from pytest_sema.reference import InMemoryWorkflowRunStore
from pytest_sema.strategies import Cast, Dice
from pytest_sema.strategies.records import roll_workflow_run

__all__ = ["RUNS", "get", "listing", "put", "reap", "update"]


def _roll_put(dice: Dice, cast: Cast) -> Record:
    run = roll_workflow_run(dice, cast)
    return {"run_id": run["id"], "run": run}


def _roll_update(dice: Dice, cast: Cast) -> Record:
    expect, carried_rev = dice.pick((None, "live", "live", "stale", 0, "ahead")), dice.below(4)
    run = roll_workflow_run(dice, cast)
    if carried_rev:
        run["rev"] = (0, 1, 1000)[carried_rev - 1]
    return step("update", run_id=run["id"], scope=run["scope"], run=run, expect_rev=expect).args


def _roll_list(dice: Dice, cast: Cast) -> Record:
    return listing(
        dice.pick(cast.scopes),
        status=dice.pick((None, None, None, "running", "completed", "failed")),
        limit=dice.pick((None, None, None, 1, 2, 0, 1000)),
        session=dice.pick((None, None, None, *cast.ids[:2])),
    ).args


def _roll_reap(dice: Dice, cast: Cast) -> Record:
    now = dice.pick(cast.times) + dice.below(4)
    max_age, keep = dice.pick((None, None, 0, 1, 3)), dice.pick((None, None, None, 1, 2, 3, 0))
    return reap(dice.pick(cast.scopes), now, max_age_ms=max_age, keep=keep).args


def _build_audit_steps(steps: Sequence[Step]) -> list[Step]:
    runs = [step.args["run"] for step in steps if "run" in step.args and not step.rounds]
    scopes = {step.args.get("run", step.args).get("scope"): None for step in steps}
    statuses = {(run["scope"], run["status"]): None for run in runs}
    return [
        *map(get, dict.fromkeys(run["id"] for run in runs)),
        *(listing(scope) for scope in scopes if scope),
        *(listing(scope, status=status) for scope, status in statuses if len(statuses) > 1),
    ]


def _build_bulk_program(row_count: int) -> list[Step]:
    # The tie spans the 900th to the 1,050th newest, where a page of any usual size ends.
    tie_count = min(row_count, 150)
    return [
        put(status="running"),
        update(status="running", originatingSessionId="mine").with_rounds(min(row_count, 260)),
        get(),
        put("r$i", createdAt="$i+100").with_rounds(row_count),
        put("t$i", createdAt=max(row_count - 800, 102)).with_rounds(tie_count),
        get(),
        listing(),
        listing(limit=row_count - 1),
        listing(status="running", limit=1),
        listing(status="completed"),
        listing(session="mine", limit=1),
        reap(keep=row_count + tie_count - 2),
        reap(now=row_count + 99, max_age_ms=1),
        listing(),
        put("k$i", createdAt="$i+100").with_rounds(min(row_count, 1_100)),
        reap(keep=1),
    ]


_NONES: Record = dict.fromkeys(
    ["endedAt", "name", "description", "originatingSessionId", "agentFailures"]
)

_THREE_RUNS = [put(endedAt=100), put("b", createdAt=20, endedAt=100), put("c", createdAt=30)]

_INTRODUCTION = """\
It keeps one record for each run, for listing, progress and retention."""

RUNS = define_contract(
    "runs",
    reference_store=InMemoryWorkflowRunStore,
    introduction=Introduction("The workflow run store", _INTRODUCTION),
    clauses=collect_clauses(clauses),
    commands=[
        Command(
            "get",
            model.judge_get,
            lambda dice, cast: {"run_id": dice.pick(cast.ids)},
            {"run_id": ID},
            weight=5,
            rivals=[get()],
        ),
        Command(
            "list_by_scope",
            model.judge_list,
            _roll_list,
            {"scope": SCOPE},
            {"status?": FIXED, "limit?": FIXED, "session?": ID},
            weight=3,
            rivals=[listing()],
        ),
        Command(
            "put",
            model.judge_put,
            _roll_put,
            {"run_id": ID, "run": model.RUN},
            writes=True,
            error_code=model.ALREADY_EXISTS,
            weight=4,
            rivals=[put(startedAt=11, name="new")],
            self_race_steps=[put(startedAt=12, status="running"), put(scope="t", startedAt=13)],
            atomic=clauses.PUT_ATOMIC.id,
        ),
        Command(
            "update",
            model.judge_update,
            _roll_update,
            {"run_id": ID, "scope": SCOPE, "run": model.RUN},
            {"expect_rev?": FIXED},
            writes=True,
            weight=4,
            rivals=[
                update(expect="live", startedAt=14, status="running", name="new"),
                update(startedAt=15, status="failed"),
            ],
            self_race_steps=[
                update(expect="live", startedAt=16),
                update(startedAt=17, status="running"),
            ],
            atomic=clauses.UPDATE_ATOMIC.id,
        ),
        Command(
            "reap",
            model.judge_reap,
            _roll_reap,
            {"scope": SCOPE, "now": FIXED},
            {"max_age_ms?": FIXED, "keep?": FIXED},
            writes=True,
            sweeps=True,
            weight=1,
            rivals=[reap(max_age_ms=1), reap(keep=0)],
            atomic=clauses.REAP_ATOMIC.id,
        ),
    ],
    tour=[
        put(originatingSessionId="a"), get("b"), update("b"), update(scope="t"), listing("t"),
        listing(session="b"), reap("t", keep=0), put(), put("b", "t", originatingSessionId="b"),
        get(), get("b"), update(expect="live", status="failed"), update(expect="stale"),
        update("b"), listing("t", session="a"), listing(), reap(max_age_ms=1), update(scope="t"),
        get(), get("b"), listing("t"),
    ],
    showcase=[put(**FULL), get(), listing(), update(startedAt=11, **FULL), get(), listing()],
    nones=[put(**_NONES), get(), listing(), update(rev=None, **_NONES), get(), listing(),
           reap(max_age_ms=90), get(), reap(max_age_ms=1), get()],
    initial=Table(),
    audit=_build_audit_steps,
    starts={"rows": [[], [put(status="running"), get()], [put(), get()]]},
    race_cases=[
        Case(_THREE_RUNS, [[reap(keep=1)], [reap(keep=1)]]),
        # These detect a sweep that stops at its first conflict, and a listing that pages by offset.
        Case(_THREE_RUNS, [[reap(keep=0)], [update("b", status="running", createdAt=20)]]),
        Case(_THREE_RUNS, [[listing()], [reap(max_age_ms=1)]]),
    ],
    resolve=model.resolve_rev,
    branch_fields=["rev"],
    bulk=_build_bulk_program,
)  # fmt: skip
