"""An exclusive lock between threads and processes, which the kernel releases if its holder dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import fcntl  # POSIX only, unlike the rest of the package.

_lock_descriptors: set[int] = set()


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    # `flock` is per open file, so a new descriptor also excludes this process's other threads.
    descriptor = os.open(path, os.O_RDONLY)
    _lock_descriptors.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing would not release the lock while a forked child has a copy of `descriptor`.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        _lock_descriptors.discard(descriptor)
        os.close(descriptor)


def _detach_inherited_locks() -> None:
    """Keep a forked child from holding the lock of a parent that dies before it unlocks."""
    for descriptor in _lock_descriptors:
        # Redirected, not closed: a call that continues in the child still closes `descriptor`.
        with Path(os.devnull).open("rb") as null_file:
            os.dup2(null_file.fileno(), descriptor, inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_inherited_locks)
