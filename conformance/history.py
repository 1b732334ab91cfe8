"""The recorded history of an execution: calls, exceptions and pauses."""

import os
import sysconfig
import traceback
from typing import NamedTuple

import attrs

from pytest_sema.conformance.program import Step
from pytest_sema.conformance.support.backend_errors import describes_backend_error, is_backend_error
from pytest_sema.conformance.support.reprs import USER_ERRORS, format_message
from pytest_sema.conformance.values import Json, Record

ENGINE_DIRECTORY = os.path.dirname(__file__) + os.sep
_STDLIB_PREFIXES = tuple(
    os.path.join(sysconfig.get_path("stdlib"), name)
    for name in ("asyncio", "concurrent", "contextlib", "importlib", "threading", "selectors")
)
_MAX_FRAMES = 5


@attrs.frozen
class Raised:
    """An exception as text, so that it keeps no frame, cursor or lock alive."""

    summary: str
    code: str | None = None
    traceback: str = ""
    is_backend_error: bool = False

    @classmethod
    def from_exception(cls, error: BaseException, expected_code: str | None = None) -> Raised:
        if isinstance(error, RemoteError):
            return error.raised
        code = _get_error_code(error)
        summary = f"{type(error).__name__}: {format_message(error)}".strip().removesuffix(":")
        if code is not None and code == expected_code:
            return cls(summary, code)
        frames = format_frames(traceback.extract_tb(error.__traceback__))
        return cls(summary, code, frames, is_backend_error(error))


def _get_error_code(error: BaseException) -> str | None:
    try:
        code = getattr(error, "code", None)
        return str.__str__(code) if isinstance(code, str) else None
    except USER_ERRORS:
        return None


class RemoteError(Exception):
    """An exception that was raised in another process."""

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised.summary)
        self.raised = raised


def format_frames(frames: list[traceback.FrameSummary]) -> str:
    """Format only the store's frames: the outermost few, and the innermost one."""
    store_frames = [
        frame
        for frame in frames
        if not frame.filename.startswith((ENGINE_DIRECTORY, "<frozen", *_STDLIB_PREFIXES))
    ]
    if len(store_frames) > _MAX_FRAMES:
        store_frames = store_frames[: _MAX_FRAMES - 1] + store_frames[-1:]
    return "\n".join(
        f'File "{frame.filename}", line {frame.lineno}, in {frame.name}\n  {frame.line}'
        for frame in store_frames
    )


class MemoryState(NamedTuple):
    """What a thread has done to the memory that it shares, when it reaches a preemption point.

    `after_io` is `after_effect`, apart from the use of locks. `locks` has a bit for each that is
    held. `is_changed` means that shared memory may differ from what it was before the call.
    """

    after_io: bool
    locks: int
    is_changed: bool


class PreemptionPoint(NamedTuple):
    """A location at which a call can be paused, and the time `elapsed` until it was reached.

    It is `after_effect` if the call may have used a lock, file, server or clock since the last one,
    and `private` if the code there accesses no shared memory. An I/O point describes its system
    call in `io_call`, and has a `file` and `line` if they are known. The order of the fields
    before it is protocol.
    """

    at: str
    nth: int
    file: str
    elapsed: float
    after_effect: bool = True
    private: bool = False
    io_call: str = ""
    line: int = 0
    memory: MemoryState | None = None


@attrs.define(eq=False)
class Call:
    """One executed step.

    It is `blind` if its outcome is unknown: it was cancelled or killed, or it is a query to a
    model. It is `faulted` if the kit injected a fault into it, or if it raised while the store was
    recovering from one. If it then raised or was refused, it is blind but keeps that outcome.
    `earliest` and `latest` are the store's clock before and after it. `start_time` and
    `end_time` come from `time.perf_counter`, and order overlapping calls.
    """

    step: Step
    args: Record
    result: Json = None
    raised: Raised | None = None
    blind: bool = False
    killed: bool = False
    faulted: bool = False
    earliest: int = 0
    latest: int = 0
    start_time: float = 0.0
    end_time: float = float("inf")
    actor: int | None = None
    overlapping: tuple[Call, ...] = ()
    points: tuple[PreemptionPoint, ...] = ()
    # If the store changed an argument: the path of a change, and the values before and after.
    argument_change: tuple[str, Json, Json] | None = None

    @property
    def op(self) -> str:
        return self.step.op

    @property
    def duration(self) -> float:
        return self.end_time - self.start_time

    @property
    def may_have_applied(self) -> bool:
        """Whether a write may have taken effect, based only on its outcome."""
        return self.blind or (self.raised is None and self.result is not False)


@attrs.frozen
class Pause:
    """An actor stopped at `point`. `then` is the action that the scheduler applied."""

    actor: int
    call: int
    point: PreemptionPoint
    then: str
    start_time: float
    end_time: float


def is_backend_failure(raised: Raised | None) -> bool:
    """`is_backend_error` for a recorded exception, from any process."""
    return raised is not None and (
        raised.is_backend_error or describes_backend_error(raised.summary, raised.code)
    )
