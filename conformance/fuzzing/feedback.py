"""The coverage features of an input: branches in the store, and states of the model."""

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from types import CodeType
from typing import Any

import attrs

from pytest_sema.conformance.contracts.table import Table
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.execution import Execution

BRANCH_PREFIX = "branch "
# The ids that the kit's call tracer is least likely to need come first.
_TOOL_IDS = (5, 2, 4, 3)


@contextlib.contextmanager
def monitor_branches(own_code: Mapping[str, bool]) -> Iterator[list[str]]:
    """Yields a list that gets each function and branch of the store's code when it first runs.

    An event is disabled once it has fired, so code that was already reached runs at full speed.
    """
    monitoring, events = sys.monitoring, sys.monitoring.events
    features: list[str] = []
    fuzzer_thread_id = threading.get_ident()
    tool_id = next((n for n in _TOOL_IDS if monitoring.get_tool(n) is None), None)
    if tool_id is None:
        raise UnusableError("fuzzing needs a sys.monitoring tool id, and other tools use them all.")

    def record_branch(code: CodeType, source: int, destination: int | None) -> object:
        location = f"{code.co_filename}:{code.co_firstlineno}:{code.co_qualname}"
        features.append(f"{BRANCH_PREFIX}{location}:{source}>{destination}")
        return monitoring.DISABLE

    def record_start(code: CodeType, offset: int) -> object:
        # The fuzzer's thread never calls the store, but runs conftest hooks and strategies.
        if threading.get_ident() == fuzzer_thread_id or not own_code[code.co_filename]:
            return monitoring.DISABLE
        monitoring.set_local_events(tool_id, code, events.BRANCH_LEFT | events.BRANCH_RIGHT)
        return record_branch(code, offset, None)

    monitoring.use_tool_id(tool_id, "pytest-sema fuzzer")
    try:
        monitoring.register_callback(tool_id, events.PY_START, record_start)
        monitoring.register_callback(tool_id, events.BRANCH_LEFT, record_branch)
        monitoring.register_callback(tool_id, events.BRANCH_RIGHT, record_branch)
        monitoring.set_events(tool_id, events.PY_START)
        monitoring.restart_events()  # an earlier store may share code with this one
        yield features
    finally:
        monitoring.free_tool_id(tool_id)


def describe_model_states(execution: Execution) -> set[str]:
    """The model's final records, the exercised clauses, and the outcome of each race.

    Counts are bucketed by powers of two and values are omitted, to keep the set small.
    """
    checker = execution.checker
    rows = (
        Counter(_describe_records(checker.states[0], checker.contract.clauses)) + checker.exercised
    )
    states = {f"{row} x{count.bit_length()}" for row, count in rows.items()}
    concurrent_calls = [call for call in execution.calls if call.actor is not None]
    for call in concurrent_calls:
        outcome = "raised" if call.raised else "unknown" if call.blind else call.may_have_applied
        states.update(f"{call.op} {outcome} beside {other.op}" for other in call.overlapping)
    for pause in execution.pauses:
        states.update(
            f"{pause.then} at {pause.point.at} for {call.op}"
            for call in concurrent_calls
            if call.start_time <= pause.end_time and pause.start_time <= call.end_time
        )
    return states


def _describe_records(state: Any, clauses: Container[str]) -> Iterator[str]:
    """Each record of the model, reduced to its clause ids and to which fields are `None`."""
    if isinstance(state, Table | dict):
        for _, value in state.items():
            yield from _describe_records(value, clauses)
    elif isinstance(state, tuple):
        for value in state:
            yield from _describe_records(value, clauses)
    elif attrs.has(type(state)):
        fields = attrs.astuple(state, recurse=False)
        yield " ".join(
            value if isinstance(value, str) and value in clauses else str(value is None)
            for value in fields
        )
        for value in fields:
            yield from _describe_records(value, clauses) if isinstance(value, Table) else ()
