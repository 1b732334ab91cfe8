"""What the parts that drive the runtime share: a loop, virtual time, stores, and clauses.

The runtime runs on an event loop that belongs to the machine and never waits for anything real.
Each store call is made whole while that loop stands still, so a program always runs the same way.
"""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ClassVar

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.errors import InternalError
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import UNCHECKED_VERBATIM
from pytest_sema.conformance.execution.prefixes import NamePrefix
from pytest_sema.conformance.history import Raised
from pytest_sema.conformance.literals import format_result
from pytest_sema.conformance.machines.support.base import Part
from pytest_sema.conformance.machines.support.violations import (
    RETURNS,
    InvariantViolation,
    StoreRaisedError,
)
from pytest_sema.conformance.machines.support.virtual_loop import VirtualLoop
from pytest_sema.conformance.program import Case
from pytest_sema.conformance.sandbox import CheckedStore, ContractViolation, Sandbox
from pytest_sema.reference.clock import VirtualClock

_MAX_TURNS = 10_000
_MAX_WAIT_MS = 3_600_000
_MAX_CANCEL_ROUNDS = 8


class AsyncStore:
    """A handle with the async methods that the runtime calls. It has only the store's methods.

    `on_call` is called after each call, with its hang or its unnamed error if it had one.
    """

    def __init__(
        self,
        handle: CheckedStore,
        executor: CaseExecutor,
        on_call: Callable[[Exception | None], None],
    ) -> None:
        self._handle, self._commands, self._on_call = handle, executor.contract.commands, on_call

    def __getattr__(self, name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        method = getattr(self._handle, name)

        async def call(*args: Any, **kwargs: Any) -> Any:
            try:
                result = method(*args, **kwargs)
            except (ContractViolation, InternalError) as failure:
                self._on_call(failure)
                raise
            if not isinstance(result, Raised):
                self._on_call(None)
                return result
            error = StoreRaisedError(result)
            is_named = result.code is not None and result.code == self._commands[name].error_code
            self._on_call(None if is_named else error)
            raise error

        return call


class RuntimePart(Part):
    """`clauses` have ids that start with no store kind, and examples made of this part's rules."""

    clauses: ClassVar[Sequence[Clause]] = ()
    steps: ClassVar[int] = 30

    def __init__(self) -> None:
        super().__init__()
        self.clock = VirtualClock()
        self.store_call_count = 0
        self._runtime_sandboxes: dict[str, Sandbox] = {}
        self._handles: dict[tuple[str, int], AsyncStore] = {}
        self._store_errors: list[Exception] = []

    @functools.cached_property
    def loop(self) -> VirtualLoop:
        loop = VirtualLoop(self.clock)
        self.cleanup.callback(loop.close)
        return loop

    @functools.cached_property
    def mark(self) -> str:
        """The prefix for ids and scopes, so that they cannot collide with existing rows."""
        parts = [base for base in type(self).__mro__ if issubclass(base, Part)]
        executors = [self.context.get_executor(kind) for part in parts for kind in part.kinds]
        return (
            ""
            if all(executor.subject.capabilities.private for executor in executors)
            else NamePrefix().token
        )

    def handle(self, kind: str, replica: int = 0) -> Any:
        """Up to four replicas each get a handle of their own, if the store is shared."""
        executor = self.context.get_executor(kind)
        key = kind, replica if executor.subject.capabilities.shared else 0
        if kind not in self._runtime_sandboxes:
            self._runtime_sandboxes[kind] = self._open_unchecked_sandbox(executor)
        if key not in self._handles:
            opened = self._runtime_sandboxes[kind].open()
            self._handles[key] = AsyncStore(opened, executor, self._record_store_call)
        return self._handles[key]

    def _open_unchecked_sandbox(self, executor: CaseExecutor) -> Sandbox:
        # An executor leases one instance at a time, and a store part may hold that one.
        instance = executor.open_instance(Case())
        execution = executor.make_execution(instance, Case(), UNCHECKED_VERBATIM)
        self.cleanup.callback(instance.close)
        return Sandbox(executor, execution)

    def _record_store_call(self, error: Exception | None) -> None:
        self.store_call_count += 1
        if error is not None:
            self._store_errors.append(error)

    def start[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` until it ends or waits."""
        task = self.loop.create_task(work)
        self.settle()
        return task

    def run_to_end[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work`, letting time pass if it waits for the clock."""
        task = self.start(work)
        self.wait_until(task.done, "the call to end")
        return task.result()

    def wait_until(self, condition: Callable[[], object], what: str, clause: str = RETURNS) -> None:
        """Let up to an hour pass, from timer to timer."""
        deadline = self.clock.now() + _MAX_WAIT_MS
        self.settle()
        for _ in range(_MAX_TURNS):
            if condition() or (due := self.clock.next_due()) is None or due > deadline:
                break
            self.advance(due - self.clock.now())
        self.expect(clause, condition(), what, "it is still waiting after an hour on the clock")

    def call_in_loop[T](self, function: Callable[[], T]) -> T:
        """Call a sync function that needs a running loop, and then the tasks that it starts."""

        async def call() -> T:
            return function()

        return self.start(call()).result()

    def settle(self) -> None:
        """Run until every task waits for the clock, or for the machine."""
        for _ in range(_MAX_TURNS):
            busy = self.loop.turn()
            # The runtime swallows some of a store's errors, and the loop all of a callback's.
            if errors := [*self._store_errors, *self.loop.escaped]:
                self._store_errors.clear()
                self.loop.escaped.clear()
                raise errors[0]
            if not busy:
                return
        actual = f"it was still busy after {_MAX_TURNS:,} turns of the event loop"
        raise InvariantViolation(RETURNS, "the runtime to finish, or to wait for something", actual)

    def advance(self, ms: int) -> None:
        """Let time pass, running what each timer wakes before the next one fires."""
        target = self.clock.now() + ms
        while (due := self.clock.next_due()) is not None and due < target:
            self.call_in_loop(functools.partial(self.clock.advance, due - self.clock.now()))
        self.call_in_loop(lambda: self.clock.advance(target - self.clock.now()))

    def expect(self, clause: str, holds: object, expected: str, actual: object) -> None:
        """Each call counts as exercising `clause`, so make it only where `clause` applies."""
        __tracebackhide__ = True
        if not holds:
            raise InvariantViolation(
                clause, expected, actual if isinstance(actual, str) else format_result(actual)
            )
        self.context.exercised[clause] += 1

    def offers(self, clause: str, owner: object, what: str, member: str) -> bool:
        """Whether `owner` has a member that a port may lack. If not, `clause` is not verified."""
        if not (has_member := hasattr(owner, member)):
            self.context.unverified[clause] = UnverifiedReason(
                f"{what} has no {member}", f"give it {member}"
            )
        return has_member

    def teardown(self) -> None:
        try:
            if "loop" in vars(self):
                self._cancel_tasks()  # while the stores are still open
        finally:
            super().teardown()

    def _cancel_tasks(self) -> None:
        for _ in range(_MAX_CANCEL_ROUNDS):
            if not (tasks := asyncio.all_tasks(self.loop)):
                return
            self.settle()  # a task that has not begun would leave its coroutine unawaited
            for task in tasks:
                task.cancel()
            self.settle()
            if asyncio.all_tasks(self.loop) and (due := self.clock.next_due()) is not None:
                self.advance(due - self.clock.now())
