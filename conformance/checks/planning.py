"""Which checks a store gets, and in what order."""

import functools

import attrs

from pytest_sema.conformance.checks.aged_races import plan_aged_schedules
from pytest_sema.conformance.checks.capacity import plan_capacity
from pytest_sema.conformance.checks.crashes import plan_crash_example, plan_crashes
from pytest_sema.conformance.checks.deep_races import plan_deep_schedules
from pytest_sema.conformance.checks.examples import plan_example, plan_volume
from pytest_sema.conformance.checks.faults import plan_fault_example, plan_faults
from pytest_sema.conformance.checks.interop import plan_interop
from pytest_sema.conformance.checks.pipeline import Check, StoreCheck
from pytest_sema.conformance.checks.processes import plan_process_example, plan_processes
from pytest_sema.conformance.checks.races import plan_race_example, plan_schedules
from pytest_sema.conformance.checks.resources import is_resource_clause, plan_resource_growth
from pytest_sema.conformance.checks.sequence import plan_sequences
from pytest_sema.conformance.checks.store_parts import make_store_part_check
from pytest_sema.conformance.checks.stress import plan_drawn_schedules, plan_stress
from pytest_sema.conformance.checks.ttl import plan_timelines, plan_ttl_example
from pytest_sema.conformance.config.profiles import Profile
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Clause, Contract, Need
from pytest_sema.conformance.contracts import interop
from pytest_sema.conformance.contracts.faults import FAULTS_NEED
from pytest_sema.conformance.errors import BackendError
from pytest_sema.conformance.machines.catalog import STORE_PARTS
from pytest_sema.conformance.probing.preparation import ensure_probed
from pytest_sema.conformance.results.check_result import CheckResult

# What needs no overlap comes first, so that a sequential bug is reported as one.
_MARKER_ORDER = (
    "sema_examples",
    "sema_volume",
    "sema_sequence",
    "sema_ttl",
    "sema_race",
    "sema_process",
    "sema_crash",
    "sema_fault",
    "sema_interop",
    "sema_runtime",
)
_EXAMPLE_PLANS = {
    "sema_examples": plan_example,
    "sema_volume": plan_example,
    "sema_ttl": plan_ttl_example,
    "sema_race": plan_race_example,
    "sema_process": plan_process_example,
    "sema_crash": plan_crash_example,
    "sema_fault": plan_fault_example,
}


def _list_example_markers(marker: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(("sema_examples", marker)))


def _make_example_check(clause: Clause) -> StoreCheck:
    plan = functools.partial(_EXAMPLE_PLANS.get(clause.marker, plan_example), clause=clause)
    if is_resource_clause(clause):
        plan = functools.partial(plan_resource_growth, clause=clause)
    markers = _list_example_markers(clause.marker)
    if clause.marker == interop.MARKER:
        plan, markers = functools.partial(plan_interop, clause=clause), (clause.marker,)
    return StoreCheck(clause.id, markers, plan, lambda contract: clause.needs, is_example=True)


@attrs.frozen
class _ExampleGroup:
    """The examples of one marker, for a store whose kind is not known until it is built."""

    marker: str

    @property
    def name(self) -> str:
        return f"{self.marker.removeprefix('sema_')}-examples".removeprefix("examples-")

    @property
    def markers(self) -> tuple[str, ...]:
        is_interop = self.marker == interop.MARKER
        return (self.marker,) if is_interop else _list_example_markers(self.marker)

    def run(self, subject: StoreUnderTest, /) -> CheckResult:
        ensure_probed(subject)
        total = CheckResult(subject.contract.kind, self.name)
        for clause in subject.contract.clauses.values():
            if clause.marker == self.marker and not total.outage:
                try:
                    total.merge(_make_example_check(clause).run(subject))
                except BackendError as outage:
                    if not total.failures:
                        raise
                    total.outage = str(outage)
        return total


def _get_overlap_needs(contract: Contract) -> tuple[str, ...] | None:
    return (Need.OVERLAP,) if contract.starts else None


def _get_deep_needs(contract: Contract) -> tuple[str, ...] | None:
    has_sweep = any(command.sweeps for command in contract.commands.values())
    return _get_overlap_needs(contract) if contract.claims or has_sweep else None


def _get_process_needs(contract: Contract) -> tuple[str, ...] | None:
    return (Need.SHARED, Need.PROCESSES) if contract.starts else None


def _get_fault_needs(contract: Contract) -> tuple[str, ...] | None:
    return (FAULTS_NEED, Need.SHARED, Need.PROCESSES) if contract.starts else None


def _get_expiry_needs(contract: Contract) -> tuple[str, ...] | None:
    return (contract.claims.method, Need.TTL) if contract.claims else None


_VOLUME = StoreCheck("volume", ("sema_volume",), plan_volume, lambda c: () if c.bulk else None)
_CAPACITY = StoreCheck(
    "capacity", ("sema_volume",), plan_capacity, lambda c: () if c.bulk and c.starts else None
)
_AGED = StoreCheck(
    "aged-schedules",
    ("sema_race",),
    plan_aged_schedules,
    lambda c: _get_overlap_needs(c) if c.bulk else None,
)
_DEEP = StoreCheck("deep-schedules", ("sema_race",), plan_deep_schedules, _get_deep_needs)
_GENERATED = (
    StoreCheck("sequence", ("sema_sequence",), plan_sequences),
    StoreCheck("timelines", ("sema_ttl",), plan_timelines, _get_expiry_needs),
    StoreCheck("schedules", ("sema_race",), plan_schedules, _get_overlap_needs),
    _DEEP,
    _AGED,
    StoreCheck("drawn-schedules", ("sema_race",), plan_drawn_schedules, _get_overlap_needs),
    StoreCheck("stress", ("sema_race",), plan_stress, _get_overlap_needs),
    StoreCheck("processes", ("sema_process",), plan_processes, _get_process_needs),
    StoreCheck("crashes", ("sema_crash",), plan_crashes, _get_process_needs),
    StoreCheck("faults", ("sema_fault",), plan_faults, _get_fault_needs),
    *map(make_store_part_check, STORE_PARTS),
)


def plan_checks(
    contract: Contract | None, profile: Profile, *, has_peer: bool = False
) -> list[Check[StoreUnderTest]]:
    """With no `contract`, the kind is not known yet, so every check that any kind has is listed."""
    generated = [_VOLUME] * bool(profile.rows) + [_CAPACITY] * bool(profile.capacity_row_count)
    omitted = [_AGED] * (not profile.aging_write_count) + [_DEEP] * (not profile.deep_count)
    generated += [check for check in _GENERATED if check not in omitted]
    checks: list[Check[StoreUnderTest]]
    if contract is None:
        checks = [*map(_ExampleGroup, _EXAMPLE_PLANS), *generated]
        checks += [_ExampleGroup(interop.MARKER)] * has_peer
    else:
        # No background case may run beside a count of resources, so that precedes the long checks.
        clauses = sorted(contract.clauses.values(), key=lambda c: not is_resource_clause(c))
        checks = [*map(_make_example_check, clauses)]
        checks += [check for check in generated if check.get_needs(contract) is not None]
    return sorted(checks, key=lambda check: _MARKER_ORDER.index(check.markers[-1]))
