"""The records of the stores that the runtime uses: checkpoints and background agents."""

from hypothesis import strategies as st

from pytest_sema.strategies.dice import Cast, Dice
from pytest_sema.strategies.records import Record, records

_COUNTS = (1, 0, 2, 2**31, 2**53)


def _roll_bundle(dice: Dice, cast: Cast) -> Record:
    bundle: Record = {
        "failureTrace": dice.pick(cast.texts),
        "diagnostics": list(cast.texts[: dice.below(3)]),
        "rejectedHypotheses": list(cast.texts[1 : dice.below(3)]),
        "attemptCount": dice.pick(_COUNTS),
        "oracleTier": dice.pick(("none", "trusted_hidden", "l3_judge_advisory")),
    }
    if account := dice.pick((None, "spentMicroUsd", "activeElapsedMs")):
        bundle[account] = dice.pick(_COUNTS)
    return bundle


def roll_checkpoint(dice: Dice, cast: Cast) -> Record:
    checkpoint: Record = {
        "token": dice.pick(cast.ids),
        "scope": dice.pick(cast.scopes),
        "sessionId": dice.pick(cast.ids),
        "status": "pending",
        "createdAt": dice.pick(cast.times),
        "state": {},
    }
    match dice.below(5):
        case 1 | 2:
            checkpoint["state"]["repairBundle"] = _roll_bundle(dice, cast)
        case 3:
            checkpoint["state"]["extra"] = dice.pick(cast.payloads)
        case 4:
            checkpoint["extra"] = dice.pick(cast.payloads)
    return checkpoint


def roll_decision(dice: Dice, cast: Cast) -> Record:
    text, payload = dice.pick(cast.texts), dice.pick(cast.payloads)
    any_keys = payload if isinstance(payload, dict) and "note" not in payload else {}
    return dice.pick(({"note": text}, {}, {"answer": payload}, any_keys))


def roll_agent_record(dice: Dice, cast: Cast) -> Record:
    record: Record = {
        "handle": dice.pick(cast.ids),
        "scope": dice.pick(cast.scopes),
        "status": dice.pick(("running", "completed", "parked", "running", "failed", "killed")),
        "createdAt": dice.pick(cast.times),
        "updatedAt": dice.pick(cast.times),
        "seq": dice.pick(_COUNTS),
        "writerId": dice.pick(cast.ids[:2]),
        "writerEpoch": dice.pick(_COUNTS),
    }
    if dice.below(2):
        record["endedAt"] = dice.pick(cast.times)
    if link := dice.pick((None, None, "sessionId", "checkpointToken", "parkClaimId")):
        record[link] = dice.pick(cast.ids[:2])
    match dice.below(7):
        case 1:
            record["result"] = dice.pick(cast.texts)
        case 2:
            record["error"] = dice.pick(cast.texts)
        case 3:
            record["stoppedBy"] = dice.pick(("user", "system"))
        case 4:
            record["extra"] = dice.pick(cast.payloads)
        case 5:
            record["name"] = dice.pick(cast.texts)
    return record


def checkpoints() -> st.SearchStrategy[Record]:
    """Pending checkpoints for `put`."""
    return records(roll_checkpoint)


def agent_records() -> st.SearchStrategy[Record]:
    """Background-agent records for `put` and `update`."""
    return records(roll_agent_record)
