"""The child's side of supervision: a seccomp filter that reports I/O calls to a listener.

It imports only the standard library, so that it starts quickly as the launcher of another program:
`python seccomp.py HANDOVER_FD EXEMPT_FDS COMMAND...`.
"""

import ctypes
import errno
import os
import signal
import socket
import struct
import sys
from collections.abc import Iterable
from typing import NamedTuple


class Syscall(NamedTuple):
    """`numbers` are for x86-64 and AArch64.

    `paths` are the indexes of the path arguments. With none, argument 0 is a descriptor. With
    `has_dirfd`, each path follows the descriptor of its directory.
    """

    operation: str
    numbers: tuple[int, int | None]
    paths: tuple[int, ...] = ()
    has_dirfd: bool = False


SYSCALLS = {
    "read": Syscall("read", (0, 63)),
    "readv": Syscall("read", (19, 65)),
    "pread64": Syscall("read", (17, 67)),
    "preadv": Syscall("read", (295, 69)),
    "preadv2": Syscall("read", (327, 286)),
    "recvfrom": Syscall("read", (45, 207)),
    "recvmsg": Syscall("read", (47, 212)),
    "getdents64": Syscall("readdir", (217, 61)),
    "write": Syscall("write", (1, 64)),
    "writev": Syscall("write", (20, 66)),
    "pwrite64": Syscall("write", (18, 68)),
    "pwritev": Syscall("write", (296, 70)),
    "pwritev2": Syscall("write", (328, 287)),
    "sendto": Syscall("write", (44, 206)),
    "sendmsg": Syscall("write", (46, 211)),
    "sendfile": Syscall("write", (40, 71)),
    "connect": Syscall("connect", (42, 203)),
    "fsync": Syscall("fsync", (74, 82)),
    "fdatasync": Syscall("fsync", (75, 83)),
    "ftruncate": Syscall("truncate", (77, 46)),
    "fallocate": Syscall("truncate", (285, 47)),
    "truncate": Syscall("truncate", (76, 45), (0,)),
    "flock": Syscall("lock", (73, 32)),
    "fcntl": Syscall("lock", (72, 25)),
    "open": Syscall("open", (2, None), (0,)),
    "openat": Syscall("open", (257, 56), (1,), True),
    "rename": Syscall("rename", (82, None), (0, 1)),
    "renameat": Syscall("rename", (264, 38), (1, 3), True),
    "renameat2": Syscall("rename", (316, 276), (1, 3), True),
    "link": Syscall("link", (86, None), (0, 1)),
    "linkat": Syscall("link", (265, 37), (1, 3), True),
    "symlink": Syscall("link", (88, None), (1,)),
    "symlinkat": Syscall("link", (266, 36), (2,), True),
    "mkdir": Syscall("mkdir", (83, None), (0,)),
    "mkdirat": Syscall("mkdir", (258, 34), (1,), True),
    "unlink": Syscall("unlink", (87, None), (0,)),
    "rmdir": Syscall("unlink", (84, None), (0,)),
    "unlinkat": Syscall("unlink", (263, 35), (1,), True),
    "stat": Syscall("stat", (4, None), (0,)),
    "lstat": Syscall("stat", (6, None), (0,)),
    "access": Syscall("stat", (21, None), (0,)),
    "readlink": Syscall("stat", (89, None), (0,)),
    "newfstatat": Syscall("stat", (262, 79), (1,), True),
    "statx": Syscall("stat", (332, 291), (1,), True),
    "faccessat": Syscall("stat", (269, 48), (1,), True),
    "readlinkat": Syscall("stat", (267, 78), (1,), True),
}


class _Architecture(NamedTuple):
    column: int
    audit_id: int
    seccomp_number: int


_ARCHITECTURES = {
    "x86_64": _Architecture(0, 0xC000003E, 317),
    "aarch64": _Architecture(1, 0xC00000B7, 277),
}
ARCHITECTURE = (
    _ARCHITECTURES.get(os.uname().machine)
    if sys.platform == "linux" and sys.maxsize > 2**32
    else None
)
SYSCALL_NAMES = {
    number: name
    for name, syscall in SYSCALLS.items()
    if ARCHITECTURE and (number := syscall.numbers[ARCHITECTURE.column]) is not None
}
# F_SETLK, F_SETLKW, F_OFD_SETLK and F_OFD_SETLKW.
_LOCK_COMMANDS = (6, 7, 37, 38)

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_TSYNC, _NEW_LISTENER, _TSYNC_ESRCH, _WAIT_KILLABLE_RECV = 1, 8, 16, 32
# A `sendmsg` with exactly these flags is not reported, so that the listener can be handed over.
_HANDOVER_FLAGS = 0x4004  # MSG_NOSIGNAL | MSG_DONTROUTE

type _Instruction = tuple[int, int, int, int]


def call_libc(name: str, *args: object) -> int:
    """Integers are passed as `long`. Raises `OSError` if the result is negative."""
    function = getattr(_LIBC, name)
    result: int = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


_LIBC = ctypes.CDLL(None, use_errno=True) if ARCHITECTURE else None


def _return_if_argument_in(index: int, values: Iterable[int], action: int) -> list[_Instruction]:
    tests = [*((_JUMP_IF_EQUAL, 0, 1, value), (_RETURN, 0, 0, action)) for value in values]
    return [(_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * index), *tests]


def _build_filter(architecture: _Architecture, exempt_fds: list[int]) -> bytes:
    program: list[_Instruction] = [
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 1, 0, architecture.audit_id),
        (_RETURN, 0, 0, _ALLOW),
        (_LOAD, 0, 0, _NUMBER_OFFSET),
    ]
    for number, name in SYSCALL_NAMES.items():
        body = [] if SYSCALLS[name].paths else _return_if_argument_in(0, exempt_fds, _ALLOW)
        if name == "sendmsg":
            body += _return_if_argument_in(2, [_HANDOVER_FLAGS], _ALLOW)
        if name == "fcntl":
            body += _return_if_argument_in(1, _LOCK_COMMANDS, _NOTIFY)
        body.append((_RETURN, 0, 0, _ALLOW if name == "fcntl" else _NOTIFY))
        program += [(_JUMP_IF_EQUAL, 0, len(body), number), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _create_listener(exempt_fds: list[int]) -> int:
    assert ARCHITECTURE is not None
    # Linux 5.7 added `_TSYNC_ESRCH`, so a kernel that accepts it can also continue a call.
    flags = _NEW_LISTENER | _TSYNC | _TSYNC_ESRCH
    code = _build_filter(ARCHITECTURE, exempt_fds)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    request = ("syscall", ARCHITECTURE.seccomp_number, _SET_MODE_FILTER)
    try:
        return call_libc(*request, flags | _WAIT_KILLABLE_RECV, program)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return call_libc(*request, flags, program)  # before Linux 5.19


def install_filter(handover_fd: int, exempt_fds: Iterable[int]) -> None:
    """Send the listener, or the reason why there is none, to the socket `handover_fd`.

    This process keeps no copy of the listener, so its calls fail and do not block if the kit dies.
    """
    with socket.socket(fileno=handover_fd) as handover:
        try:
            listener = _create_listener([0, 1, 2, *exempt_fds])
        except OSError as error:
            handover.send(f"the kernel refused a seccomp listener ({error.strerror})".encode())
            return
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))
        try:
            handover.sendmsg([b"."], [rights], _HANDOVER_FLAGS)
        finally:
            os.close(listener)


def _launch_command(handover_fd: str, exempt_fds: str, *command: str) -> None:
    install_filter(int(handover_fd), map(int, exempt_fds.split()))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}.")


if __name__ == "__main__":
    _launch_command(*sys.argv[1:])
