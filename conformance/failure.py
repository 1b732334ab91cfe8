"""A failure as one value, which the terminal, the replay file and every report render."""

from typing import Any

import attrs


@attrs.frozen
class TimelineEvent:
    """One cell of the race table. `at` is seconds from the start of the race."""

    actor: int
    what: str  # "call", "pause", "cancel", "kill", "tear", "fault", "resume" or "result"
    text: str
    at: float


@attrs.frozen
class Failure:
    """`program` and `aftermath` are the statements before and after any overlapping calls.

    `case` is the serialized `Case` to replay. All other fields are text, with secrets redacted.
    Fuzzing distinguishes failures of one clause by their `cause`.
    """

    kind: str
    clause: str
    standing: str
    statement: str
    case: dict[str, Any]
    program: list[str]
    expected: str
    got: str
    race: list[TimelineEvent] = attrs.Factory(list)
    aftermath: list[str] = attrs.Factory(list)
    why: str = ""
    traceback: str = ""
    remark: str = ""
    cause: str = ""
