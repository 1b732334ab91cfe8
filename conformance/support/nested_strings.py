"""Finding the named strings inside a factory or one of its arguments."""

import collections
import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from pytest_sema.conformance.support.signatures import get_signature

_MAX_DEPTH = 6
_MAX_VALUE_COUNT = 2000


def find_nested_strings(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield each string with its key, attribute or parameter name, breadth first."""
    queue = collections.deque([(name, value, 0)])
    capacity = _MAX_VALUE_COUNT
    while queue:
        name, value, depth = queue.popleft()
        # Inspecting a user's object may raise anything, and must not fail a check.
        with contextlib.suppress(Exception):
            if isinstance(value, str):
                yield name, str.__str__(value)
            elif isinstance(value, bytes):
                yield name, value.decode(errors="replace")
            elif depth < _MAX_DEPTH:
                for key, member in itertools.islice(_get_members(name, value), capacity):
                    queue.append((key, member, depth + 1))
                    capacity -= 1


def get_bound_arguments(factory: object) -> dict[str, object]:
    """The arguments of a `functools.partial`, positional ones included, by parameter name."""
    if not isinstance(factory, functools.partial):
        return {}
    positional: Mapping[str, object] = {"args": factory.args} if factory.args else {}
    with contextlib.suppress(TypeError, ValueError):
        positional = get_signature(factory.func).bind_partial(*factory.args).arguments
    bound = {
        name: value for name, value in positional.items() if value is not functools.Placeholder
    }
    return get_bound_arguments(factory.func) | bound | factory.keywords


def _get_members(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, int | float | ModuleType | None):
        return
    if isinstance(value, Mapping):
        yield from ((str(key), item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset) and not hasattr(value, "_fields"):
        for previous, item in itertools.pairwise(itertools.chain([None], value)):
            flag = previous if isinstance(previous, str) else ""
            yield flag if flag.startswith("--") and "=" not in flag else name, item
    elif isinstance(value, functools.partial):
        yield from get_bound_arguments(value).items()
        yield name, value.func
    elif inspect.ismethod(value):
        yield from ((name, value.__self__), (name, value.__func__))
    elif inspect.isfunction(value) or inspect.isclass(value):
        yield from _get_factory_members(value)
    else:
        yield from getattr(value, "__dict__", {}).items()
        for owner in type(value).__mro__:
            for key, member in vars(owner).items():
                # URL types expose `password` as a property. No other property is evaluated.
                is_field = inspect.ismemberdescriptor(member) or isinstance(member, str)
                if (is_field and not key.startswith("__")) or key == "password":
                    yield key, getattr(value, key, None)
        if isinstance(value, tuple):
            yield from zip(getattr(value, "_fields", ()), value, strict=False)


def _get_factory_members(factory: Any) -> Iterator[tuple[str, object]]:
    """Its parameter defaults, its closure, and the constants of its class and module."""
    with contextlib.suppress(TypeError, ValueError):
        for name, parameter in get_signature(factory).parameters.items():
            if parameter.default is not parameter.empty:
                yield name, parameter.default
    function = inspect.unwrap(factory)
    if inspect.isfunction(function):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            yield name, cell.cell_contents
    for owner in (*getattr(factory, "__mro__", ()), sys.modules[factory.__module__]):
        for name, member in vars(owner).items():
            if isinstance(member, str | dict) and not name.startswith("__"):
                yield name, member
