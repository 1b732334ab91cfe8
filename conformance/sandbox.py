"""A proxy that checks every call to a store. Printed programs and machines run on it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from inspect import Parameter, Signature
from typing import Any

import attrs

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Command, Limits
from pytest_sema.conformance.contracts.common import DESTROY_ISOLATED, SWEEP_ISOLATED
from pytest_sema.conformance.contracts.interop import NEEDS_PEER, PEER_HANDLES
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import ExecutionOptions
from pytest_sema.conformance.execution.prefixes import NamePrefix
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.failures.attribution import attribute_clause
from pytest_sema.conformance.failures.description import describe_counterexample
from pytest_sema.conformance.failures.interop import get_interop_clause
from pytest_sema.conformance.failures.rendering import render_failure
from pytest_sema.conformance.history import Raised
from pytest_sema.conformance.program import ADVANCE, MAX_HANDLES, Case, Step, advance, close
from pytest_sema.conformance.values import snapshot

_BLOCKED_TIMEOUT_S = 0.002


class ContractViolation(AssertionError):
    def __init__(self, subject: StoreUnderTest, counterexample: Counterexample) -> None:
        self.counterexample = counterexample
        interop_clause = get_interop_clause(subject.contract, counterexample.case)
        self.clause = interop_clause or attribute_clause(subject.contract, counterexample)
        failure = describe_counterexample(subject, counterexample, self.clause)
        super().__init__(render_failure(failure))


class ProbeViolation(ContractViolation):
    """A violation from the probe, which ran before the sandbox. It has no `counterexample`."""

    def __init__(self, failure: Failure) -> None:
        self.clause = failure.clause
        AssertionError.__init__(self, render_failure(failure))


class Sandbox:
    def __init__(
        self, executor: CaseExecutor, execution: Execution, prefix: NamePrefix | None = None
    ) -> None:
        """`prefix` is the one that `execution` adds to names. It is removed from results."""
        self._prefix = prefix
        self._executor, self._subject, self._execution = executor, executor.subject, execution
        self._steps: list[Step] = []
        self._open_indexes: set[int] = set()
        self._ignores_results = False
        self.clock = _Clock(self)

    @property
    def limits(self) -> Limits:
        return self._execution.instance.limits

    def open(self) -> CheckedStore:
        """Another handle on the same data."""
        if self._open_indexes and not (
            self._subject.capabilities.shared or self._subject.probe_failure
        ):
            raise UnusableError("this store's data belongs to one handle.")
        index = min(set(range(MAX_HANDLES + 1)) - self._open_indexes)
        if index == MAX_HANDLES:
            raise UnusableError(f"at most {MAX_HANDLES} handles may be open: close one first.")
        return self._open_handle(index)

    def open_peer(self) -> CheckedStore:
        """A handle of the peer, on the same data."""
        if reason := self._subject.get_unverified_reason([NEEDS_PEER]):
            raise UnusableError(f"the peer cannot be opened: {reason.reason}.")
        if not (indexes := set(PEER_HANDLES) - self._open_indexes):
            raise UnusableError(f"at most {len(PEER_HANDLES)} handles of the peer may be open.")
        return self._open_handle(min(indexes))

    def _open_handle(self, index: int) -> CheckedStore:
        self._open_indexes.add(index)
        self._execution.open_handles([index])
        self._raise_if_violated()
        return CheckedStore(self, index)

    def close(self, store: CheckedStore) -> None:
        self._open_indexes.discard(store.index)
        self.perform(close(store.index))

    def unjudged(self, call: Callable[[], object]) -> None:
        """Run `call` and apply its effect to the model, without checking its result."""
        self._ignores_results = True
        try:
            call()
        finally:
            self._ignores_results = False

    def perform(self, step: Step, live_args: dict[str, Any] | None = None) -> Any:
        """Returns the store's result, or a `Raised` for an error that the contract allows."""
        __tracebackhide__ = True
        execution, contract, prefix = self._execution, self._subject.contract, self._prefix
        failure = self._subject.probe_failure
        if failure and (step.op == ADVANCE or contract.is_sweep(step)):
            raise ProbeViolation(failure)
        if prefix and contract.rename_step(step, prefix.add_to_name) != step:
            live_args = None
        self._steps.append(step := attrs.evolve(step, ignore_result=self._ignores_results))
        execution.case = attrs.evolve(execution.case, steps=self._steps)
        results: list[Any] = []
        execution.caller.results = results
        call = execution.run_step(step, given=live_args)
        self._raise_if_violated()
        return call.raised or (prefix.remove_from_result(results[-1]) if prefix else results[-1])

    def run_isolated_case(self, case: Case) -> None:
        """Run `case`, including its concurrent calls, under a fresh name prefix."""
        __tracebackhide__ = True
        options = ExecutionOptions(prefix=NamePrefix(), blocked_timeout=_BLOCKED_TIMEOUT_S)
        execution = self._executor.make_execution(self._execution.instance, case, options)
        if counterexample := execution.run().counterexample:
            raise ContractViolation(self._subject, counterexample)

    def _raise_if_violated(self) -> None:
        __tracebackhide__ = True
        if self._execution.counterexample:
            raise ContractViolation(self._subject, self._execution.counterexample)

    def call(self, handle: int, method: str, /, *args: Any, **kwargs: Any) -> Any | Raised:
        __tracebackhide__ = True
        signature = _make_signature(self._subject.contract.commands[method])
        bound = signature.bind(*args, **kwargs).arguments
        live_args = {name: value for name, value in bound.items() if value is not None}
        return self.perform(Step(method, snapshot(live_args), handle), live_args)

    def offers(self, method: str) -> bool:
        return method in self._subject.capabilities.methods


def _make_signature(command: Command) -> Signature:
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in command.positional]
    for name in command.keywords:
        default = None if name.endswith("?") else Parameter.empty
        parameters.append(Parameter(name.rstrip("?"), Parameter.KEYWORD_ONLY, default=default))
    return Signature(parameters)


@attrs.frozen
class _Clock:
    _sandbox: Sandbox

    def __call__(self) -> int:
        return self._sandbox._execution.instance.clock()

    def advance(self, ms: int) -> None:
        self._sandbox.perform(advance(ms))


@attrs.frozen
class CheckedStore:
    """The store's methods, all sync. A call that the contract forbids raises `AssertionError`."""

    _sandbox: Sandbox
    index: int

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if not self._sandbox.offers(method):
            raise AttributeError(f"the store has no {method}")
        return functools.partial(self._sandbox.call, self.index, method)


@contextlib.contextmanager
def open_sandbox(executor: CaseExecutor, case: Case) -> Iterator[Sandbox]:
    capabilities, failure = executor.subject.capabilities, executor.subject.probe_failure
    if failure and failure.clause.endswith((SWEEP_ISOLATED, DESTROY_ISOLATED)):
        raise ProbeViolation(failure)
    # In a fresh namespace, the names of a printed program cannot collide with its earlier rows.
    prefix = None if capabilities.private else NamePrefix(keep_prefixed=capabilities.isolated)
    with executor.start_execution(case, ExecutionOptions(prefix=prefix)) as execution:
        yield Sandbox(executor, execution, prefix)
