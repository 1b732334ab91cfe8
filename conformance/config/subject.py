"""The store under test: its configuration, its capabilities and the state of its run."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from pytest_sema.conformance.config.capabilities import Capabilities, UnverifiedReason
from pytest_sema.conformance.config.run_state import RunState
from pytest_sema.conformance.config.settings import Settings
from pytest_sema.conformance.config.store_config import DEFAULT_ARGUMENTS, StoreConfig
from pytest_sema.conformance.config.time_mode import TimeMode
from pytest_sema.conformance.contract import (
    FACTORY_DEFAULT,
    MAX_TTL_MS,
    MIN_DEFAULT_TTL_MS,
    Contract,
    Limits,
    Need,
)
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.program import Case, Step, has_wait

EARLY_EXPIRY_MS = 1000
# Cases at once by default. Two handles each, with pools of ten, fit a stock PostgreSQL.
_SERVER_CONCURRENCY = 4
_LOCAL_CONCURRENCY = 16
# On a fast store, the kit works on one case while a server or a child works on another.
_FAST_CONCURRENCY = 2
# Fewer cases do not repay the start of a second set of child processes.
_MIN_REMOTE_CASE_COUNT = 12


class StoreUnderTest:
    """Only the probe replaces `capabilities`."""

    def __init__(self, config: StoreConfig) -> None:
        self.config = config
        self.capabilities = Capabilities(config.contract)
        self.state = RunState()

    @property
    def contract(self) -> Contract:
        assert self.capabilities.contract is not None
        return self.capabilities.contract

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def parameters(self) -> frozenset[str]:
        """Those of its signature, and those that it was seen to honour."""
        return self.capabilities.honoured_parameters.union(self.config.parameters)

    @property
    def takes_storage(self) -> bool:
        return not self.parameters.isdisjoint(("path", "namespace"))

    @property
    def is_on_server(self) -> bool:
        return self.capabilities.shared is True and "path" not in self.parameters

    @property
    def uses_real_time(self) -> bool:
        return self.capabilities.time_mode is TimeMode.REAL

    @property
    def claims_can_expire(self) -> bool:
        """Whether the store has claims, and the kit can make them expire."""
        claims = self.contract.claims
        return claims is not None and not self.get_unverified_reason([claims.method, Need.TTL])

    @property
    def probe_failure(self) -> Failure | None:
        """A violation that stopped the probe, and forbids sweeps, `destroy()` and clock jumps."""
        return None if self.capabilities.is_identified else next(iter(self.state.failures), None)

    def update_capabilities(self, **changes: Any) -> None:
        self.capabilities = attrs.evolve(self.capabilities, **changes)

    def add_honoured_parameter(self, name: str) -> None:
        self.update_capabilities(honoured_parameters=self.capabilities.honoured_parameters | {name})

    def add_unmet_need(self, need: str, reason: UnverifiedReason) -> None:
        self.update_capabilities(unverified=self.capabilities.unverified | {need: reason})

    def get_unverified_reason(self, needs: Iterable[str]) -> UnverifiedReason | None:
        """Why the first of `needs` that the store does not meet is unmet."""
        return next(filter(None, map(self.capabilities.unverified.get, needs)), None)

    def get_limits(self, settings: Mapping[str, int] | None = None) -> Limits:
        """The store's numbers, when its factory is given `settings`."""
        capabilities, arguments = self.capabilities, {**DEFAULT_ARGUMENTS, **(settings or {})}
        size_cap = arguments["max_result_bytes"] if "max_result_bytes" in self.parameters else None
        ttl_ms = arguments["claim_ttl_ms"]
        return attrs.evolve(
            make_stated_limits(MIN_DEFAULT_TTL_MS, slack_ms=MAX_TTL_MS)
            if ttl_ms == FACTORY_DEFAULT
            else capabilities.claim_limits or make_stated_limits(ttl_ms, capabilities.slack_ms),
            max_result_bytes=capabilities.size_cap or size_cap,
            frozen=capabilities.time_mode is TimeMode.VIRTUAL,
            real_time=self.uses_real_time,
        )

    @property
    def _shares_state(self) -> bool:
        """Whether all its instances share a process clock, a child process or their rows."""
        return (
            self.capabilities.time_mode is TimeMode.PATCHED
            or self.config.external_command is not None
            or self.capabilities.persistent
        )

    @property
    def background_limit(self) -> int:
        """How many threads may run cases beside a check. A slow store's check needs them all."""
        if self._shares_state or self.capabilities.is_slow or self.capabilities.confined:
            return 0
        return (self.settings.concurrency or _SERVER_CONCURRENCY) - 1

    def get_concurrency(self, cases: Sequence[Case]) -> int:
        """How many of `cases` may run at once. That saves time only if the store's calls wait."""
        capabilities, limit = self.capabilities, self.settings.concurrency
        if self._shares_state or not (capabilities.is_slow or self._can_use_second_core(cases)):
            return 1
        if not (capabilities.private or self.uses_real_time) and any(
            has_wait(case.list_steps()) for case in cases
        ):
            return 1  # a store may purge the expired claims of every namespace, by its own clock
        if not capabilities.is_slow:
            return min(limit or _FAST_CONCURRENCY, _FAST_CONCURRENCY)
        is_local = capabilities.private and not any(case.remote for case in cases)
        return limit or (_LOCAL_CONCURRENCY if is_local else _SERVER_CONCURRENCY)

    def _can_use_second_core(self, cases: Sequence[Case]) -> bool:
        """Whether a server or child processes do much of the work of `cases`."""
        worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT") or 1)
        if (os.process_cpu_count() or 1) < _FAST_CONCURRENCY * worker_count:
            return False
        if self.capabilities.confined or not self.capabilities.isolated:
            return False
        if any(case.remote for case in cases):
            return len(cases) >= _MIN_REMOTE_CASE_COUNT
        return self.is_on_server and not any(case.actors for case in cases)

    def filter_offered(self, steps: Iterable[Step]) -> list[Step]:
        """`steps`, less those that need a method which the store does not have."""
        missing = self.contract.commands.keys() - self.capabilities.methods
        return [step for step in steps if step.op not in missing]

    def list_reads(self, write: Step) -> list[Step]:
        """The calls that show what `write` left behind, and change nothing."""
        audit = self.filter_offered(self.contract.audit([write]))
        return [step for step in audit if not self.contract.is_write(step)]

    def waits_in_real_time(self, case: Case) -> bool:
        return self.uses_real_time and has_wait(case.list_steps())

    def format_error(self, message: str) -> str:
        """`message`, with this store's name and without its secrets."""
        message = self.config.make_redactor()(re.sub(r"\n\n+", "\n", message).strip())
        return f"{self.config.target.name}: {message}"

    def close(self) -> None:
        """End the processes and threads that outlast a check. A later check starts others."""
        self.state.cleanup.close()


def make_stated_limits(ttl_ms: int, slack_ms: int) -> Limits:
    return Limits(ttl_ms, ttl_ms - EARLY_EXPIRY_MS, ttl_ms + slack_ms)
