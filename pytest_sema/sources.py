"""Resolving a store from a target or a fixture, and supplying its factory's arguments."""

import contextlib
import functools
import io
import itertools
import uuid
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

import attrs
import pytest

from pytest_sema.config import PluginConfig, as_usage_error, get_plugin_config
from pytest_sema.conformance.config.loading import suggest_alternative
from pytest_sema.conformance.config.store_config import StoreConfig
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.errors import UnreachableError, UnusableError
from pytest_sema.conformance.execution.storage_pool import get_storage_pool, share_storage_pool
from pytest_sema.conformance.execution.teardown import tear_down_store
from pytest_sema.conformance.probing.backends import (
    StoreTargets,
    infer_contract,
    infer_store_targets,
)
from pytest_sema.conformance.probing.preparation import ensure_probed
from pytest_sema.conformance.support.redaction import (
    MASK,
    redact_target,
    register_option,
    register_secrets,
)
from pytest_sema.masking import install_masking

FACTORY_FIXTURE = "sema_store_factory"


@attrs.define(eq=False)
class Source:
    """With no `target`, the store comes from the `sema_store_factory` fixture.

    `kind` is `None` if it cannot be known before the store's fixtures are set up.
    """

    label: str
    target: Target | None = None
    kind: str | None = None
    fixtures: Sequence[str] = (FACTORY_FIXTURE,)
    parameters: Sequence[str] = ()
    _subjects: dict[str, StoreUnderTest | UnusableError] = attrs.Factory(dict)

    def get_subject(self, request: pytest.FixtureRequest) -> StoreUnderTest:
        """Return the subject cached for the test's parameters, bound to this test's fixtures."""
        install_masking(request.config)  # a user's own test may run with no check collected
        key = get_parameter_suffix(request.node)
        cached = self._subjects.get(key)
        if isinstance(cached, UnusableError):
            raise cached
        try:
            target = self.target or _make_target(request.getfixturevalue(FACTORY_FIXTURE))
            target = attrs.evolve(target, kind=target.kind or self.kind)
            config = _load_store_config(target, get_plugin_config(request.config))
            fixtures = config.list_missing_parameters()
            for name in fixtures:
                config = config.with_option(name, _get_fixture_value(request, target, name))
            register_secrets("", dict(config.values))
            subject = self._subjects[key] = cached or StoreUnderTest(config)
            subject.config = config
            self._schedule_teardown(request, subject, fixtures)
            ensure_probed(subject)
            if "_sema_instance" in request.fixturenames:
                get_storage_pool(subject).make_next_fresh()
        except UnusableError as error:
            self._subjects[key] = error
            raise
        return subject

    def _schedule_teardown(
        self, request: pytest.FixtureRequest, subject: StoreUnderTest, fixtures: Sequence[str]
    ) -> None:
        """Migrated storage is removed before any fixture that its setup or store was given ends."""
        tear_down = functools.partial(tear_down_store, subject)
        if subject.config.setup or subject.config.peer:
            request.session.addfinalizer(tear_down)
        if subject.config.setup is None:
            return
        for name in {*fixtures, *self.fixtures} - {"request"}:
            # pytest has no public way to add a finalizer to another fixture.
            request._get_active_fixturedef(name).addfinalizer(tear_down)


def get_parameter_suffix(node: pytest.Item) -> str:
    callspec = getattr(node, "callspec", None)
    return f"[{callspec.id}]" if callspec else ""


def _make_target(factory: object) -> Target:
    return factory if isinstance(factory, Target) else Target(factory)  # type: ignore[arg-type]


def make_missing_argument_error(store: str, name: str) -> UnusableError:
    return UnusableError(
        f"{store} needs {name!r}: pass --sema-option {name}=VALUE, give it a default, or define a "
        "fixture of that name."
    )


def _get_fixture_value(request: pytest.FixtureRequest, target: Target, name: str) -> object:
    try:
        return request.getfixturevalue(name)
    except pytest.FixtureLookupError as error:
        if error.argname != name:
            raise
        raise make_missing_argument_error(target.name, name) from None


def _select_peer(peers: Sequence[Target], kind: str | None) -> Target | None:
    """If `kind` is not known yet, the probe finds out whether the peer has it."""
    by_kind = {peer.kind: peer for peer in peers}
    return by_kind.get(kind) or by_kind.get(None) or (None if kind else peers[0])


def _load_store_config(target: Target, plugin_config: PluginConfig) -> StoreConfig:
    for option in plugin_config.options:
        register_option(option.name, option.value)
    target = attrs.evolve(target, setup=target.setup or plugin_config.setup)
    config = StoreConfig.load(target, plugin_config.contracts, plugin_config.settings)
    register_secrets("", [config.factory, target.options])
    if config.contract is None:
        config = attrs.evolve(config, contract=infer_contract(config))
    kind = config.contract.kind if config.contract else None
    if plugin_config.peers and target.peer in (None, *plugin_config.peers):
        target = attrs.evolve(target, peer=_select_peer(plugin_config.peers, kind))
        loaded = StoreConfig.load(target, plugin_config.contracts, plugin_config.settings)
        config = attrs.evolve(loaded, contract=config.contract)
    accepted_options = [
        option for option in plugin_config.options if config.accepts_option(option.name)
    ]
    # The command line overrides the ini file; within each, `kind.name` overrides `name`.
    for option in sorted(
        accepted_options, key=lambda option: (option.is_from_command_line, option.kind is not None)
    ):
        option_kinds = {other.kind for other in accepted_options if other.name == option.name}
        if option.kind and kind is None and len(option_kinds) > 1:
            raise UnusableError(
                f"the option {option.name} differs by kind, so name the kind of {target.name}, "
                f"as in --sema-store={option.kind}={target.name}."
            )
        if option.kind is None or kind in (None, option.kind):
            config = config.with_option(option.name, option.value)
    return config


def get_label(target: Target) -> str:
    """The target as `--sema-store` takes it, with its passwords masked."""
    name = redact_target(target.name)
    return f"{target.kind}={name}" if target.kind else name


def _make_sources(subject: StoreUnderTest, pytest_config: pytest.Config) -> list[Source]:
    """One source, or one for each store of a backend."""
    config, plugin_config = subject.config, get_plugin_config(pytest_config)
    fixtures, inferred_targets = config.list_missing_parameters(), infer_store_targets(config)
    label = get_label(config.target)  # registers a command's passwords before the probe runs it
    if (config.contract is None or inferred_targets) and not fixtures:
        _identify_store(subject, pytest_config)
    if targets := subject.state.get_cache(StoreTargets) or inferred_targets:
        stores = [StoreUnderTest(_load_store_config(target, plugin_config)) for target in targets]
        if get_storage_pool(subject).has_scoped_setup:
            # Only a store's probe can show that the clean-up of that namespace is safe.
            share_storage_pool(subject, stores[0])
            _identify_store(stores[0], pytest_config)
        return [*_make_sources(store, pytest_config) for store in stores]
    kind = subject.capabilities.contract.kind if subject.capabilities.contract else None
    return [Source(label, config.target, kind, fixtures, config.list_parameter_names())]


def _identify_store(subject: StoreUnderTest, config: pytest.Config) -> None:
    """Construction may depend on an autouse fixture, so its failure is left to the first test."""
    discarded_output = io.StringIO()  # pytest is not capturing yet, and a store may print secrets
    subject.config = attrs.evolve(subject.config, peer=None)
    config.add_cleanup(functools.partial(tear_down_store, subject))
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.suppress(UnreachableError),
        redirect_stdout(discarded_output),
        redirect_stderr(discarded_output),
    ):
        if getattr(config.option, "tx", None) and not hasattr(config, "workerinput"):
            # A setup that runs here must not run again in the xdist workers.
            config.option.testrunuid = config.option.testrunuid or uuid.uuid4().hex
            patch.setenv("PYTEST_XDIST_TESTRUNUID", config.option.testrunuid)
        try:
            ensure_probed(subject)
        except UnusableError:
            if not subject.state.get_cache(StoreTargets):
                raise
        finally:
            subject.close()


def _reject_unused_options(config: pytest.Config, subjects: Sequence[StoreUnderTest]) -> None:
    names = [*subject.config.list_parameter_names() for subject in subjects]
    for option in get_plugin_config(config).options:
        if not option.is_from_command_line and config.getoption("sema_store"):
            continue  # it is for the ini file's stores
        if not any(
            subject.config.accepts_option(option.name)
            and (
                not option.kind
                or not subject.capabilities.contract
                or subject.contract.kind == option.kind
            )
            for subject in subjects
        ):
            hint = (
                suggest_alternative(option.key, names)
                or f" They take: {', '.join(names) or 'nothing'}."
            )
            raise UnusableError(f"no store's factory takes the option {option.key!r}.{hint}")


_SOURCES = pytest.StashKey[list[Source]]()


def get_configured_sources(config: pytest.Config) -> list[Source]:
    if _SOURCES not in config.stash:
        plugin_config = get_plugin_config(config)
        targets = plugin_config.targets
        if (replay := plugin_config.replay) and not targets and not config.getoption("sema"):
            if MASK in replay.store:
                raise pytest.UsageError(
                    f"pytest-sema: the replay file omits a password of {replay.store!r}: "
                    "pass the full command with --sema-store."
                )
            directory = config.invocation_params.dir
            targets = [Target.parse(label, directory) for label in replay.store.split(" + ")]
        with as_usage_error():
            subjects = [
                StoreUnderTest(_load_store_config(target, plugin_config)) for target in targets
            ]
            if subjects and not config.getoption("sema"):
                _reject_unused_options(config, subjects)
            sources = [*_make_sources(subject, config) for subject in subjects]
        for index, source in enumerate(sources):
            if any(other.label == source.label for other in sources[:index]):
                source.label += f"#{index + 1}"
        config.stash[_SOURCES] = sources
    return config.stash[_SOURCES]


def combine_sources(sources: Sequence[Source]) -> list[list[Source]]:
    """Group the nth store of each kind, for a runtime to use together."""
    kinds = dict.fromkeys(source.kind for source in sources if source.kind)
    by_kind = [[source for source in sources if source.kind == kind] for kind in kinds]
    groups = [list(filter(None, row)) for row in itertools.zip_longest(*by_kind)]
    # `group_subjects` separates these if, once they are built, two have the same kind.
    if unknown := [source for source in sources if source.kind is None and source.target]:
        groups[:1] = [[*itertools.chain(*groups[:1]), *unknown]]
    return groups + [[source] for source in sources if not (source.kind or source.target)]


def group_subjects(subjects: Sequence[StoreUnderTest]) -> list[dict[str, StoreUnderTest]]:
    """The nth subject of each kind, by kind. There is always at least one group."""
    groups: list[dict[str, StoreUnderTest]] = [{}]
    for subject in subjects:
        if all(subject.contract.kind in group for group in groups):
            groups.append({})
        kind = subject.contract.kind
        next(group for group in groups if kind not in group)[kind] = subject
    return groups
