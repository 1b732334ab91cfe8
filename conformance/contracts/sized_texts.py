"""Texts that combine each size threshold with each class of character."""

import itertools
from collections.abc import Iterator

from pytest_sema.reference.encoding import compact_json

_ASTRAL = "\U0001f600"
# UTF-8 sequences of one to four bytes, then JSON's two-byte and six-byte escapes.
CHARACTER_CLASSES = ("x", "\u00e9", "\u4e2d", _ASTRAL, '"', "\x01")
# The usual sizes of pages, buffers and columns.
_THRESHOLDS = (4 * 1024, 32 * 1024, 64 * 1024)
_UTF16_THRESHOLD = (128 * 1024, _ASTRAL)  # 65,536 UTF-16 code units


def make_sized_text(character: str, byte_count: int) -> str:
    """Repeat `character` after ASCII padding, to take `byte_count` bytes inside a JSON string."""
    width = len(compact_json(character).encode()) - len('""')
    return "a" * (byte_count % width) + character * (byte_count // width)


def list_threshold_texts(max_bytes: int) -> Iterator[list[str]]:
    """Yield, for each threshold and class, the texts one byte under, at and one byte over it.

    Their padding differs, so whatever a store writes before them, a boundary at that threshold or
    a lower one splits a character in at least one.
    """
    pairs = [*itertools.product(_THRESHOLDS, CHARACTER_CLASSES), _UTF16_THRESHOLD]
    for threshold, character in pairs:
        if threshold < max_bytes:
            yield [make_sized_text(character, threshold + offset) for offset in (-1, 0, 1)]
