"""More rows and claims than a bounded table in memory usually holds. The first must survive."""

from collections.abc import Iterator

from pytest_sema.conformance.checks.examples import plan_example_cases
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.contracts.common import MANY_ROWS
from pytest_sema.conformance.execution.concurrent_rounds import overlap_rounds
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.plans import Plan
from pytest_sema.conformance.program import MAX_HANDLES, ROUND, Case


def plan_capacity(context: CheckContext) -> Plan:
    """Eviction is a fault of tables in memory, so by default no other store pays for the calls."""
    capabilities, contract = context.subject.capabilities, context.contract
    if capabilities.shared is True and not context.profile.rows:
        reason = "its data is not in one process's memory"
        context.recorder.mark_skipped(UnverifiedReason(reason, "use the thorough profile"))
        return
    cases = list(_build_cases(contract, context.profile.capacity_row_count))
    clause = contract.clauses[contract.get_clause_id(MANY_ROWS)]
    driver = overlap_rounds if capabilities.confined else _overlap_writes
    yield from plan_example_cases(context, clause, cases, driver)


def _overlap_writes(execution: Execution) -> None:
    """With `MAX_HANDLES` writes in flight, a slow store would take minutes."""
    first_write, filler, *reads = execution.case.steps
    writer_count = max(MAX_HANDLES, execution.instance.subject.get_concurrency([execution.case]))
    execution.run_steps([first_write])
    if not execution.has_stopped:
        execution.run_rounds_concurrently(filler, [0] * writer_count)
    execution.run_steps(reads)


def _build_cases(contract: Contract, row_count: int) -> Iterator[Case]:
    """For each table: write one row, then many others, then read the first."""
    for starts in contract.starts.values():
        for write in list(filter(contract.is_write, starts[-1]))[:1]:
            filler = contract.rename_step(write, lambda _, name: {"a": f"r{ROUND}"}.get(name, name))
            yield Case([write, filler.with_rounds(row_count), *contract.audit([write])[:1]])
