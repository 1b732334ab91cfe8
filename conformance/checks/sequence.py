"""Long random programs, one call after another.

A conventional Hypothesis machine spends nearly all its time drawing. Here one draw of a few bytes
is expanded by a hash, and decoded into hundreds of calls by the contract's command table.
"""

import hashlib

from hypothesis import strategies as st

from pytest_sema.conformance.checks.generation import draw_examples
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import DAY_MS, Command
from pytest_sema.conformance.execution.plans import Batch, Plan, merge_plans
from pytest_sema.conformance.failures.features import remove_violated_features
from pytest_sema.conformance.program import Case, Step, advance, close
from pytest_sema.conformance.values import Json
from pytest_sema.strategies.dice import DICE_BYTES, Cast, Dice, decode_cast
from pytest_sema.strategies.payloads import json_values

_CALL_COUNT = 512
_SKIPPED_CALL_COUNT = 64
_HEADER_SIZE = 24
_EXAMPLES = st.tuples(st.binary(min_size=8, max_size=8), json_values())


class SequenceDecoder:
    """Turns bytes into steps. Each example leaves some things out, so that the rest run deep."""

    def __init__(
        self, subject: StoreUnderTest, cast: Cast, style: bytes, *, timed: bool = False
    ) -> None:
        """With `timed`, time passes often."""
        dice = Dice(int.from_bytes(style))
        offered = [
            c for c in subject.contract.commands.values() if c.name in subject.capabilities.methods
        ]
        self._cast = cast
        self._menu: list[Command | Step | None] = []
        for command in offered:
            self._menu += [command] * (command.weight * dice.pick((3, 3, 3, 1, 9)))
        self._menu += [None] * (len(self._menu) // 16)  # the same call again
        self.handles = 2 if subject.capabilities.shared and not dice.one_in(4) else 1
        if subject.capabilities.shared and dice.one_in(4):
            self._menu.append(close())
        limits = subject.get_limits()
        if subject.claims_can_expire and not limits.real_time:
            waits = (
                1,
                limits.holds_ms // 2,
                limits.latest_live_ms,
                limits.earliest_free_ms,
                DAY_MS + 2000,
            )
            self._menu += [advance(ms) for ms in waits if dice.below(2)] * (4 if timed else 1)
        self._scramble_odds = dice.pick((0, 0, 4))
        self._last = Step(offered[0].name, offered[0].roll(dice, cast))

    def decode(self, entropy: bytes) -> list[Step]:
        steps, cast, menu, odds = [], self._cast, self._menu, self._scramble_odds
        for start in range(0, len(entropy), DICE_BYTES):
            dice = Dice(int.from_bytes(entropy[start : start + DICE_BYTES]))
            choice, handle = dice.pick(menu), dice.below(self.handles) if self.handles > 1 else 0
            if type(choice) is Command:
                scramble = odds > 0 and dice.one_in(odds)
                self._last = Step(choice.name, choice.roll(dice, cast), handle, scramble, scramble)
                steps.append(self._last)
            else:
                steps.append((choice or self._last).with_handle(handle))  # type: ignore[union-attr]
        return steps


def plan_sequences(context: CheckContext) -> Plan:
    subject = context.subject
    count = context.profile.sequence_count // (2 if subject.capabilities.shared else 1)
    examples = draw_examples(subject.settings.seed, count, _EXAMPLES)
    plans = (_plan_sequence(subject, index, *example) for index, example in enumerate(examples))
    # Merged plans keep many histories in memory, which slows a fast store's check. Merging changes
    # the cases only if the check continues after a violation.
    if subject.get_concurrency([]) > 1 or subject.state.violated or subject.settings.xfail:
        yield from merge_plans(plans)
    else:
        for plan in plans:
            yield from plan


def _plan_sequence(subject: StoreUnderTest, index: int, seed: bytes, payload: Json) -> Plan:
    # Many of Hypothesis's examples resemble an earlier one. The index makes each a new program.
    entropy = hashlib.shake_128(b"%d %b" % (index, seed))
    data = entropy.digest(_HEADER_SIZE + _CALL_COUNT * DICE_BYTES)
    decoder = SequenceDecoder(subject, decode_cast(data[:16], payload), data[16:_HEADER_SIZE])
    steps = decoder.decode(data[_HEADER_SIZE:])
    while steps:
        case = remove_violated_features(subject.contract, Case(steps), subject.state.violated)
        [execution] = yield Batch([case])
        failed = execution.counterexample
        execution.discard_history()  # or else it would trigger a garbage collection each time
        # A known violation ends a program, so resume further on.
        steps = steps[len(failed.case.steps) + _SKIPPED_CALL_COUNT :] if failed else []
