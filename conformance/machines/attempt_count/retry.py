"""One call of `with_retry` on a scripted operation, and its expected attempts and waits.

`outcomes` has one letter for each attempt, and the last letter repeats: "o" succeeds, "!" raises,
and any other fails with its code in `_ERROR_CODES`. The policy lists the codes of `retryable`.
"""

import itertools
from typing import Any

import attrs

from pytest_sema.conformance.machines.attempt_count import clauses
from pytest_sema.conformance.machines.support.combinations import MULTI_BYTE
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.values import clone
from pytest_sema.reference.retry import RetryFailure, RetryPolicy, RetrySuccess

_ERROR_CODES = {"r": "connect_dropped", "s": "timed_out", "p": "connect", "e": "", "m": MULTI_BYTE}
_HARD_ATTEMPT_LIMIT = 1000  # Later attempts raise, which stops an unbounded loop.


@attrs.define(eq=False)
class _OperationError(Exception):
    code: str


class RetryCall:
    """The constructor runs the call to its end, and the `check_*` methods compare the record."""

    def __init__(
        self,
        part: RuntimePart,
        outcomes: str,
        max_attempts: int,
        backoff_ms: int | None,
        own_sleep: bool,
        retryable: str,
    ) -> None:
        self._part, self._outcomes, self._own_sleep = part, outcomes, own_sleep
        self._backoff_ms, self._max_attempts = backoff_ms or 0, max(1, max_attempts)
        self._expected_count = next(
            number
            for number in itertools.count(1)
            if number >= self._max_attempts or self._get_outcome(number) not in retryable
        )
        self._attempt_numbers: list[int] = []
        self._last_payload: object = None
        self._slept_ms: list[float] = [0]  # before the first attempt, then after each
        self._timestamps = [part.clock.now()]  # of the start, each attempt, and the end
        backoff = None if backoff_ms is None else lambda attempt: backoff_ms * attempt
        policy = RetryPolicy([_ERROR_CODES[letter] for letter in retryable], max_attempts, backoff)
        task = part.start(self._call_port(policy))
        if not task.done():  # The backoff may exceed the timeout of `wait_until`.
            part.advance(self._backoff_ms * sum(range(self._expected_count + 1)))
        if len(self._attempt_numbers) > self._expected_count:
            self.check_attempts()
        part.wait_until(task.done, "the call to end")
        self._result_type, self._payload = task.result()

    def check_attempts(self) -> None:
        count, actual = self._expected_count, self._attempt_numbers
        clause = clauses.RETRY_LISTED_CODES if count < self._max_attempts else clauses.RETRY_BOUNDED
        holds = actual == [*range(1, count + 1)]
        self._part.expect(clause.id, holds, f"attempts 1 to {count}", actual)

    def check_result(self) -> None:
        count = self._expected_count
        result_type = {"o": "success", "!": "exception"}.get(self._get_outcome(count), "failure")
        is_last = self._payload is self._last_payload
        self._part.expect(
            clauses.RETRY_LAST_RESULT.id,
            is_last and self._result_type == result_type,
            f"the {result_type} of attempt {count}",
            f"{'that' if is_last else 'another'} {self._result_type}",
        )

    def check_waits(self) -> None:
        waits = [0, *(self._backoff_ms * number for number in range(1, self._expected_count)), 0]
        zeros = [0] * len(waits)
        expected = {
            "sleep_ms": waits if self._own_sleep else zeros,
            "clock_ms": zeros if self._own_sleep else waits,
        }
        elapsed_ms = [end - start for start, end in itertools.pairwise(self._timestamps)]
        actual = {"sleep_ms": self._slept_ms, "clock_ms": elapsed_ms}
        if any(waits) or actual != expected:
            description = f"around the attempts, {expected}"
            self._part.expect(clauses.RETRY_BACKOFF.id, actual == expected, description, actual)

    def _get_outcome(self, attempt: int) -> str:
        return "!" if attempt > _HARD_ATTEMPT_LIMIT else self._outcomes[:attempt][-1]

    async def _call_port(self, policy: RetryPolicy) -> tuple[str, object]:
        with_retry = self._part.context.components["with_retry"]
        options = {"sleep": self._record_sleep} if self._own_sleep else {}
        try:
            result = await with_retry(self._run_attempt, policy, **options)
        except _OperationError as error:
            return "exception", error
        finally:
            self._timestamps.append(self._part.clock.now())
        return ("success", result.value) if result.ok else ("failure", result.error)

    async def _run_attempt(self, attempt: int) -> Any:
        self._attempt_numbers.append(attempt)
        self._slept_ms.append(0)
        self._timestamps.append(self._part.clock.now())
        outcome = self._get_outcome(len(self._attempt_numbers))
        # Exceptions and successes carry a listed code too, and still must not be retried.
        code = clone(_ERROR_CODES.get(outcome, _ERROR_CODES["r"]))
        self._last_payload = error = _OperationError(code)
        if outcome == "!":
            raise error
        return RetrySuccess(error) if outcome == "o" else RetryFailure(error)

    async def _record_sleep(self, delay_ms: float) -> None:
        self._slept_ms[-1] += delay_ms
