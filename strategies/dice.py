"""Decoding many choices from one Hypothesis draw.

A Hypothesis draw costs more than a call to an in-memory store. So a whole call is decoded from
one integer, by picking among the few names, times and payloads that its example shares.
"""

from collections.abc import Sequence
from typing import Any

import attrs
from hypothesis import strategies as st

from pytest_sema.strategies.names import IdFamily, build_id_families
from pytest_sema.strategies.payloads import EDGE_CASE_TEXTS, EDGE_CASE_VALUES, json_values

DICE_BYTES = 12
YEAR_3000 = 32_503_680_000_000
_FAMILIES = build_id_families()
_PLAIN_FAMILY = IdFamily("plain", ("a", "b"), ("s", "t"))
# Each epoch is just below a boundary of lexicographic order, 32-bit range or whole seconds.
_EPOCHS = (1_700_000_000_997, 0, 997, 2**31 - 3, YEAR_3000 - 9)


class Dice:
    """Decodes choices from an integer in mixed radix. Zero always picks the first option."""

    __slots__ = ("_entropy",)

    def __init__(self, entropy: int) -> None:
        self._entropy = entropy

    def below(self, bound: int) -> int:
        self._entropy, choice = divmod(self._entropy, bound)
        return choice

    def pick[T](self, options: Sequence[T]) -> T:
        self._entropy, choice = divmod(self._entropy, len(options))
        return options[choice]

    def one_in(self, odds: int) -> bool:
        self._entropy, choice = divmod(self._entropy, odds)
        return choice == odds - 1


@attrs.frozen
class Cast:
    """The value pools of one example, small enough that its calls use the same keys."""

    ids: tuple[str, ...]
    scopes: tuple[str, ...]
    times: tuple[int, ...]
    texts: tuple[str, ...]
    payloads: tuple[Any, ...]


def decode_cast(entropy: bytes, novel_payload: Any) -> Cast:
    dice = Dice(int.from_bytes(entropy))
    family = dice.pick(_FAMILIES) if dice.below(3) else _PLAIN_FAMILY
    epoch, other_epoch = dice.pick(_EPOCHS), dice.pick(_EPOCHS)
    return Cast(
        ids=family.ids + ("c", "d", "e")[: dice.pick((1, 0, 2, 3))],
        scopes=family.scopes + family.scopes[:1] * dice.pick((0, 2, 6)),
        times=(*range(epoch, epoch + 6), other_epoch),
        texts=("text", *(dice.pick(EDGE_CASE_TEXTS) for _ in range(3))),
        payloads=(novel_payload, *(dice.pick(EDGE_CASE_VALUES) for _ in range(5))),
    )


def casts() -> st.SearchStrategy[Cast]:
    return st.tuples(st.binary(min_size=16, max_size=16), json_values()).map(
        lambda drawn: decode_cast(*drawn)
    )
