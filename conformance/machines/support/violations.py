"""How a runtime machine fails, and the two clauses that every part has."""

import functools
import os
import traceback
from collections.abc import Iterable

import hypothesis

from pytest_sema import reference
from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.history import Raised, format_frames
from pytest_sema.conformance.sandbox import ContractViolation
from pytest_sema.reference.calling import call_store
from pytest_sema.reference.detached import wait_with_timeout

MARKER = "sema_runtime"
runtime_clause = functools.partial(Clause, marker=MARKER)

NO_ERROR = "runtime.call.no-error"
RETURNS = "runtime.call.returns"

COMMON_CLAUSES = (
    runtime_clause(
        NO_ERROR,
        "derived",
        "Under the runtime, a store or a component raises only errors that its interface names.",
        rationale="The runtime makes sequences of calls that no single example does, and an error "
        "in one fails real work.",
        implemented_by=call_store,
    ),
    runtime_clause(
        RETURNS,
        "derived",
        "Under the runtime, every call of a store or a component comes to an end.",
        rationale="A call that never returns keeps its run, and any claim that the run holds, "
        "from ever finishing.",
        implemented_by=wait_with_timeout,
    ),
)

_LIBRARY_DIRECTORIES = tuple(
    directory + os.sep for directory in (*reference.__path__, *hypothesis.__path__)
)


class InvariantViolation(AssertionError):
    """One that `timed_out` is not run again to shrink it. `hang` is a store's, if any."""

    def __init__(
        self,
        clause: str,
        expected: str,
        got: str,
        frames: str = "",
        *,
        timed_out: bool = False,
        hang: ContractViolation | None = None,
    ) -> None:
        self.clause, self.expected, self.got, self.frames = clause, expected, got, frames
        self.timed_out, self.hang = timed_out, hang
        super().__init__(f"{clause}\nexpected: {expected}\ngot:      {got}\n{frames}".rstrip())


class StoreRaisedError(Exception):
    """What the runtime is given in place of a store's exception."""

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised.summary)
        self.raised, self.code = raised, raised.code


def format_user_frames(frames: Iterable[traceback.FrameSummary]) -> str:
    return format_frames(
        [frame for frame in frames if not frame.filename.startswith(_LIBRARY_DIRECTORIES)]
    )


def to_violation(error: BaseException) -> InvariantViolation:
    """Whatever came out of a rule, under the clause that it breaks."""
    if isinstance(error, InvariantViolation):
        return error
    if isinstance(error, ContractViolation) and error.counterexample.is_hang:
        counterexample = error.counterexample
        op = counterexample.failing_call.op
        expected = f"from the store's {op}, {counterexample.violation.expected}"
        frames = counterexample.stack or ""
        return InvariantViolation(RETURNS, expected, "none", frames, timed_out=True, hang=error)
    if isinstance(error, StoreRaisedError):
        got, frames = f"the store raised {error.raised.summary}", error.raised.traceback
    else:
        got = f"raised {Raised.from_exception(error).summary}"
        frames = format_user_frames(traceback.extract_tb(error.__traceback__))
    return InvariantViolation(NO_ERROR, "no exception", got, frames)
