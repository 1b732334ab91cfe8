"""Creating pytest items from checks, and the result that each attaches to its report."""

import contextlib
import inspect
import types
from collections.abc import Callable, Sequence

import attrs
import pytest
from cattrs.preconf.json import make_converter

from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.checks.costs import MethodCost
from pytest_sema.conformance.checks.store_coverage import Arcs
from pytest_sema.conformance.contract import RUNTIME
from pytest_sema.conformance.contracts.faults import RESTART
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.restarts import lock_server
from pytest_sema.conformance.failures.rendering import render_failure
from pytest_sema.conformance.fuzzing.corpus import Input
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.internal_errors import INTERNAL_ERROR, format_internal_error, is_internal_error
from pytest_sema.sources import Source, get_parameter_suffix, make_missing_argument_error

# The `when` of a report that a fuzzing shard sends while it runs.
PROGRESS_PHASE = "sema-progress"
_RESTARTING_CHECKS = (RESTART, "fault-examples", "replay")
_CONVERTER = make_converter()


@attrs.frozen
class ItemResult:
    """Sent to the controller, which may share no disk with the worker."""

    label: str
    check_result: CheckResult = attrs.Factory(CheckResult)
    usage_error: str = ""
    stores: list[str] = attrs.Factory(list)
    uses_factory_fixture: bool = False
    arcs: Arcs = attrs.Factory(dict)
    inputs: list[Input] = attrs.Factory(list)
    features: list[str] = attrs.Factory(list)
    estimates: dict[str, float] = attrs.Factory(dict)
    costs: list[MethodCost] = attrs.Factory(list)

    def attach_to(self, report: pytest.TestReport) -> None:
        report.sema = _CONVERTER.dumps(self)  # type: ignore[attr-defined]

    @classmethod
    def from_report(cls, report: pytest.TestReport) -> ItemResult | None:
        return _CONVERTER.loads(report.sema, cls) if hasattr(report, "sema") else None


RESULT = pytest.StashKey[ItemResult]()
ARCS = pytest.StashKey[Arcs]()
ESTIMATES = pytest.StashKey[dict[str, float]]()
COSTS = pytest.StashKey[list[MethodCost]]()


@attrs.frozen
class ItemSpec:
    name: str
    markers: Sequence[str]
    run: Callable[[pytest.FixtureRequest], CheckResult]
    keywords: Sequence[str] = ()  # for -k, besides `name`


@attrs.frozen
class Suite:
    label: str
    sources: Sequence[Source]
    tests: Sequence[ItemSpec]
    directory: pytest.Collector
    is_runtime: bool = False

    def make_result(self, item: pytest.Item, check_result: CheckResult) -> ItemResult:
        stores = [source.label for source in self.sources if source.target]
        uses_factory_fixture = len(stores) < len(self.sources) or not stores
        arcs = item.stash.get(ARCS, {})
        return ItemResult(
            self.label + get_parameter_suffix(item),
            check_result,
            "",
            stores,
            uses_factory_fixture,
            arcs,
            estimates=item.stash.get(ESTIMATES, {}),
            costs=item.stash.get(COSTS, []),
        )


class StoreChecks(pytest.Module):
    """A synthetic module, so that the checks get fixtures as ordinary tests do."""

    synthetic_module: types.ModuleType
    suite: Suite

    def _getobj(self) -> types.ModuleType:
        return self.synthetic_module


def get_fixture_definitions(name: str, node: pytest.Collector) -> Sequence[object]:
    # pytest has no public way to ask whether a fixture exists.
    return node.session._fixturemanager.getfixturedefs(name, node) or ()


def make_items(suite: Suite) -> list[pytest.Item]:
    for source in suite.sources:
        for name in source.fixtures:
            if not get_fixture_definitions(name, suite.directory) and name != "request":
                raise pytest.UsageError(
                    f"pytest-sema: {make_missing_argument_error(source.label, name)}"
                )
    # The path decides which conftest files' hooks apply.
    node = StoreChecks.from_parent(
        suite.directory, path=suite.directory.path, name=suite.label, nodeid=suite.label
    )
    node.synthetic_module, node.suite = types.ModuleType("sema"), suite
    node.add_marker("sema")
    if node.config.pluginmanager.has_plugin("timeout"):
        # A per-test timeout would interrupt long checks. Each store call has its own timeout.
        node.add_marker(pytest.mark.timeout(0))
    for test in suite.tests:
        setattr(node.synthetic_module, test.name, _make_test_function(suite, test))
    items = [item for item in node.collect() if isinstance(item, pytest.Item)]
    stores = suite.label.removeprefix(f"{RUNTIME} on ")
    keywords = {test.name: test.keywords for test in suite.tests}
    for item in items:
        item.extra_keyword_matches.update(keywords.get(getattr(item, "originalname", ""), ()))
        # With the bare name as heading, -v would print its dots as "::".
        item.location = (suite.label, None, f"{item.name} on {stores}")
    return items


def _make_test_function(suite: Suite, test: ItemSpec) -> Callable[..., None]:
    def check(request: pytest.FixtureRequest, **fixtures: object) -> None:
        __tracebackhide__ = True
        try:
            restart_command = get_plugin_config(request.config).settings.restart_command
            with lock_server(restart_command, exclusive=test.name.endswith(_RESTARTING_CHECKS)):
                check_result = test.run(request)
        except UnusableError as error:
            request.node.stash[RESULT] = ItemResult(suite.label, usage_error=str(error))
            pytest.skip("the store could not be checked")
        except Exception as error:
            if not is_internal_error(error):
                raise
            request.node.stash[INTERNAL_ERROR] = True
            message = format_internal_error(error)
            for source in suite.sources:
                with contextlib.suppress(Exception):  # loading the store may be what failed
                    message = source.get_subject(request).config.make_redactor()(message)
            raise pytest.fail.Exception(message, pytrace=False) from None
        request.node.stash[RESULT] = suite.make_result(request.node, check_result)
        # The controller sets the final outcome, but other plugins read the report first.
        xfail = get_plugin_config(request.config).settings.xfail
        if failures := [
            failure for failure in check_result.failures if failure.clause not in xfail
        ]:
            pytest.fail("\n\n".join(map(render_failure, failures)), pytrace=False)
        if check_result.skipped:
            pytest.skip(check_result.skipped.reason)

    names = ["request", *(name for source in suite.sources for name in source.fixtures)]
    parameters = [
        inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in dict.fromkeys(names)
    ]
    marks = [getattr(pytest.mark, marker).mark for marker in test.markers]
    vars(check).update(__signature__=inspect.Signature(parameters), __test__=True, pytestmark=marks)
    return check
