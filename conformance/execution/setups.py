"""One run of a `--sema-setup` function, and its clean-up."""

import contextlib
import ctypes
import functools
import inspect
from collections.abc import Coroutine, Mapping
from typing import Any

from pytest_sema.conformance.concurrency.clocks import StoreClock
from pytest_sema.conformance.concurrency.watchdog import wait_for_result
from pytest_sema.conformance.concurrency.workers import WorkerPool
from pytest_sema.conformance.config.store_config import StoreConfig
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.config.time_mode import TimeMode
from pytest_sema.conformance.errors import InternalError, UnreachableError
from pytest_sema.conformance.handles.factory_description import FactoryDescription
from pytest_sema.conformance.handles.foreign import ForeignHandle
from pytest_sema.conformance.handles.handle import Handle
from pytest_sema.conformance.handles.hosts import create_shared_handle
from pytest_sema.conformance.handles.local import LocalHandle
from pytest_sema.conformance.handles.process_pool import ProcessPool
from pytest_sema.conformance.history import Raised

_STORAGE_PARAMETERS = frozenset(("path", "namespace"))
# A migration makes many calls.
_TIMEOUT_FACTOR = 10


class SetupRun:
    """`is_global` is set if the function uses neither `path` nor `namespace`.

    It has its own thread or process, since it outlives the executor that started it.
    """

    def __init__(self, config: StoreConfig, available_arguments: Mapping[str, Any]) -> None:
        self.has_cleanup = False
        self.is_global = _STORAGE_PARAMETERS.isdisjoint(config.parameters)
        self._subject, self._workers = StoreUnderTest(config), WorkerPool()
        self._timeout = _TIMEOUT_FACTOR * config.settings.timeout
        clock = StoreClock(TimeMode.REAL)
        arguments = config.select_arguments({**available_arguments, "clock": clock})
        try:
            if config.external_command:
                self._open_foreign(arguments, clock)
            else:
                self._open_local(arguments)
        except InternalError:
            raise
        except Exception as error:
            self._release()
            raised = Raised.from_exception(error)
            summary = raised.summary
            if isinstance(error, TimeoutError) and not error.args:
                summary += f" after {self._timeout:g} s, which is 10 times --sema-timeout"
            raise UnreachableError(
                f"the setup {config.target.name} raised {summary}\n{raised.traceback}\n"
                "Check the setup, its options, and that its server is reachable."
            ) from None

    def _open_local(self, arguments: Mapping[str, Any]) -> None:
        # No event loop runs on this thread, so a sync function may call `asyncio.run`.
        call = functools.partial(self._subject.config.factory, **arguments)
        result = wait_for_result(self._workers.get_thread(0).submit(call), self._timeout)
        is_sync_context = inspect.isgenerator(result) or isinstance(
            result, contextlib.AbstractContextManager
        )
        is_async_context = inspect.isasyncgen(result) or isinstance(
            result, contextlib.AbstractAsyncContextManager
        )
        self.has_cleanup = is_sync_context or is_async_context
        on_loop = is_async_context or inspect.isawaitable(result)
        self._handle: Handle = LocalHandle(lambda: result, {}, on_loop=on_loop)
        self._run(self._handle.open())

    def _open_foreign(self, arguments: Mapping[str, Any], clock: StoreClock) -> None:
        connect = ProcessPool(self._subject).connect_shared
        self._handle = handle = create_shared_handle(self._subject, connect, arguments, clock)
        self._run(handle.open())
        assert isinstance(handle, ForeignHandle) and handle.description  # noqa: PT018
        factory = FactoryDescription.parse(handle.description)
        self.has_cleanup, used = factory.cleanup, factory.arguments
        self.is_global = used is not None and _STORAGE_PARAMETERS.isdisjoint(used)

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        workers = self._workers
        worker = workers.get_loop() if self._handle.on_loop else workers.get_thread(0)
        wait_for_result(worker.start(work), self._timeout)

    def _release(self) -> None:
        self._subject.close()
        self._workers.close()

    def clean_up(self) -> str:
        """Returns a summary of the clean-up's exception, or an empty string."""
        try:
            self._run(self._handle.close())
        except InternalError:
            raise
        except Exception as error:
            return Raised.from_exception(error).summary
        finally:
            self._release()
        return ""

    def skip_cleanup(self) -> None:
        if isinstance(self._handle, LocalHandle) and self.has_cleanup:
            # Finalizing the generator or stopping its loop would run its `finally` block, even
            # at interpreter exit. An extra reference count prevents both.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        else:
            self._release()
