"""Parsing and validating the settings from the command line and the ini file."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import pytest

from pytest_sema.conformance.catalog import list_clauses
from pytest_sema.conformance.config.settings import (
    DEFAULT_TIMEOUT_S,
    Settings,
    make_settings,
    parse_requirements,
)
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.contracts.interop import add_interop_clauses
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.explain import explain_topic
from pytest_sema.conformance.failures.replay_files import Replay, load_replay
from pytest_sema.options import (
    get_base_directory,
    get_setting,
    list_configured_stores,
    read_ini,
    strip_quotes,
)

SEED_KEY = "sema_seed"
_OPTION = re.compile(r"\s*(?:(\w+)\.)?([A-Za-z_]\w*)\s*=(.*)", re.DOTALL)


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except UnusableError as error:
        raise pytest.UsageError(f"pytest-sema: {error}") from None


@attrs.frozen
class Option:
    kind: str | None
    name: str
    value: str = attrs.field(repr=False)
    is_from_command_line: bool

    @property
    def key(self) -> str:
        return f"{self.kind}.{self.name}" if self.kind else self.name


@attrs.frozen
class PluginConfig:
    contracts: tuple[Contract, ...]
    settings: Settings
    targets: list[Target]
    options: list[Option]
    require: list[str] | None
    replay: Replay | None
    fuzz_seconds: float
    setup: Target | None
    peers: list[Target]

    def get_contract(self, kind: str | None) -> Contract | None:
        return next((contract for contract in self.contracts if contract.kind == kind), None)


def _list_contracts(config: pytest.Config) -> tuple[Contract, ...]:
    hook_results = config.hook.pytest_sema_contracts(config=config)
    contracts = (*BUILT_IN, *(*contracts for contracts in hook_results))
    kinds = [contract.kind for contract in contracts]
    if duplicates := [kind for kind in kinds if kinds.count(kind) > 1]:
        raise UnusableError(f"two contracts have the kind {duplicates[0]!r}: rename one.")
    return contracts


def explain_clauses(config: pytest.Config, topic: str) -> str:
    with as_usage_error():
        return explain_topic(topic.strip(), _list_contracts(config))


def _split_words(values: Iterable[str]) -> list[str]:
    return [word for value in values for word in re.split(r"[\s,]+", strip_quotes(value)) if word]


def _parse_number(config: pytest.Config, name: str, number_type: type) -> Any:
    text = strip_quotes(get_setting(config, name))
    try:
        return number_type(text) if text else None
    except ValueError:
        expected = "a whole number" if number_type is int else "a number of seconds"
        raise UnusableError(f"--sema-{name} is {text!r}: give {expected}.") from None


def parse_duration(text: str) -> float:
    number = r"\s*(\d+(?:\.\d+)?)\s*"
    match = re.fullmatch(f"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}(s)?)?", text.lower())
    # "1h30" could mean minutes or seconds.
    if match and (match[4] or not match[3] or not (match[1] or match[2])):
        hours, minutes, seconds = (float(part or 0) for part in match.groups()[:3])
        if total := hours * 3600 + minutes * 60 + seconds:
            return total
    raise UnusableError(f"--sema-fuzz is {text!r}: give a duration such as 30s, 10m or 1h30m.")


def _parse_option(text: str, is_from_command_line: bool, contracts: Iterable[Contract]) -> Option:
    # `text` may contain a secret, so no message repeats it.
    match = _OPTION.fullmatch(text if is_from_command_line else strip_quotes(text))
    if match is None:
        raise UnusableError("a --sema-option is not in the form [kind.]name=value.")
    kind, name, value = match.groups()
    kinds = [contract.kind for contract in contracts]
    if kind is not None and kind not in kinds:
        raise UnusableError(
            f"--sema-option names the kind {kind!r}: use one of {', '.join(kinds)}."
        )
    return Option(
        kind, name, value if is_from_command_line else strip_quotes(value), is_from_command_line
    )


def _parse_targets(store: Target | str, directory: Path) -> list[Target]:
    if isinstance(store, Target):
        return [store]
    # A comma separates stores, but may also occur in a path or a command.
    parts = [strip_quotes(part) for part in store.strip().rstrip(",").split(",")]
    is_list = all(re.fullmatch(r"\S+:[\w.]+", part) for part in parts)
    return [Target.parse(text, directory) for text in (parts if is_list else [strip_quotes(store)])]


def _parse_setup(config: pytest.Config) -> Target | None:
    text = strip_quotes(get_setting(config, "setup"))
    return Target(text, directory=get_base_directory(config, "setup")) if text else None


def _list_targets(config: pytest.Config) -> list[Target]:
    stores = config.getoption("sema_store") or list_configured_stores(config)
    directory = get_base_directory(config, "store")
    targets = [*_parse_targets(store, directory) for store in stores]
    return [target for index, target in enumerate(targets) if target not in targets[:index]]


def _parse_config(config: pytest.Config) -> PluginConfig:
    contracts, targets = _list_contracts(config), _list_targets(config)
    directory = get_base_directory(config, "peer")
    peers = [*_parse_targets(text, directory) for text in get_setting(config, "peer")]
    if peers or any(target.peer for target in targets):
        contracts = tuple(map(add_interop_clauses, contracts))
    kinds = [contract.kind for contract in contracts]
    for index, peer in enumerate(peers):
        if peer.kind not in (None, *kinds):
            raise UnusableError(
                f"--sema-peer names the kind {peer.kind!r}: use one of {', '.join(kinds)}."
            )
        if any(other.kind == peer.kind for other in peers[:index]):
            raise UnusableError("a store has one peer: give each --sema-peer a different `kind=`.")
    controller_seed = getattr(config, "workerinput", {}).get(SEED_KEY)
    timeout = _parse_number(config, "timeout", float)
    settings = make_settings(
        list_clauses(contracts),
        profile=strip_quotes(get_setting(config, "profile")).lower() or "default",
        seed=_parse_number(config, "seed", int)
        if controller_seed is None
        else int(controller_seed),
        timeout=DEFAULT_TIMEOUT_S if timeout is None else timeout,
        concurrency=_parse_number(config, "concurrency", int),
        disposable=bool(get_setting(config, "disposable")),
        restart=get_setting(config, "restart"),
        trace=_split_words([*read_ini(config, "trace"), *(config.getoption("sema_trace") or ())]),
        xfail=_split_words([*read_ini(config, "xfail"), *(config.getoption("sema_xfail") or ())]),
    )
    options = [_parse_option(text, False, contracts) for text in read_ini(config, "option")]
    options += [
        _parse_option(text, True, contracts) for text in config.getoption("sema_option") or ()
    ]
    replay = None
    if file := strip_quotes(get_setting(config, "replay")):
        path = get_base_directory(config, "replay") / Path(file).expanduser()
        replay = load_replay(path, contracts, list_clauses(contracts))
    require = parse_requirements(_split_words(get_setting(config, "require")) or None, contracts)
    duration = strip_quotes(get_setting(config, "fuzz"))
    fuzz_seconds = parse_duration(duration) if duration and not replay else 0
    return PluginConfig(
        contracts,
        settings,
        targets,
        options,
        require,
        replay,
        fuzz_seconds,
        _parse_setup(config),
        peers,
    )


_PLUGIN_CONFIG = pytest.StashKey[PluginConfig]()


def get_plugin_config(config: pytest.Config) -> PluginConfig:
    if _PLUGIN_CONFIG not in config.stash:
        with as_usage_error():
            config.stash[_PLUGIN_CONFIG] = _parse_config(config)
    return config.stash[_PLUGIN_CONFIG]
