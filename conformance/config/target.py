"""A store as the user names it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from pytest_sema.conformance.config.backends import bind_attribute, split_attribute
from pytest_sema.conformance.config.external_commands import ExternalCommand, find_external_command
from pytest_sema.conformance.config.loading import Factory, load_factory
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.support.redaction import redact_target


@attrs.frozen
class Target:
    """A store to check: a factory, or its `module:name`, and its kind unless that is detected.

    With `attribute`, the factory builds a backend, and the store is that attribute of it. `setup`
    and `peer` are as `--sema-setup` and `--sema-peer`.
    """

    factory: Factory | str
    kind: str | None = None
    options: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    directory: Path = attrs.Factory(Path.cwd)
    attribute: str | None = attrs.field(default=None, kw_only=True)
    setup: Factory | str | Target | None = attrs.field(default=None, kw_only=True)
    peer: Factory | str | Target | None = attrs.field(default=None, kw_only=True)

    @classmethod
    def parse(cls, text: str, directory: Path) -> Target:
        """From `[kind=]module:name`, `[kind=]file:name` or `kind=exec:command`."""
        kind, equals, factory_name = text.partition("=")
        if equals and kind.strip().isidentifier():
            return cls(factory_name.strip(), kind.strip(), directory=directory)
        return cls(text.strip(), directory=directory)

    @property
    def name(self) -> str:
        name = self.factory_name
        if self.attribute and ":" not in name:  # the default export of a Node module
            name += ":default"
        return f"{name}.{self.attribute}" if self.attribute else name

    @property
    def factory_name(self) -> str:
        if isinstance(self.factory, str):
            return redact_target(self.factory)
        if isinstance(self.factory, ExternalCommand):
            return redact_target(self.factory.name)
        factory, _ = split_attribute(self.factory)
        definition = factory if hasattr(factory, "__qualname__") else type(factory)
        return f"{definition.__module__}:{definition.__qualname__}"

    def load(self) -> Factory:
        if isinstance(self.factory, str):
            command = find_external_command(self.factory, self.directory)
            if command is not None:
                return command.with_attribute(self.attribute) if self.attribute else command
            factory = load_factory(self.factory, self.directory)
        elif callable(self.factory):
            factory = self.factory
        else:
            raise UnusableError(
                f"a {type(self.factory).__name__} is not a factory: give a class, or a function "
                "that makes a store."
            )
        return bind_attribute(factory, self.attribute) if self.attribute else factory

    def resolve_related(self, related: Factory | str | Target) -> Target:
        """`related` as a target, whose relative paths start where this one's do."""
        return related if isinstance(related, Target) else Target(related, directory=self.directory)
