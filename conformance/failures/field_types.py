"""The types of a contract's `FIXED` fields, inferred from the programs that it generates.

A shape says only that the model reads such a field. A replay file that gives it another type
would crash the model, or fail a correct store.
"""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator

import attrs

from pytest_sema.conformance.contract import Contract, Limits
from pytest_sema.conformance.failures.decoding import TYPE_NAMES
from pytest_sema.conformance.literals import format_value
from pytest_sema.conformance.program import Step
from pytest_sema.conformance.shapes import iter_fixed_fields
from pytest_sema.conformance.values import Json, is_number
from pytest_sema.strategies.dice import DICE_BYTES, Dice, decode_cast

_SAMPLES_PER_COMMAND = 200
_TYPE_NAMES = TYPE_NAMES | {int: TYPE_NAMES[float]}
_ENUM_FIELD = "status"
_MAX_INTEGER = 2**63


@attrs.define
class _FieldType:
    types: set[type] = attrs.Factory(set)
    strings: set[str] = attrs.Factory(set)
    is_signed: bool = False

    def add_sample(self, value: Json) -> None:
        self.types.add(type(value))
        self.is_signed |= is_number(value) and value < 0
        if type(value) is str:
            self.strings.add(value)

    def find_expected(self, name: str, value: Json) -> str | None:
        """A description of the valid values, or `None` if `value` is one."""
        is_numeric = not self.types.isdisjoint((int, float))
        # Strings in a numeric field are symbols that the contract resolves.
        is_enum = name == _ENUM_FIELD or is_numeric
        if is_number(value) and is_numeric:
            if type(value) is float and float not in self.types:
                return TYPE_NAMES[int]
            minimum = -_MAX_INTEGER if self.is_signed else 0
            return None if minimum <= value < _MAX_INTEGER else f"from {minimum} to 2**63"
        if type(value) in self.types and not (is_enum and type(value) is str):
            return None
        if type(value) is str and value in self.strings:
            return None
        names = {_TYPE_NAMES[cls] for cls in self.types if not (is_enum and cls is str)}
        return " or ".join([*sorted(names), *map(repr, sorted(self.strings) if is_enum else ())])


def _generate_steps(contract: Contract) -> Iterator[Step]:
    limits, generator = Limits(max_result_bytes=4096), random.Random(0)
    cases = [case for clause in contract.clauses.values() for case in clause.build_cases(limits)]
    for case in (*cases, *contract.race_cases):
        yield from case.list_steps()
    for starts in contract.starts.values():
        yield from itertools.chain(*starts)
    for command in contract.commands.values():
        yield from (*command.rivals, *command.self_race_steps)
        for _ in range(_SAMPLES_PER_COMMAND):
            dice = Dice(generator.getrandbits(8 * DICE_BYTES))
            yield Step(command.name, command.roll(dice, decode_cast(generator.randbytes(16), None)))


def _iter_fields(contract: Contract, step: Step) -> Iterator[tuple[str, Json]]:
    if command := contract.commands.get(step.op):
        yield from iter_fixed_fields(command.shape, next(step.list_round_arguments(), step.args))


@functools.cache
def _infer_field_types(contract: Contract) -> dict[str, _FieldType]:
    field_types: dict[str, _FieldType] = defaultdict(_FieldType)
    for step in _generate_steps(contract):
        for name, value in _iter_fields(contract, step):
            field_types[name].add_sample(value)
    return dict(field_types)


def find_type_error(contract: Contract, step: Step) -> str | None:
    """The first ill-typed field of a step whose arguments fit their shape."""
    for name, value in _iter_fields(contract, step):
        field_type = _infer_field_types(contract).get(name)
        if field_type and (expected := field_type.find_expected(name, value)):
            return f"{name} is {format_value(value, 60)}, not {expected}"
    return None
