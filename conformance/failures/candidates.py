"""Simpler variants of a case, for the shrinker to run."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import attrs

from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.program import OPEN, Case, Step
from pytest_sema.conformance.shapes import Role, list_smaller_values


def _omit_item[T](items: Sequence[T], index: int) -> tuple[T, ...]:
    return (*items[:index], *items[index + 1 :])


def _replace_item[T](items: Sequence[T], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


def _list_keywords(contract: Contract, step: Step) -> list[str]:
    command = contract.commands.get(step.op)
    return [name.rstrip("?") for name in command.keywords] if command else []


def list_single_deletions(case: Case) -> Iterator[Case]:
    for index in range(len(case.steps)):
        yield attrs.evolve(case, steps=_omit_item(case.steps, index))
    for index in range(len(case.after)):
        yield attrs.evolve(case, after=_omit_item(case.after, index))


def list_simpler_steps(contract: Contract, case: Case, step: Step) -> Iterator[Step]:
    if step.handle and not case.actors:
        yield step.with_handle(0)
    if step.scramble_arguments or step.scramble_result:
        yield attrs.evolve(step, scramble_arguments=False, scramble_result=False)
    if command := contract.commands.get(step.op):
        for args in list_smaller_values(command.shape, step.args):
            yield attrs.evolve(step, args=args)
    for name in _list_keywords(contract, step):
        if step.args.get(name) == 0:  # a 0 remains only if the failure depends on it
            yield attrs.evolve(step, args=step.args | {name: 1})


def list_audited_prefixes(contract: Contract, case: Case) -> Iterator[Case]:
    """Each prefix that ends in a write, followed by reads of the data that it touched."""
    for index, step in enumerate(case.steps):
        if index < len(case.steps) - 1:
            if not contract.is_write(step):
                continue
        elif step.op in contract.commands and contract.commands[step.op].sweeps:
            # The remaining rows identify the clause more precisely than the returned count.
            step = attrs.evolve(step, ignore_result=True)
        else:
            return
        prefix = [*case.steps[:index], step]
        yield attrs.evolve(case, steps=[*prefix, *contract.audit(prefix)])


def list_substitutions(contract: Contract, steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    """Delete a step, then set an integer keyword to 0 or give the last step a deleted name."""
    for deleted_index, deleted_step in enumerate(steps[:-1]):
        remaining = _omit_item(steps, deleted_index)
        for index, step in enumerate(remaining):
            for name in _list_keywords(contract, step):
                if type(step.args.get(name)) is int:
                    zeroed_step = attrs.evolve(step, args=step.args | {name: 0})
                    yield _replace_item(remaining, index, zeroed_step)
        for old, new in itertools.product(*map(contract.list_names, (steps[-1], deleted_step))):
            if old[0] is new[0] and old != new:
                rename = functools.partial(_replace_name, old, new[1])
                yield [*remaining[:-1], contract.rename_step(steps[-1], rename)]


def _replace_name(old: tuple[Role, str], new: str, role: Role, name: str) -> str:
    return new if (role, name) == old else name


def _list_actor_removals(case: Case) -> Iterator[Case]:
    """Each actor's steps are deleted, or moved before or after the race."""
    for actor, steps in enumerate(case.actors):
        entries = tuple(
            attrs.evolve(entry, actor=entry.actor - (entry.actor > actor))
            for entry in case.schedule or ()
            if entry.actor != actor
        )
        actors, schedule = _omit_item(case.actors, actor), case.schedule and entries
        yield (reduced := attrs.evolve(case, actors=actors, schedule=schedule))
        if steps:
            yield attrs.evolve(reduced, steps=[*case.steps, *steps])
            yield attrs.evolve(reduced, after=[*steps, *case.after])


def list_races_with_fewer_calls(case: Case) -> Iterator[Case]:
    """Races with an actor or a call removed, and no schedule, since the old one may not fit.

    The last is `case` itself, if it has several pauses, since one at another point may suffice.
    """
    pause_count, case = len(case.schedule or ()), attrs.evolve(case, schedule=None)
    if len(case.actors) > 2:
        yield from _list_actor_removals(case)
        return
    for actor, steps in enumerate(case.actors):
        indexes = [index for index, step in enumerate(steps) if step.op != OPEN]
        for index in indexes if len(indexes) > 1 else ():
            actors = _replace_item(case.actors, actor, _omit_item(steps, index))
            yield attrs.evolve(case, actors=actors)
    if pause_count > 1:
        yield case


def list_races_without_a_read(contract: Contract, case: Case) -> Iterator[Case]:
    """An earlier read may only connect its handle, which changes the count `nth` of a pause."""
    if any(entry.nth > 1 for entry in case.schedule or ()):
        for index, step in enumerate(case.steps):
            if step.op in contract.commands and not contract.is_write(step):
                yield attrs.evolve(case, steps=_omit_item(case.steps, index), schedule=None)


def list_simpler_races(case: Case) -> Iterator[Case]:
    if len(case.actors) > 2:
        yield from _list_actor_removals(case)
    schedule = case.schedule or ()
    for index, entry in enumerate(schedule):
        if len(schedule) > 1:
            yield attrs.evolve(case, schedule=_omit_item(schedule, index))
        if entry.then in ("cancel", "tear"):
            weaker = attrs.evolve(entry, then="pause" if entry.then == "cancel" else "kill", size=0)
            yield attrs.evolve(case, schedule=_replace_item(schedule, index, weaker))
    if sum(map(len, case.actors)) < 2:
        return
    if any(steps and steps[0].op == OPEN for steps in case.actors):  # try with handles already open
        entries = tuple(attrs.evolve(e, call=e.call - 1) for e in schedule if e.call)
        yield attrs.evolve(case, actors=[steps[1:] for steps in case.actors], schedule=entries)
    for actor, steps in enumerate(case.actors):
        for index, step in enumerate(steps):
            if step.op == OPEN:
                continue
            entries = tuple(
                attrs.evolve(entry, call=entry.call - (entry.actor == actor and entry.call > index))
                for entry in schedule
                if (entry.actor, entry.call) != (actor, index)
            )
            actors = _replace_item(case.actors, actor, _omit_item(steps, index))
            yield attrs.evolve(case, actors=actors, schedule=case.schedule and entries)
