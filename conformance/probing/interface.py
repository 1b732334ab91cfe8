"""Reading a store's kind from its methods and attributes, without calling it."""

import difflib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from pytest_sema.conformance.contract import Command, Contract
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.support.signatures import get_signature

_MIN_NAME_SIMILARITY = 0.85


class KindMismatchError(UnusableError):
    """The store lacks a required method of the kind that it was loaded as."""


@attrs.frozen
class Interface:
    """`store` is a class or an instance. `translate_name` maps a contract's names to its names.

    If the store is an attribute of `backend`, that may declare its properties and `destroy()`.
    """

    store: object
    translate_name: Callable[[str], str] = str
    backend: object = None

    def has_method(self, name: str) -> bool:
        return callable(self.get_attribute(name))

    def get_attribute(self, name: str) -> Any:
        return getattr(self.store, self.translate_name(name), None)

    def get_property(self, name: str) -> Any:
        value = self.get_attribute(name)
        return getattr(self.backend, name, None) if value is None else value

    def implements(self, contract: Contract) -> bool:
        return not self._list_missing_methods(contract)

    def get_number(self, name: str, minimum: int) -> int | None:
        value = self.get_property(name)
        if value is None:
            return None
        if type(value) not in (int, float) or not minimum <= value < 2**53:
            label = self.translate_name(name)
            raise UnusableError(f"its {label} is {value!r}: make it a number, at least {minimum}.")
        return int(value)

    def _list_missing_methods(self, contract: Contract) -> list[str]:
        required = (name for name, command in contract.commands.items() if not command.optional)
        return [name for name in required if not self.has_method(name)]

    def find_matching_contracts(self, contracts: Sequence[Contract]) -> list[Contract]:
        """The contracts whose required methods it has, except those that another match extends."""
        matches = [
            contract
            for contract in contracts
            if not contract.requires_explicit_kind and self.implements(contract)
        ]
        return [
            a for a in matches if not any(a.commands.keys() < b.commands.keys() for b in matches)
        ]

    def detect_contract(self, contracts: Sequence[Contract]) -> Contract:
        matches = self.find_matching_contracts(contracts)
        if len(matches) == 1:
            return matches[0]
        if matches:
            kinds = " and ".join(contract.kind for contract in matches)
            raise UnusableError(
                f"its methods fit the kinds {kinds}: "
                f"name one, as in --sema-store={matches[0].kind}=..."
            )
        lines = [
            f"  {contract.kind}: "
            + (
                self._describe_missing_methods(contract)
                or f"must be named, as in --sema-store={contract.kind}=..."
            )
            for contract in sorted(
                contracts, key=lambda contract: len(self._list_missing_methods(contract)) or 99
            )
        ]
        summary = f"the factory gave a {type(self.store).__name__}, which is no kind of store."
        raise UnusableError("\n".join([f"{summary} Add what is missing:", *lines]))

    def _describe_missing_methods(self, contract: Contract) -> str:
        names = [
            self.translate_name(name)
            + (
                f" (not {similar})"
                if (similar := self._find_similar_method(name, contract))
                else ""
            )
            for name in self._list_missing_methods(contract)
        ]
        return f"lacks {', '.join(names)}" if names else ""

    def _find_similar_method(self, name: str, contract: Contract) -> str | None:
        def split_words(text: str) -> list[str]:
            return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text).lower().split("_")

        for candidate in dir(self.store):
            if candidate.startswith("_") or candidate in map(
                self.translate_name, contract.commands
            ):
                continue
            matcher = difflib.SequenceMatcher(
                None, "".join(split_words(name)), "".join(split_words(candidate))
            )
            is_abbreviation = len(split_words(candidate)) > 1 and set(
                split_words(candidate)
            ) <= set(split_words(name))
            if (matcher.ratio() >= _MIN_NAME_SIMILARITY or is_abbreviation) and callable(
                inspect.getattr_static(self.store, candidate, None)
            ):
                return candidate
        return None

    def validate_methods(self, contract: Contract) -> frozenset[str]:
        """Returns the offered methods. Raises for a missing one, a typo or a wrong signature."""
        if missing := self._describe_missing_methods(contract):
            raise KindMismatchError(
                f"as a {contract.kind} store it {missing}. Add that, or name its kind."
            )
        for name, command in contract.commands.items():
            if self.has_method(name):
                _check_signature(self.get_attribute(name), command)
            elif similar := self._find_similar_method(name, contract):
                raise UnusableError(
                    f"it has {similar} but no {self.translate_name(name)}: "
                    "rename it, or make it private if it is not that."
                )
        return frozenset(filter(self.has_method, contract.commands))


def _check_signature(method: Any, command: Command) -> None:
    try:
        signature = get_signature(method, follow_wrapped=False)
        if any(
            parameter.kind is parameter.VAR_POSITIONAL
            for parameter in signature.parameters.values()
        ):
            signature = get_signature(method)
    except ValueError:  # written in C
        return
    keywords = [name.rstrip("?") for name in command.keywords]
    required = [name for name in keywords if name in command.keywords]
    try:
        for passed in (keywords, required):
            signature.bind(*command.positional, **dict.fromkeys(passed))
    except TypeError as error:
        expected = [name.replace("?", "=None") for name in command.keywords]
        parameters = ", ".join(
            ["self", *command.positional, *(["*", *expected] if expected else [])]
        )
        raise UnusableError(
            f"{command.name} has the wrong signature ({error}): "
            f"make it {command.name}({parameters})."
        ) from None
