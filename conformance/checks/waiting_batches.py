"""The batches that wait in real time, which may be planned before the check that records them."""

import contextlib

import attrs

from pytest_sema.conformance.checks.pipeline import PlanStopped
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.plans import Batch, Plan, Request, drive_plan, run_batch


@attrs.define
class WaitingBatches:
    has_started: bool = False
    by_name: dict[str, list[Batch]] = attrs.Factory(dict)


def prepare_batches(executor: CaseExecutor, name: str, plan: Plan[list[Batch]]) -> list[Batch]:
    """Run the dry runs of `plan` now. If one fails, the result is empty: the check repeats them."""

    def run_dry_runs(request: Request) -> list[Execution]:
        executions = []
        for execution in run_batch(executor, request):
            if execution.counterexample:
                raise PlanStopped
            executions.append(execution)
        return executions

    by_name = executor.subject.state.get_cache(WaitingBatches).by_name
    with contextlib.suppress(PlanStopped):
        by_name[name] = drive_plan(plan, run_dry_runs)
    return by_name.get(name, [])


def take_batches(subject: StoreUnderTest, name: str, plan: Plan[list[Batch]]) -> Plan[list[Batch]]:
    """The batches that were prepared as `name`, or else the result of `plan`."""
    batches = subject.state.get_cache(WaitingBatches).by_name.pop(name, None)
    return (yield from plan) if batches is None else batches
