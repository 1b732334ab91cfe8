"""Determining where a store keeps its rows, and whether destructive calls are safe."""

import contextlib
import statistics
from collections.abc import Sequence
from typing import NoReturn

import attrs

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Violation
from pytest_sema.conformance.contracts.common import REOPEN, VISIBLE
from pytest_sema.conformance.contracts.shared_examples import RESERVED_NAMES
from pytest_sema.conformance.errors import UnreachableError, UnusableError
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.instance import StoreInstance
from pytest_sema.conformance.execution.options import UNCHECKED
from pytest_sema.conformance.execution.prefixes import NamePrefix
from pytest_sema.conformance.execution.storage_pool import NAMESPACE_PREFIX
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.probing.isolation import (
    ProbeFailedError,
    run_unchecked,
)
from pytest_sema.conformance.program import OPEN, Case, Step, close
from pytest_sema.conformance.shapes import Role
from pytest_sema.strategies.names import build_id_families

_SLOW_CALL_S = 0.002
_PAGE_BYTES = 4096
_STORAGE_PARAMETERS = ("path", "namespace")
# Scopes that the checks and machines use on private storage, besides those of the name families.
_PLAIN_SCOPES = ("s", "t", "tenant", "workflows", "other-workflows", *RESERVED_NAMES)


@attrs.frozen
class _ProbeRow:
    """A row under a unique name. `initial_results` are those of `reads` before `write`."""

    write: Step
    reads: Sequence[Step]
    initial_results: Sequence[object]

    def is_visible(self, calls: Sequence[Call]) -> bool:
        results = [call.result for call in calls if call.step.args and call.op != self.write.op]
        pairs = zip(results, self.initial_results, strict=False)
        return any(result and result != initial for result, initial in pairs)


def probe_storage(
    executor: CaseExecutor, first: StoreInstance, second: StoreInstance, declared_shared: object
) -> None:
    """Write one row to `first`, and test through which handles and instances it is readable."""
    subject, contract = executor.subject, executor.contract
    disposable, may_share = subject.settings.disposable, declared_shared is not False
    write = contract.rename_step(contract.tour[0], NamePrefix().add_to_name)
    reads = subject.list_reads(write)
    first_calls = run_unchecked(executor, first, [*reads, write, *reads])
    _raise_if_all_failed(first_calls, has_setup=subject.config.setup is not None)
    first.close_handles()
    second_calls = _run_and_close(executor, second, reads)
    row = _ProbeRow(write, reads, [call.result for call in first_calls[: len(reads)]])

    # Rows under a unique name are foreign rows that a broken filter returns.
    leaks_rows = any(row.initial_results)
    if leaks_rows and not disposable:
        _raise_if_violated(executor, subject.list_reads(contract.tour[0]))
        leaks_rows = False  # the model expects those results of an empty store

    persistent = row.is_visible(second_calls)
    is_readable = row.is_visible(first_calls[len(reads) :])
    if not persistent and (subject.takes_storage or subject.config.external_command):
        survives_reopen = row.is_visible(_run_and_close(executor, first, reads))
        if subject.config.external_command:
            _discover_storage_parameters(executor, first, row, survives_reopen=survives_reopen)
        if subject.takes_storage and may_share:
            is_readable = survives_reopen
    shared = subject.takes_storage and may_share
    can_read_second = len(second_calls) == len(reads) and not all(c.raised for c in second_calls)
    passed_control = is_readable and can_read_second and not persistent
    if not (passed_control or persistent or disposable):
        _diagnose_unreadable_row(executor, is_shared=shared)
    if passed_control and not subject.takes_storage:
        persistent = _shares_claims(executor, first, second) or _lists_existing_rows(
            executor, second
        )
    if persistent and not disposable:
        _refuse_store(subject, lost_write=None if row.is_visible(second_calls) else write)
    if persistent and may_share:
        case = Case([Step(OPEN, {}, 0), write, *(read.with_handle(1) for read in reads)])
        shared = row.is_visible(executor.run(case, UNCHECKED).calls)

    is_exclusive = passed_control and not persistent and not leaks_rows
    # Without a `path`, an option may be the address of a database that the store never commits to.
    may_be_on_server = "namespace" in subject.parameters or (
        bool(subject.config.values) and "path" not in subject.parameters
    )
    subject.update_capabilities(
        is_slow=min(map(_get_median_seconds, (first_calls, second_calls))) > _SLOW_CALL_S,
        has_database_file=_has_database_file(first),
        persistent=persistent,
        shared="process" if shared and declared_shared == "process" else shared,
        isolated=is_exclusive and subject.takes_storage,
        # Storage that a setup migrated is reused, so it holds the rows of earlier cases.
        private=is_exclusive and (disposable or not may_be_on_server) and not first.storage.setup,
    )


def _has_database_file(instance: StoreInstance) -> bool:
    for path in instance.path.rglob("*") if instance.path else ():
        with contextlib.suppress(OSError):  # a background thread may just have removed it
            if path.is_file() and path.stat().st_size >= _PAGE_BYTES:
                return True
    return False


def note_leftover_data(subject: StoreUnderTest, *, has_destroy: bool) -> None:
    capabilities, destroy = subject.capabilities, "destroy(), or a --sema-setup with a clean-up"
    if capabilities.persistent and subject.config.setup is None:
        note = "The run left its rows: their ids and scopes have a random token."
    elif capabilities.isolated and "namespace" in subject.parameters and not has_destroy:
        note = (
            f"The run left its namespaces, which start with {NAMESPACE_PREFIX}. "
            f"To remove them, give it a {destroy}."
        )
    else:
        return
    subject.update_capabilities(notes=(*capabilities.notes, note))


def _run_and_close(
    executor: CaseExecutor, instance: StoreInstance, steps: Sequence[Step]
) -> list[Call]:
    calls = run_unchecked(executor, instance, steps)
    instance.close_handles()
    return calls


def _raise_if_all_failed(calls: Sequence[Call], *, has_setup: bool) -> None:
    if (raised := calls[0].raised) and all(call.raised for call in calls):
        hint = "" if has_setup else " If a migration creates its tables, pass that as --sema-setup."
        raise UnreachableError(
            f"every call fails: {calls[0].op} raised {raised.summary}\n{raised.traceback}\n"
            f"Check that its methods are implemented, and that its server is reachable.{hint}"
        )


def _refuse_store(subject: StoreUnderTest, lost_write: Step | None) -> NoReturn:
    names = " and ".join(f"`{name}`" for name in _STORAGE_PARAMETERS if name in subject.parameters)
    fix = subject.config.describe_parameter_fix(*_STORAGE_PARAMETERS)
    if names:
        fix = f"keep its data under the {names} that it is given"
    hint = f" A new handle also lost a `{lost_write.op}`: commit it." if lost_write else ""
    raise UnusableError(
        "its data outlives its handle and may be someone's, and the checks could delete it. "
        f"Either {fix}, or pass --sema-disposable if nothing in it matters.{hint}"
    )


def _get_median_seconds(calls: Sequence[Call]) -> float:
    return statistics.median([call.duration for call in calls] or [0])


def _raise_if_violated(
    executor: CaseExecutor, steps: Sequence[Step], clause_name: str | None = None
) -> None:
    """A violation is not shrunk before isolation is shown, so `clause_name` names its cause."""
    if (counterexample := executor.run(Case(steps)).counterexample) is None:
        return
    if clause_name and not counterexample.is_hang:
        clause, violation = executor.contract.get_clause_id(clause_name), counterexample.violation
        counterexample = attrs.evolve(
            counterexample, violation=Violation(clause, violation.expected, violation.got)
        )
    raise ProbeFailedError(counterexample)


def _diagnose_unreadable_row(executor: CaseExecutor, *, is_shared: bool) -> None:
    """The positive control failed. Find the violation with one write and its reads."""
    write = executor.contract.tour[0]
    reads = executor.subject.list_reads(write)
    _raise_if_violated(executor, [write, *reads])
    _raise_if_violated(executor, [*reads, write, *reads])
    if is_shared:
        _raise_if_violated(executor, [write, *(read.with_handle(1) for read in reads)], VISIBLE)
        _raise_if_violated(executor, [write, close(), *reads], REOPEN)
    if executor.contract.claims is None and not any(
        command.sweeps for command in executor.contract.commands.values()
    ):
        return  # the checks of this kind make no destructive call
    raise UnusableError(
        f"the row of its first `{write.op}` could not be read back, so its data is not shown to be "
        "isolated, and the checks could delete someone's rows. Make that row readable, or pass "
        "--sema-disposable if nothing in the store matters."
    )


def _discover_storage_parameters(
    executor: CaseExecutor, instance: StoreInstance, row: _ProbeRow, *, survives_reopen: bool
) -> None:
    """A foreign store honours `path` or `namespace` if that argument locates `row`."""
    if instance.path and any(file.is_file() for file in instance.path.rglob("*")):
        executor.subject.add_honoured_parameter("path")
        with contextlib.closing(executor.open_instance(Case())) as other_instance:
            other_instance.arguments["namespace"] = instance.arguments["namespace"]
            survives_reopen = row.is_visible(run_unchecked(executor, other_instance, row.reads))
    if survives_reopen:
        executor.subject.add_honoured_parameter("namespace")


def _shares_claims(executor: CaseExecutor, first: StoreInstance, second: StoreInstance) -> bool:
    """A store that loses its rows can still keep claims, which a clock jump would expire."""
    contract, claims, prefix = executor.contract, executor.contract.claims, NamePrefix().token
    if claims is None or claims.method not in executor.subject.capabilities.methods:
        return False

    def is_granted(instance: StoreInstance, holder: str) -> bool | None:
        step = contract.rename_step(claims.make_step("a", holder), lambda _, name: prefix + name)
        return claims.is_granted(_run_and_close(executor, instance, [step])[-1].result)

    return is_granted(first, "h") is True and is_granted(second, "x") is False


def _lists_existing_rows(executor: CaseExecutor, instance: StoreInstance) -> bool:
    """A store that never commits resembles one in memory, except that it is not initially empty."""
    contract = executor.contract
    if not any(command.sweeps for command in contract.commands.values()):
        return False
    similar_scopes = [
        *family.scopes for family in build_id_families() if family.name == "look-alike"
    ]
    listings = [
        read
        for read in executor.subject.list_reads(contract.tour[0])
        if {role for role, _ in contract.list_names(read)} == {Role.SCOPE}
    ]

    def list_scope(scope: str) -> list[Step]:
        return [contract.rename_step(listing, lambda role, name: scope) for listing in listings]

    steps = [*list_scope(scope) for scope in (*_PLAIN_SCOPES, *similar_scopes)]
    calls = _run_and_close(executor, instance, steps)
    return any(isinstance(call.result, list) and call.result for call in calls)
