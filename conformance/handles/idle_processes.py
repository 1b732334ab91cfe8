"""The child processes that are kept from one check of a store to the next."""

import threading
import weakref

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.handles.process import Process


class IdleProcesses:
    """Thread-safe. It keeps no process until `keep_processes` is called."""

    def __init__(self) -> None:
        self.is_enabled = False
        self._lock = threading.Lock()
        self._entries: list[tuple[object, Process]] = []

    def take_process(self, role: object, fingerprint: object) -> Process | None:
        """A live process in `role` that was started with `fingerprint`. Stale ones are ended."""
        while True:
            with self._lock:
                if (entry := next((e for e in self._entries if e[0] == role), None)) is None:
                    return None
                self._entries.remove(entry)
            if (process := entry[1]).fingerprint == fingerprint and process.channel.is_alive:
                return process
            process.terminate()

    def put_process(self, role: object, process: Process) -> None:
        with self._lock:
            if self.is_enabled and not process.spec.saves_at_exit:
                self._entries.append((role, process))
                return
        process.terminate()

    def discard_processes(self) -> None:
        with self._lock:
            entries, self._entries = self._entries, []
        for _, process in entries:
            process.terminate()

    def close(self) -> None:
        self.is_enabled = False
        self.discard_processes()


def keep_processes(subject: StoreUnderTest) -> None:
    """Keep the children of its checks until `subject.close()`."""
    idle = subject.state.get_cache(IdleProcesses)
    # A server restart would break the connections that a child pools at module level.
    if not (idle.is_enabled or subject.settings.restart_command):
        idle.is_enabled = True
        subject.state.cleanup.callback(weakref.finalize(subject, idle.close))
