"""Checks the eviction order of a ledger that is larger than the one the model tracks."""

import random

from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.machines.ttl_eviction import clauses
from pytest_sema.conformance.machines.ttl_eviction.stubs import StubChild, WallClock
from pytest_sema.reference.retain import RetainConfig

_TTL_MS = 86_400_000


def check_eviction_order(part: RuntimePart, size: int) -> None:
    """Runs in one iteration of the event loop, since every removal is synchronous."""
    clock, config = WallClock(part.clock), RetainConfig(ttl_ms=_TTL_MS, max=size)
    ledger = part.context.components["retain_ledger"](config, None, clock=clock)

    def register_child(call_id: str) -> object:
        return ledger.register(call_id, StubChild(call_id).make_entry())

    call_ids = [str(index) for index in range(size)]
    count = sum(register_child(call_id) is not None for call_id in [*call_ids, "overflow"])
    expected = f"{size} running children are retained"
    part.expect(clauses.SIZE_BOUNDED.id, count == size, expected, count)

    # Every third child settles twice, including the one that settled first.
    settle_order, settled_at = random.Random(size).sample(call_ids, size), {}
    for call_id in [*settle_order, *settle_order[::3]]:
        clock.offset_ms += 1
        ledger.mark_settled(call_id)
        settled_at[call_id] = clock.now()
    oldest_first = sorted(call_ids, key=settled_at.__getitem__)

    def expect_evicted(clause_id: str, count: int) -> None:
        actual = [call_id for call_id in oldest_first if ledger.get(call_id) is None]
        expected = f"of {size} idle children, the oldest are evicted: {oldest_first[:count]}"
        part.expect(clause_id, actual == oldest_first[:count], expected, actual)

    for index in range(size // 2):
        register_child(f"new {index}")
    expect_evicted(clauses.SIZE_BOUNDED.id, size // 2)
    ledger.sweep_expired(settled_at[oldest_first[-2]] + _TTL_MS)
    expect_evicted(clauses.SWEEP_EXPIRES.id, size - 1)
    ledger.dispose_all_detached("session_reap")
