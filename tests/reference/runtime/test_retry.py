import asyncio
from types import SimpleNamespace

import pytest

from pytest_sema.reference.retry import RetryFailure, RetryPolicy, RetrySuccess, with_retry


def retry(codes, policy, *, real_sleep=False):
    log = []

    async def op(attempt):
        log.append(attempt)
        code = codes[attempt - 1]
        return RetryFailure(SimpleNamespace(code=code)) if code else RetrySuccess(attempt)

    async def sleep(delay_ms):
        log.append(f"sleep {delay_ms}")

    return asyncio.run(with_retry(op, policy, **({} if real_sleep else {"sleep": sleep}))), log


def test_backoff_gets_the_failed_attempt_and_never_follows_the_last():
    result, log = retry(["a", "a", "b"], RetryPolicy(["a", "b"], 3, lambda failed: failed * 10))
    assert log == [1, "sleep 10", 2, "sleep 20", 3]
    assert (result.ok, result.error.code) == (False, "b")


def test_stops_at_the_first_success():
    assert retry(["a", None], RetryPolicy(["a"], 5)) == (RetrySuccess(2), [1, 2])


def test_an_unlisted_code_is_not_retried():
    assert retry(["auth_failed"], RetryPolicy(["a"], 5))[1] == [1]


@pytest.mark.parametrize("max_attempts", [1, 1.5, 0, -3, float("nan")])
def test_fewer_than_two_attempts_runs_once(max_attempts):
    assert retry(["a"], RetryPolicy(["a"], max_attempts))[1] == [1]


def test_exceptions_propagate():
    with pytest.raises(IndexError):
        retry([], RetryPolicy(["a"], 5))


def test_works_with_the_real_sleep():
    assert retry(["a", None], RetryPolicy(["a"], 2, lambda _: 1), real_sleep=True)[0].value == 2


def test_string_is_rejected_as_retryable_codes():
    with pytest.raises(TypeError, match=r"such as \['busy'\]"):
        RetryPolicy("busy", 2)
