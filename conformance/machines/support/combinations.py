"""Fixed examples in which each value of each option meets each value of every other option."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_sema.conformance.program import Step
from pytest_sema.conformance.values import Record

MAX_INT32 = 2**31 - 1  # also the longest delay of a JavaScript timer
# A clamp to 32 bits halves this value, and a wraparound turns it into 1.
PAST_32_BITS = 2**32 + 1
# Changed by trimming, case folding and every Unicode normal form.
MULTI_BYTE = " Ée\N{COMBINING ACUTE ACCENT}範🙂 "

type _Choice = tuple[str, int]  # an option's name, and the index of one of its values


def combine_pairwise(**options: Sequence[Any]) -> list[Record]:
    """Return combinations that cover every pair of values. Needs two options or more."""
    choices = [[(name, index) for index in range(len(options[name]))] for name in options]
    uncovered = dict.fromkeys(
        frozenset(pair)
        for two_options in itertools.combinations(choices, 2)
        for pair in itertools.product(*two_options)
    )

    def count_new_pairs(chosen: set[_Choice], candidate: _Choice) -> int:
        return sum(frozenset((candidate, other)) in uncovered for other in chosen)

    combinations: list[Record] = []
    while uncovered:
        chosen = set(next(iter(uncovered)))
        for candidates in choices:
            if chosen.isdisjoint(candidates):
                # Rotated, so that ties do not always select the first value.
                offset = len(combinations) % len(candidates)
                rotated = candidates[offset:] + candidates[:offset]
                chosen.add(max(rotated, key=functools.partial(count_new_pairs, chosen)))
        for pair in itertools.combinations(chosen, 2):
            uncovered.pop(frozenset(pair), None)
        indexes = dict(chosen)
        combinations.append({name: values[indexes[name]] for name, values in options.items()})
    return combinations


def add_pairwise_examples(
    example: Sequence[Step],
    build_program: Callable[..., Sequence[Step]],
    /,
    *,
    short_circuits: Mapping[str, Sequence[Any]] = frozendict(),
    **options: Sequence[Any],
) -> Callable[[object], list[Sequence[Step]]]:
    """Return a clause's examples: `example`, then a program for each pairwise combination.

    `short_circuits` lists the values that end a program before its other options take effect. The
    remaining values are combined a second time without them.
    """

    def list_programs(_limits: object) -> list[Sequence[Step]]:
        combinations = combine_pairwise(**options)
        if short_circuits:
            remaining = {
                name: [value for value in values if value not in short_circuits.get(name, ())]
                for name, values in options.items()
            }
            combinations += combine_pairwise(**remaining)
        return [example, *(build_program(**combination) for combination in combinations)]

    return list_programs
