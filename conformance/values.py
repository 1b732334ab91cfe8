"""Copying and comparing JSON values as the contract defines equality."""

import itertools
import marshal
import sys
from collections.abc import Collection, Iterable
from typing import Any

from pytest_sema.conformance.support.reprs import USER_ERRORS, format_object

Json = Any
Record = dict[str, Any]

# Version 2 writes no back-references, so equal values in the same key order give equal bytes.
_MARSHAL_VERSION = 2
MAX_DEPTH = 200
# Sizes count values. A longer string than this counts as one value for each such length.
_STRING_UNIT_LENGTH = 128
# Shared references may add this many values, and this multiple of the distinct ones.
_MAX_REPEATED_SIZE = 2**20
_MAX_EXPANSION = 16
_MAX_SUBCLASS_SIZE = 2**23
_PLACEHOLDER_TAG = "not JSON"
# A value within these limits is within all of the above, however it shares references.
_MAX_SMALL_LENGTH = 512
_MAX_SMALL_CONTAINER_COUNT = MAX_DEPTH
_MAX_FLOAT = sys.float_info.max


def clone(value: Json) -> Json:
    return marshal.loads(marshal.dumps(value, _MARSHAL_VERSION))


def clone_arguments(args: Record) -> Record:
    """Like `clone`, but faster. A string is copied too, so that a store cannot compare by `is`."""
    copy = args.copy()
    for name, value in args.items():
        copy[name] = (value + " ")[:-1] if type(value) is str else clone(value)
    return copy


def get_max_json_bytes(value: Json) -> int:
    """A fast upper bound: no byte of a value takes more than six as JSON."""
    return 6 * len(marshal.dumps(value, _MARSHAL_VERSION))


def snapshot(value: object) -> Json:
    """A private copy of what a store returned, safe to compare, print and send to another process.

    Subclasses of the JSON types become the base types. Anything else becomes a placeholder, which
    equals no JSON value. So does all of `value`, if it is too deep or expands too far.
    """
    if type(value) is str or value is None or type(value) is bool:
        return value
    if (copy := _copy_small_json(value)) is not None:
        return copy
    copier = _Copier()
    try:
        copy = copier.copy(value, 0)
    except _LimitError as error:
        return _make_placeholder(f"<{type(value).__name__} {error}>")
    if copier.repeated_size > _MAX_REPEATED_SIZE + _MAX_EXPANSION * copier.distinct_size:
        size = copier.distinct_size + copier.repeated_size
        return _make_placeholder(
            f"<{type(value).__name__} whose shared references expand to over "
            f"2**{size.bit_length() - 1} values>"
        )
    return copy


def _copy_small_json(value: Any) -> Json:
    """The fast path of `snapshot`. `None` unless `value` is a small container of exact types."""
    if (type(value) is not dict and type(value) is not list) or len(value) > _MAX_SMALL_LENGTH:
        return None
    copies: list[Any] = [value.copy()]
    for copy in copies:
        if len(copies) > _MAX_SMALL_CONTAINER_COUNT:
            return None
        is_dict = type(copy) is dict
        for key, item in copy.items() if is_dict else enumerate(copy):
            if is_dict and (type(key) is not str or len(key) > _MAX_SMALL_LENGTH):
                return None
            item_type = type(item)
            if item_type is str:
                if len(item) > _MAX_SMALL_LENGTH:
                    return None
            elif item_type is dict or item_type is list:
                if len(item) > _MAX_SMALL_LENGTH:
                    return None
                copy[key] = item = item.copy()
                copies.append(item)
            elif item_type is int or item_type is float:
                if not abs(item) <= _MAX_FLOAT:
                    return None
            elif item is not None and item_type is not bool:
                return None
    return copies[0]


def _make_placeholder(text: str) -> tuple[str, str]:
    """A tuple, since `marshal` copies it and no model accepts it. `text` is what messages show."""
    return _PLACEHOLDER_TAG, text


def is_placeholder(value: object) -> bool:
    return (
        type(value) is tuple
        and len(value) == 2
        and type(value[0]) is type(value[1]) is str
        and value[0] == _PLACEHOLDER_TAG
    )


class _LimitError(Exception):
    """A value is too deep or too long to copy."""


class _Copier:
    """Copies each shared object once, and counts the values that repeating it would add."""

    __slots__ = ("_copies", "_subclass_size", "distinct_size", "repeated_size")

    def __init__(self) -> None:
        self.distinct_size = self.repeated_size = self._subclass_size = 0
        # By id: the original (so that its id is not reused), its copy, expanded size and depth.
        # `None` while the copy is in progress.
        self._copies: dict[int, tuple[object, Json, int, int] | None] = {}

    def copy(self, value: Any, depth: int) -> Json:
        identity, copies = id(value), self._copies
        if identity in copies:
            if (cached := copies[identity]) is None:
                return _make_placeholder("<circular reference>")
            if depth <= cached[3]:  # any deeper, and its contents might exceed MAX_DEPTH
                self.repeated_size += cached[2]
                return cached[1]
        if depth > MAX_DEPTH:
            raise _LimitError(f"nested more than {MAX_DEPTH} levels deep")
        size_before = self.distinct_size + self.repeated_size
        value_type = type(value)
        copy = value.copy() if value_type is dict or value_type is list else self._convert(value)
        value_type = type(copy)
        if value_type is dict:
            for key in copy:
                if type(key) is not str or len(key) > _STRING_UNIT_LENGTH:
                    copy = {self._copy_key(k, depth): item for k, item in copy.items()}
                    break
            pairs = copy.items()
        elif value_type is list:
            pairs = enumerate(copy)
        elif value_type is str:
            self.distinct_size += len(copy) // _STRING_UNIT_LENGTH
            copies[identity] = value, copy, len(copy) // _STRING_UNIT_LENGTH, MAX_DEPTH
            return copy
        else:
            return copy
        copies[identity] = None
        self.distinct_size += len(copy)
        for key, item in pairs:
            value_type = type(item)
            if value_type is str:
                if len(item) <= _STRING_UNIT_LENGTH:
                    continue
            elif value_type is int:
                if item.bit_length() < 1024:
                    continue
            elif item is None or value_type is bool:
                continue
            elif (value_type is list or value_type is dict) and not item:
                copy[key] = value_type()
                continue
            copy[key] = self.copy(item, depth + 1)
        size = self.distinct_size + self.repeated_size - size_before
        copies[identity] = value, copy, size, depth
        return copy

    def _copy_key(self, key: object, depth: int) -> str:
        """Always a string, since JSON encoding would drop or coerce any other key."""
        if issubclass(type(key), str):
            return str(self.copy(key, depth))
        return f"<non-string key {format_object(key)}>"

    def _convert(self, value: Any) -> Json:
        """`value` as its JSON base type, with its items not yet copied, or a placeholder."""
        if value is None or type(value) is bool or is_placeholder(value):
            return value
        try:
            if isinstance(value, str):
                return str.__str__(value)
            if isinstance(value, int | float):
                number = int.__int__(value) if isinstance(value, int) else float.__float__(value)
                if abs(number) <= _MAX_FLOAT:
                    return number
                if type(number) is int:
                    return _make_placeholder(f"<int of {number.bit_length():,} bits>")
            elif isinstance(value, dict):
                return dict(self._read_items(value.items()))
            elif isinstance(value, list):
                return self._read_items(value)
            elif type(value) is sentinel:
                return _make_placeholder(str.__str__(repr(value)))
        except _LimitError:
            raise
        except USER_ERRORS as error:
            return _make_placeholder(f"<{type(value).__name__} that raises {type(error).__name__}>")
        return _make_placeholder(format_object(value))

    def _read_items(self, iterable: Iterable[Any]) -> list[Any]:
        """A subclass may be an infinite iterable."""
        items = list(itertools.islice(iterable, _MAX_SUBCLASS_SIZE + 1 - self._subclass_size))
        self._subclass_size += len(items)
        if self._subclass_size > _MAX_SUBCLASS_SIZE:
            raise _LimitError(f"that yields more than {_MAX_SUBCLASS_SIZE:,} values")
        return items


def is_number(value: Json) -> bool:
    return type(value) in (int, float)


def is_json_equal(expected: Json, actual: Json) -> bool:
    """Numbers compare as doubles, `true` is not `1`, and key order is ignored."""
    return (
        marshal.dumps(expected, _MARSHAL_VERSION) == marshal.dumps(actual, _MARSHAL_VERSION)
        or find_difference(expected, actual) is None
    )


def is_record_equal(expected: Record, actual: Json, optional: Collection[str]) -> bool:
    """Like `is_json_equal`, but an optional field that is `None` counts as absent."""
    return is_json_equal(expected, actual) or (
        type(actual) is dict
        and is_json_equal(omit_none_fields(expected, optional), omit_none_fields(actual, optional))
    )


def omit_none_fields(record: Record, optional: Collection[str]) -> Record:
    return {key: item for key, item in record.items() if item is not None or key not in optional}


ABSENT = sentinel("ABSENT", repr="absent")


def find_difference(expected: Json, actual: Json) -> tuple[str, Json, Json] | None:
    """The path of the first difference, as Python subscripts, and both values at that path."""
    if type(expected) is dict and type(actual) is dict:
        pairs = [(k, expected.get(k, ABSENT), actual.get(k, ABSENT)) for k in expected | actual]
    elif type(expected) is list and type(actual) is list and len(expected) == len(actual):
        pairs = list(zip(range(len(actual)), expected, actual, strict=True))
    elif is_number(expected) and is_number(actual):
        is_double = abs(actual) < 2**1024 - 2**970
        is_equal = expected == actual or (is_double and float(expected) == float(actual))
        return None if is_equal else ("", expected, actual)
    else:
        return (
            None
            if type(expected) is type(actual) and expected == actual
            else ("", expected, actual)
        )
    for key, left, right in pairs:
        if mismatch := find_difference(left, right):
            return f"[{format_object(key)}]{mismatch[0]}", mismatch[1], mismatch[2]
    return None


def scramble(value: object) -> None:
    """Mutate every list and dict in `value`, as a caller that reuses it might.

    A subclass is mutated only through its own methods, so a read-only one is unchanged.
    """
    pending, visited, is_finite = [value], {}, False
    while pending:
        item = pending.pop()
        item_type = type(item)
        if item is None or issubclass(item_type, (str, int, float)) or id(item) in visited:
            continue
        if not (is_finite or item_type is dict or item_type is list):  # it may be infinite
            if is_placeholder(snapshot(value)):
                return
            is_finite = True
        visited[id(item)] = item
        try:
            if isinstance(item, dict):
                pending += [child for _, child in item.items()]
                item["scrambled"] = True
            elif isinstance(item, list):
                pending += iter(item)
                item.append({"title": "scrambled"})
        except USER_ERRORS:
            continue
