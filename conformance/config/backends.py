"""Stores that are attributes of a backend, as in `module:Backend.runs`."""

import functools
from collections.abc import Callable
from typing import Any

import attrs


@attrs.frozen
class BackendFactory:
    """Builds the backend. The handle selects `attribute` from it, and closes the backend."""

    factory: Callable[..., Any]
    attribute: str

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.factory

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.factory(*args, **kwargs)


def bind_attribute(factory: Callable[..., Any], attribute: str) -> Callable[..., Any]:
    """A `functools.partial` stays outermost, where its arguments are redacted and serialized."""
    if isinstance(factory, functools.partial):
        backend_factory = bind_attribute(factory.func, attribute)
        return functools.partial(backend_factory, *factory.args, **factory.keywords)
    return BackendFactory(factory, attribute)


def split_attribute(factory: Callable[..., Any]) -> tuple[Callable[..., Any], str | None]:
    """The class or function that `factory` calls, and the attribute that is the store, if any."""
    while isinstance(factory, functools.partial):
        factory = factory.func
    if isinstance(factory, BackendFactory):
        return split_attribute(factory.factory)[0], factory.attribute
    return factory, None
