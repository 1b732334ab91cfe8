"""What a check's process measures for display: the plan's duration, and each method's cost."""

from collections.abc import Callable, Mapping

import pytest

from pytest_sema.conformance.checks.costs import measure_costs
from pytest_sema.conformance.checks.estimates import estimate_check_seconds
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.items import COSTS, ESTIMATES, StoreChecks
from pytest_sema.options import get_setting
from pytest_sema.sources import Source

# Set in the main process. An xdist worker sends its estimates with the item's result instead.
ESTIMATE_LISTENER = pytest.StashKey[Callable[[Mapping[str, float]], None]]()
_ESTIMATED_SOURCES = pytest.StashKey[set[Source]]()
# Costs are measured in one item, so that one worker does it, and only after many calls have passed.
_COST_CHECK_NAME = "sequence"


def publish_estimates(
    request: pytest.FixtureRequest, source: Source, subject: StoreUnderTest
) -> None:
    """Once for each `source`, estimate its selected checks. Those of other stores count as 0."""
    stash = request.config.stash
    if source in stash.setdefault(_ESTIMATED_SOURCES, set()):
        return
    stash[_ESTIMATED_SOURCES].add(source)
    estimates = {
        item.nodeid: estimate_check_seconds(subject, item.originalname)
        if source in item.parent.suite.sources
        else 0
        for item in request.session.items
        if isinstance(item, pytest.Function) and isinstance(item.parent, StoreChecks)
    }
    if listener := stash.get(ESTIMATE_LISTENER, None):
        listener(estimates)
    else:
        request.node.stash[ESTIMATES] = estimates


def attach_costs(request: pytest.FixtureRequest, check_name: str, subject: StoreUnderTest) -> None:
    is_displayed = request.config.get_verbosity() > 0 or get_setting(request.config, "report")
    if is_displayed and check_name == _COST_CHECK_NAME:
        request.node.stash[COSTS] = measure_costs(subject)
