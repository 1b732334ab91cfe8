"""Checking, at their first calls, that sweeps and `destroy()` stay inside their namespace."""

from collections.abc import Sequence
from typing import NoReturn

import attrs

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.contract import Need, Violation
from pytest_sema.conformance.contracts.common import DESTROY_ISOLATED, SWEEP_ISOLATED
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.instance import StoreInstance
from pytest_sema.conformance.execution.options import UNCHECKED_VERBATIM
from pytest_sema.conformance.execution.prefixes import NamePrefix
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.failures.description import describe_counterexample
from pytest_sema.conformance.failures.languages import JavaScript, select_language
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.literals import format_value
from pytest_sema.conformance.probing.canaries import build_canary_sweeps, build_canary_writes
from pytest_sema.conformance.program import OPEN, Case, Step


class ProbeFailedError(Exception):
    """The first calls failed, so further calls are not known to be safe."""

    def __init__(self, counterexample: Counterexample) -> None:
        self.counterexample = counterexample


class NamespaceViolationError(Exception):
    """A sweep or `destroy()` modified a canary row."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def run_unchecked(
    executor: CaseExecutor, instance: StoreInstance, steps: Sequence[Step]
) -> list[Call]:
    """The calls of `steps`, whose names must be prefixed already. A hang ends the probe."""
    execution = executor.make_execution(instance, Case(steps), UNCHECKED_VERBATIM).run()
    if execution.counterexample:
        raise ProbeFailedError(execution.counterexample)
    return [call for call in execution.calls if call.op != OPEN]


def _summarize_read(call: Call) -> object:
    """Listings may order ties differently from call to call."""
    if call.raised:
        return "raised"
    return sorted(map(_sort_keys, call.result)) if isinstance(call.result, list) else call.result


def _sort_keys(value: object) -> str:
    if isinstance(value, dict):
        return ascii(sorted((ascii(key), _sort_keys(item)) for key, item in value.items()))
    return ascii([*map(_sort_keys, value)] if isinstance(value, list) else value)


@attrs.frozen
class _Canary:
    """`baseline` holds the reads that returned the rows of `writes`, with a stable result."""

    writes: Sequence[Call]
    baseline: Sequence[Call]


@attrs.frozen
class _NamespaceCheck:
    """Destructive calls go to `_own_instance`. `_canary_instance` has rows with the same names."""

    _executor: CaseExecutor
    _own_instance: StoreInstance
    _canary_instance: StoreInstance

    def check_sweep(self, sweep: Step) -> bool:
        """Returns whether the clause was exercised."""
        prefix = NamePrefix()
        canary = self._write_canary(prefix)
        step = self._executor.contract.rename_step(sweep, prefix.add_to_name)
        calls = run_unchecked(self._executor, self._own_instance, [step])
        self._verify_canary(canary, SWEEP_ISOLATED, calls)
        return bool(canary.baseline) and not calls[0].raised

    def check_destroy(self) -> bool:
        """Returns whether canary rows outlived `destroy()`, which closes `_own_instance`."""
        canary = self._write_canary(NamePrefix())
        if canary.baseline:
            self._own_instance.close(force_destroy=True)
            self._verify_canary(canary, DESTROY_ISOLATED, [])
        return bool(canary.baseline)

    def _run_and_release(self, instance: StoreInstance, steps: Sequence[Step]) -> list[Call]:
        """A closed handle holds no lock, and its successor has no cached rows."""
        calls = run_unchecked(self._executor, instance, steps)
        if self._executor.subject.capabilities.shared:
            instance.close_handles()
        return calls

    def _write_canary(self, prefix: NamePrefix) -> _Canary:
        subject, contract = self._executor.subject, self._executor.contract
        steps = subject.filter_offered(build_canary_writes(contract))
        steps = [contract.rename_step(step, prefix.add_to_name) for step in steps]
        audit = subject.filter_offered(contract.audit(steps))
        reads = [step for step in audit if not contract.is_write(step)]
        writes = self._run_and_release(self._canary_instance, steps)
        # A sweep may select ids in its own namespace, and then delete them from every namespace.
        self._run_and_release(self._own_instance, steps)
        calls = self._run_and_release(self._canary_instance, reads * 2)
        pairs = zip(calls, calls[len(reads) :], strict=False)
        stable = [a for a, b in pairs if a.result and _summarize_read(a) == _summarize_read(b)]
        return _Canary(writes, stable)

    def _verify_canary(self, canary: _Canary, name: str, destructive: Sequence[Call]) -> None:
        changed = [(before, before) for before in canary.baseline]
        for _ in range(2):  # a read that fails once is no evidence of deletion
            if not changed:
                return
            calls = self._run_and_release(self._canary_instance, [old.step for old, _ in changed])
            changed = [
                (old, new)
                for (old, _), new in zip(changed, calls, strict=False)
                if _summarize_read(old) != _summarize_read(new)
            ]
        if changed:
            self._raise_violation(canary, name, destructive, *changed[0])

    def _raise_violation(
        self, canary: _Canary, name: str, destructive: Sequence[Call], before: Call, after: Call
    ) -> NoReturn:
        def move_to_second_handle(call: Call) -> Call:
            return attrs.evolve(call, step=call.step.with_handle(1))

        subject, contract = self._executor.subject, self._executor.contract
        clause = contract.get_clause_id(name)
        names = set(contract.list_names(before.step))
        writes = [call for call in canary.writes if names <= set(contract.list_names(call.step))]
        opens = [Call(Step(OPEN, {}, index), {}, earliest=after.earliest) for index in (0, 1)]
        failing_call = move_to_second_handle(after)
        calls = [*opens, *map(move_to_second_handle, writes), *writes, *destructive, failing_call]
        expected = f"the row of the other namespace, unchanged: {format_value(before.result, 200)}"
        case = Case(call.step for call in (*writes, *destructive, after))
        failure = describe_counterexample(
            subject,
            Counterexample(case, Violation(clause, expected), failing_call, calls),
            clause,
            "No further sweep or destroy() was called, so the kit's rows were not removed.",
        )
        comment = "//" if isinstance(select_language(subject, case), JavaScript) else "#"
        *program, last_line = failure.program
        indent = last_line.removesuffix(last_line.lstrip())
        context = "store1 and store2 have different namespaces"
        context += "" if destructive else ", and store1.destroy() is called here"
        program += [f"{indent}{comment} {context}", last_line]
        raise NamespaceViolationError(attrs.evolve(failure, program=program))


def probe_isolation(
    executor: CaseExecutor,
    own_instance: StoreInstance,
    canary_instance: StoreInstance,
    *,
    has_destroy: bool,
) -> None:
    """May close `own_instance`. Raises `NamespaceViolationError`."""
    subject, contract = executor.subject, executor.contract
    isolated, has_namespace = subject.capabilities.isolated, "namespace" in subject.parameters
    sweeps = subject.filter_offered(build_canary_sweeps(contract))
    can_destroy = isolated and has_destroy
    exercised: list[str] = []
    if isolated and has_namespace:
        check = _NamespaceCheck(executor, own_instance, canary_instance)
        exercised += [SWEEP_ISOLATED for sweep in sweeps if check.check_sweep(sweep)]
        can_destroy = has_destroy and check.check_destroy()
        if can_destroy and own_instance.was_destroyed:
            exercised.append(DESTROY_ISOLATED)

    unverified = dict(subject.capabilities.unverified)
    for need, clause_name, method, is_offered in (
        (Need.NAMESPACE_SWEEP, SWEEP_ISOLATED, "sweep", bool(sweeps)),
        (Need.NAMESPACE_DESTROY, DESTROY_ISOLATED, "destroy()", has_destroy),
    ):
        if not (has_namespace and is_offered):
            missing = method if has_namespace else "`namespace`"
            unverified[need] = UnverifiedReason(f"the store has no {missing}")
        elif not isolated:
            reason = "its `namespace` was not shown to isolate its rows"
            fix = "keep its data under the `namespace` that it is given"
            unverified[need] = UnverifiedReason(reason, fix)
        elif clause_name not in exercised:
            reason = "the call raised, or the canary rows could not be read"
            unverified[need] = UnverifiedReason(reason, "fix that first")
    subject.update_capabilities(
        can_destroy=can_destroy,
        probed_clauses=tuple(map(contract.get_clause_id, exercised)),
        unverified=frozendict(unverified),
    )
