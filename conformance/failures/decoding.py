"""Decoding untrusted JSON into `attrs` classes, with size limits and without type coercion."""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import attrs
import cattrs

from pytest_sema.conformance.literals import format_value
from pytest_sema.conformance.program import Case, ScheduleEntry, Step
from pytest_sema.conformance.values import MAX_DEPTH, Json

MAX_FILE_BYTES = 128 * 2**20
MAX_VALUE_COUNT = 1_000_000
TYPE_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "a boolean",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
_STRING_WITHOUT_ESCAPES = re.compile('"[^"]*"?')
_BRACKET = re.compile(r"[\[\]{}]")
_CONVERTER = cattrs.Converter()


def decode_json(content: bytes) -> Json:
    """The limits are checked first, since a parsed value takes many times the size of its text."""
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES // 2**20} MiB")
    text = content.decode(json.detect_encoding(content), "surrogatepass")
    # Each value has at most two strings: itself and its key.
    punctuation, string_count = _STRING_WITHOUT_ESCAPES.subn(
        "", text.replace("\\\\", "").replace('\\"', ""), 2 * MAX_VALUE_COUNT
    )
    value_count = sum(map(punctuation.count, ",[{"))
    if value_count > MAX_VALUE_COUNT or string_count == 2 * MAX_VALUE_COUNT:
        raise ValueError(f"it has over {MAX_VALUE_COUNT:,} values")
    depth = 0
    for bracket in itertools.islice(_BRACKET.finditer(punctuation), 2 * MAX_VALUE_COUNT):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
    return json.loads(text)


def structure_value[T](value: Json, cls: type[T], path: str = "") -> T:
    """Raises `ValueError` for the first invalid field, naming it by `path` and its subpath."""
    try:
        return _CONVERTER.structure(value, cls)
    except (ValueError, cattrs.ClassValidationError) as error:
        raise ValueError((path + _describe_error(error)).removeprefix(".")) from None


def _describe_error(error: Exception) -> str:
    match error:
        case cattrs.ClassValidationError():
            field_errors, other_errors = error.group_exceptions()
            for cause, note in field_errors:
                return f".{note.name}{_describe_error(cause)}"
            return _describe_error(other_errors[0])
        case cattrs.ForbiddenExtraKeysError():
            return f".{min(error.extra_fields)} is unknown"
        case KeyError():
            return " is missing"
        case ValueError():
            return str(error)
    raise error


def _get_base_type(cls: Any) -> Any:
    return str if get_origin(cls) is Literal else get_origin(cls) or cls


def _require_type(value: Json, cls: Any) -> Any:
    expected = _get_base_type(cls)
    if type(value) is not expected:
        raise ValueError(f" is {format_value(value, 60)}, not {TYPE_NAMES[expected]}")
    return value


def _structure_tuple(value: Json, cls: Any) -> tuple[Any, ...]:
    """Stops at the first error. The default hook would keep an exception for every item."""
    item_type, items = get_args(cls)[0], enumerate(_require_type(value, list))
    return tuple(structure_value(item, item_type, f"[{index}]") for index, item in items)


@_CONVERTER.register_structure_hook_factory(attrs.has)
def _make_class_hook(cls: type) -> Callable[[Json, type], Any]:
    structure_fields: Callable[[Json, type], Any] = cattrs.gen.make_dict_structure_fn(
        cls, _CONVERTER, _cattrs_forbid_extra_keys=cls in (Step, ScheduleEntry)
    )
    # A default for a missing part of a case would replay a different program.
    required_names = attrs.fields_dict(Case).keys() if cls is Case else set[str]()

    def structure_object(value: Json, _: type) -> Any:
        if missing_names := required_names - _require_type(value, dict).keys():
            raise ValueError(f".{min(missing_names)} is missing")
        return structure_fields(value, cls)

    return structure_object


for _primitive in (bool, int, str):
    _CONVERTER.register_structure_hook(_primitive, _require_type)
_CONVERTER.register_structure_hook_func(lambda c: _get_base_type(c) in (dict, str), _require_type)
_CONVERTER.register_structure_hook_func(lambda c: _get_base_type(c) is tuple, _structure_tuple)
