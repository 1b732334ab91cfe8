"""Agent rows as values: every transition is a pure function from a row to the next.

A row is never mutated, so a row held across an `await` is a snapshot.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeGuard

import attrs

from pytest_sema.reference.agents import is_terminal_agent_status
from pytest_sema.reference.quantities import validate_optional_limit

type Row = dict[str, Any]
"""An `AgentRecord`, plus any extra fields that its writers added."""
type Patch = Mapping[str, Any]
"""Fields to set. `None` clears one."""
type Ownership = tuple[str, int]
type TerminalStatus = Literal["completed", "failed", "killed"]

REAP_STOP_ERROR = "The agent was stopped because the work that started it has ended."
"""The abort reason of a teardown. Never stored as `error`, which is for the agent's own failures.
"""

CLEAR_PARK_FIELDS: Patch = frozendict.fromkeys(("checkpointToken", "parkClaimId"))
CLEAR_TERMINAL_FIELDS: Patch = frozendict.fromkeys(
    (
        "endedAt",
        "completionId",
        "stoppedBy",
        "result",
        "resultFull",
        "resultIsPartial",
        "error",
        "errorCode",
        "errorKind",
        "errorRetryable",
        "errorRetryAfterMs",
    )
)


def _validate_terminal(_outcome: object, _field: object, status: Any) -> None:
    if not is_terminal_agent_status(status):
        raise ValueError(f"status must be 'completed', 'failed' or 'killed', not {status!r}")


def optional_str_field() -> Any:
    return attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.instance_of(str))
    )


@attrs.frozen
class Outcome:
    """How a run ended."""

    status: TerminalStatus = attrs.field(validator=_validate_terminal)
    result: str | None = optional_str_field()
    result_full: str | None = optional_str_field()
    error: str | None = optional_str_field()
    error_code: str | None = optional_str_field()
    error_kind: str | None = optional_str_field()
    retryable: bool | None = None
    retry_after_ms: int | None = attrs.field(default=None, validator=validate_optional_limit)
    stopped_by: str | None = optional_str_field()
    seq: int | None = attrs.field(default=None, validator=validate_optional_limit)
    """The retain ledger's cycle number. It can increase the row's `seq`, never decrease it."""


def apply_patch(row: Row, patch: Patch) -> Row:
    return {
        field: value
        for field, value in {**row, **patch}.items()
        if value is not None or field not in patch
    }


def get_ownership(row: Row) -> Ownership:
    return row["writerId"], row["writerEpoch"]


def is_terminal(row: Row) -> bool:
    return is_terminal_agent_status(row["status"])


def is_parked_on(row: Row | None, token: str | None) -> TypeGuard[Row]:
    return row is not None and row["status"] == "parked" and row.get("checkpointToken") == token


def make_takeover_patch(row: Row, writer_id: str) -> Patch:
    """Transfer ownership. The new epoch fences off the lanes of all earlier owners."""
    return {"writerId": writer_id, "writerEpoch": row["writerEpoch"] + 1}


def make_next_cycle_patch(row: Row, now: int) -> Patch:
    return {
        **CLEAR_TERMINAL_FIELDS,
        **CLEAR_PARK_FIELDS,
        "status": "running",
        "seq": row["seq"] + 1,
        "updatedAt": now,
    }


def make_seq_patch(row: Row, seq: int | None) -> Patch:
    return {"seq": seq} if seq is not None and seq > row["seq"] else {}


def make_terminal_patch(row: Row, outcome: Outcome, now: int, completion_id: str) -> Patch:
    has_result = bool(outcome.result or outcome.result_full)
    return {
        **CLEAR_PARK_FIELDS,
        **make_seq_patch(row, outcome.seq),
        "status": outcome.status,
        "endedAt": now,
        "updatedAt": now,
        "completionId": completion_id,
        "stoppedBy": outcome.stopped_by,
        "result": outcome.result,
        "resultFull": outcome.result_full,
        "resultIsPartial": True if has_result and outcome.status != "completed" else None,
        "error": None if outcome.error == REAP_STOP_ERROR else outcome.error,
        "errorCode": outcome.error_code,
        "errorKind": outcome.error_kind,
        "errorRetryable": outcome.retryable,
        "errorRetryAfterMs": outcome.retry_after_ms,
    }
