"""The worker threads that call a store.

The main thread never calls a store, so it can abandon a hung call and always receives Ctrl-C. Work
is submitted as a coroutine, so one implementation serves sync and async stores: for a sync store it
never suspends, and a thread runs it with a single `send`.
"""

import asyncio
import contextlib
import ctypes
import functools
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from pytest_sema.conformance.concurrency.guard import HookGuard
from pytest_sema.conformance.concurrency.tracer import CURRENT_TRACER, TracedCoroutine
from pytest_sema.conformance.concurrency.watchdog import Stopwatch, join_threads

_SHUTDOWN_TIMEOUT_S = 1.0


class CallAbandoned(BaseException):
    """Raised asynchronously in a thread whose call timed out or was interrupted."""


def run_synchronously[T](work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise RuntimeError("a coroutine of a sync store suspended")


class WorkerThread:
    def __init__(self) -> None:
        self.is_busy = False
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run_jobs, name="sema-worker", daemon=True)
        self.thread.start()

    def start[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self.submit(functools.partial(run_synchronously, work))

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self.is_busy = True
        self._jobs.put((job, future))
        return future

    def _run_jobs(self) -> None:
        with contextlib.suppress(CallAbandoned):
            while item := self._jobs.get():
                self._run_job(*item)
                del item  # it may reference a handle that must be garbage-collected

    def _run_job(self, job: Callable[[], Any], future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            self.is_busy = False
            return
        try:
            result = job()
        except BaseException as error:
            self.is_busy = False
            future.set_exception(error)
        else:
            self.is_busy = False
            future.set_result(result)

    def interrupt(self) -> None:
        """Raise `CallAbandoned` in the running job. A job blocked in C code stays blocked."""
        if self.is_busy and self.thread.ident is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self.thread.ident), ctypes.py_object(CallAbandoned)
            )

    def stop(self) -> None:
        self._jobs.put(None)


class _TracingEventLoop(asyncio.SelectorEventLoop):
    """Propagates a call's tracer to the tasks and executor jobs that the call starts."""

    def __init__(self) -> None:
        super().__init__()
        # The default executor's threads are joined at exit, so a hung job would hang pytest.
        self.pool: list[WorkerThread] = []
        self.spawned: set[asyncio.Future[Any] | Future[Any]] = set()
        self.guard = HookGuard()

    def create_task(self, coro: Any, **options: Any) -> Any:
        tracer = CURRENT_TRACER.get()
        if tracer is None or not tracer.is_enabled:
            return super().create_task(coro, **options)
        traced = self.guard.run_hook(
            lambda: TracedCoroutine(coro, tracer, lines=tracer.lines_in_coroutines)
        )
        task = super().create_task(coro if traced is None else traced, **options)
        self.guard.run_hook(self._track_spawned, task)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        if executor is None:
            executor = self.guard.run_hook(self._get_idle_worker)
        if not isinstance(executor, ThreadPoolExecutor | WorkerThread):
            return super().run_in_executor(executor, func, *args)
        tracer = CURRENT_TRACER.get()
        job = functools.partial(func, *args)
        if tracer is not None:
            job = functools.partial(tracer.trace_function, func, *args)
        future = executor.submit(job)
        self.guard.run_hook(self._track_spawned, future)
        return asyncio.wrap_future(future, loop=self)

    def _track_spawned(self, work: asyncio.Future[Any] | Future[Any]) -> None:
        self.spawned.add(work)
        work.add_done_callback(self.spawned.discard)

    def _get_idle_worker(self) -> WorkerThread:
        worker = next((worker for worker in self.pool if not worker.is_busy), None)
        if worker is None:
            self.pool.append(worker := WorkerThread())
        return worker


class EventLoopThread:
    """The event loop that runs every async handle."""

    def __init__(self) -> None:
        self.loop = _TracingEventLoop()
        self._running: set[asyncio.Task[Any]] = set()
        self._loop_worker = WorkerThread()
        self.thread = self._loop_worker.thread
        self._loop_worker.submit(self._run_loop)

    def _run_loop(self) -> None:
        loop = self.loop
        asyncio.set_event_loop(loop)
        try:
            loop.run_forever()
            if pending := asyncio.all_tasks(loop):
                for task in pending:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(pending, timeout=_SHUTDOWN_TIMEOUT_S / 2))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()

    def start[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        async def run_tracked() -> T:
            task = asyncio.current_task()
            assert task is not None
            self._running.add(task)
            try:
                return await work
            finally:
                self._running.discard(task)
                self.loop.guard.raise_error()

        return asyncio.run_coroutine_threadsafe(run_tracked(), self.loop)

    def wait_for_spawned(self, task_timeout: float, job_timeout: float) -> None:
        """Wait for the tasks and jobs that cancelled calls started. A task may never end."""
        stopwatch = Stopwatch()
        while pending := list(self.loop.spawned):
            has_job = any(isinstance(work, Future) for work in pending)
            if stopwatch.read_elapsed() > (job_timeout if has_job else task_timeout):
                self.loop.spawned.clear()
                return
            time.sleep(0.0002)

    def interrupt(self) -> None:
        responded = threading.Event()

        def cancel_all() -> None:
            responded.set()
            for task in self._running:
                task.cancel()

        for worker in self.loop.pool:
            worker.interrupt()
        self.loop.call_soon_threadsafe(cancel_all)
        if not responded.wait(_SHUTDOWN_TIMEOUT_S / 4):
            self._loop_worker.interrupt()

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # an interrupt may have closed the loop
            self.loop.call_soon_threadsafe(self.loop.stop)
        for worker in (self._loop_worker, *self.loop.pool):
            worker.stop()


Worker = WorkerThread | EventLoopThread


class WorkerPool:
    """Starts workers on first use."""

    def __init__(self) -> None:
        self._threads: dict[int, WorkerThread] = {}
        self._loop: EventLoopThread | None = None

    def get_thread(self, index: int) -> WorkerThread:
        if index not in self._threads:
            self._threads[index] = WorkerThread()
        return self._threads[index]

    def get_loop(self) -> EventLoopThread:
        if self._loop is None:
            self._loop = EventLoopThread()
        return self._loop

    def _list_workers(self) -> list[Worker]:
        return [*self._threads.values(), *([self._loop] if self._loop else [])]

    def interrupt(self) -> None:
        for worker in self._list_workers():
            worker.interrupt()

    def close(self) -> None:
        """Stop every worker. A blocked thread is not joined; it is a daemon."""
        workers = self._list_workers()
        pool = self._loop.loop.pool if self._loop else []
        self._threads, self._loop = {}, None
        for worker in workers:
            worker.stop()
        join_threads([worker.thread for worker in [*workers, *pool]], _SHUTDOWN_TIMEOUT_S)
