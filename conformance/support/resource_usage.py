"""Counting the descriptors, connections and threads of this process or of a child."""

import contextlib
import errno
import os
import threading
from collections import Counter
from pathlib import Path
lazy import resource

from pytest_sema.conformance.support.connections import count_connections

DESCRIPTORS, CONNECTIONS, THREADS = "descriptors", "connections", "threads"
_PROC = Path("/proc")


def can_measure_usage(*, of_child: bool) -> bool:
    return (_PROC / "self/task" if of_child else Path("/dev/fd")).is_dir()


def measure_own_usage() -> Counter[str]:
    try:
        descriptor_count = len(os.listdir("/dev/fd"))
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        return Counter({DESCRIPTORS: resource.getrlimit(resource.RLIMIT_NOFILE)[0]})
    tasks = _PROC / "self/task"  # it lists native threads too
    thread_count = len(os.listdir(tasks)) if tasks.is_dir() else threading.active_count()
    return Counter(
        {DESCRIPTORS: descriptor_count, CONNECTIONS: count_connections(), THREADS: thread_count}
    )


def list_group_members(leader_pids: list[int]) -> list[int]:
    """The processes in the groups of `leader_pids`, since a command may wrap the store's."""
    members = []
    for pid in map(int, filter(str.isdecimal, os.listdir(_PROC))):
        with contextlib.suppress(OSError):  # it has exited
            members += [pid] * (os.getpgid(pid) in leader_pids)
    return members


def measure_child_usage(pids: list[int]) -> Counter[str]:
    usage = Counter[str]()
    for pid in pids:
        with contextlib.suppress(OSError):  # it has exited
            descriptors = list((_PROC / f"{pid}/fd").iterdir())
            usage[DESCRIPTORS] += len(descriptors)
            usage[CONNECTIONS] += sum(path.is_socket() for path in descriptors)
            usage[THREADS] += len(os.listdir(_PROC / f"{pid}/task"))
    return usage
