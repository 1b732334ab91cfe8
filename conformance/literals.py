"""Formatting JSON values as compact Python expressions."""

import contextlib
import dataclasses
import functools
import gc
import re
from collections import deque

import attrs

from pytest_sema.conformance.program import ROUND, ROUND_SUM
from pytest_sema.conformance.support.redaction import redact_identifier
from pytest_sema.conformance.support.reprs import USER_ERRORS
from pytest_sema.conformance.values import Json, is_placeholder, snapshot

# Possessive, or the regex engine keeps a backtracking frame for each character.
_LONG_RUN = re.compile(r"(.)\1{39,}+", re.DOTALL)
_LONG_HEX = re.compile("[0-9a-f]{40,}")
_MAX_REPR_SIZE = 10_000
_REDACTION_MARGIN = 512
NOISE_POWER = 375_000
NOISE_SOURCE = f"format(7**{NOISE_POWER}, 'x')"


@functools.cache
def get_noise_text() -> str:
    """Over 256 KiB of text that compresses only to half its size, and has a short expression."""
    return format(7**NOISE_POWER, "x")


def format_literal(value: Json, *, in_loop: bool = False) -> str:
    """An expression for `value`. It is ASCII, so that homoglyphs are distinguishable."""
    return _format_json(snapshot(value), in_loop)


def _format_json(value: Json, in_loop: bool) -> str:
    if is_placeholder(value):
        return str(value[1].encode("ascii", "backslashreplace").decode())
    if isinstance(value, dict):
        pairs = (f"{k!a}: {_format_json(item, in_loop)}" for k, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    # Compared as text, since `1 == True`.
    if isinstance(value, list) and len(value) > 4 and len(set(map(ascii, value))) == 1:
        return f"[{_format_json(value[0], False)} for _ in range({len(value)})]"
    if isinstance(value, list):
        return "[" + ", ".join(_format_json(item, in_loop) for item in value) + "]"
    if not isinstance(value, str):
        return ascii(value)
    if in_loop and (offset := ROUND_SUM.fullmatch(value)):
        return f"{offset[1]} + i"
    if in_loop and ROUND in value:
        return "f" + ascii(value.replace(ROUND, "{i}"))
    if _LONG_HEX.fullmatch(value) and (start := get_noise_text().find(value)) >= 0:
        return f"{NOISE_SOURCE}[{start}:{start + len(value)}]"
    parts, start = [], 0
    for run in _LONG_RUN.finditer(value):
        parts += [ascii(value[start : run.start()]), f"{run[1]!a} * {len(run[0])}"]
        start = run.end()
    parts.append(ascii(value[start:]))
    return " + ".join(part for part in parts if part != "''") or "''"


def format_value(value: Json, width: int = 160) -> str:
    return truncate_text(format_literal(value), width)


def format_result(value: object) -> str:
    """`ascii`, for what a runtime component returned, which need not be JSON or be printable."""
    with contextlib.suppress(*USER_ERRORS):
        if not _exceeds_repr_limit(value):
            return ascii(value)
    return format_literal(value)


def _exceeds_repr_limit(value: object) -> bool:
    """Counts the values that `repr` would visit, a shared one each time."""
    pending, size = [value], 0
    while pending and size < _MAX_REPR_SIZE:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item) // 16
        elif (
            isinstance(item, dict | list | tuple | set | deque)
            or attrs.has(type(item))
            or dataclasses.is_dataclass(item)
        ):
            children = [child for child in gc.get_referents(item) if not isinstance(child, type)]
            pending += children
            size += len(children)
    return size >= _MAX_REPR_SIZE


def truncate_text(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    # Redacted first, or part of a password could remain. The margin bounds the cost on long text.
    head = redact_identifier(text[: width + _REDACTION_MARGIN])
    tail = redact_identifier(text[-_REDACTION_MARGIN:])
    return head if len(head) <= width else f"{head[: width - 25]} ... {tail[-20:]}"
