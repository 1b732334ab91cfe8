"""Registry replicas over shared stores, their operations in flight, and their checkers.

A checker can run inside a store call, where the registry would handle its exception as a store
error. Failures are therefore deferred, and the first is raised when the event loop is idle.
"""

import asyncio
import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import attrs

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.machines.registry.entities import Agent, Replica, Run
from pytest_sema.conformance.machines.registry.hooks import Action, Event, Hook
from pytest_sema.conformance.machines.registry.store_model import (
    RowChange,
    StoreModel,
    get_checkpoint_status,
)
from pytest_sema.conformance.machines.support.fault_injection import (
    NO_FAULT,
    DelayedCall,
    FaultInjector,
    InjectedError,
    StoreCall,
)
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.machines.support.violations import StoreRaisedError
from pytest_sema.conformance.values import Record, find_difference
from pytest_sema.reference.registry import InMemoryTranscriptStore, RegistryConfig

REPLICA_COUNT = 2
OBSERVER_INDEX = REPLICA_COUNT
MAX_DELAY_IN_RULES = 3
HEARTBEAT_MS = 1000
MAX_AGE_MS = 2500
"""The age limit of handles, rows, claims and heartbeats."""

CONFIG = RegistryConfig(
    heartbeat_ms=HEARTBEAT_MS,
    retry_delay_ms=0,
    max_redrives=10_000,
    clip_chars=40,
    terminal_ttl_ms=MAX_AGE_MS,
    orphan_grace_ms=MAX_AGE_MS,
)


@attrs.define(eq=False)
class Operation:
    """One request to one replica. `rows`, `checkpoints`, `run` and `view` are as at its start."""

    cluster: ReplicaCluster
    action: Action
    agent: Agent
    replica: Replica
    fault: str
    args: dict[str, Any]
    serial: int
    start_time: int
    rows: dict[str, Record]
    checkpoints: dict[str, Record]
    run: Run | None
    view: Any = None
    task: asyncio.Task[None] | None = None
    result: Any = None
    """None if the action did not apply, or if an injected error propagated."""
    won_claim: RowChange | None = None
    """The claim of the run that it launched."""
    changes: list[RowChange] = attrs.Factory(list)
    """The changes to any row that its replica committed while it ran."""

    @property
    def row(self) -> Record | None:
        return self.rows.get(self.agent.id)

    @property
    def registry(self) -> Any:
        return self.replica.registry

    def get_checkpoint_status(self, token: str | None) -> str:
        return get_checkpoint_status(self.checkpoints, token)


class Checker:
    """Subscribes to a cluster's events with `@on`, which every `check_*` method must have."""

    hooks: ClassVar[tuple[Hook, ...]] = ()

    def __init_subclass__(cls) -> None:
        for name, member in list(cls.__dict__.items()):
            if isinstance(member, Hook):
                cls.hooks += (member,)
            elif name.startswith(("check_", "on_")):
                raise TypeError(f"{cls.__name__}.{name} would never run: it has no @on(...)")

    def __init__(self, cluster: ReplicaCluster) -> None:
        self.cluster, self.model = cluster, cluster.model

    def expect(self, clause: Clause, holds: object, expected: str, actual: object) -> None:
        __tracebackhide__ = True
        self.cluster.part.expect(clause.id, holds, expected, actual)


class ReplicaCluster:
    """Checkers run in the order of `checker_types`. A wrong store result fails `store_clause`."""

    def __init__(
        self,
        part: RuntimePart,
        kinds: tuple[str, ...],
        checker_types: Iterable[type[Checker]],
        store_clause: Clause,
    ) -> None:
        self.part, self.clock, self.scope = part, part.clock, f"{part.mark}tenant"
        self.model = StoreModel(self.scope, self)
        self.transcripts = InMemoryTranscriptStore(self.clock.now)
        self.registry_arguments: dict[str, Any] = {"sessions": self.transcripts}
        self.agents: dict[str, Agent] = {}
        self.in_flight: list[Operation] = []
        self.delayed: list[DelayedCall] = []
        self.is_quiescent = True
        """No store call is delayed, and no registry has a pending write."""
        self._kinds, self._store_clause = kinds, store_clause
        self._serials = itertools.count(1)
        self._failures: list[Exception] = []
        self._checkers: dict[type[Checker], Any] = {}
        self._handlers = defaultdict[tuple[Event, Action | None], list[Callable[..., Any]]](list)
        for checker_type in checker_types:
            checker = self._checkers[checker_type] = checker_type(self)
            for hook in checker.hooks:
                handler = functools.partial(hook.method, checker)
                self._handlers[hook.event, hook.action].append(handler)
        self.replicas = [self._start_replica(index) for index in range(REPLICA_COUNT)]

    @functools.cached_property
    def observer(self) -> Replica:
        """A process that runs no agent. It writes checkpoints and polls."""
        return self._start_replica(OBSERVER_INDEX)

    def get_checker[C: Checker](self, checker_type: type[C]) -> C:
        checker: C = self._checkers[checker_type]
        return checker

    def generate_id(self, prefix: str) -> str:
        return f"{self.part.mark}{prefix}{next(self._serials)}"

    def _start_replica(self, index: int) -> Replica:
        injector, writer_id = FaultInjector(self, index), self.generate_id(f"replica{index}-")
        stores = {
            kind: injector.wrap_store(kind, self.part.handle(kind, index % REPLICA_COUNT))
            for kind in self._kinds
        }
        create_registry = functools.partial(
            self.part.context.components["registry"],
            **stores,
            **self.registry_arguments,
            config=CONFIG,
            clock=self.clock,
            new_id=functools.partial(self.generate_id, "id"),
            writer_id=writer_id,
            on_warning=lambda warning: None,
        )
        # The observer is started during an operation, when the loop is already running.
        is_running = self.part.loop.is_running()
        registry = create_registry() if is_running else self.part.call_in_loop(create_registry)
        return Replica(index, writer_id, injector, registry, stores)

    def restart_replica(self, index: int) -> None:
        replica = self.replicas[index]
        replica.injector.is_dead = True
        self.delayed = [delayed for delayed in self.delayed if delayed.call.replica != index]
        for operation in self.in_flight:
            if operation.replica is replica and operation.task is not None:
                operation.task.cancel()
        self.part.start(replica.registry.aclose())
        self.in_flight = [other for other in self.in_flight if other.replica is not replica]
        self.replicas[index] = self._start_replica(index)
        self._drain_pending_work()

    def perform(
        self, action: Action, agent: Agent, replica: Replica, fault: str = NO_FAULT, **args: Any
    ) -> Operation:
        """Run `action` with `fault` armed, until it returns or blocks on a delayed call."""
        operation = Operation(
            self,
            action,
            agent,
            replica,
            fault,
            args,
            serial=next(self._serials),
            start_time=self.clock.now(),
            rows=dict(self.model.rows),
            checkpoints=dict(self.model.checkpoints),
            run=replica.runs.get(agent.id),
        )
        was_quiescent = self.is_quiescent
        replica.injector.arm(fault)
        self.in_flight.append(operation)
        operation.task = self.part.start(self._execute_operation(operation))
        fault_triggered = replica.injector.disarm()
        if replica.injector.is_dead:
            self.restart_replica(replica.index)
        else:
            self._drain_pending_work()
        if was_quiescent:
            self._emit_return(Event.ISOLATED_RETURN, operation)
            if self.is_quiescent and not fault_triggered:
                self._emit_return(Event.FAULT_FREE_RETURN, operation)
        return operation

    async def _execute_operation(self, operation: Operation) -> None:
        try:
            with self.defer_failures(), contextlib.suppress(InjectedError):
                (execute,) = self._handlers[Event.EXECUTE, operation.action] or [operation.action]
                operation.view = operation.replica.get_view(operation.agent)
                operation.result = await execute(operation, **operation.args)
                self._emit_return(Event.RETURN, operation)
        finally:
            if operation in self.in_flight:
                self.in_flight.remove(operation)

    def _emit_return(self, event: Event, operation: Operation) -> None:
        if operation.result is None or operation.agent.is_recreated:
            return
        for handler in self._handlers[event, operation.action]:
            if self.part.loop.is_running():
                handler(operation)
            else:
                self.part.call_in_loop(functools.partial(handler, operation))

    def _emit_store_event(self, event: Event, *args: object) -> None:
        for handler in self._handlers[event, None]:
            handler(*args)

    def list_in_flight(
        self, action: Action, replica: int, agent: Agent | None = None
    ) -> list[Operation]:
        return [
            operation
            for operation in self.in_flight
            if (operation.action, operation.replica.index) == (action, replica)
            and agent in (None, operation.agent)
        ]

    def has_delayed_call(self, agent: Agent) -> bool:
        return any(agent.id in delayed.call.args for delayed in self.delayed)

    def release_calls(self, calls: Iterable[DelayedCall]) -> None:
        for delayed in list(calls):
            self.delayed.remove(delayed)
            delayed.released.set()
            self.part.settle()
            self._drain_pending_work()

    @contextlib.contextmanager
    def release_new_calls_on_exit(self) -> Iterator[None]:
        delayed_count = len(self.delayed)
        yield
        self.release_calls(self.delayed[delayed_count:])

    def release_overdue_calls(self) -> None:
        for delayed in self.delayed:
            delayed.age_in_rules += 1
        self.release_calls(call for call in self.delayed if call.age_in_rules > MAX_DELAY_IN_RULES)

    def advance_time(self, ms: int) -> None:
        self.part.advance(ms)
        self._drain_pending_work()

    def _drain_pending_work(self) -> None:
        """With no call delayed, an unfinished operation can only be waiting for a port's timer."""

        async def flush_registries() -> bool:
            return all([await replica.registry.flush() for replica in self.replicas])

        self.is_quiescent = False
        if not (self.delayed or self._failures):
            if self.in_flight:
                expected = f"the operation {self.in_flight[0].action.__name__} to return"
                self.part.wait_until(lambda: not self.in_flight or self._failures, expected)
            self.is_quiescent = self.part.run_to_end(flush_registries())
        self.raise_deferred_failure()

    @contextlib.contextmanager
    def defer_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self._failures.append(failure)

    def raise_deferred_failure(self) -> None:
        if self._failures:
            raise self._failures[0]

    # The `StoreBackend` of the fault injectors.

    def on_request(self, call: StoreCall) -> None:
        with self.defer_failures():
            self._emit_store_event(Event.STORE_REQUEST, call)

    async def commit(self, call: StoreCall, method: Callable[..., Any]) -> Any:
        try:
            result = await method(*call.args, **call.keywords)
        except StoreRaisedError as error:
            with self.defer_failures():
                self.model.apply_error(call, error.code)
            raise
        with self.defer_failures():
            self.model.apply_result(call, result)
            if call.method == "reap":
                store = self.part.handle("agents", call.replica)
                self.model.apply_reap(call.replica, await store.list_by_scope(self.scope))
        return result

    # The `StoreListener` of the model.

    def on_store_result(self, call: StoreCall, expected: Any, actual: Any) -> None:
        path, matches = "", expected == actual
        if not matches and (mismatch := find_difference(expected, actual)):
            path, expected, actual = mismatch
        message = "" if matches else f"{expected!a} from {call.kind}.{call.method}(...){path}"
        self.part.expect(self._store_clause.id, matches, message, actual)

    def on_row_create(self, row: Record) -> None:
        if agent := self.agents.get(row["handle"]):
            agent.is_recreated |= agent.is_deleted
            self._emit_store_event(Event.ROW_CREATE, agent, row)

    def on_row_change(self, change: RowChange) -> None:
        for operation in self.in_flight:
            if operation.replica.index == change.replica:
                operation.changes.append(change)
        if (agent := self.agents.get(change.old["handle"])) and not agent.is_recreated:
            self._emit_store_event(Event.ROW_CHANGE, agent, change)

    def on_row_delete(self, replica: int, row: Record) -> None:
        if agent := self.agents.get(row["handle"]):
            agent.is_deleted = True
        self._emit_store_event(Event.ROW_DELETE, replica, row)

    def on_checkpoint_decision(self, old_status: str, won: bool) -> None:
        self._emit_store_event(Event.CHECKPOINT_DECISION, old_status, won)
