"""Running batches that wait in real time on background threads, ahead of their checks."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import attrs

from pytest_sema.conformance.concurrency.interrupts import defer_interrupts
from pytest_sema.conformance.concurrency.watchdog import WATCH_INTERVAL_S
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor

_STOP_TIMEOUT_S = 1.0
_ABORT_TIMEOUT_S = 5.0

# It ends early once the event is set.
type BackgroundJob = Callable[[CaseExecutor, threading.Event], list[Execution]]


@attrs.define
class BackgroundJobs:
    """Only the thread that runs the checks calls these methods."""

    _executors: list[CaseExecutor] = attrs.Factory(list)
    _futures: dict[object, Future[list[Execution]]] = attrs.Factory(dict)
    _stopped: threading.Event = attrs.Factory(threading.Event)

    @property
    def thread_count(self) -> int:
        return len(self._executors)

    @defer_interrupts()
    def start_jobs(self, subject: StoreUnderTest, jobs: Mapping[Any, BackgroundJob]) -> None:
        """Run `jobs`, by key, in order on one new thread with its own executor."""
        self._executors.append(executor := CaseExecutor(subject))
        for key, job in jobs.items():
            work = functools.partial(job, executor, self._stopped)
            self._futures[key] = executor.driver_thread.submit(work)

    def take_executions(self, key: object) -> Sequence[Execution] | None:
        """Wait for all jobs. `None` if there is no job `key`, or if it was aborted."""
        if key not in self._futures:
            return None
        self.join_jobs()
        future = self._futures.pop(key, None)
        return future.result() if future else None

    def join_jobs(self) -> None:
        """Wait for all jobs, or until one has a counterexample, which then stops the others."""
        try:
            while self._executors and wait(self._futures.values(), WATCH_INTERVAL_S).not_done:
                if any(map(_has_failed, self._futures.values())):
                    break
        finally:
            self.stop_jobs()

    @defer_interrupts()
    def stop_jobs(self) -> None:
        """The cases that have not ended become undecided."""
        if not self._executors:
            return
        executors, self._executors = self._executors, []
        stopped, self._stopped = self._stopped, threading.Event()
        stopped.set()
        if blocked := wait(self._futures.values(), _STOP_TIMEOUT_S).not_done:
            self._futures = {key: f for key, f in self._futures.items() if f not in blocked}
            for executor in executors:
                executor.abort(InterruptedError())
            wait(blocked, _ABORT_TIMEOUT_S)
        for executor in executors:
            executor.__exit__()


def _has_failed(future: Future[list[Execution]]) -> bool:
    return future.done() and (
        future.exception() is not None or any(e.counterexample for e in future.result())
    )


def get_background_jobs(subject: StoreUnderTest) -> BackgroundJobs:
    return subject.state.get_cache(BackgroundJobs)
