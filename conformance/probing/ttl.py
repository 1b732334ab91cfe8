"""Determining how a store's claims can be made to expire, and their TTL."""

import contextlib
import itertools
import time

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.subject import EARLY_EXPIRY_MS, StoreUnderTest
from pytest_sema.conformance.config.time_mode import TimeMode
from pytest_sema.conformance.contract import FACTORY_DEFAULT, MAX_TTL_MS, ClaimSpec, Limits, Need
from pytest_sema.conformance.errors import BackendError, UnusableError
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import UNCHECKED
from pytest_sema.conformance.program import Case, Step, advance

# Not a whole number of days, since a store that drops the days of an age would compute zero.
_CLOCK_JUMP_MS = MAX_TTL_MS - 60_000
_MAX_REAL_WAIT_MS = 15_000
_MIN_HOLD_MS = 1000
_MIN_TTL_MS = 2000
_REDUCED_TTL_MS = 60_000
_NO_EXPIRY = Limits(MAX_TTL_MS, _MIN_HOLD_MS, MAX_TTL_MS)


def discover_time_parameters(executor: CaseExecutor) -> None:
    """Determine whether a foreign store honours `clock` and `claim_ttl_ms`.

    Any effect of `claim_ttl_ms` on the TTL counts, so a store that uses a wrong unit is checked.
    """
    subject = executor.subject
    if (meter := _make_meter(executor)) is None:
        return
    for mode in (TimeMode.VIRTUAL, TimeMode.PATCHED, TimeMode.REAL):
        subject.update_capabilities(time_mode=mode)
        if mode is TimeMode.REAL or meter.follows_clock():
            break
    if mode is TimeMode.VIRTUAL:
        subject.add_honoured_parameter("clock")
    if subject.capabilities.claim_limits is None and (
        meter.honours_ttl_in_real_time()
        if mode is TimeMode.REAL
        else meter.measure_limits().ttl_ms
        > 2 * meter.measure_limits(claim_ttl_ms=_REDUCED_TTL_MS).ttl_ms
    ):
        subject.add_honoured_parameter("claim_ttl_ms")


def probe_ttl(executor: CaseExecutor) -> None:
    if meter := _make_meter(executor):
        _probe_time_mode(executor.subject, meter)
        if reason := _explain_unmeasurable_default(executor.subject, meter):
            executor.subject.add_unmet_need(Need.DEFAULT_TTL, reason)


def _explain_unmeasurable_default(
    subject: StoreUnderTest, meter: _TtlMeter
) -> UnverifiedReason | None:
    config, command = subject.config, subject.config.external_command
    if subject.capabilities.time_mode is not TimeMode.VIRTUAL:
        reason = "only a virtual clock can measure its default lifetime"
        return UnverifiedReason(reason, config.describe_parameter_fix("clock"))
    if command and command.export is None:
        return UnverifiedReason("the protocol always sends `claimTtlMs`")
    if "claim_ttl_ms" in subject.parameters and (
        config.parameters.get("claim_ttl_ms") or not meter.has_default_ttl()
    ):
        name = config.translate_name("claim_ttl_ms")
        return UnverifiedReason(f"its factory has no default for `{name}`")
    return None


def _probe_time_mode(subject: StoreUnderTest, meter: _TtlMeter) -> None:
    limits = subject.capabilities.claim_limits
    takes_ttl = "claim_ttl_ms" in subject.parameters and limits is None
    if limits is not None and limits.holds_ms <= 0:
        subject.update_capabilities(time_mode=TimeMode.REAL)
        reason = "its claims last no longer than the second by which they may end early"
        fix = f"make `claim_ttl_ms` at least {_MIN_TTL_MS}"
        subject.add_unmet_need(Need.TTL, UnverifiedReason(reason, fix, Need.TTL))
    elif "clock" in subject.parameters:
        if not takes_ttl:
            subject.update_capabilities(claim_limits=limits or meter.measure_limits())
    elif takes_ttl:
        subject.update_capabilities(time_mode=TimeMode.REAL)
    else:
        subject.update_capabilities(time_mode=TimeMode.PATCHED)  # `meter` runs in this mode
        if meter.follows_clock():
            subject.update_capabilities(claim_limits=limits or meter.measure_limits())
            return
        subject.update_capabilities(time_mode=TimeMode.REAL, claim_limits=limits or _NO_EXPIRY)
        if limits is None or limits.free_ms > _MAX_REAL_WAIT_MS:
            reason = "its claims do not expire when the process clock is moved"
            fix = subject.config.describe_parameter_fix("clock", "claim_ttl_ms")
            subject.add_unmet_need(Need.TTL, UnverifiedReason(reason, fix, Need.TTL))


def _make_meter(executor: CaseExecutor) -> _TtlMeter | None:
    claims, methods = executor.contract.claims, executor.subject.capabilities.methods
    return _TtlMeter(executor, claims) if claims and claims.method in methods else None


class _TtlMeter:
    def __init__(self, executor: CaseExecutor, claims: ClaimSpec) -> None:
        self._executor, self._claims = executor, claims
        self._key_numbers = itertools.count()

    def _try_takeover(self, execution: Execution, key: str, *setup: Step) -> bool:
        execution.run_steps([*setup, self._claims.make_step(key, "x")])
        return bool(self._claims.is_granted(execution.calls[-1].result))

    def _is_free_after(self, execution: Execution, ms: int) -> bool:
        key = f"k{next(self._key_numbers)}"
        return self._try_takeover(execution, key, self._claims.make_step(key, "h"), advance(ms))

    def honours_ttl_in_real_time(self) -> bool:
        """Whether a claim with the minimum TTL expires while one with the default TTL is live."""
        executor = self._executor
        wait_ms = _MIN_TTL_MS + executor.subject.capabilities.slack_ms + 100
        if wait_ms > _MAX_REAL_WAIT_MS:
            return False
        with contextlib.ExitStack() as cleanup:
            executions = []
            for case in (Case(settings={"claim_ttl_ms": _MIN_TTL_MS}), Case()):
                instance = cleanup.enter_context(contextlib.closing(executor.open_instance(case)))
                executions.append(executor.make_execution(instance, case, UNCHECKED))
                executions[-1].run_steps([self._claims.make_step("a", "h")])
            time.sleep(wait_ms / 1000)
            return [self._try_takeover(execution, "a") for execution in executions] == [True, False]

    def follows_clock(self) -> bool:
        """Whether claims expire at a clock jump, and later claims behave as earlier ones did.

        Later claims differ if the store compares the moved clock with another, such as an mtime.
        """
        with self._executor.start_execution(Case(), UNCHECKED) as execution:
            was_free = self._is_free_after(execution, 0)
            return (
                self._is_free_after(execution, _CLOCK_JUMP_MS)
                and self._is_free_after(execution, 0) == was_free
            )

    def has_default_ttl(self) -> bool:
        """Whether the store works without `claim_ttl_ms`.

        JavaScript computes NaN from a missing option, so that claims never hold or never expire.
        """
        case = Case(settings={"claim_ttl_ms": FACTORY_DEFAULT})
        with self._executor.start_execution(case, UNCHECKED) as execution:
            try:
                is_held = not self._is_free_after(execution, 1)
            except BackendError:
                raise
            except UnusableError:  # the factory raised
                return False
            if any(call.raised for call in execution.calls):
                return False
            is_python = self._executor.subject.config.external_command is None
            return is_python or (is_held and self._is_free_after(execution, _CLOCK_JUMP_MS))

    def measure_limits(self, **settings: int) -> Limits:
        """Bisect for the TTL. Each sample may be off by the contract's tolerance."""
        with self._executor.start_execution(Case(settings=settings), UNCHECKED) as execution:
            low, high = 0, 1000
            while high < MAX_TTL_MS and not self._is_free_after(execution, high):
                low, high = high, min(2 * high, MAX_TTL_MS)
            if high == MAX_TTL_MS:
                return _NO_EXPIRY
            while high - low > 100:
                middle = (low + high) // 2
                if self._is_free_after(execution, middle):
                    high = middle
                else:
                    low = middle
        margin = EARLY_EXPIRY_MS + self._executor.subject.capabilities.slack_ms
        return Limits(high, max(low - margin, _MIN_HOLD_MS), max(high, _MIN_TTL_MS) + margin)
