"""Running a check among its neighbours, and the setup that fuzzing shards and fixtures share."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest

from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.checks.lookahead import run_with_lookahead
from pytest_sema.conformance.checks.pipeline import Check
from pytest_sema.conformance.checks.planning import plan_checks
from pytest_sema.conformance.checks.store_coverage import measure_coverage
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.machines.catalog import REFERENCE_COMPONENTS
from pytest_sema.conformance.machines.runtime_config import RuntimeConfig
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.items import ARCS
from pytest_sema.options import get_setting
from pytest_sema.sources import Source, get_configured_sources, get_parameter_suffix, group_subjects

# In `workerinput`: whether the worker is sent whole units.
WORK_UNITS_KEY = "sema_work_units"
_NODE_ID = re.compile(r"(?P<label>.*?)::(?P<name>[\w.-]+)(?P<parameters>\[.*\])?", re.DOTALL)
# By check name or else by marker. Examples share their enumeration with `schedules`, and the
# checks of one unit share child processes.
_UNITS = {
    "sema_race": "races",
    "aged-schedules": None,
    "stress": None,
    "sema_process": "processes",
    "sema_crash": "processes",
    "sema_fault": "processes",
    "sema_ttl": "expiry",
}
# In real time one unit has all the waits, and `sequence` runs during them.
_REAL_TIME_UNITS = _UNITS | dict.fromkeys(
    ("sema_race", "sema_process", "sema_crash", "sema_sequence"), "expiry"
)
_UNIT_FINDER = pytest.StashKey[Callable[[str], object]]()


def measure_store_coverage(
    request: pytest.FixtureRequest, subject: StoreUnderTest
) -> contextlib.AbstractContextManager[None]:
    if not get_setting(request.config, "cov"):
        return contextlib.nullcontext()
    return measure_coverage(subject, request.node.stash.setdefault(ARCS, {}))


def make_unit_finder(config: pytest.Config) -> Callable[[str], object]:
    """A function from a node id to its unit, or to `None` for a test that is not a store check."""
    plugin_config = get_plugin_config(config)
    markers = {
        check.name: check.markers[-1]
        for contract in (None, *plugin_config.contracts)
        for check in plan_checks(contract, plugin_config.settings.profile)
    }
    real_time_labels = {
        source.label
        for source in get_configured_sources(config)
        if "claim_ttl_ms" in source.parameters and "clock" not in source.parameters
    }

    @functools.cache
    def find_unit(node_id: str) -> object:
        if not (match := _NODE_ID.fullmatch(node_id)) or (name := match["name"]) not in markers:
            return None
        units = _REAL_TIME_UNITS if match["label"] in real_time_labels else _UNITS
        unit = units.get(name, units.get(markers[name]))
        return match["label"], match["parameters"], unit or name

    return find_unit


def _list_upcoming_items(item: pytest.Item) -> list[pytest.Item]:
    """`item`, and the checks of its store that this process will run directly after it."""
    config, items = item.config, item.session.items
    if item not in items:  # another plugin runs a copy
        return [item]
    later_items = items[items.index(item) :]
    if not hasattr(config, "workerinput"):
        suffix = item.name.partition("[")[2]
        return list(
            itertools.takewhile(
                lambda other: (other.parent, other.name.partition("[")[2]) == (item.parent, suffix),
                later_items,
            )
        )
    if not config.workerinput.get(WORK_UNITS_KEY):
        return [item]
    if _UNIT_FINDER not in config.stash:
        config.stash[_UNIT_FINDER] = make_unit_finder(config)
    find_unit = config.stash[_UNIT_FINDER]
    unit = find_unit(item.nodeid)
    return [other for other in later_items if unit and find_unit(other.nodeid) == unit] or [item]


def run_store_check(
    request: pytest.FixtureRequest,
    subject: StoreUnderTest,
    check: Check[StoreUnderTest],
    checks_by_name: Mapping[str, Check[StoreUnderTest]],
) -> CheckResult:
    """Run the item's `check`, and start the slow parts of the checks that follow it."""
    item, is_measured = request.node, bool(get_setting(request.config, "cov"))
    _, *later_items = _list_upcoming_items(item)
    names = [getattr(later_item, "originalname", "") for later_item in later_items]
    checks = [check, *(checks_by_name[name] for name in names if name in checks_by_name)]
    # pytest has no public way to list the scopes of an item's fixtures.
    has_function_fixture = any(d.scope == "function" for d in item._request._fixture_defs.values())
    item.parent.addfinalizer(subject.close)
    with measure_store_coverage(request, subject):
        result = run_with_lookahead(
            subject, checks, is_self_contained=is_measured or has_function_fixture
        )
    if not later_items and get_parameter_suffix(item):  # its module has further stores
        item.addfinalizer(subject.close)
    return result


def get_components(request: pytest.FixtureRequest) -> dict[str, Any]:
    return {name: request.getfixturevalue(f"sema_{name}") for name in REFERENCE_COMPONENTS}


def make_runtime_config(request: pytest.FixtureRequest, sources: Sequence[Source]) -> RuntimeConfig:
    return list_runtime_configs(request, sources)[0]


def list_runtime_configs(
    request: pytest.FixtureRequest, sources: Sequence[Source]
) -> list[RuntimeConfig]:
    """More than one only if stores whose kinds were not known at collection have the same kind."""
    groups = group_subjects([source.get_subject(request) for source in sources])
    components, settings = get_components(request), get_plugin_config(request.config).settings
    return [RuntimeConfig(group, components, settings) for group in groups]
