"""The threads, child processes and store instances on which one check runs its cases."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Self

import attrs

from pytest_sema.conformance.concurrency.interrupts import defer_interrupts
from pytest_sema.conformance.concurrency.workers import WorkerPool, WorkerThread
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import FACTORY_DEFAULT, Contract
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.instance import StoreInstance
from pytest_sema.conformance.execution.options import DEFAULT_OPTIONS, ExecutionOptions
from pytest_sema.conformance.handles.process_pool import ProcessPool
from pytest_sema.conformance.program import Case

# How many cases share an instance. A server creates tables for each, and a database its files.
_SERVER_CASE_COUNT = 32
_COSTLY_CASE_COUNT = 8


@attrs.define
class _Lease:
    instance: StoreInstance
    placement: object  # what a case must share with the first one to reuse the instance
    remaining_count: int


class CaseExecutor:
    """Closes every instance, thread and process when its `with` block ends."""

    def __init__(self, subject: StoreUnderTest) -> None:
        self.subject = subject
        self.workers = WorkerPool()
        self.processes = ProcessPool(subject)
        self._lease: _Lease | None = None
        self._instances: list[StoreInstance] = []
        self._collected: list[Execution] | None = None
        self._siblings: list[CaseExecutor] = []

    @property
    def contract(self) -> Contract:
        return self.subject.contract

    def __enter__(self) -> Self:
        return self

    @defer_interrupts()
    def __exit__(self, *error: object) -> None:
        self.processes.is_reusable &= not any(error)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.workers.close)
            cleanup.callback(self.processes.release)
            if "driver_thread" in vars(self):
                cleanup.callback(self.driver_thread.stop)
            for sibling in self._siblings:
                cleanup.push(sibling)
            for instance in self._instances:  # Ctrl-C may have come before its owner took it over
                cleanup.callback(instance.close)

    @functools.cached_property
    def driver_thread(self) -> WorkerThread:
        """Where it runs its cases while others do, in place of the kit's own thread."""
        return WorkerThread()

    def list_siblings(self, count: int) -> list[CaseExecutor]:
        """This executor and others, which are closed with it, for cases that run at once."""
        missing_count = count - 1 - len(self._siblings)
        self._siblings += [CaseExecutor(self.subject) for _ in range(missing_count)]
        return [self, *self._siblings][:count]

    def abort(self, cause: BaseException) -> None:
        for instance in list(self._instances):
            if not instance.closed:
                instance.abort(cause)

    @defer_interrupts()
    def open_instance(self, case: Case) -> StoreInstance:
        """Fresh data, with handles placed as `case` needs them. The caller closes it."""
        instance = StoreInstance(
            self.subject,
            self.workers,
            case.settings,
            self.processes,
            case.remote,
            killable=case.crashes,
        )
        for name, value in case.settings.items():
            if value == FACTORY_DEFAULT:
                instance.arguments.pop(name, None)
        self._instances = [*(other for other in self._instances if not other.closed), instance]
        return instance

    def release_instance(self) -> None:
        """Close the instance that is kept for reuse."""
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.instance.close()

    def _get_case_limit(self, case: Case) -> int:
        """Earlier rows change the path of a call that scans, so a cheap instance is not reused."""
        capabilities = self.subject.capabilities
        if capabilities.persistent or self.subject.is_on_server:
            return _SERVER_CASE_COUNT
        is_costly = capabilities.has_database_file or capabilities.drivers or case.remote
        return _COSTLY_CASE_COUNT if is_costly else 1

    def make_execution(
        self, instance: StoreInstance, case: Case, options: ExecutionOptions = DEFAULT_OPTIONS
    ) -> Execution:
        subject = self.subject
        if len(subject.capabilities.methods) < len(self.contract.commands):
            steps, after = subject.filter_offered(case.steps), subject.filter_offered(case.after)
            case = attrs.evolve(case, steps=steps, after=after)
        if not (options.prefix or options.verbatim_names) and (
            not subject.capabilities.private
            or (options.reuse_instance and not self._reserve_names(instance, case))
        ):
            options = options.with_fresh_prefix()
        execution = Execution(instance, case, options)
        if self._collected is not None:
            self._collected.append(execution)
        return execution

    def _reserve_names(self, instance: StoreInstance, case: Case) -> bool:
        """False if an earlier case on `instance` has used one of the names of `case`."""
        names = {name for step in case.list_steps() for _, name in self.contract.list_names(step)}
        are_free = names.isdisjoint(instance.used_names)
        instance.used_names |= names
        return are_free

    @contextlib.contextmanager
    def start_execution(
        self, case: Case, options: ExecutionOptions = DEFAULT_OPTIONS
    ) -> Iterator[Execution]:
        """An execution that has made no call yet, on an instance that the executor closes."""
        lease, placement = self._lease, (case.settings, case.remote, case.crashes)
        if not (
            options.reuse_instance
            and lease
            and lease.placement == placement
            and lease.remaining_count
        ):
            self.release_instance()
            case_limit = self._get_case_limit(case)
            lease = self._lease = _Lease(self.open_instance(case), placement, case_limit)
        lease.remaining_count -= 1
        execution = self.make_execution(lease.instance, case, options)
        try:
            yield execution
        finally:
            self.processes.is_reusable &= not execution.counterexample
            if not options.reuse_instance or execution.has_stopped or lease.instance.aborted:
                self.release_instance()

    def run(self, case: Case, options: ExecutionOptions = DEFAULT_OPTIONS) -> Execution:
        with self.start_execution(case, options) as execution:
            return execution.run()

    @contextlib.contextmanager
    def collect_executions(self) -> Iterator[list[Execution]]:
        """Every execution that is made in the block, whoever makes it."""
        self._collected = []
        try:
            yield self._collected
        finally:
            self._collected = None
