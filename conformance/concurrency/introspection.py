"""Inspecting a store's objects without running any of their code.

`isinstance` reads `__class__`, which a dead `weakref.proxy` or a lazy proxy answers by raising.
"""

from collections.abc import Mapping
from typing import Any

_TYPE_DESCRIPTORS = vars(type)
_IMMUTABLE_TYPE_FLAG = 1 << 8  # no class statement sets it


def has_type(value: object, types: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), types)


def get_namespace(owner: object) -> Mapping[str, Any]:
    """`vars` of a class or a module."""
    if has_type(owner, type):
        return _TYPE_DESCRIPTORS["__dict__"].__get__(owner)  # type: ignore[no-any-return]
    return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]


def get_class_module(cls: object) -> str | None:
    try:
        name = _TYPE_DESCRIPTORS["__module__"].__get__(cls)
    except AttributeError:
        return None
    return name if type(name) is str else None


def is_extension_type(cls: type) -> bool:
    return bool(_TYPE_DESCRIPTORS["__flags__"].__get__(cls) & _IMMUTABLE_TYPE_FLAG)


def has_method(cls: type, name: str) -> bool:
    return any(name in get_namespace(base) for base in _TYPE_DESCRIPTORS["__mro__"].__get__(cls))
