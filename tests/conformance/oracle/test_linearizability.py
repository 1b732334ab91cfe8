"""The linearizability checker against a search of every order, on a compare-and-set register."""

import itertools
import random
from collections import Counter

import pytest

from pytest_sema.conformance.contract import IntermediateState, Ruling, Violation
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.oracle.linearizability import Order, linearize
from pytest_sema.conformance.program import step

VALUES = range(3)


def apply_call(value, call):
    """`either` is nondeterministic, and `both` is two separately atomic writes."""
    first, second = call.args["first"], call.args["second"]
    if call.op == "both":
        return Ruling([IntermediateState(first, lambda _: Ruling([second]))])
    result, next_values = {
        "read": (value, [value]),
        "write": (None, [first]),
        "either": (None, [first, second]),
        "swap": (value == first, [second if value == first else value]),
    }[call.op]
    if not call.blind and call.result != result:
        raise Violation("register", repr(result))
    return Ruling(next_values)


def make_call(op, start_time, end_time, first=0, second=0, **outcome):
    call_step = step(op, first=first, second=second)
    return Call(
        call_step, call_step.args, start_time=start_time, end_time=end_time, actor=0, **outcome
    )


def make_random_history(rng, blind_probability):
    calls = []
    for _ in range(rng.randint(1, 5)):
        op = rng.choice(["read", "read", "read", "swap", "swap", "write", "either", "both"])
        # Few distinct times, so that calls often touch at their ends.
        start_time = rng.randrange(8)
        result = {"read": rng.choice(VALUES), "swap": rng.random() < 0.5}.get(op)
        times = start_time, start_time + rng.randrange(5)
        blind = rng.random() < blind_probability
        calls.append(make_call(op, *times, *rng.choices(VALUES, k=2), result=result, blind=blind))
    return calls


def split_atomic_parts(call):
    if call.op != "both":
        return [call]
    return [
        make_call("write", call.start_time, call.end_time, value, blind=call.blind)
        for value in call.args.values()
    ]


def is_valid_order(values, order):
    for call in order:
        next_values = set()
        for value in values:
            try:
                next_values.update(apply_call(value, call).states)
            except Violation:
                continue
        values = next_values
    return bool(values)


def is_linearizable(values, calls):
    """A blind call may stop after any of its parts, and may take effect however late."""
    parts = [split_atomic_parts(call) for call in calls]
    choices = [
        [part[:n] for n in range(len(part) + 1)] if part[0].blind else [part] for part in parts
    ]
    for chosen in itertools.product(*choices):
        included_calls = list(itertools.chain(*chosen))
        precedes = [
            (a, b)
            for a, b in itertools.permutations(included_calls, 2)
            if not a.blind and a.end_time < b.start_time
        ]
        precedes += [pair for prefix in chosen for pair in itertools.pairwise(prefix)]
        for order in itertools.permutations(included_calls):
            if all(order.index(a) < order.index(b) for a, b in precedes) and is_valid_order(
                values, order
            ):
                return True
    return False


@pytest.mark.parametrize("blind_probability", [0, 0.3])
def test_the_verdict_is_that_of_brute_force(blind_probability):
    verdicts = Counter()
    for seed in range(1500):
        rng = random.Random(seed)
        calls, values = (
            make_random_history(rng, blind_probability),
            rng.sample(VALUES, rng.randint(1, 2)),
        )
        verdict = linearize(apply_call, values, calls).verdict
        assert verdict is (Order.FOUND if is_linearizable(values, calls) else Order.NONE), seed
        verdicts[verdict] += 1
    assert min(verdicts[Order.FOUND], verdicts[Order.NONE]) > 300


def test_a_small_budget_gives_unknown_and_never_the_wrong_verdict():
    verdicts = Counter()
    for seed, budget in itertools.product(range(300), range(8)):
        calls = make_random_history(random.Random(seed), 0.2)
        verdict = linearize(apply_call, [0], calls, budget).verdict
        assert verdict in (Order.UNKNOWN, linearize(apply_call, [0], calls).verdict), (seed, budget)
        verdicts[verdict] += 1
    assert verdicts.keys() == set(Order)


def test_a_history_too_wide_to_search_is_unknown():
    writes = [make_call("write", 0, 1, value) for value in range(20)]
    assert (
        linearize(apply_call, [0], [*writes, make_call("read", 2, 3, result=-1)]).verdict
        is Order.UNKNOWN
    )


@pytest.mark.parametrize(
    ("reads", "verdict"),
    [([0, 0], Order.FOUND), ([1, 1], Order.FOUND), ([0, 1], Order.FOUND), ([1, 0], Order.NONE)],
)
def test_a_blind_write_commits_at_any_time_or_never_and_is_not_rolled_back(reads, verdict):
    later = [make_call("read", 2 * n, 2 * n + 1, result=value) for n, value in enumerate(reads, 1)]
    assert (
        linearize(apply_call, [0], [make_call("write", 0, 1, 1, blind=True), *later]).verdict
        is verdict
    )


def test_conflicting_swaps_give_one_rejected_prefix_per_first_call():
    one, other = (
        make_call("swap", 0, 2, 0, 1, result=True),
        make_call("swap", 1, 3, 0, 2, result=True),
    )
    one.overlapping, other.overlapping = (other,), (one,)
    prefixes = linearize(apply_call, [0], [one, other]).rejected_prefixes
    assert [(prefix.order, prefix.call) for prefix in prefixes] == [
        ((one,), other),
        ((other,), one),
    ]
