"""Length-limited formatting of objects and exceptions from user code."""

import reprlib

# Raised by special methods of user objects. Any other exception is an interrupt from the kit.
USER_ERRORS = (Exception, SystemExit)

_SCALAR_MODULES = frozenset({"datetime", "decimal", "fractions", "pathlib", "uuid"})
_SCALAR_TYPES = (type(None), bool, float, complex)
_CONTAINER_TYPES = (dict, list, tuple, set, frozenset)
_MAX_MESSAGE_LENGTH = 10_000


class _BoundedRepr(reprlib.Repr):
    """Never calls a user's `__repr__`, which may raise, block or expand shared references."""

    def repr_instance(self, x: object, level: int) -> str:
        if type(x) is bytes or type(x) is bytearray:
            return self.repr_str(x, level)  # type: ignore[arg-type]
        if type(x) in _SCALAR_TYPES or type(x).__module__ in _SCALAR_MODULES:
            return super().repr_instance(x, level)
        return f"<{type(x).__name__} object>"


_BOUNDED_REPR = _BoundedRepr(maxlevel=3, maxdict=8, maxtuple=12, maxstring=200, maxother=200)


def format_object(value: object) -> str:
    """Like `repr`, but of bounded depth and length, and it never raises."""
    try:
        return _BOUNDED_REPR.repr(value)
    except USER_ERRORS:
        return f"<{type(value).__name__} object>"


def format_message(error: BaseException) -> str:
    """Like `str`, but of bounded length, and it never raises."""
    try:
        has_builtin_str = isinstance(type(error).__str__, type(object.__str__))
        if has_builtin_str and any(isinstance(arg, _CONTAINER_TYPES) for arg in error.args):
            message = format_object(error.args[0] if len(error.args) == 1 else error.args)
        else:
            message = str.__str__(str(error))
    except USER_ERRORS as str_error:
        return f"<str() raised {type(str_error).__name__}>"
    if len(message) <= _MAX_MESSAGE_LENGTH:
        return message
    return f"{message[: _MAX_MESSAGE_LENGTH // 2]} ... {message[-_MAX_MESSAGE_LENGTH // 2 :]}"
