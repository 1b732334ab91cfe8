"""Access to a user's registry port that tolerates missing features.

A port may omit methods that its hosts never call. A missing method, keyword or result attribute
therefore raises `MissingFeatureError`, which marks the current clause as not verified.
"""

import contextlib
import inspect
from collections.abc import Awaitable, Iterator, Mapping
from typing import Any, Self

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.literals import format_result
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.support.signatures import get_signature


class MissingFeatureError(Exception):
    """The argument names the method, keyword or attribute that the port lacks."""


class ClauseChecker:
    """Assertions under one clause. As a context manager, it handles `MissingFeatureError`."""

    def __init__(self, part: RuntimePart, clause_id: str) -> None:
        self.part, self._clause_id = part, clause_id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if is_missing := isinstance(error, MissingFeatureError):
            self.part.context.unverified[self._clause_id] = UnverifiedReason(
                f"the port has no {error}", "add it, as the reference has it"
            )
        return is_missing

    def expect(self, condition: object, expected: str, actual: object) -> None:
        __tracebackhide__ = True
        self.part.expect(self._clause_id, condition, expected, actual)

    def expect_one_of(self, description: str, actual: object, *allowed: object) -> None:
        """Assert that `actual` equals one of `allowed`."""
        __tracebackhide__ = True
        if actual in allowed:
            self.expect(True, "", "")
        else:
            expected = f"{description}: {' or '.join(map(ascii, allowed))}"
            self.expect(False, expected, format_result(actual))


def copy_string(text: str) -> str:
    """Return an equal string with a new identity, which exposes comparisons with `is`."""
    return text.encode().decode()


class PortProxy:
    """A proxy for the registry, one of its methods, or one of its results."""

    def __init__(self, target: Any, name: str) -> None:
        self._target, self._name = target, name

    def __getattr__(self, attribute: str) -> Any:
        name = f"{self._name}.{attribute}"
        try:
            return _wrap_value(getattr(self._target, attribute), name)
        except AttributeError:
            raise MissingFeatureError(name) from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_unwrap_value, args))
        kwargs = {name: _unwrap_value(value) for name, value in kwargs.items()}
        try:
            with self._translate_not_implemented():
                result = self._target(*args, **kwargs)
        except TypeError:
            self._check_signature(args, kwargs)
            raise
        if inspect.isawaitable(result):
            return self._await_result(result)
        return _wrap_value(result, f"{self._name}()")

    async def _await_result(self, result: Awaitable[Any]) -> Any:
        with self._translate_not_implemented():
            return _wrap_value(await result, f"{self._name}()")

    @contextlib.contextmanager
    def _translate_not_implemented(self) -> Iterator[None]:
        try:
            yield
        except NotImplementedError:
            raise MissingFeatureError(self._name) from None

    def _check_signature(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            get_signature(self._target).bind(*args, **kwargs)
        except TypeError as error:
            feature = f"{self._name} with the reference's parameters ({error})"
            raise MissingFeatureError(feature) from None

    def __eq__(self, other: object) -> bool:
        return bool(self._target == _unwrap_value(other))

    def __bool__(self) -> bool:
        return bool(self._target)

    def __repr__(self) -> str:
        return repr(self._target)


def _wrap_value(value: Any, name: str) -> Any:
    # A named tuple has attributes, so only an exact `tuple` counts as plain data.
    is_plain = isinstance(value, str | int | float | list | set | Mapping | None)
    return value if is_plain or type(value) is tuple else PortProxy(value, name)


def _unwrap_value(value: Any) -> Any:
    if isinstance(value, PortProxy):
        return value._target
    return copy_string(value) if type(value) is str else value
