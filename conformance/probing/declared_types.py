"""Inferring from source code which class a factory builds, before its fixtures exist."""

import annotationlib
import ast
import collections.abc
import contextlib
import functools
import inspect
import textwrap
import typing
from collections.abc import Callable

_WRAPPER_TYPES = (
    collections.abc.Iterator,
    collections.abc.Generator,
    collections.abc.AsyncIterator,
    collections.abc.AsyncGenerator,
    collections.abc.Awaitable,
    contextlib.AbstractContextManager,
    contextlib.AbstractAsyncContextManager,
)


def infer_result_class(factory: Callable[..., object]) -> type | None:
    if inspect.isclass(factory):
        return factory
    annotation = _get_annotations(inspect.unwrap(factory)).get("return")
    while typing.get_origin(annotation) in _WRAPPER_TYPES:
        annotation = typing.get_args(annotation)[0]
    if annotation is typing.Self:
        annotation = getattr(factory, "__self__", None)
    return annotation if inspect.isclass(annotation) else None


def infer_attribute_classes(backend_class: type) -> dict[str, type]:
    """From annotations, property return types, and `self.name = Class(...)` in `__init__`."""
    classes: dict[str, object] = {}
    for base in reversed(backend_class.__mro__):
        classes |= _get_annotations(base) | _find_assigned_classes(base)
        for name, member in vars(base).items():
            if isinstance(member, property) and member.fget:
                classes[name] = infer_result_class(member.fget)
            elif isinstance(member, functools.cached_property):
                classes[name] = infer_result_class(member.func)
    return {name: value for name, value in classes.items() if inspect.isclass(value)}


def _get_annotations(definition: typing.Any) -> dict[str, object]:
    try:
        return typing.get_type_hints(definition, format=annotationlib.Format.FORWARDREF)
    except Exception:  # evaluating an annotation runs arbitrary code
        return {}


def _find_assigned_classes(base: type) -> dict[str, object]:
    try:
        constructor = vars(base)["__init__"]
        tree = ast.parse(textwrap.dedent(inspect.getsource(constructor)))
    except KeyError, OSError, SyntaxError, TypeError:
        return {}
    classes = {}
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], ast.Call(function)) | (
                ast.AnnAssign(ast.Attribute(ast.Name("self"), name), _, ast.Call(function))
            ):
                value: object = inspect.getmodule(constructor)
                for part in ast.unparse(function).split("."):
                    value = getattr(value, part, None)
                classes[name] = value
    return classes
