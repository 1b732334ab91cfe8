"""Determining which parameters a foreign store honours, since it has no signature.

It receives all of them. One is added to `StoreUnderTest.parameters` when it has any observable
effect, correct or not. The store never fails for a parameter that it ignores.
"""

import json
import secrets
from collections.abc import Sequence

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.naming import to_camel_case
from pytest_sema.conformance.config.store_config import KIT_PARAMETERS
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Need
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import UNCHECKED
from pytest_sema.conformance.handles.foreign import StoreDescription
from pytest_sema.conformance.probing.ttl import discover_time_parameters
from pytest_sema.conformance.program import Case, Step
from pytest_sema.conformance.shapes import Role

_SMALL_CAP_BYTES = 4096


def discover_parameters(executor: CaseExecutor, description: StoreDescription) -> None:
    subject = executor.subject
    discover_time_parameters(executor)
    if subject.capabilities.size_cap is None and _honours_size_cap(executor):
        subject.add_honoured_parameter("max_result_bytes")
    for need, feature in ((Need.ALIASING, "scramble"), (Need.VISIBLE_ARGUMENTS, "args")):
        if feature not in description.features:
            reason = "its values cross a pipe, so the kit holds no reference to them"
            fix = f"offer the protocol's `{feature}` feature"
            subject.add_unmet_need(need, UnverifiedReason(reason, fix))
    subject.update_capabilities(
        notes=(*subject.capabilities.notes, *_build_notes(subject, description))
    )


def _honours_size_cap(executor: CaseExecutor) -> bool:
    """Whether one long text reads back differently under a small cap."""
    contract = executor.contract
    if not any(Need.SIZE_CAP in clause.needs for clause in contract.clauses.values()):
        return False
    long_text = "x" * 8 * _SMALL_CAP_BYTES

    def lengthen_texts(step: Step) -> Step:
        return contract.transform_step(
            step, lambda role, old: long_text if role is Role.TEXT else old
        )

    writes = [step for command in contract.commands.values() for step in command.rivals]
    write = next(lengthen_texts(step) for step in writes if lengthen_texts(step) != step)

    def measure_read_size(settings: dict[str, int]) -> int:
        token = secrets.token_hex(4)
        steps: Sequence[Step] = [write, *contract.audit([write])]
        steps = [contract.rename_step(step, lambda _, name: f"p{token}{name}") for step in steps]
        calls = executor.run(Case(steps, settings=settings), UNCHECKED).calls
        return len(json.dumps([call.result for call in calls]))

    return (
        measure_read_size({}) - measure_read_size({"max_result_bytes": _SMALL_CAP_BYTES})
        > _SMALL_CAP_BYTES
    )


def _build_notes(subject: StoreUnderTest, description: StoreDescription) -> list[str]:
    honoured = [to_camel_case(name) for name in KIT_PARAMETERS if name in subject.parameters]
    race_note = (
        "Races in one process: calls were started a chosen number of microtasks apart, and held at "
        "async file operations, sleeps and socket writes."
        if "watch" in description.features
        else "Races in one process: calls were overlapped by timing alone, which can miss a "
        "narrow one."
    )
    return [f"Of its arguments, it was seen to honour: {', '.join(honoured) or 'none'}.", race_note]
