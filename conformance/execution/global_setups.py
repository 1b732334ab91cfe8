"""Sharing a setup that uses neither `path` nor `namespace` among the stores and workers of a run.

It runs once. Its clean-up runs after the last store of the last worker has released it.
"""

import contextlib
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO
lazy import fcntl

import attrs

from pytest_sema.conformance.config.store_config import StoreConfig
from pytest_sema.conformance.execution.setups import SetupRun


@attrs.define(eq=False)
class GlobalSetup:
    """`run` is `None` if another worker ran it. Each worker holds a shared lock on `users_file`."""

    key: str
    run: SetupRun | None
    users_file: IO[bytes] | None
    user_count: int = 0


_LOCK = threading.Lock()
_SETUPS: dict[str, GlobalSetup] = {}


def _open_lock_file(key: str, suffix: str) -> IO[bytes] | None:
    if os.name != "posix" or not (run_id := os.environ.get("PYTEST_XDIST_TESTRUNUID")):
        return None
    digest = hashlib.sha256(f"{run_id} {key}".encode()).hexdigest()[:32]
    path = Path(tempfile.gettempdir(), f"sema-setup-{digest}.{suffix}")
    return open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0)


def acquire_setup(config: StoreConfig, start: Callable[[], SetupRun]) -> GlobalSetup | SetupRun:
    """Join the running global setup, or else call `start`, which may turn out not to be global."""
    target = config.target
    key = ascii((target.name, target.directory, sorted(config.list_bound_values().items())))
    with _LOCK, contextlib.ExitStack() as cleanup:
        if key not in _SETUPS:
            if mutex_file := _open_lock_file(key, "mutex"):
                fcntl.flock(cleanup.enter_context(mutex_file), fcntl.LOCK_EX)
            with contextlib.ExitStack() as on_return:
                if users_file := _open_lock_file(key, "users"):
                    fcntl.flock(on_return.enter_context(users_file), fcntl.LOCK_SH)
                run = None if users_file and users_file.read() else start()
                if run and not run.is_global:
                    return run
                if run and users_file:
                    users_file.write(b"set up")
                on_return.pop_all()
            _SETUPS[key] = GlobalSetup(key, run, users_file)
        _SETUPS[key].user_count += 1
        return _SETUPS[key]


def release_setup(setup: GlobalSetup, finish: Callable[[SetupRun], None]) -> None:
    """`finish` runs or skips the clean-up. It is called for the last user only."""
    with _LOCK:
        setup.user_count -= 1
        if setup.user_count:
            return
        del _SETUPS[setup.key]
        with setup.users_file or contextlib.nullcontext():
            if setup.run is None:
                return
            if setup.users_file and setup.run.has_cleanup:
                fcntl.flock(setup.users_file, fcntl.LOCK_EX)
                setup.users_file.truncate(0)
            finish(setup.run)
