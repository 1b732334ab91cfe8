"""How a store is built: its factory, and the arguments that the user supplies."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from pytest_sema.conformance.config.external_commands import ExternalCommand
from pytest_sema.conformance.config.loading import Factory
from pytest_sema.conformance.config.naming import to_camel_case
from pytest_sema.conformance.config.settings import Settings
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.contracts.interop import add_interop_clauses
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.support.nested_strings import get_bound_arguments
from pytest_sema.conformance.support.redaction import Redactor, register_secrets
from pytest_sema.conformance.support.signatures import get_signature

KIT_PARAMETERS = ("path", "namespace", "clock", "claim_ttl_ms", "max_result_bytes")
# Neither is a usual default, so a store that ignores its parameter is found out.
DEFAULT_ARGUMENTS = {"claim_ttl_ms": 600_000, "max_result_bytes": 1_300_000}


def _get_parameters(factory: Factory) -> dict[str, bool]:
    """The parameters that can be given by name, and whether parameter must be."""
    try:
        parameters = get_signature(factory).parameters.values()
    except ValueError:  # a class that inherits a built-in's constructor
        return {}
    for parameter in parameters:
        if parameter.kind is parameter.POSITIONAL_ONLY and parameter.default is parameter.empty:
            raise UnusableError(
                f"the factory gets {parameter.name!r} by name: drop the / after it."
            )
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {
        parameter.name: parameter.default is parameter.empty
        for parameter in parameters
        if parameter.kind in by_name
    }


@attrs.frozen
class StoreConfig:
    """`parameters` says whether each is required, and `values` holds the user's options.

    `contract` is `None` if only an instance can tell the kind. A store in another language has no
    signature, so its `parameters` are the options that it was given. `setup` and `peer` are
    configured in the same way, from the same options.
    """

    target: Target
    factory: Factory
    parameters: frozendict[str, bool]
    contracts: Sequence[Contract]
    settings: Settings
    contract: Contract | None = None
    values: frozendict[str, Any] = attrs.field(factory=frozendict, repr=False)
    setup: StoreConfig | None = None
    peer: StoreConfig | None = None

    @classmethod
    def load(cls, target: Target, contracts: Sequence[Contract], settings: Settings) -> StoreConfig:
        if target.peer is not None:
            contracts = tuple(map(add_interop_clauses, contracts))
        kinds = {contract.kind: contract for contract in contracts}
        if target.kind is not None and target.kind not in kinds:
            raise UnusableError(f"unknown kind {target.kind!r}: use one of {', '.join(kinds)}.")
        factory = target.load()
        register_secrets("", factory)
        parameters = frozendict(_get_parameters(factory))
        config = cls(target, factory, parameters, contracts, settings, kinds.get(target.kind or ""))
        if target.setup is not None:
            setup = cls.load(target.resolve_related(target.setup), contracts, settings)
            config = attrs.evolve(config, setup=setup)
        if target.peer is not None:
            peer = cls.load(target.resolve_related(target.peer), contracts, settings)
            config = attrs.evolve(config, peer=peer)
        for name, value in target.options.items():
            config = config.with_option(name, value)
        return config

    @property
    def external_command(self) -> ExternalCommand | None:
        """What runs the store, if it is in another language."""
        return self.factory if isinstance(self.factory, ExternalCommand) else None

    def translate_name(self, name: str) -> str:
        """A method, attribute or parameter of the contract, as this store names it."""
        return to_camel_case(name) if self.external_command else name

    def accepts_parameter(self, name: str) -> bool:
        return name in self.parameters or self.external_command is not None

    def list_parts(self) -> list[StoreConfig]:
        """Itself, and what else receives its options and its storage."""
        return [self, *filter(None, [self.setup, self.peer])]

    def accepts_option(self, name: str) -> bool:
        return any(part.accepts_parameter(name) for part in self.list_parts())

    def list_parameter_names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.list_parts() for name in part.parameters))

    def list_bound_values(self) -> dict[str, object]:
        """The user's arguments for its own factory: options, fixtures and those of a `partial`."""
        return {**get_bound_arguments(self.factory), **self.values}

    def select_arguments(self, available: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments of its factory, given the values of the kit's parameters."""
        selected = {name: available[name] for name in available if self.accepts_parameter(name)}
        return selected | dict(self.values)

    def with_option(self, name: str, value: object) -> StoreConfig:
        """Gives `value` to each of its parts that accepts `name`."""
        if name in KIT_PARAMETERS or name in map(self.translate_name, KIT_PARAMETERS):
            raise UnusableError(f"the kit sets {name!r} itself: leave that option out.")
        if not self.accepts_option(name):
            names = ", ".join(self.list_parameter_names()) or "nothing"
            raise UnusableError(f"{self.target.name} has no parameter {name!r}. It takes {names}.")
        config = self
        if self.setup and self.setup.accepts_option(name):
            config = attrs.evolve(config, setup=self.setup.with_option(name, value))
        if self.peer and self.peer.accepts_option(name) and name not in self.peer.target.options:
            config = attrs.evolve(config, peer=self.peer.with_option(name, value))
        if not self.accepts_parameter(name):
            return config
        is_json = isinstance(value, str | int | float | Path | list | dict | None)
        if self.external_command and not is_json:
            raise UnusableError(f"the option {name!r} cannot be sent to another process as JSON.")
        parameters = self.parameters | {name: self.parameters.get(name, False)}
        return attrs.evolve(config, parameters=parameters, values=self.values | {name: value})

    def list_missing_parameters(self) -> list[str]:
        missing = (
            name
            for part in self.list_parts()
            for name, is_required in part.parameters.items()
            if is_required and name not in (*KIT_PARAMETERS, *part.values)
        )
        return list(dict.fromkeys(missing))

    def describe_parameter_fix(self, *names: str) -> str:
        """How to let the kit set one of these parameters."""
        alternatives = " or ".join(f"`{self.translate_name(name)}`" for name in names)
        if self.external_command:
            return f"make it honour the {alternatives} that it is given"
        return f"give its factory a {alternatives} parameter"

    def make_redactor(self) -> Redactor:
        return Redactor({**part.list_bound_values() for part in reversed(self.list_parts())})
