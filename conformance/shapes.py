"""The shape of a command's arguments: which parts are names, which are payload, which are fixed.

A shape is a `Role`, a list of one shape, or a dict of shapes whose optional keys end in "?".
A key that a dict shape does not list is an unknown field, and holds a payload. From shapes alone
the engine renames ids, detects unusual names, and shrinks records to valid records.
"""

import enum
import re
from collections.abc import Callable, Iterator

from pytest_sema.conformance.values import Json, omit_none_fields


class Role(enum.Enum):
    ID = enum.auto()
    SCOPE = enum.auto()
    NUMBERED_ID = enum.auto()  # "<number>:<id>"
    TEXT = enum.auto()
    PAYLOAD = enum.auto()
    UNKNOWN = enum.auto()  # a payload under a key that nothing declares
    FIXED = enum.auto()  # the model reads it, so the engine never changes it


ID, SCOPE, NUMBERED_ID, TEXT, PAYLOAD, UNKNOWN, FIXED = Role
type Shape = Role | list[Shape] | dict[str, Shape]

DROP = sentinel("DROP")
_NUMBERED_ID = re.compile(r"[0-9]{1,18}:.*", re.DOTALL)


def get_optional_fields(shape: dict[str, Shape]) -> frozenset[str]:
    return frozenset(key[:-1] for key in shape if key.endswith("?"))


def _get_field_shape(shape: dict[str, Shape], key: str) -> Shape:
    return shape[key] if key in shape else shape.get(f"{key}?", UNKNOWN)


def normalize_value(shape: Shape, value: Json) -> Json:
    """`value` without the optional fields that are `None`, at any depth."""
    if type(value) is not dict or not isinstance(shape, dict):
        return value
    present = omit_none_fields(value, get_optional_fields(shape))
    return {
        key: normalize_value(_get_field_shape(shape, key), item) for key, item in present.items()
    }


def transform(shape: Shape, value: Json, replace_leaf: Callable[[Role, Json], Json]) -> Json:
    """`value` with `replace_leaf` applied to each leaf. A field that becomes `DROP` is omitted."""
    if value is None and not isinstance(shape, Role):
        return replace_leaf(FIXED, None)
    if isinstance(shape, dict):
        fields = (
            (k, transform(_get_field_shape(shape, k), item, replace_leaf))
            for k, item in value.items()
        )
        return {key: item for key, item in fields if item is not DROP}
    if isinstance(shape, list):
        return [transform(shape[0], item, replace_leaf) for item in value]
    if shape is NUMBERED_ID:
        number, _, name = value.partition(":")
        return f"{number}:{replace_leaf(ID, name)}"
    return replace_leaf(shape, value)


def matches_shape(shape: Shape, value: Json) -> bool:
    if isinstance(shape, dict):
        return (
            isinstance(value, dict)
            and all(key in value for key in shape if not key.endswith("?"))
            and all(
                matches_shape(_get_field_shape(shape, key), item)
                or (item is None and key not in shape)
                for key, item in value.items()
            )
        )
    if isinstance(shape, list):
        return isinstance(value, list) and all(matches_shape(shape[0], item) for item in value)
    if shape is NUMBERED_ID:
        return isinstance(value, str) and bool(_NUMBERED_ID.fullmatch(value))
    return isinstance(value, str) or shape not in (ID, SCOPE, TEXT)


def describe_shape_mismatch(shape: Shape, value: Json, path: str) -> str:
    """Describe the innermost part of `value`, which is at `path`, that does not fit its shape."""
    if isinstance(shape, dict) and isinstance(value, dict):
        for key in shape:
            if not key.endswith("?") and key not in value:
                return f"{path}.{key} is missing"
        for key, item in value.items():
            if not matches_shape(_get_field_shape(shape, key), item) and (
                item is not None or key in shape
            ):
                return describe_shape_mismatch(_get_field_shape(shape, key), item, f"{path}.{key}")
    if isinstance(shape, list) and isinstance(value, list):
        for index, item in enumerate(value):
            if not matches_shape(shape[0], item):
                return describe_shape_mismatch(shape[0], item, f"{path}[{index}]")
    if isinstance(shape, Role):
        expected = "in the form <number>:<id>" if shape is NUMBERED_ID else "a string"
    else:
        expected = "an object" if isinstance(shape, dict) else "an array"
    return f"{path} is not {expected}"


def iter_fixed_fields(shape: Shape, value: Json, name: str = "") -> Iterator[tuple[str, Json]]:
    """The name and value of each `FIXED` field, except optional ones that are `None`."""
    if shape is FIXED:
        yield name, value
    elif isinstance(shape, dict):
        for key, item in value.items():
            if item is not None or key in shape:
                yield from iter_fixed_fields(_get_field_shape(shape, key), item, key)
    elif isinstance(shape, list):
        for item in value:
            yield from iter_fixed_fields(shape[0], item, name)


def list_smaller_values(shape: Shape, value: Json) -> Iterator[Json]:
    """Smaller values of the same shape, largest reduction first."""
    if isinstance(value, dict) and (isinstance(shape, dict) or shape in (PAYLOAD, UNKNOWN)):
        fields = shape if isinstance(shape, dict) else {}
        for key in value:
            if key not in fields:
                yield {other: item for other, item in value.items() if other != key}
        if not isinstance(shape, dict):
            yield from value.values()
        for key, item in value.items():
            yield from (
                value | {key: smaller}
                for smaller in list_smaller_values(_get_field_shape(fields, key), item)
            )
    elif isinstance(value, list) and shape is not FIXED:
        if len(value) > 4:
            yield from (value[: len(value) // 2], value[len(value) // 2 :])
        yield from (value[:index] + value[index + 1 :] for index in range(len(value)))
        if not isinstance(shape, list):
            yield from value
        for index, item in enumerate(value):
            for smaller in list_smaller_values(
                shape[0] if isinstance(shape, list) else PAYLOAD, item
            ):
                yield [*value[:index], smaller, *value[index + 1 :]]
    elif isinstance(value, str) and len(value) > 1 and shape in (TEXT, PAYLOAD, UNKNOWN):
        yield value[: len(value) // 2]
        yield value[len(value) // 2 :]
        if len(value) < 16:
            yield from (value[1:], value[:-1])
