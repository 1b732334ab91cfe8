"""The TypeScript calling convention: camelCase names, and keywords in a final options object."""

import re
from collections.abc import Iterator, Mapping

from pytest_sema.conformance.shapes import PAYLOAD, Shape
from pytest_sema.conformance.values import Json

_IRREGULAR_NAMES = {"expect_rev": "rev"}


def to_camel_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])_([a-z])", lambda match: match[1].upper(), name)


def to_options_object[T](keywords: Mapping[str, T]) -> dict[str, T]:
    return {
        _IRREGULAR_NAMES.get(name) or to_camel_case(name): item for name, item in keywords.items()
    }


def remove_absent_fields(shape: Shape, value: Json) -> Iterator[list[str | int]]:
    """Removes each declared optional field that is `None`, and yields its path.

    The declarations allow `undefined` there but not `null`, unless the field is a payload.
    """
    if isinstance(shape, list) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([index, *path] for path in remove_absent_fields(shape[0], item))
    elif isinstance(shape, dict) and isinstance(value, dict):
        for declared, field_shape in shape.items():
            key = declared.rstrip("?")
            if key != declared and field_shape is not PAYLOAD and value.get(key, ...) is None:
                del value[key]
                yield [key]
            elif isinstance(field_shape, dict | list):
                yield from (
                    [key, *path] for path in remove_absent_fields(field_shape, value.get(key))
                )
