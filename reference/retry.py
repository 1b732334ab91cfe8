"""Retrying an operation that reports failure by a typed code.

Use it only for idempotent operations, such as connecting. Never list the code of a permanent
failure: retrying a rejected password, for example, can lock the account.
"""

from collections.abc import Awaitable, Callable, Iterable
from typing import Literal, Protocol

import attrs

from pytest_sema.reference import clock


class CodedFailure(Protocol):
    @property
    def code(self) -> str: ...


@attrs.frozen
class RetrySuccess[T]:
    value: T
    ok: Literal[True] = attrs.field(default=True, init=False)


@attrs.frozen
class RetryFailure[E: CodedFailure]:
    error: E
    ok: Literal[False] = attrs.field(default=False, init=False)


type RetryResult[T, E: CodedFailure] = RetrySuccess[T] | RetryFailure[E]


def _convert_codes(codes: Iterable[str]) -> frozenset[str]:
    if isinstance(codes, str):
        raise TypeError(f"retryable_codes must be a collection of codes, such as [{codes!r}]")
    return frozenset(codes)


@attrs.frozen
class RetryPolicy:
    retryable_codes: frozenset[str] = attrs.field(converter=_convert_codes)
    max_attempts: int
    """The first attempt is always made, even if this is below 1."""
    backoff_ms: Callable[[int], float] | None = None
    """Maps the number of the failed attempt to the delay before the next."""


async def _sleep_real_time(delay_ms: float) -> None:
    await clock.sleep(clock.SystemClock(), delay_ms)


async def with_retry[T, E: CodedFailure](
    op: Callable[[int], Awaitable[RetryResult[T, E]]],
    policy: RetryPolicy,
    *,
    sleep: Callable[[float], Awaitable[object]] = _sleep_real_time,
) -> RetryResult[T, E]:
    """Call `op(1)`, `op(2)`... and return the success or the last failure. Exceptions propagate."""
    attempt = 1
    result = await op(attempt)
    while (
        result.ok is False
        and result.error.code in policy.retryable_codes
        and attempt + 1 <= policy.max_attempts
    ):
        if policy.backoff_ms is not None and (delay_ms := policy.backoff_ms(attempt)) > 0:
            await sleep(delay_ms)
        attempt += 1
        result = await op(attempt)
    return result
