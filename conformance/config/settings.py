"""Validating the settings of a run, whether they come from pytest or from `check_store`."""

import importlib.util
import math
import os
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence

import attrs

from pytest_sema.conformance.config.loading import suggest_alternative
from pytest_sema.conformance.config.profiles import PROFILES, Profile
from pytest_sema.conformance.contract import Clause, Contract
from pytest_sema.conformance.errors import UnusableError

DEFAULT_TIMEOUT_S = 20.0
_CI_SEED = 0
_MAX_CONCURRENCY = 64


@attrs.frozen
class Settings:
    profile: Profile
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT_S
    disposable: bool = False
    xfail: frozenset[str] = frozenset()
    concurrency: int | None = None
    restart_command: str | None = None
    traced_packages: frozenset[str] = frozenset()


def find_clause(clause_id: str, clauses: Mapping[str, Clause]) -> Clause:
    if clause_id not in clauses:
        hint = suggest_alternative(clause_id, list(clauses)) or " --sema-explain=all lists them."
        raise UnusableError(f"there is no clause {clause_id!r}.{hint}")
    return clauses[clause_id]


def _validate_package(name: str) -> str:
    if not name.isidentifier() or (name not in sys.modules and not importlib.util.find_spec(name)):
        raise UnusableError(
            f"cannot trace {name!r}: give the top-level import name of an installed package."
        )
    return name


def make_settings(
    clauses: Mapping[str, Clause],
    *,
    profile: str = "default",
    seed: int | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    disposable: bool = False,
    xfail: Iterable[str] = (),
    concurrency: int | None = None,
    restart: str | None = None,
    trace: Iterable[str] = (),
) -> Settings:
    """`clauses` are those that `xfail` may name."""
    if profile not in PROFILES:
        raise UnusableError(f"there is no profile {profile!r}: use {', '.join(PROFILES)}.")
    if not 0 < timeout < math.inf:
        raise UnusableError(f"the timeout is {timeout}: give a number of seconds above 0.")
    if concurrency is not None and not 1 <= concurrency <= _MAX_CONCURRENCY:
        raise UnusableError(f"the concurrency is {concurrency}: give 1 to {_MAX_CONCURRENCY}.")
    if seed is None:
        seed = _CI_SEED if os.environ.get("CI") else secrets.randbelow(10**9)
    deviations = frozenset(find_clause(clause_id, clauses).id for clause_id in xfail)
    return Settings(
        PROFILES[profile],
        seed,
        timeout,
        disposable,
        deviations,
        concurrency,
        restart or None,
        frozenset(map(_validate_package, trace)),
    )


def parse_requirements(
    names: Iterable[str] | None, contracts: Sequence[Contract]
) -> list[str] | None:
    if names is None:
        return None
    known = sorted({name for contract in contracts for name in contract.requirements})
    names = list(names)
    for name in names:
        if name not in (*known, "all", "none"):
            raise UnusableError(f"cannot require {name!r}: use {', '.join(known)}, all or none.")
    if "none" in names and len(set(names)) > 1:
        raise UnusableError("cannot require `none` and something else too: give one or the other.")
    return known if "all" in names else [name for name in names if name != "none"]
