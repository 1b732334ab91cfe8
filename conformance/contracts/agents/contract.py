"""The `agents` kind: the commands and programs of a BackgroundAgentStore."""

from collections.abc import Sequence

from pytest_sema.conformance.contract import Command, Introduction
from pytest_sema.conformance.contracts.agents import clauses, model
from pytest_sema.conformance.contracts.agents.steps import (
    FULL,
    delete,
    get,
    listing,
    put,
    reap,
    update,
)
from pytest_sema.conformance.contracts.common import collect_clauses, define_contract
from pytest_sema.conformance.contracts.table import Table
from pytest_sema.conformance.program import Case, Step
from pytest_sema.conformance.shapes import FIXED, ID, SCOPE, Shape, get_optional_fields
from pytest_sema.conformance.values import Record
from pytest_sema.reference import InMemoryBackgroundAgentStore
from pytest_sema.strategies import Cast, Dice
from pytest_sema.strategies.runtime_records import roll_agent_record

_MAX_BULK_UPDATES = 260
_EXPECTED_REVS = ("live", "live", "live", "stale", 0, "ahead")


def _roll_key(dice: Dice, cast: Cast) -> Record:
    return {"handle": dice.pick(cast.ids), "scope": dice.pick(cast.scopes)}


def _roll_update(dice: Dice, cast: Cast) -> Record:
    expect, carried_rev = (
        dice.pick(_EXPECTED_REVS),
        dice.pick(({}, {"rev": 0}, {"rev": 1}, {"rev": 1000})),
    )
    record = roll_agent_record(dice, cast) | carried_rev
    key = {"handle": record["handle"], "scope": record["scope"]}
    return key | {"record": record, "expect_rev": expect}


def _roll_reap(dice: Dice, cast: Cast) -> Record:
    return reap(
        dice.pick(cast.scopes),
        dice.pick(cast.times) + dice.below(4),
        max_age_ms=dice.pick((None, None, 0, 1, 3)),
        keep=dice.pick((None, None, None, 1, 2, 3, 0)),
        stale=dice.pick((None, 1, 0, 3)),
    ).args


def _build_audit_steps(steps: Sequence[Step]) -> list[Step]:
    keys = {
        model.get_key(step.args): None
        for step in steps
        if "record" in step.args and not step.rounds
    }
    scopes = {step.args.get("record", step.args).get("scope"): None for step in steps}
    return [
        *(get(handle, scope) for scope, handle in keys),
        *(listing(scope) for scope in scopes if scope),
    ]


def _build_bulk_program(row_count: int) -> list[Step]:
    now = row_count + 100
    return [
        put(status="parked"),
        update(expect="$i+0", status="parked").with_rounds(min(row_count, _MAX_BULK_UPDATES)),
        put("r$i", status="running", createdAt="$i+100").with_rounds(row_count),
        listing(),
        reap(now=now, stale=1),
        reap(now=now, keep=row_count - 2),
        listing(),
        reap(now=now + 2, max_age_ms=1),
        listing(),
    ]


def _put_three_rows(status: str) -> list[Step]:
    return [put(handle, status=status, createdAt=10 + index) for index, handle in enumerate("0ab")]


_KEY: dict[str, Shape] = {"handle": ID, "scope": SCOPE}
_NONES: Record = dict.fromkeys(sorted(get_optional_fields(model.RECORD)))
_RUNNING = [put(status="running"), get()]
_FINISHED = [put(), get()]
_BY_AGE, _BY_COUNT = reap(max_age_ms=1, stale=5), reap(keep=0)
_REUSE = [delete(), put(status="running", createdAt=99, updatedAt=99)]

# These detect a sweep that does not verify, when it writes, that the row is the one it read.
_RACE_CASES = [
    Case(_RUNNING, [[_BY_AGE], [update(status="running", seq=5)]]),
    Case(_RUNNING, [[_BY_AGE], [update(status="parked")]]),
    Case(_RUNNING, [[_BY_AGE], _REUSE]),
    Case(_FINISHED, [[_BY_AGE], [update(status="parked")]]),
    Case(_FINISHED, [[_BY_AGE], _REUSE]),
    Case(_FINISHED, [[_BY_COUNT], [update(status="running")]]),
    Case(_FINISHED, [[_BY_COUNT], [update(status="parked")]]),
    Case(_FINISHED, [[_BY_COUNT], [_BY_COUNT]]),
    Case([put(), put("b", createdAt=20)], [[reap(keep=1)], [reap(keep=1)]]),
    # A write to the middle row must not cause the next row to be skipped, in either direction.
    Case(_put_three_rows("running"), [[_BY_AGE], [update(status="running", updatedAt=99)]]),
    Case(_put_three_rows("failed"), [[_BY_AGE], [delete()]]),
    Case(_put_three_rows("failed"), [[listing()], [delete()]]),
]

_INTRODUCTION = """\
It keeps one row for each agent, through which replicas agree on its owner. The declarations use \
this store without declaring it, so this project defines its interface."""

AGENTS = define_contract(
    "agents",
    reference_store=InMemoryBackgroundAgentStore,
    introduction=Introduction("The background-agent store", _INTRODUCTION),
    clauses=collect_clauses(clauses),
    commands=[
        Command("get", model.judge_get, _roll_key, _KEY, weight=5, rivals=[get()]),
        Command(
            "list_by_scope",
            model.judge_list,
            lambda dice, cast: {"scope": dice.pick(cast.scopes)},
            {"scope": SCOPE},
            rivals=[listing()],
        ),
        Command(
            "put",
            model.judge_put,
            lambda dice, cast: {"record": roll_agent_record(dice, cast)},
            {"record": model.RECORD},
            writes=True,
            error_code=model.ALREADY_EXISTS,
            weight=4,
            rivals=[put(seq=2, result="new")],
            self_race_steps=[put(seq=3, status="running")],
            atomic=clauses.PUT_ATOMIC.id,
        ),
        Command(
            "update",
            model.judge_update,
            _roll_update,
            _KEY | {"record": model.RECORD},
            {"expect_rev": FIXED},
            writes=True,
            weight=4,
            rivals=[update(status="running", updatedAt=99, result="new")],
            self_race_steps=[update(seq=4, status="failed")],
            atomic=clauses.UPDATE_ATOMIC.id,
        ),
        Command(
            "delete_if",
            model.judge_delete,
            lambda dice, cast: _roll_key(dice, cast) | {"expect_rev": dice.pick(_EXPECTED_REVS)},
            _KEY,
            {"expect_rev": FIXED},
            writes=True,
            weight=1,
            rivals=[delete()],
            atomic=clauses.DELETE_ATOMIC.id,
        ),
        Command(
            "reap",
            model.judge_reap,
            _roll_reap,
            {"scope": SCOPE, "now": FIXED},
            {"max_age_ms?": FIXED, "keep?": FIXED, "stale_running_max_age_ms?": FIXED},
            writes=True,
            sweeps=True,
            weight=1,
            rivals=[_BY_AGE],
            atomic=clauses.REAP_ATOMIC.id,
        ),
    ],
    tour=[
        put(status="running", writerId="b", sessionId="a"), get("b"), get(scope="t"),
        get("b", "t"), update("b"), update(scope="t"), delete("b"), delete(scope="t"),
        listing("t"), reap("t", stale=1), get(), put(),
        put("b", "t", writerId="a", checkpointToken="b", parkClaimId="a"), put("b", seq=2),
        put(scope="t", seq=3), update(status="running", seq=4), update(expect=0), get("b"),
        listing(), delete("b"), reap(max_age_ms=1, stale=1), get(), get("b"), listing("t"),
    ],
    showcase=[put(**FULL), get(), listing(), update(status="running", seq=2, **FULL), get(),
              listing(), reap(stale=1), get()],
    nones=[put(**_NONES), get(), listing(), update(**FULL), update(**_NONES), get(), listing(),
           reap(max_age_ms=90), get(), reap(max_age_ms=1), get(),
           put(status="running", **_NONES), reap(stale=1), get()],
    initial=Table(),
    audit=_build_audit_steps,
    starts={"rows": [[], _RUNNING, _FINISHED]},
    race_cases=_RACE_CASES,
    resolve=model.resolve_rev,
    branch_fields=["rev"],
    bulk=_build_bulk_program,
)  # fmt: skip
