"""Journal entries and workflow runs."""

import copy
from collections.abc import Callable
from typing import Any

import attrs
from hypothesis import strategies as st

from pytest_sema.strategies.dice import DICE_BYTES, Cast, Dice, casts
from pytest_sema.strategies.names import is_ordinary_id, is_ordinary_scope

type Record = dict[str, Any]

MAX_ORDINAL = 2**31 - 1
_ORDINALS = (0, 1, 2, 10, 0, 1, 100, MAX_ORDINAL)
_COUNTS = (0, 1, 7, 2**31, 2**52)


def roll_journal_entry(dice: Dice, cast: Cast) -> Record:
    result: Record = {
        "taskId": f"t{dice.below(1000)}",
        "sessionId": dice.pick(("session", "other")),
        "status": dice.pick(("completed", "failed")),
        "stats": {"tokens": dice.pick(_COUNTS)},
    }
    match dice.below(6):
        case 1:
            result["result"] = dice.pick(cast.texts)
        case 2:
            result["structuredOutput"] = dice.pick(cast.payloads)
        case 3:
            result["errorCode"] = dice.pick(cast.texts)
        case 4:
            result["extra"] = dice.pick(cast.payloads)
    return {"callKey": f"{dice.pick(_ORDINALS)}:{dice.pick(cast.ids)}", "result": result}


def roll_workflow_run(dice: Dice, cast: Cast) -> Record:
    run: Record = {
        "id": dice.pick(cast.ids),
        "scope": dice.pick(cast.scopes),
        "status": dice.pick(("completed", "running", "failed")),
        "createdAt": dice.pick(cast.times),
        "startedAt": dice.pick(cast.times),
        "phases": [],
        "agents": [],
        "stats": {"tokens": dice.below(1000), "nested": {"tokens": dice.pick(_COUNTS)}},
    }
    if dice.below(2):
        run["endedAt"] = dice.pick(cast.times)
    if dice.below(2):
        run["originatingSessionId"] = dice.pick(cast.ids[:2])
    match dice.below(8):
        case 1:
            run["name"] = dice.pick(cast.texts)
        case 2:
            run["description"] = dice.pick(cast.texts)
        case 3:
            earlier = [{"title": "plan"} for _ in range(dice.below(3))]
            run["phases"] = [*earlier, {"title": dice.pick(cast.texts)}]
        case 4:
            run["agents"] = [{"output": dice.pick(cast.payloads)} for _ in range(dice.pick((1, 2)))]
        case 5:
            run["agentFailures"] = dice.pick(_COUNTS)
        case 6:
            run["extra"] = dice.pick(cast.payloads)
    return run


def records(roll: Callable[[Dice, Cast], Record]) -> st.SearchStrategy[Record]:
    """Return a strategy for `roll`'s records, with names that every store must accept."""

    def build(entropy: bytes, cast: Cast) -> Record:
        ordinary = attrs.evolve(
            cast,
            ids=(*filter(is_ordinary_id, cast.ids), "z"),
            scopes=(*filter(is_ordinary_scope, cast.scopes), "z"),
        )
        return copy.deepcopy(roll(Dice(int.from_bytes(entropy)), ordinary))

    return st.builds(build, st.binary(min_size=DICE_BYTES, max_size=DICE_BYTES), casts())


def journal_entries() -> st.SearchStrategy[Record]:
    """Entries for `append`."""
    return records(roll_journal_entry)


def workflow_runs() -> st.SearchStrategy[Record]:
    """Runs for `put` and `update`."""
    return records(roll_workflow_run)
