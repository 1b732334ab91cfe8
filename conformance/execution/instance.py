"""One instance of a store: its data, its clock and its open handles."""

import functools
import time
from collections.abc import Mapping
from typing import Any

from pytest_sema.conformance.concurrency.clocks import StoreClock
from pytest_sema.conformance.concurrency.interrupts import defer_interrupts
from pytest_sema.conformance.concurrency.watchdog import wait_for_result
from pytest_sema.conformance.concurrency.workers import Worker, WorkerPool
from pytest_sema.conformance.config.store_config import DEFAULT_ARGUMENTS
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contracts.interop import PEER_HANDLES
from pytest_sema.conformance.errors import InternalError
from pytest_sema.conformance.execution.peers import PeerLease, has_other_time_mode
from pytest_sema.conformance.execution.storage_pool import Storage, get_storage_pool
from pytest_sema.conformance.handles.handle import Handle
from pytest_sema.conformance.handles.hosts import create_remote_handle, create_shared_handle
from pytest_sema.conformance.handles.process_pool import ProcessPool
from pytest_sema.conformance.history import Raised
from pytest_sema.conformance.program import MAX_HANDLES

_ABORT_TIMEOUT_S = 1.0


class StoreInstance:
    """Handles listed in `remote` run in child processes. Handle 0's may be killed if `killable`."""

    def __init__(
        self,
        subject: StoreUnderTest,
        workers: WorkerPool,
        settings: Mapping[str, int],
        processes: ProcessPool,
        remote: tuple[int, ...] = (),
        *,
        killable: bool = False,
        storage: Storage | None = None,
    ) -> None:
        self.subject, self.workers, self.processes = subject, workers, processes
        self.remote, self.killable = remote, killable
        self.limits = subject.get_limits(settings)
        # On possibly shared data, a distant clock value could expire other clients' rows.
        may_be_shared = subject.capabilities.persistent or not subject.capabilities.is_identified
        follows_peer = has_other_time_mode(subject)
        self.clock = StoreClock(
            subject.capabilities.time_mode, start_now=may_be_shared or follows_peer
        )
        self._pool = get_storage_pool(subject)
        # The points of a torn write depend on the sizes of the files.
        is_fresh = killable and "path" in subject.parameters
        self.storage = storage or self._pool.acquire(subject, settings, is_fresh=is_fresh)
        if self.clock.frozen and not follows_peer:  # time never goes backward for reused data
            self.clock.start = max(self.clock.start, self.storage.clock_ms)
        self.path = self.storage.path
        self._peer: PeerLease | None = None
        self._available_arguments = {
            **DEFAULT_ARGUMENTS,
            **settings,
            "path": self.path,
            "namespace": self.storage.namespace,
            "clock": self.clock,
        }
        self.arguments = subject.config.select_arguments(self._available_arguments)
        self.handles: dict[int, Handle] = {}
        self.was_opened = self.was_destroyed = False
        self.aborted = self.closed = False
        self.busy: list[Handle] = []
        self.used_names: set[str] = set()

    def get_handle(self, index: int) -> Handle:
        if index not in self.handles:
            self.handles[index] = self._create_handle(index)
        return self.handles[index]

    def _create_handle(self, index: int) -> Handle:
        subject, processes = self.subject, self.processes
        if index in PEER_HANDLES:
            self._peer = self._peer or PeerLease(subject, self.clock)
            return self._peer.create_handle(index, self._available_arguments)
        if index not in self.remote:
            return create_shared_handle(
                subject, processes.connect_shared, self.arguments, self.clock
            )
        connect_peer = functools.partial(processes.connect_peer, index)
        killable = self.killable and index == 0
        connect = processes.connect_killable if killable else connect_peer
        return create_remote_handle(subject, connect, self.arguments, self.clock, killable=killable)

    def get_worker(self, index: int, actor: int = 0) -> Worker:
        if self.get_handle(index).on_loop:
            return self.workers.get_loop()
        return self.workers.get_thread(index if self.subject.capabilities.confined else actor)

    def abort(self, cause: BaseException) -> None:
        """Abandon the calls in flight. The instance accepts no further calls."""
        self.aborted = True
        self.processes.abandon()
        if self._peer:
            self._peer.terminate()
        if isinstance(cause, KeyboardInterrupt):  # the calls are not hung, so they may finish
            self._wait_for_calls(_ABORT_TIMEOUT_S)
        if self.busy:
            self.workers.interrupt()
            self._wait_for_calls(_ABORT_TIMEOUT_S / 4)

    def _wait_for_calls(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.busy and time.monotonic() < deadline:
            time.sleep(0.005)

    def close_handles(self, *, keep: int | None = None) -> None:
        # Closing a connection under a running call can crash its driver.
        for index, handle in self.handles.items():
            if handle.is_open and index != keep and handle not in self.busy:
                self._run_cleanup(index, handle.close())

    @defer_interrupts()
    def close(self, *, force_destroy: bool = False, is_last_use: bool = False) -> None:
        """Remove the data, unless the pool keeps it. With `is_last_use`, the pool does not.

        `force_destroy` is for the first removal, which the probe checks with canary rows.
        """
        if self.closed:
            return
        self.closed, storage, is_kept = True, self.storage, False
        try:
            if storage.setup is not None:
                self.close_handles()
                storage.clock_ms = self.clock() if self.clock.frozen else 0
                is_kept = not (force_destroy or is_last_use) and self._pool.try_keep(
                    self.subject, storage, is_reusable=not self.aborted
                )
            if not is_kept:
                self.was_opened |= is_last_use or storage.use_count > 1
                self._remove_data(force_destroy)
        finally:
            if self.aborted:
                self.workers.close()
            self.clock.close()
            if self._peer:
                self._peer.release()
            if not is_kept:
                storage.remove_directory()

    def _remove_data(self, force_destroy: bool) -> None:
        subject, storage = self.subject, self.storage
        capabilities, setup = subject.capabilities, storage.setup
        is_safe = force_destroy or capabilities.can_destroy or capabilities.can_clean_up
        if is_safe and not storage.has_cleanup and (force_destroy or self.was_opened):
            self._destroy_data()
        self.close_handles()
        if setup is None or subject.config.setup is None:
            return
        has_namespace = subject.config.setup.accepts_parameter("namespace")
        is_safe |= subject.settings.disposable and not capabilities.isolated
        data = f"the namespace {storage.namespace}" if has_namespace else "what the setup created"
        has_finished = self._pool.finish_setup(subject, setup, data, is_safe=is_safe)
        self.was_destroyed |= has_finished and setup.has_cleanup

    def _destroy_data(self) -> None:
        # `abort` has terminated the shared process of a foreign store.
        is_terminated = self.aborted and self.subject.config.external_command
        usable_indexes = [
            index
            for index, handle in self.handles.items()
            if handle.is_open
            and not (is_terminated or index in (*self.remote, *PEER_HANDLES) or handle in self.busy)
        ]
        last_index = usable_indexes[0] if usable_indexes else MAX_HANDLES
        self.close_handles(keep=last_index)
        handle = self.get_handle(last_index)
        if usable_indexes or self._run_cleanup(last_index, handle.open()):
            self.was_destroyed = self._run_cleanup(last_index, handle.close(destroy=True))

    def _run_cleanup(self, index: int, work: Any) -> bool:
        """Return whether `work` succeeded. A cleanup error violates no clause, but is reported."""
        timeout = _ABORT_TIMEOUT_S if self.aborted else self.subject.settings.timeout
        try:
            worker = self.get_worker(index, MAX_HANDLES if self.aborted else 0)
            wait_for_result(worker.start(work), timeout)
        except InternalError:
            raise
        except Exception as error:
            state = self.subject.state
            if not self.aborted:
                state.cleanup_error = state.cleanup_error or Raised.from_exception(error).summary
            self.aborted |= isinstance(error, TimeoutError)
            self.processes.is_reusable = False
            return False
        return True
