"""Overlapping the rounds of a loop that writes many rows, on a store whose calls mostly wait."""

from collections.abc import Sequence

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Contract, Need
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.program import MAX_HANDLES, ROUND, ROUND_SUM, Case, Step

_MIN_ROUND_COUNT = 64


def benefits_from_overlap(subject: StoreUnderTest, cases: Sequence[Case]) -> bool:
    steps = [*case.list_steps() for case in cases]
    return (
        subject.capabilities.is_slow
        and subject.settings.concurrency != 1
        and not subject.get_unverified_reason([Need.OVERLAP])
        and sum(step.rounds for step in steps) >= _MIN_ROUND_COUNT
        and all(not step.handle and step.op in subject.contract.commands for step in steps)
    )


def overlap_rounds(execution: Execution) -> None:
    """A driver that runs the execution's case, with `MAX_HANDLES` rounds in flight."""
    subject = execution.instance.subject
    handles = [index if subject.capabilities.confined else 0 for index in range(MAX_HANDLES)]
    execution.open_handles(set(handles))
    for step in execution.case.steps:
        if _can_overlap_rounds(subject.contract, step, handles) and not execution.has_stopped:
            execution.run_rounds_concurrently(step, handles)
        else:
            execution.run_steps([step])


def _can_overlap_rounds(contract: Contract, step: Step, handles: Sequence[int]) -> bool:
    """Each round has a row of its own if its index is part of a name, and not just a number."""
    if step.rounds < len(handles) or ROUND not in ROUND_SUM.sub("", repr(step.args)):
        return False
    rounds = zip(step.list_round_arguments(), handles[:2], strict=False)
    return contract.may_overlap(*(Step(step.op, args, handle) for args, handle in rounds))
