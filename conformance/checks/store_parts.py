"""The machines' parts that call one store directly, run as checks of that store."""

import contextlib
import functools

from pytest_sema.conformance.checks.generation import explore_machine
from pytest_sema.conformance.checks.pipeline import CheckContext, StoreCheck
from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.contract import Need
from pytest_sema.conformance.execution.plans import Plan
from pytest_sema.conformance.machines.support.base import MachineContext, bind_machine
from pytest_sema.conformance.machines.support.store_part import StorePart
from pytest_sema.conformance.sandbox import ContractViolation

_STEP_COUNT = 20


def make_store_part_check(part: type[StorePart]) -> StoreCheck:
    plan = functools.partial(_plan_store_part, part=part)
    return StoreCheck(part.name, ("sema_runtime",), plan, part.needs)


def _plan_store_part(context: CheckContext, part: type[StorePart]) -> Plan:
    """Hypothesis makes the calls as it draws them, so there is no case to yield."""
    yield from ()
    subject, executor, recorder = context.subject, context.executor, context.recorder
    if Need.TTL in part.requires and subject.uses_real_time:
        recorder.mark_skipped(UnverifiedReason("in real time, sema_ttl covers this"))
        return
    # The sequence check covers the same calls far faster, so these get a small share.
    count = context.profile.machine_program_count // 5
    machine = bind_machine(part, MachineContext(lambda kind: executor))
    with executor.collect_executions() as executions, contextlib.suppress(ContractViolation):
        explore_machine(subject.settings.seed, count, machine, _STEP_COUNT)
    for execution in executions:
        recorder.record_execution(execution)
