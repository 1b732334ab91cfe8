"""Faulty versions of `with_retry`."""

from types import SimpleNamespace

import attrs

from pytest_sema.reference.retry import with_retry
from tests.support.faults import register_component_fault


def register_fault(clause):
    return register_component_fault(f"retry.{clause}", component="with_retry")


@register_fault("attempts.bounded")
async def counts_retries_and_not_attempts(op, policy, **options):
    extended_policy = attrs.evolve(policy, max_attempts=policy.max_attempts + 1)
    return await with_retry(op, extended_policy, **options)


@register_fault("attempts.bounded")
async def numbers_from_zero(op, policy, **options):
    return await with_retry(lambda attempt: op(attempt - 1), policy, **options)


@register_fault("attempts.only-for-listed-codes")
async def matches_a_prefix_of_a_code(op, policy, **options):
    prefixes = [code[:end] for code in policy.retryable_codes for end in range(len(code) + 1)]
    return await with_retry(op, attrs.evolve(policy, retryable_codes=prefixes), **options)


@register_fault("result.is-the-last")
async def returns_the_first_failure(op, policy, **options):
    results = []

    async def record_result(attempt):
        results.append(await op(attempt))
        return results[-1]

    last = await with_retry(record_result, policy, **options)
    return last if last.ok else results[0]


@register_fault("backoff.between-attempts")
async def backs_off_for_the_next_attempt(op, policy, **options):
    backoff = policy.backoff_ms and (lambda failed: policy.backoff_ms(failed + 1))
    return await with_retry(op, attrs.evolve(policy, backoff_ms=backoff), **options)


@register_fault("backoff.between-attempts")
async def ignores_the_given_sleep(op, policy, **options):
    return await with_retry(op, policy)


@register_fault("attempts.only-for-listed-codes")
async def retries_any_code_if_none_is_listed(op, policy, **options):
    class AllCodes:
        def __contains__(self, code):
            return True

    fields = attrs.asdict(policy) | {"retryable_codes": policy.retryable_codes or AllCodes()}
    return await with_retry(op, SimpleNamespace(**fields), **options)


@register_fault("backoff.between-attempts")
async def caps_the_backoff(op, policy, **options):
    backoff = policy.backoff_ms and (lambda failed: min(policy.backoff_ms(failed), 60_000))
    return await with_retry(op, attrs.evolve(policy, backoff_ms=backoff), **options)
