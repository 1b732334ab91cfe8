"""The paths and namespaces of one store: creating, migrating, reusing and removing them."""

import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

import attrs

from pytest_sema.conformance.config.store_config import DEFAULT_ARGUMENTS, StoreConfig
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.global_setups import (
    GlobalSetup,
    acquire_setup,
    release_setup,
)
from pytest_sema.conformance.execution.setups import SetupRun

# The workers of one run share it, so that one pattern finds all that the run left.
NAMESPACE_PREFIX = "sema_" + (os.environ.get("PYTEST_XDIST_TESTRUNUID") or secrets.token_hex())[:6]
# Rows accumulate in reused storage, and so do clock jumps.
_MAX_USE_COUNT = 500
_MAX_CLOCK_MS = 10**13


@attrs.define(eq=False)
class Storage:
    """One `path` and `namespace`. `clock_ms` is the latest virtual time that its data has seen."""

    path: Path | None
    namespace: str
    settings: Mapping[str, int]
    setup: SetupRun | None = None
    use_count: int = 0
    clock_ms: int = 0
    is_reusable: bool = True

    @property
    def has_cleanup(self) -> bool:
        return self.setup is not None and self.setup.has_cleanup

    def remove_directory(self) -> None:
        if self.path is not None:
            shutil.rmtree(self.path, ignore_errors=True)


class StoragePool:
    """Thread-safe. Only storage that a setup migrated is reused, by one instance at a time.

    `leftovers` maps a cause to the data that could not be removed because of it.
    """

    def __init__(self) -> None:
        self.leftovers: dict[str, list[str]] = {}
        self.has_scoped_setup = False
        self._is_next_fresh = False
        self._lock = threading.Lock()
        self._idle: list[Storage] = []
        self._global_setup: GlobalSetup | None = None

    def make_next_fresh(self) -> None:
        """The next instance gets unprefixed names, so it must not share its storage."""
        self._is_next_fresh = True

    def acquire(
        self, subject: StoreUnderTest, settings: Mapping[str, int], *, is_fresh: bool = False
    ) -> Storage:
        with self._lock:
            is_fresh, self._is_next_fresh = is_fresh or self._is_next_fresh, False
            for storage in () if is_fresh else reversed(self._idle):
                if storage.is_reusable and storage.settings == settings:
                    self._idle.remove(storage)
                    return storage
        config = subject.config
        # Reused storage may pass from the probe of a peer to the store.
        has_path = config.setup or any(
            part.accepts_parameter("path") for part in config.list_parts()
        )
        path = Path(tempfile.mkdtemp(prefix="sema-")) if has_path else None
        storage = Storage(path, NAMESPACE_PREFIX + secrets.token_hex(5), settings)
        storage.is_reusable = not is_fresh
        try:
            if config.setup is not None:
                self._run_setup(config.setup, storage)
        except BaseException:
            storage.remove_directory()
            raise
        return storage

    def _run_setup(self, config: StoreConfig, storage: Storage) -> None:
        location = {"path": storage.path, "namespace": storage.namespace}
        arguments = {**DEFAULT_ARGUMENTS, **storage.settings, **location}
        with _SETUP_LOCK:
            if self.has_scoped_setup:
                storage.setup = SetupRun(config, arguments)
            elif self._global_setup is None:
                setup = acquire_setup(config, lambda: SetupRun(config, arguments))
                if isinstance(setup, GlobalSetup):
                    self._global_setup = setup
                else:
                    storage.setup, self.has_scoped_setup = setup, True

    def try_keep(self, subject: StoreUnderTest, storage: Storage, *, is_reusable: bool) -> bool:
        """Returns whether the pool took `storage`, to reuse it or to remove it at the end."""
        if storage.setup is None:
            return False
        storage.use_count += 1
        is_worn_out = storage.use_count >= _MAX_USE_COUNT or storage.clock_ms > _MAX_CLOCK_MS
        storage.is_reusable &= is_reusable and not is_worn_out
        # A clean-up that is not shown to be isolated could remove the data of a running case.
        capabilities = subject.capabilities
        if not storage.is_reusable and (capabilities.can_destroy or capabilities.can_clean_up):
            return False
        with self._lock:
            self._idle.append(storage)
        return True

    def take_idle(self) -> list[Storage]:
        with self._lock:
            idle, self._idle = self._idle, []
        return idle

    def finish_setup(
        self, subject: StoreUnderTest, run: SetupRun, data: str, *, is_safe: bool
    ) -> bool:
        """Run the clean-up if it `is_safe`. Returns whether it succeeded."""
        if run.has_cleanup and not is_safe:
            run.skip_cleanup()
            cause = "the setup's clean-up was not run, since it could delete other data"
            can_allow = not (subject.settings.disposable or subject.probe_failure)
            self.add_leftover(data, cause + " (--sema-disposable allows it)" * can_allow)
            return False
        if error := run.clean_up():
            self.add_leftover(data, f"the setup's clean-up raised {error}")
        return not error

    def release_global_setup(self, subject: StoreUnderTest) -> None:
        def finish(run: SetupRun) -> None:
            is_safe = subject.settings.disposable
            self.finish_setup(subject, run, "what the setup created", is_safe=is_safe)

        setup, self._global_setup = self._global_setup, None
        if setup is not None:
            release_setup(setup, finish)

    def add_leftover(self, data: str, cause: str) -> None:
        with self._lock:
            self.leftovers.setdefault(cause, []).append(data)


# Migration tools such as Alembic keep their context in module globals.
_SETUP_LOCK = threading.Lock()
_POOL_LOCK = threading.Lock()


@attrs.define
class _PoolReference:
    pool: StoragePool = attrs.Factory(StoragePool)


def share_storage_pool(owner: StoreUnderTest, borrower: StoreUnderTest) -> None:
    borrower.state.get_cache(_PoolReference).pool = get_storage_pool(owner)


def get_storage_pool(subject: StoreUnderTest) -> StoragePool:
    with _POOL_LOCK:
        return subject.state.get_cache(_PoolReference).pool
