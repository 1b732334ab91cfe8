"""The options and the result of a workflow run."""

from typing import Any, Literal

import attrs

from pytest_sema.reference.abort import AbortSignal
from pytest_sema.reference.quantities import validate_optional_limit
from pytest_sema.reference.workflow.replay import ReplayStop


@attrs.frozen(kw_only=True)
class WorkflowOptions:
    scope: str = "default"
    args: Any = None
    run_id: str | None = None
    """Generated if None. It must be unused: a run is the only writer of its journal."""
    resume_from_run_id: str | None = None
    name: str | None = None
    description: str | None = None
    originating_session_id: str | None = None
    total_timeout_ms: float | None = attrs.field(default=None, validator=validate_optional_limit)
    signal: AbortSignal | None = None

    def __attrs_post_init__(self) -> None:
        if self.run_id is not None and self.run_id == self.resume_from_run_id:
            raise ValueError(f"a resume of {self.run_id!r} needs a run_id of its own")


@attrs.frozen(kw_only=True)
class WorkflowResult:
    run_id: str
    status: Literal["completed", "failed"]
    value: Any
    """The script's return value."""
    error: BaseException | None
    replayed: int
    executed: int
    replay_stop: ReplayStop | None
    diagnostics: tuple[str, ...]
