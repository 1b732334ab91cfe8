"""Classifying connection and disk errors, which a backend can cause without a store bug."""

import contextlib
import errno
import re
import socket
import sqlite3
from collections.abc import Iterator

from pytest_sema.conformance.support.reprs import format_message

_ERRNO_NAMES = frozenset({
    "ECONNABORTED", "ECONNREFUSED", "ECONNRESET", "EDQUOT", "EHOSTDOWN", "EHOSTUNREACH", "EIO",
    "EMFILE", "ENETDOWN", "ENETRESET", "ENETUNREACH", "ENFILE", "ENOSPC", "ENOTCONN", "EPIPE",
    "EROFS", "ESHUTDOWN", "ESTALE", "ETIMEDOUT",
})  # fmt: skip
# Node reports errno names, getaddrinfo errors and its drivers' constants in `error.code`.
_CODE = re.compile(
    "|".join(_ERRNO_NAMES)
    + r"|ENOTFOUND|EAI_AGAIN|UND_ERR_(SOCKET|CONNECT_TIMEOUT)|PROTOCOL_CONNECTION_LOST"
    r"|CONNECTION_(CLOSED|ENDED|DESTROYED)|CONNECT_TIMEOUT|SQLITE_(FULL|IOERR\w*)"
    # SQLSTATE: connection exception, insufficient resources, server shutdown, I/O error.
    r"|08(?!P01)[0-9A-Z]{3}|53[0-3]00|57P0[1-5]|58030"
)
_SQLITE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
# Drivers are not imported, and most do not derive these from the built-in `ConnectionError`.
_CLASS_NAME = re.compile(
    r"\w*Connection(Aborted|Refused|Reset|Closed|Lost|DoesNotExist|Failure|Timeout)?(Error)?"
    r"|(BrokenPipe|Connect|Disconnection|BusyLoading|SocketClosedUnexpectedly)Error"
    r"|(AdminShutdown|CrashShutdown|CannotConnectNow|DiskFull|TooManyConnections)(Error)?"
)
# For errors with no code: libpq's client-side errors, and those known only as text.
_MESSAGE = re.compile(
    rf"\b({'|'.join(_ERRNO_NAMES)})\b"
    r"|connection (is |was |has been )?(closed|lost|refused|reset|terminated|failed|timeout)"
    r"|(closed|lost|terminating) (the )?connection|consuming input failed|broken pipe"
    r"|could not connect|timeout (reading from|writing to|connecting to) "
    r"|no space left on device|disk quota exceeded|disk is full|disk i/o error"
    r"|input/output error|read-only file system|too many open files|no usable temporary directory",
    re.IGNORECASE,
)
_MAX_CHAIN_LENGTH = 32


def is_backend_error(error: BaseException) -> bool:
    """Whether `error`, or an exception that caused it, is a connection or disk error."""
    # A store's exception may raise from any attribute, and from `__str__`.
    with contextlib.suppress(Exception):
        return any(map(_is_connection_or_disk_error, _walk_causes(error)))
    return False


def describes_backend_error(summary: str, code: str | None) -> bool:
    """`is_backend_error` for a serialized error. `summary` is `ClassName: message`."""
    return bool(
        (code and _CODE.fullmatch(code))
        or _CLASS_NAME.fullmatch(summary.partition(":")[0])
        or _MESSAGE.search(summary)
    )


def _walk_causes(error: BaseException) -> Iterator[BaseException]:
    chain = [error]
    for current in chain:
        yield current
        members = current.exceptions if isinstance(current, BaseExceptionGroup) else ()
        # `orig` is where a wrapper in the style of SQLAlchemy keeps the driver's exception.
        for cause in (current.__cause__, current.__context__, vars(current).get("orig"), *members):
            if isinstance(cause, BaseException) and len(chain) < _MAX_CHAIN_LENGTH:
                chain.append(cause)


def _is_connection_or_disk_error(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | socket.gaierror):
        return True
    if isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _ERRNO_NAMES:
        return True
    if isinstance(sqlite_code := getattr(error, "sqlite_errorcode", None), int):
        return sqlite_code & 0xFF in _SQLITE_CODES
    for attribute in ("sqlstate", "pgcode"):
        if isinstance(sqlstate := getattr(error, attribute, None), str):
            return bool(_CODE.fullmatch(sqlstate))
    if any(_CLASS_NAME.fullmatch(base.__name__) for base in type(error).__mro__):
        return True
    code = getattr(error, "code", None)
    return describes_backend_error(
        f": {format_message(error)}", code if isinstance(code, str) else None
    )
