"""Replay files: a failing case, saved so that it can be run again."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from pytest_sema.conformance.config.store_config import DEFAULT_ARGUMENTS
from pytest_sema.conformance.contract import RUNTIME, Clause, Contract
from pytest_sema.conformance.contracts.interop import PEER_HANDLES
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.failures.decoding import MAX_FILE_BYTES, decode_json, structure_value
from pytest_sema.conformance.failures.field_types import find_type_error
from pytest_sema.conformance.literals import format_value, truncate_text
from pytest_sema.conformance.program import ADVANCE, CLOSE, FAULTS, MAX_HANDLES, OPEN, Case, Step
from pytest_sema.conformance.shapes import describe_shape_mismatch, matches_shape
from pytest_sema.conformance.support.files import write_atomically
from pytest_sema.conformance.values import snapshot

FORMAT_VERSION = 1
_MAX_ROUNDS = 1_000_000
_MAX_ACTORS = 16
_MAX_PROBLEM_LENGTH = 240


@attrs.frozen
class Replay:
    store: str
    kind: str
    clause: str
    case: Case


def save_replay(failure: Failure, store: str, directory: Path) -> Path:
    data = {"format": FORMAT_VERSION, "store": store, "kind": failure.kind}
    text = json.dumps(data | {"clause": failure.clause, "case": failure.case}, indent=1) + "\n"
    path = directory / f"{failure.clause}-{hashlib.sha256(text.encode()).hexdigest()[:8]}.json"
    write_atomically(path, text.encode())
    return path


def read_replay(path: Path) -> bytes:
    """At most one byte more than `parse_replay` accepts."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UnusableError(f"cannot read the replay file {path}: {error.strerror}.") from None


def load_replay(path: Path, contracts: Sequence[Contract], clauses: Mapping[str, Clause]) -> Replay:
    return parse_replay(read_replay(path), str(path), contracts, clauses)


def parse_replay(
    content: bytes, path: str, contracts: Sequence[Contract], clauses: Mapping[str, Clause]
) -> Replay:
    try:
        data = structure_value(decode_json(content), dict, "its content")
        version = structure_value(data["format"], int, "its format")
        if version != FORMAT_VERSION:
            raise UnusableError(
                f"{path} has format {format_value(version, 60)}, and this pytest-sema reads "
                f"format {FORMAT_VERSION}: upgrade it."
            )
        replay = structure_value(data, Replay)
        if replay.kind == RUNTIME:
            clauses[replay.clause]
            # Its steps are rules, whose arguments the machine checks.
            if replay.case != Case(Step(step.op, step.args) for step in replay.case.steps):
                raise ValueError("a runtime case has only steps, each with only an op and args")
        else:
            contract = {contract.kind: contract for contract in contracts}[replay.kind]
            contract.clauses[replay.clause]
            _validate_case(replay.case, contract)
        return replay
    except KeyError as error:
        problem = f"{truncate_text(str(error), 80)} is missing or unknown"
    except ValueError as error:
        problem = str(error)
    except MemoryError:
        raise UnusableError(f"there is not enough memory to read the replay file {path}.") from None
    raise UnusableError(
        f"{path} is not a replay file, or is damaged: "
        f"{truncate_text(problem, _MAX_PROBLEM_LENGTH)}. "
        "If it was one, delete it, and run the check again to save a new one."
    )


def _is_in_range(value: object, stop: int = 2**53) -> bool:
    return type(value) is int and 0 <= value < stop


def _is_handle(index: int) -> bool:
    return _is_in_range(index, MAX_HANDLES) or index in PEER_HANDLES


def _validate_case(case: Case, contract: Contract) -> None:
    if not case.list_steps() or len(case.actors) > _MAX_ACTORS:
        raise ValueError(f"case has no steps, or over {_MAX_ACTORS} actors")
    if not all(_is_handle(handle) for handle in case.remote):
        raise ValueError(f"case.remote has a handle outside 0..{MAX_HANDLES - 1}")
    for step in case.list_steps():
        if not (_is_handle(step.handle) and _is_in_range(step.rounds, _MAX_ROUNDS)):
            raise ValueError(f"a {step.op} step has handle or rounds out of range")
        if problem := _find_argument_error(step, contract):
            raise ValueError(f"a {step.op} step has invalid arguments: {problem}")
    actions = ("pause", "cancel", "kill", "tear", *FAULTS) if case.remote else ("pause", "cancel")
    for index, entry in enumerate(case.schedule or ()):
        if entry.then not in actions:
            raise ValueError(f"case.schedule[{index}].then is not one of {actions}")
        has_actor = _is_in_range(entry.actor, len(case.actors))
        if not (has_actor and all(map(_is_in_range, (entry.nth, entry.call, entry.size)))):
            raise ValueError(f"case.schedule[{index}] has actor, nth, call or size out of range")
    for name, value in case.settings.items():
        if name not in DEFAULT_ARGUMENTS or not _is_in_range(value):
            raise ValueError(f"case.settings.{name} is unknown, or is not a whole number from 0")


def _find_argument_error(step: Step, contract: Contract) -> str | None:
    if step.op in (OPEN, CLOSE):
        return "it takes none" if step.args else None
    if step.op == ADVANCE:
        return None if _is_in_range(step.args["ms"]) else "ms is not a whole number from 0"
    shape = contract.commands[step.op].shape
    if unknown := [name for name in step.args if name not in shape and f"{name}?" not in shape]:
        return f"args.{unknown[0]} is unknown"
    # A loop is validated by its first round, in which "$i" is a number.
    args = next(step.list_round_arguments(), step.args)
    if not matches_shape(shape, args):
        return describe_shape_mismatch(shape, args, "args")
    if snapshot(args) != args:
        return "a number is NaN, infinite or too large for a double"
    return find_type_error(contract, step)
