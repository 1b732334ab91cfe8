"""What became of one clause."""

from typing import Literal

import attrs

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.contract import Clause

Status = Literal["held", "violated", "known deviation", "not verified"]

NOT_RUN = UnverifiedReason(
    "no check that ran exercised it", "run all the checks, or a longer profile"
)
NOT_REACHED = UnverifiedReason(NOT_RUN.reason, "fix what is violated, and run all the checks")


@attrs.frozen
class ClauseVerdict:
    clause: Clause
    status: Status
    exercised: int
    unverified_reason: UnverifiedReason | None = None
    planned_count: int = 0
    completed_count: int = 0
