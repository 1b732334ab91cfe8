"""The clauses of a CheckpointStore, and the step builders that their examples use."""

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.contracts.common import RACE
from pytest_sema.conformance.program import Step, step
from pytest_sema.conformance.values import Json, Record
from pytest_sema.reference.checkpoints import InMemoryCheckpointStore, is_pending_in
from pytest_sema.strategies.dice import YEAR_3000


def put(token: str = "a", scope: str = "s", **fields: Json) -> Step:
    checkpoint = {
        "token": token,
        "scope": scope,
        "sessionId": "x",
        "status": "pending",
        "createdAt": 10,
        "state": {},
    }
    return step("put", token=token, checkpoint=checkpoint | fields)


def get(token: str = "a") -> Step:
    return step("get", token=token)


def resolve(token: str = "a", scope: str = "s", **decision: Json) -> Step:
    return step("resolve", token=token, scope=scope, decision=decision)


def expire(token: str = "a", scope: str = "s") -> Step:
    return step("expire", token=token, scope=scope)


def listing(scope: str = "s") -> Step:
    return step("list_by_scope", scope=scope)


def make_repair_state(**fields: Json) -> Record:
    bundle = {
        "failureTrace": "trace",
        "diagnostics": [],
        "rejectedHypotheses": [],
        "attemptCount": 1,
        "oracleTier": "none",
    }
    return {"repairBundle": bundle | fields}


_BUNDLED = make_repair_state(
    diagnostics=["d", "c", "c", "b", "a"],
    rejectedHypotheses=["d", "c", "c", "b", "a"],
    oracleTier="trusted_hidden",
    spentMicroUsd=3,
    activeElapsedMs=4,
)
_STATE = make_repair_state(
    diagnostics=["note"], rejectedHypotheses=["idea"], spentMicroUsd=3, more=[1]
)
FULL: Record = {"sessionId": "a", "state": _STATE | {"cursor": {"list": [1]}}, "extra": ["more"]}
_LARGE_COUNTS = make_repair_state(
    attemptCount=2**31, spentMicroUsd=2**53, activeElapsedMs=2**53 - 1
)

STORED = Clause(
    "checkpoints.put.stored",
    "derived",
    "A checkpoint is read back as it was put, its repair bundle too.",
    [put(), get(), put("b", state=_BUNDLED), get("b"), get()],
    rationale="The checkpoint is the only copy of a suspended task's state, including its attempt "
    "count and cost.",
    implemented_by=InMemoryCheckpointStore.put,
)
CREATE_ONCE = Clause(
    "checkpoints.put.create-once",
    "stated",
    "Putting a taken token, decided or not, raises an error whose code is "
    "checkpoint.already_exists, and changes nothing.",
    [put(), put(createdAt=11), put(), get(), resolve(note="yes"), put(), get(), put("b"),
     expire("b"), put("b"), get("b"), listing()],
    rationale="A second put would make a decided checkpoint pending again, so that one approval "
    "could be acted on twice.",
    implemented_by=InMemoryCheckpointStore.put,
)  # fmt: skip
TOKENS_GLOBAL = Clause(
    "checkpoints.put.tokens-global",
    "derived",
    "A token that is taken in one scope is taken in all.",
    [put(), put(scope="t"), get(), listing("t")],
    rationale="A checkpoint is read by its token alone, so a token must identify only one.",
    implemented_by=InMemoryCheckpointStore.put,
)
PUT_ATOMIC = Clause(
    "checkpoints.put.atomic",
    "derived",
    "Of overlapping puts of one token, exactly one wins.",
    rationale="If two puts both succeed, one task later resumes from the other's state.",
    implemented_by=InMemoryCheckpointStore.put,
    **RACE,
)
UNKNOWN_NONE = Clause(
    "checkpoints.get.unknown-none",
    "derived",
    "An unknown token reads as None.",
    [get(), put("b"), get()],
    rationale="Reconciliation reads tokens whose checkpoints may not exist, and must distinguish "
    "that from an outage.",
    implemented_by=InMemoryCheckpointStore.get,
)
ANY_STATUS = Clause(
    "checkpoints.get.any-status",
    "derived",
    "A checkpoint can still be read once it is resolved or expired.",
    [put(), resolve(note="yes"), get(), put("b"), expire("b"), get("b")],
    rationale="Reconciliation distinguishes an approved agent from an expired one by reading the "
    "checkpoint after its decision.",
    implemented_by=InMemoryCheckpointStore.get,
)
RESOLVES = Clause(
    "checkpoints.resolve.stored",
    "derived",
    "Resolving a pending checkpoint returns True, makes it resolved and stores the decision, even "
    "an empty one.",
    [put(), put("b"), resolve(note="yes"), get(), get("b"), resolve("b"), get("b")],
    rationale="The resumed task acts on the stored decision, and an empty decision is valid.",
    implemented_by=InMemoryCheckpointStore.resolve,
)
EXPIRES = Clause(
    "checkpoints.expire.stored",
    "derived",
    "Expiring a pending checkpoint returns True and makes it expired, with no decision.",
    [put(), put("b"), expire(), get(), get("b")],
    rationale="A stop expires the checkpoint to prevent a later approval, so expiry must not read "
    "as an approval.",
    implemented_by=InMemoryCheckpointStore.expire,
)
KEEPS_FIELDS = Clause(
    "checkpoints.decide.keeps-fields",
    "derived",
    "Resolving or expiring a checkpoint changes nothing but its status and decision.",
    [put(**FULL), resolve(note="yes"), get(), put("b", **FULL), expire("b"), get("b"), put("c"),
     resolve("c", status="pending", createdAt=99, state={"n": 1}), get("c")],
    depends_on_payload=True,
    rationale="The task is restored from the checkpoint's state after the decision has been "
    "written.",
    implemented_by=InMemoryCheckpointStore.resolve,
)  # fmt: skip
DECIDED_ONCE = Clause(
    "checkpoints.decide.once",
    "derived",
    "Resolving or expiring a decided checkpoint returns False and changes nothing.",
    [put(), resolve(note="yes"), resolve(note="yes"), resolve(note="no"), get(), expire(), get(),
     put("b"), expire("b"), expire("b"), resolve("b", note="late"), get("b"), put("c"),
     resolve("c"), resolve("c", note="late"), expire("c"), get("c")],
    rationale="True is the permission to resume or to stop the task, and only one caller may have "
    "it.",
    implemented_by=is_pending_in,
)  # fmt: skip
WRONG_SCOPE = Clause(
    "checkpoints.decide.wrong-scope",
    "derived",
    "Resolving or expiring in the wrong scope returns False and changes nothing.",
    [put(), resolve(scope="t", note="no"), get(), expire(scope="t"), get(), listing(),
     resolve(note="yes")],
    rationale="A leaked token must not let one tenant approve or cancel another's action.",
    implemented_by=is_pending_in,
)  # fmt: skip
UNKNOWN_TOKEN = Clause(
    "checkpoints.decide.unknown-token",
    "derived",
    "Resolving or expiring an unknown token returns False and leaves no trace.",
    [resolve(note="early"), get(), expire(), get(), put(), get(), listing(), expire()],
    rationale="A decision that is stored before its checkpoint would approve an action that no one "
    "has reviewed.",
    implemented_by=InMemoryCheckpointStore.resolve,
)
DECIDE_ATOMIC = Clause(
    "checkpoints.decide.atomic",
    "derived",
    "Of overlapping calls that resolve or expire a checkpoint, exactly one wins and is stored.",
    rationale="If a stop and an approval both succeed, the user is told that an agent has stopped "
    "while it keeps running.",
    implemented_by=InMemoryCheckpointStore.resolve,
    **RACE,
)
COMPLETE = Clause(
    "checkpoints.list.complete",
    "derived",
    "A listing holds each pending checkpoint of the scope once, in any order.",
    [listing(), put(), listing(), put("b"), put("c", createdAt=5), listing(), expire("b"),
     listing()],
    rationale="The listing is the approval queue, and a task that is missing from it waits "
    "indefinitely.",
    implemented_by=InMemoryCheckpointStore.list_by_scope,
)  # fmt: skip
PENDING_ONLY = Clause(
    "checkpoints.list.pending-only",
    "stated",
    "A listing holds no resolved or expired checkpoint.",
    [put(), put("b"), listing(), resolve(note="yes"), listing(), expire("b"), listing(), put("c"),
     resolve("c"), listing()],
    rationale="Users would otherwise be asked again for a decision that has already been made.",
    implemented_by=is_pending_in,
)  # fmt: skip
LIST_SCOPE = Clause(
    "checkpoints.list.scope-isolated",
    "derived",
    "A listing holds no checkpoint of another scope.",
    [put(), listing("t"), put("b", "t"), listing("t"), listing()],
    rationale="A listing would otherwise expose another tenant's tokens and pending actions.",
    implemented_by=InMemoryCheckpointStore.list_by_scope,
)
ZERO = Clause(
    "checkpoints.numbers.zero-is-a-value",
    "derived",
    "0 is a value, not absence: as a time or as a count in a repair bundle.",
    [put(createdAt=0), get(), listing(),
     put("b", state=make_repair_state(attemptCount=0, spentMicroUsd=0, activeElapsedMs=0)),
     get("b")],
    rationale="A truthiness test treats 0 as missing, which drops a count from the repair bundle "
    "that a resume restores.",
    implemented_by=InMemoryCheckpointStore.put,
)  # fmt: skip
EXACT = Clause(
    "checkpoints.numbers.exact",
    "derived",
    "Times up to the year 3000 and counts up to 2^53 are kept exactly.",
    [put(createdAt=1_700_000_000_001), get(), put("b", createdAt=YEAR_3000), get("b"),
     put("c", state=_LARGE_COUNTS), get("c"), listing()],
    rationale="A resumed repair compares the stored cost and elapsed time with its ceilings, so "
    "overflow or rounding changes when it stops.",
    implemented_by=InMemoryCheckpointStore.put,
)  # fmt: skip
