"""The `checkpoints` kind: the commands and programs of a CheckpointStore."""

from collections.abc import Sequence

from pytest_sema.conformance.contract import Command, Introduction
from pytest_sema.conformance.contracts.checkpoints import clauses, model
from pytest_sema.conformance.contracts.checkpoints.clauses import (
    FULL,
    expire,
    get,
    listing,
    make_repair_state,
    put,
    resolve,
)
from pytest_sema.conformance.contracts.common import collect_clauses, define_contract
from pytest_sema.conformance.contracts.table import Table
from pytest_sema.conformance.program import Case, Step
from pytest_sema.conformance.shapes import ID, SCOPE
from pytest_sema.conformance.values import Record
from pytest_sema.reference import InMemoryCheckpointStore
from pytest_sema.strategies import Cast, Dice
from pytest_sema.strategies.runtime_records import roll_checkpoint, roll_decision


def _roll_put(dice: Dice, cast: Cast) -> Record:
    checkpoint = roll_checkpoint(dice, cast)
    return {"token": checkpoint["token"], "checkpoint": checkpoint}


def _roll_expire(dice: Dice, cast: Cast) -> Record:
    return {"token": dice.pick(cast.ids), "scope": dice.pick(cast.scopes)}


def _roll_resolve(dice: Dice, cast: Cast) -> Record:
    return _roll_expire(dice, cast) | {"decision": roll_decision(dice, cast)}


def _build_audit_steps(steps: Sequence[Step]) -> list[Step]:
    tokens = {
        step.args["token"]: None for step in steps if "token" in step.args and not step.rounds
    }
    scopes = {step.args.get("checkpoint", step.args).get("scope"): None for step in steps}
    return [*map(get, tokens), *(listing(scope) for scope in scopes if scope)]


def _build_bulk_program(row_count: int) -> list[Step]:
    return [
        put(),
        put("b"),
        resolve("b", note="yes"),
        put("r$i", createdAt="$i+100").with_rounds(row_count),
        listing(),
        expire("r$i").with_rounds(row_count),
        put("c", createdAt=row_count + 100),
        listing(),
        get(),
        get("b"),
        get("r0"),
    ]


_DECISION: Record = {"note": "yes", "answer": {"list": [{"n": 1}]}}
_NULL_COUNTS = make_repair_state(spentMicroUsd=None, activeElapsedMs=None)


_INTRODUCTION = """\
It keeps each suspended task until one decision resolves or expires it. The declarations use this \
store without declaring it, so this project defines its interface."""

CHECKPOINTS = define_contract(
    "checkpoints",
    reference_store=InMemoryCheckpointStore,
    introduction=Introduction("The checkpoint store", _INTRODUCTION),
    clauses=collect_clauses(clauses),
    commands=[
        Command(
            "get",
            model.judge_get,
            lambda dice, cast: {"token": dice.pick(cast.ids)},
            {"token": ID},
            weight=5,
            rivals=[get()],
        ),
        Command(
            "list_by_scope",
            model.judge_list,
            lambda dice, cast: {"scope": dice.pick(cast.scopes)},
            {"scope": SCOPE},
            weight=3,
            rivals=[listing()],
        ),
        Command(
            "put",
            model.judge_put,
            _roll_put,
            {"token": ID, "checkpoint": model.CHECKPOINT},
            writes=True,
            error_code=model.ALREADY_EXISTS,
            weight=4,
            rivals=[put(createdAt=11, state=make_repair_state())],
            self_race_steps=[put(createdAt=12), put(scope="t", createdAt=13)],
            atomic=clauses.PUT_ATOMIC.id,
        ),
        Command(
            "resolve",
            model.judge_resolve,
            _roll_resolve,
            {"token": ID, "scope": SCOPE, "decision": model.DECISION},
            writes=True,
            weight=1,
            rivals=[resolve(note="yes")],
            self_race_steps=[resolve(note="never"), resolve(note="yes")],
            atomic=clauses.DECIDE_ATOMIC.id,
        ),
        Command(
            "expire",
            model.judge_expire,
            _roll_expire,
            {"token": ID, "scope": SCOPE},
            writes=True,
            weight=1,
            rivals=[expire()],
            atomic=clauses.DECIDE_ATOMIC.id,
        ),
    ],
    tour=[
        put(sessionId="b"), get("b"), resolve("b", note="no"), expire("b"),
        resolve(scope="t", note="no"), expire(scope="t"), listing("t"), put(),
        put("b", "t", sessionId="a"), get(), get("b"), listing(), resolve(note="yes"), expire(),
        get("b"), listing("t"), expire("b", "t"), resolve("b", "t", note="late"), get(), get("b"),
        listing(),
    ],
    showcase=[put(**FULL), get(), listing(), resolve(**_DECISION), get(), listing(),
              put("b", **FULL), expire("b"), get("b")],
    nones=[put(decision=None, state=_NULL_COUNTS), get(), listing(), resolve(note="yes"), get(),
           put("b", decision=None, state={"repairBundle": None}), expire("b"), get("b")],
    initial=Table(),
    audit=_build_audit_steps,
    starts={"rows": [[], [put(), get()]]},
    # Expiring the middle row must not make a listing skip the next row, in either direction.
    race_cases=[
        Case([put("0", createdAt=9), put(), put("b", createdAt=11)], [[listing()], [expire()]]),
    ],
    bulk=_build_bulk_program,
)  # fmt: skip
