"""Running independent jobs at once, each on an executor of its own."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from pytest_sema.conformance.concurrency.interrupts import defer_interrupts, raise_pending_interrupt
from pytest_sema.conformance.concurrency.watchdog import WATCH_INTERVAL_S
from pytest_sema.conformance.execution.executor import CaseExecutor

_ABORT_TIMEOUT_S = 5.0

type Job[T] = Callable[[CaseExecutor], T]


def run_jobs[T](
    executor: CaseExecutor,
    jobs: Sequence[Job[T]],
    concurrency: int,
    needs_attention: Callable[[T], bool],
) -> Iterator[T]:
    """The result of each job, in order. Results are yielded only while no job is running.

    No further job starts after a result that `needs_attention`, until the caller has seen it.
    """
    if concurrency <= 1:
        yield from (job(executor) for job in jobs)
        return
    pending = deque(jobs)
    while pending:
        futures = _run_wave(executor.list_siblings(concurrency), pending, needs_attention)
        yield from (future.result() for future in futures)


def _run_wave[T](
    executors: Sequence[CaseExecutor], pending: deque[Job[T]], needs_attention: Callable[[T], bool]
) -> list[Future[T]]:
    futures: list[Future[T]] = []
    running: dict[Future[T], CaseExecutor] = {}
    idle, is_draining = list(executors), False
    try:
        with defer_interrupts():
            while running or (pending and not is_draining):
                while idle and pending and not is_draining:
                    executor = idle.pop()
                    job = functools.partial(pending.popleft(), executor)
                    futures.append(future := executor.driver_thread.submit(job))
                    running[future] = executor
                for future in wait(running, WATCH_INTERVAL_S, FIRST_COMPLETED).done:
                    idle.append(running.pop(future))
                    is_draining |= bool(future.exception()) or needs_attention(future.result())
                raise_pending_interrupt()
    except BaseException as error:
        for executor in running.values():
            executor.abort(error)
        wait(running, _ABORT_TIMEOUT_S)
        raise
    return futures
