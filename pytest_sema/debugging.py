"""`--pdb`: running a failure's case again, so that the debugger stops with the store open."""

import contextlib
import functools
import json
import threading
import traceback
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any

import pytest

from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.checks.machine_executor import MachineExecutor
from pytest_sema.conformance.concurrency.workers import WorkerPool, WorkerThread
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.breakpoints import Breakpoint, stop_at_failing_call
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.failures.decoding import structure_value
from pytest_sema.conformance.failures.shrinking import FREE_RUN_COUNT
from pytest_sema.conformance.handles.local import LocalHandle
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.machines.catalog import RUNTIME_PARTS
from pytest_sema.conformance.machines.runtime_config import RuntimeConfig
from pytest_sema.conformance.machines.support.base import bind_machine
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.program import OPEN, Case, Step
from pytest_sema.conformance.values import clone
from pytest_sema.fixture_support import SubprocessProxy
from pytest_sema.items import RESULT, StoreChecks
from pytest_sema.running import list_runtime_configs


class _InlineWorker(WorkerThread):
    """Runs each job on the thread that submits it."""

    def __init__(self) -> None:
        self.is_busy, self.thread = False, threading.current_thread()

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._run_job(job, future)
        return future


class _InlineWorkerPool(WorkerPool):
    def get_thread(self, index: int) -> WorkerThread:
        return _InlineWorker()


class StoreDebugger:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None]:
        __tracebackhide__ = True
        try:
            return (yield)
        except pytest.fail.Exception as error:
            node, result = item.parent, item.stash.get(RESULT, None)
            if not (isinstance(node, StoreChecks) and result):
                raise
            request: Any = item.funcargs["request"]
            subjects = [source.get_subject(request) for source in node.suite.sources]
            xfail = get_plugin_config(item.config).settings.xfail
            failure = next((f for f in result.check_result.failures if f.clause not in xfail), None)
            # A store that the probe rejected may damage data that is not the kit's.
            if failure is None or any(subject.probe_failure for subject in subjects):
                raise
            case = structure_value(json.loads(json.dumps(failure.case)), Case, "case")
            cleanup = contextlib.ExitStack()
            item.addfinalizer(cleanup.close)  # teardown follows the debugger
            if node.suite.is_runtime:
                part = next(p for p in RUNTIME_PARTS if item.originalname.endswith(p.name))
                runtimes = list_runtime_configs(request, node.suite.sources)
                variables = _restore_machine(part, runtimes, case.steps, cleanup)
            else:
                variables = _restore_store(subjects[0], case, cleanup)
            _enter_debugger(str(error), **variables)
            raise


def _run_calls_inline(executor: CaseExecutor) -> None:
    """The debugger runs on this thread, and a connection may be confined to its thread."""
    executor.workers.close()
    executor.workers = _InlineWorkerPool()


def _restore_store(
    subject: StoreUnderTest, case: Case, cleanup: contextlib.ExitStack
) -> dict[str, Any]:
    executor = cleanup.enter_context(CaseExecutor(subject))
    run_inline = functools.partial(_run_calls_inline, executor)
    stop = cleanup.enter_context(stop_at_failing_call(executor, case, FREE_RUN_COUNT, run_inline))
    execution, step = stop.execution, stop.step
    if not (step.op == OPEN or stop.resume or execution.instance.aborted):
        execution.open_handles([step.handle])
    is_inline = isinstance(executor.workers, _InlineWorkerPool)
    store = _get_store(execution, step.handle, cleanup)
    if store is not None and subject.capabilities.confined and not is_inline:
        store = _WorkerProxy(execution, step.handle)
    return {
        "store": store,
        "clock": execution.instance.clock,
        "calls": execution.calls,
        "failing_call": _bind_failing_call(stop, store),
        "run_async": functools.partial(_run_awaitable, executor),
    }


class _WorkerProxy:
    """Calls a thread-confined store on the worker that opened it."""

    def __init__(self, execution: Execution, index: int) -> None:
        self._handle = execution.instance.get_handle(index)
        self._worker = execution.instance.get_worker(index)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call_method(*args: Any, **kwargs: Any) -> Any:
            return self._worker.start(self._handle.call(name, args, kwargs)).result()

        return call_method


def _get_store(execution: Execution, index: int, cleanup: contextlib.ExitStack) -> Any:
    """`None` if handle `index` is not open."""
    handle = execution.instance.get_handle(index)
    if not handle.is_open:
        return None
    if not isinstance(handle, LocalHandle):
        return SubprocessProxy(handle, execution.instance.subject.capabilities.methods)
    cleanup.enter_context(handle.bind_variables())
    return handle.store


def _bind_failing_call(stop: Breakpoint, store: Any) -> Callable[[], Any]:
    command = stop.execution.checker.contract.commands.get(stop.step.op)
    if command and store is not None and not stop.resume:
        keywords = clone(stop.args)
        positional = [*map(keywords.pop, command.positional)]
        return functools.partial(getattr(store, stop.step.op), *positional, **keywords)

    def run_call() -> Any:
        call: Call = stop.resume() if stop.resume else stop.execution.run_step(stop.step)
        return call.raised or call.result

    return run_call


def _run_awaitable(executor: CaseExecutor, awaitable: Awaitable[object]) -> object:
    async def await_result() -> object:
        return await awaitable

    return executor.workers.get_loop().start(await_result()).result()


def _find_machine_error(
    part: type[RuntimePart], runtime: RuntimeConfig, program: Sequence[Step]
) -> BaseException | None:
    with runtime.open_context() as context:
        executor = MachineExecutor(bind_machine(part, context), runtime.settings.timeout)
        with contextlib.closing(executor):
            return executor.run_program(program).error


def _restore_machine(
    part: type[RuntimePart],
    runtimes: Sequence[RuntimeConfig],
    program: Sequence[Step],
    cleanup: contextlib.ExitStack,
) -> dict[str, Any]:
    """Run `program` up to its failing rule, or up to a failing `teardown`."""
    errors = ((runtime, _find_machine_error(part, runtime, program)) for runtime in runtimes)
    runtime, error = next((pair for pair in errors if pair[1]), (runtimes[0], None))
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    if not program or any(frame.name == "teardown" for frame in frames):
        program = [*program, Step("teardown", {})]
    context = cleanup.enter_context(runtime.open_context())
    executors = {kind: context.get_executor(kind) for kind in part.kinds}
    executions = {}
    for kind, executor in executors.items():
        _run_calls_inline(executor)
        executions[kind] = cleanup.enter_context(executor.collect_executions())
    state = bind_machine(part, context)()

    @cleanup.callback
    def tear_down_machine() -> None:
        with contextlib.suppress(Exception):  # the violation has been reported
            state.teardown()

    for step in program[:-1]:
        getattr(state, step.op)(**step.args)
    stores = {}
    for kind in sorted(part.kinds, key=lambda kind: kind not in runtime.subjects):
        state.handle(kind)
        stores[kind] = _get_store(executions[kind][-1], 0, cleanup)
    calls = [*execution.calls for group in executions.values() for execution in group]
    first_kind = next(iter(stores), "")
    return {
        "store": stores.get(first_kind),
        "clock": state.clock,
        "calls": sorted(calls, key=lambda call: call.start_time),
        "failing_call": functools.partial(getattr(state, program[-1].op), **program[-1].args),
        "run_async": functools.partial(_run_awaitable, executors[first_kind]) if stores else None,
        "state": state,
        "stores": stores,
    }


def _enter_debugger(
    message: str,
    *,
    store: Any,
    clock: Any,
    calls: Any,
    failing_call: Any,
    run_async: Any,
    state: Any = None,
    stores: Any = None,
) -> None:
    """The parameters are the variables that the debugger has in scope."""
    pytest.fail(message, pytrace=False)  # in scope: store, clock, calls, failing_call, run_async
