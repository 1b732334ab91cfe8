"""Rendering a poll report from a row, whether it comes from a handle or from the store."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from pytest_sema.reference.agents import AgentStatus, is_terminal_agent_status
from pytest_sema.reference.checkpoints import Checkpoint
from pytest_sema.reference.registry.config import DEFAULT_CLIP_CHARS
from pytest_sema.reference.untrusted import delimit_untrusted

type RetrievalStatus = Literal["success", "not_ready", "timeout"]
type Activity = Literal[
    "working",
    "awaiting approval",
    "awaiting resources",
    "approval closed",
    "approval unreadable",
    "finished",
]

MAX_ERROR_CHARS = 2_000
MAX_LABEL_CHARS = 80


@attrs.frozen
class AgentState:
    activity: Activity
    card: Any = None
    """The approval request. It is untrusted, so it never appears in a report's `content`."""


@attrs.frozen(kw_only=True)
class PollFacts:
    """An agent's state before `build_poll_details` filters it."""

    task_id: str
    status: AgentStatus
    retrieval_status: RetrievalStatus
    seq: int | None = None
    stopped_by: str | None = None
    error: str | None = None
    error_code: str | None = None
    error_retryable: bool | None = None
    error_retry_after_ms: int | None = None
    result_is_partial: bool | None = None
    completion_id: str | None = None
    agent_state: AgentState | None = None


@attrs.frozen(kw_only=True)
class PollDetails(PollFacts):
    """The fields that may be shown, with `error` clipped and delimited as untrusted."""


@attrs.frozen
class TaskReport:
    content: str
    """The text that is shown to the model."""
    details: PollDetails | None = None
    error: Literal["not_found", "resuming", "store_unreachable"] | None = None
    """Why the call itself failed. An agent's own failure is in `details`."""


def build_poll_details(facts: PollFacts) -> PollDetails:
    """Filter `facts` by status. This checks no access: call `can_access` first."""
    fields = attrs.asdict(facts, recurse=False)
    fields["error"] = _delimit_error(facts.error)
    if facts.status != "failed":
        fields.update(error=None, error_code=None, error_retryable=None, error_retry_after_ms=None)
    if not is_terminal_agent_status(facts.status):
        fields["completion_id"] = fields["result_is_partial"] = None
    fields["result_is_partial"] = fields["result_is_partial"] or None
    return PollDetails(**fields)


def agent_state_of(row: Mapping[str, Any], checkpoint: Checkpoint | None = None) -> AgentState:
    if row["status"] != "parked":
        return AgentState("working" if row["status"] == "running" else "finished")
    # Another session's card must not be shown as this agent's.
    if checkpoint is None or checkpoint["sessionId"] != row.get("sessionId"):
        return AgentState("approval unreadable")
    if checkpoint["status"] != "pending":
        return AgentState("approval closed")
    state = checkpoint["state"]
    if state.get("gate") == "resource":
        return AgentState("awaiting resources", state.get("card"))
    return AgentState("awaiting approval", state.get("card"))


def serve_row(
    row: Mapping[str, Any],
    agent_state: AgentState | None = None,
    *,
    clip_chars: int = DEFAULT_CLIP_CHARS,
    timed_out: bool = False,
    note: str | None = None,
) -> TaskReport:
    """Render a row that the caller has already read and passed through `can_access`."""
    details = build_poll_details(_build_facts(row, agent_state, timed_out))
    result = get_result_text(row)
    heading = "partial result" if details.result_is_partial else "result"
    lines = {
        "task": details.task_id,
        "status": details.status,
        "state": agent_state and agent_state.activity,
        "stopped by": details.stopped_by and format_label(details.stopped_by),
        "error": _delimit_error(row.get("error")),
        heading: result and delimit_untrusted("agent result", clip(result, clip_chars)),
        "note": note,
    }
    return TaskReport("\n".join(f"{key}: {text}" for key, text in lines.items() if text), details)


def get_result_text(row: Mapping[str, Any]) -> str:
    return row.get("resultFull") or row.get("result") or ""


def clip(text: str, limit: int) -> str:
    """Keep `limit` characters from the head and tail, where the plan and the answer usually are."""
    if len(text) <= limit:
        return text
    omitted, head = len(text) - limit, (limit + 1) // 2
    return f"{text[:head]}\n[... {omitted} characters omitted ...]\n{text[head + omitted :]}"


def format_label(text: str) -> str:
    """Truncate untrusted text and replace its line breaks and control characters."""
    printable = "".join(c if c.isprintable() else " " for c in text[:MAX_LABEL_CHARS])
    return " ".join(printable.split()) + ("..." if len(text) > MAX_LABEL_CHARS else "")


def _delimit_error(error: str | None) -> str | None:
    return delimit_untrusted("agent error", clip(error, MAX_ERROR_CHARS)) if error else None


def _build_facts(row: Mapping[str, Any], state: AgentState | None, timed_out: bool) -> PollFacts:
    unfinished: RetrievalStatus = "timeout" if timed_out else "not_ready"
    return PollFacts(
        task_id=row["handle"],
        status=row["status"],
        retrieval_status="success" if is_terminal_agent_status(row["status"]) else unfinished,
        seq=row["seq"],
        stopped_by=row.get("stoppedBy"),
        error=row.get("error"),
        error_code=row.get("errorCode"),
        error_retryable=row.get("errorRetryable"),
        error_retry_after_ms=row.get("errorRetryAfterMs"),
        result_is_partial=row.get("resultIsPartial"),
        completion_id=row.get("completionId"),
        agent_state=state,
    )
