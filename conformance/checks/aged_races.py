"""Races on aged data: a write that takes another path than those before it is one to pause.

That is how a compaction, a rotation or a resize shows.
"""

import itertools

import attrs

from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.plans import Batch, Plan
from pytest_sema.conformance.execution.schedules import ScheduleEnumerator
from pytest_sema.conformance.failures.attribution import get_race_clause
from pytest_sema.conformance.program import Case

# The first writes differ for plainer reasons, such as creating a file.
_WARM_UP_COUNT = 8
_MAX_PATH_COUNT = 2
_SCHEDULE_COUNT = 16


def plan_aged_schedules(context: CheckContext) -> Plan:
    subject, contract = context.subject, context.contract
    assert contract.bulk is not None
    bulk = subject.filter_offered(contract.bulk(context.profile.aging_write_count))
    loop = max(bulk, key=lambda step: step.rounds)
    writes = [attrs.evolve(loop, args=args, rounds=0) for args in loop.list_round_arguments()]
    unusual_indexes: list[int] = []

    def find_unusual_writes(execution: Execution) -> None:
        known_lines: set[str] = set()
        execution.open_handles([0])
        for index, write in enumerate(writes[:-1]):
            call = execution.trace_step(write)
            lines = {point.at for point in call.points}
            if index >= _WARM_UP_COUNT and not lines <= known_lines:
                unusual_indexes.append(index)
            if execution.has_stopped or len(unusual_indexes) == _MAX_PATH_COUNT:
                return
            known_lines |= lines

    [execution] = yield Batch([Case(writes)], driver=find_unusual_writes)
    handles = [0] * (not subject.capabilities.confined) + [1] * bool(subject.capabilities.shared)
    for index, handle in itertools.product(
        [] if execution.has_stopped else unusual_indexes, handles
    ):
        paused, other = writes[index], writes[index + 1].with_handle(handle)
        if contract.may_overlap(paused, other):
            audit = subject.filter_offered(contract.audit([paused, other]))
            case = Case([loop.with_rounds(index)], [[paused], [other]], audit)
            clause_ids = [get_race_clause(contract, case)]
            enumerator = ScheduleEnumerator(
                subject, case, planned_for=clause_ids, max_count=_SCHEDULE_COUNT
            )
            yield from enumerator.enumerate_schedules()
