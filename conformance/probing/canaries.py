"""The rows and sweeps with which the kit checks that one namespace cannot modify another."""

import itertools
from collections.abc import Sequence

import attrs

from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.program import Step
from pytest_sema.conformance.shapes import Role


def _move_to_one_scope(contract: Contract, step: Step, id_suffix: str = "") -> Step:
    return contract.rename_step(
        step, lambda role, name: "s" if role is Role.SCOPE else name + id_suffix
    )


def build_canary_writes(contract: Contract) -> list[Step]:
    """Writes that leave a row in each of the contract's start states, and one with every field."""
    setups: list[Sequence[Step]] = [contract.tour[:1], contract.showcase[:1]]
    setups += itertools.chain.from_iterable(contract.starts.values())
    return [
        _move_to_one_scope(contract, step, str(index))
        for index, setup in enumerate(filter(None, setups))
        for step in setup
        if contract.is_write(step) and not contract.is_sweep(step)
    ]


def build_canary_sweeps(contract: Contract) -> list[Step]:
    """Each sweep with no policy, with each policy argument alone, and with them combined."""
    steps = [*(*command.rivals, *command.self_race_steps) for command in contract.commands.values()]
    steps += [*case.list_steps() for case in contract.race_cases]
    sweeps: list[Step] = []
    for step in filter(contract.is_sweep, [*steps, *contract.tour]):
        step = _move_to_one_scope(contract, step)
        shape = contract.commands[step.op].shape
        required = {name: value for name, value in step.args.items() if name in shape}
        single_policies = [required | {name: value} for name, value in step.args.items()]
        for args in (required, *single_policies, step.args):
            if (sweep := attrs.evolve(step, args=args)) not in sweeps:
                sweeps.append(sweep)
    return sweeps
