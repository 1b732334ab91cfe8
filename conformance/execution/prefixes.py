"""Unique ids and scopes, for storage that holds other rows than those of one execution."""

import re
import secrets

from pytest_sema.conformance.shapes import Role
from pytest_sema.conformance.values import Json
from pytest_sema.strategies.names import NAME_LIMIT

_DIGIT_COUNT = 10
_FAMILY_STEM = re.compile(r"(?=k\d\d)")
_NUMERIC_NAME = re.compile(r"(0*)([1-9]\d{0,3}(?:e\d)?)")
_PREFIXED_NAME = re.compile(rf"q\d{{{_DIGIT_COUNT}}}|^0*\d{{{_DIGIT_COUNT}}}\d{{1,4}}(e\d)?$")


class NamePrefix:
    """Adds a random token to names, and preserves what makes the names of a family collide.

    With `keep_prefixed`, a name that has a token already, as in a printed program, is unchanged.
    """

    def __init__(self, *, keep_prefixed: bool = False) -> None:
        smallest = 10 ** (_DIGIT_COUNT - 1)
        self._digits = str(smallest + secrets.randbelow(9 * smallest))
        self.token = f"q{self._digits}"
        self._keep_prefixed = keep_prefixed
        self._prefixed: dict[str, str] = {}
        self._originals: dict[str, str] = {}

    def add_to_name(self, role: Role, name: str) -> str:
        if name not in self._prefixed:
            if self._keep_prefixed and _PREFIXED_NAME.search(name):
                return name
            prefixed = self._prefixed[name] = self._insert_token(name)
            self._originals[prefixed] = name
        return self._prefixed[name]

    def _insert_token(self, name: str) -> str:
        if numeric := _NUMERIC_NAME.fullmatch(name):  # "7" and "007" stay equal as numbers
            return f"{numeric[1]}{self._digits}{numeric[2]}"
        # At each stem, so that leading characters, suffixes and joined keys are preserved.
        prefixed, stem_count = _FAMILY_STEM.subn(self.token, name)
        prefixed = prefixed if stem_count else self.token + name
        while len(name.encode()) <= NAME_LIMIT < len(prefixed.encode()):
            prefixed = self.token + prefixed[len(self.token) + 1 :]
        return prefixed

    def remove_from_result(self, result: Json) -> Json:
        """`result` with the original names. It is the same object if it has no prefixed name."""
        restored: Json = result
        if isinstance(result, str):
            ordinal, colon, name = result.partition(":")
            if colon and name in self._originals:
                restored = f"{ordinal}:{self._originals[name]}"
            restored = self._originals.get(result, restored)
        elif isinstance(result, dict):
            restored = {key: self.remove_from_result(item) for key, item in result.items()}
        elif isinstance(result, list):
            restored = [self.remove_from_result(item) for item in result]
        return result if restored is result or restored == result else restored
