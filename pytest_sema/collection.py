"""Collecting the checks, which need no test file."""

import functools
import glob
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_sema import fuzzing
from pytest_sema.artifacts import load_saved_failures
from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.checks.pipeline import Check
from pytest_sema.conformance.checks.planning import plan_checks
from pytest_sema.conformance.checks.replay import make_replay_check
from pytest_sema.conformance.checks.runtime import RuntimeCheck
from pytest_sema.conformance.config.loading import suggest_alternative
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import RUNTIME, Contract
from pytest_sema.conformance.failures.replay_files import Replay
from pytest_sema.conformance.machines.catalog import REFERENCE_COMPONENTS, RUNTIME_PARTS
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.items import (
    RESULT,
    ItemSpec,
    StoreChecks,
    Suite,
    get_fixture_definitions,
    make_items,
)
from pytest_sema.masking import install_masking
from pytest_sema.measurements import attach_costs, publish_estimates
from pytest_sema.options import list_check_ids
from pytest_sema.running import list_runtime_configs, run_store_check
from pytest_sema.sources import FACTORY_FIXTURE, Source, combine_sources, get_configured_sources


def _find_overrides(name: str, directories: Sequence[pytest.Collector]) -> list[pytest.Collector]:
    """Return the directories that override the plugin's fixture `name`."""
    seen = {id(get_fixture_definitions(name, directories[0])[0])}
    overriding_directories = []
    for directory in directories:
        if id(latest := get_fixture_definitions(name, directory)[-1]) not in seen:
            seen.add(id(latest))
            overriding_directories.append(directory)
    return overriding_directories


def _expand_glob(root: Path, pattern: str) -> list[Path]:
    return [root / path for path in sorted(glob.glob(pattern, root_dir=root, recursive=True))]


class Collection:
    def __init__(self, config: pytest.Config) -> None:
        install_masking(config)
        check_ids = list_check_ids(config)  # pytest cannot resolve these arguments
        self._config, self._check_ids = config, check_ids
        config.args = [argument for argument in config.args if argument not in check_ids]
        self._only_checks = bool(check_ids) and not config.args
        if self._only_checks:  # the project is still collected, for its conftest files
            patterns = config.getini("testpaths") or ["."]
            config.args = [
                *map(str, _expand_glob(config.rootpath, pattern)) for pattern in patterns
            ]
        self._directories: list[pytest.Collector] = []

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Directory) and collector not in self._directories:
            self._directories.append(collector)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        """Conftest files are all loaded by now, and -k, -m and --lf have not been applied."""
        config, plugin_config = self._config, get_plugin_config(self._config)
        self._directories = self._directories or [session]
        if (plugin_config.replay or plugin_config.fuzz_seconds or self._only_checks) and items:
            config.hook.pytest_deselected(items=list(items))
            items.clear()
        checks = [*make_items(suite) for suite in self._make_suites()]
        items += self._report_collected(
            [_find_check(name, checks) for name in self._check_ids] or checks
        )
        yield
        if plugin_config.fuzz_seconds:
            selected, items[:] = list(items), self._report_collected(fuzzing.make_shards(items))
            config.hook.pytest_deselected(items=selected)

    def _report_collected(self, items: list[pytest.Item]) -> list[pytest.Item]:
        self._config.hook.pytest_collectreport(
            report=pytest.CollectReport("", "passed", None, [*items])
        )
        return items

    def _find_directory(self, fixtures: Sequence[str]) -> pytest.Collector:
        """Return the outermost directory in which all `fixtures` are defined."""
        for directory in self._directories:
            if all(get_fixture_definitions(name, directory) for name in fixtures):
                return directory
        return self._directories[0]

    def _make_suites(self) -> list[Suite]:
        source_directories = {
            source: self._find_directory(source.fixtures)
            for source in get_configured_sources(self._config)
        }
        ports = {
            name: _find_overrides(f"sema_{name}", self._directories)
            for name in REFERENCE_COMPONENTS
        }
        if self._config.getoption("sema"):
            for directory in _find_overrides(FACTORY_FIXTURE, self._directories):
                label = f"{directory.nodeid}/{FACTORY_FIXTURE}".removeprefix("./").removeprefix("/")
                source_directories[Source(label)] = directory
        if not source_directories and not any(ports.values()):
            raise pytest.UsageError(
                "pytest-sema: found no store. Pass --sema-store, set sema_store in the ini file, "
                f"or override the {FACTORY_FIXTURE} fixture in a conftest.py and pass --sema."
            )
        suites = [
            Suite(s.label, [s], list(self._make_store_tests(s)), directory)
            for s, directory in source_directories.items()
        ]
        for sources in combine_sources(list(source_directories)) or [[]]:
            label = f"{RUNTIME} on {' + '.join(source.label for source in sources) or 'ports'}"
            tests = self._make_runtime_tests(
                label, sources, {name for name in ports if ports[name]}
            )
            directories = [source_directories[source] for source in sources]
            directories += [overrides[0] for overrides in ports.values() if overrides]
            deepest = max(directories, key=lambda directory: len(directory.path.parts))
            suites.append(Suite(label, sources, list(tests), deepest, is_runtime=True))
        replay = get_plugin_config(self._config).replay
        if replay and not any(suite.tests for suite in suites):
            raise pytest.UsageError(
                f"pytest-sema: the replay file is about {replay.clause}, and none of these stores "
                "is of a kind that it concerns."
            )
        return suites

    def _list_replays(self, label: str) -> dict[str, Replay]:
        """Return the `--sema-replay` file, or else the failures saved by earlier fuzzing."""
        replay = get_plugin_config(self._config).replay
        return {"replay": replay} if replay else load_saved_failures(self._config, label)

    def _make_store_tests(self, source: Source) -> Iterator[ItemSpec]:
        plugin_config = get_plugin_config(self._config)
        contract = plugin_config.get_contract(source.kind)
        has_peer = bool(plugin_config.peers or (source.target and source.target.peer))
        checks = plan_checks(contract, plugin_config.settings.profile, has_peer=has_peer)
        checks_by_name = {check.name: check for check in checks}

        def run(check: Check[StoreUnderTest], request: pytest.FixtureRequest) -> CheckResult:
            subject = source.get_subject(request)
            publish_estimates(request, source, subject)
            result = run_store_check(request, subject, check, checks_by_name)
            attach_costs(request, check.name, subject)
            return result

        for name, replay in self._list_replays(source.label).items():
            if replay.kind != RUNTIME and source.kind in (None, replay.kind):
                yield ItemSpec(name, (), functools.partial(run, make_replay_check(replay)))
        if not plugin_config.replay:
            for check in checks:
                keywords = [] if contract else _list_example_clauses(plugin_config.contracts, check)
                yield ItemSpec(check.name, check.markers, functools.partial(run, check), keywords)

    def _make_runtime_tests(
        self, label: str, sources: Sequence[Source], ported: set[str]
    ) -> Iterator[ItemSpec]:
        kinds = {source.kind for source in sources}

        def run(part: Any, replay: Replay | None, request: pytest.FixtureRequest) -> CheckResult:
            check = RuntimeCheck(part, replay.case if replay else None)
            result, *others = map(check.run, list_runtime_configs(request, sources))
            for other in others:
                result.merge(other)
            return result

        for part in RUNTIME_PARTS:
            may_use_a_store = part.kinds and kinds.intersection([None, *part.kinds])
            if not (may_use_a_store or ported.intersection(part.components)):
                continue
            for name, replay in self._list_replays(label).items():
                if replay.kind == RUNTIME and _is_replayed_by(replay, part):
                    yield ItemSpec(f"{name}-{part.name}", (), functools.partial(run, part, replay))
            if not get_plugin_config(self._config).replay:
                yield ItemSpec(part.name, ["sema_runtime"], functools.partial(run, part, None))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item.parent, StoreChecks):
            # Output from thousands of store calls would hide the failure, and may hold secrets.
            report.sections.clear()
            if report.when == "call" and RESULT in item.stash:
                item.stash[RESULT].attach_to(report)
        return report


def _list_example_clauses(contracts: Sequence[Contract], check: Check[StoreUnderTest]) -> list[str]:
    """The ids of the clauses whose examples `check` runs, for a store of unknown kind."""
    clauses = (*contract.clauses.values() for contract in contracts)
    has_examples = "sema_examples" in check.markers
    return [clause.id for clause in clauses if has_examples and clause.marker == check.markers[-1]]


def _find_check(nodeid: str, checks: Sequence[pytest.Item]) -> pytest.Item:
    by_id = {check.nodeid: check for check in checks}
    if nodeid not in by_id:
        hint = suggest_alternative(nodeid, list(by_id)) or " --collect-only -q lists them."
        raise pytest.UsageError(f"pytest-sema: there is no check {nodeid!r}.{hint}")
    return by_id[nodeid]


def _is_replayed_by(replay: Replay, part: type[RuntimePart]) -> bool:
    """Match by clause or, for a clause that all parts share, by the rules that are called."""
    if any(clause.id == replay.clause for other in RUNTIME_PARTS for clause in other.clauses):
        return any(clause.id == replay.clause for clause in part.clauses)
    return all(hasattr(part, step.op) for step in replay.case.steps)
