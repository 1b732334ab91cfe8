"""The program that runs one combination of a ledger's and a child's options."""

from pytest_sema.conformance.program import Step, step


def build_expiry_program(
    size: int,
    ledger_ttl_ms: int,
    own_ttl_ms: int | None,
    call: str,
    is_resumed: bool,
    defers_frame: bool,
    release_fails: bool,
) -> list[Step]:
    """Sweep 1 ms before a child expires, and again when it does."""
    program = [
        step("dispose_ledger", next_size=size, next_ttl_ms=ledger_ttl_ms),
        step("spawn_child", call=call, ttl_ms=own_ttl_ms, release_fails=release_fails),
    ]
    if is_resumed:
        program += [step("settle_child", call=call), step("wake_child", call=call)]
    program.append(step("settle_child", call=call, defers_frame=defers_frame))
    ttl_ms = ledger_ttl_ms if own_ttl_ms is None else own_ttl_ms
    for duration_ms in (max(0, ttl_ms - 1), 1):
        program += [step("ledger_is_left_alone", ms=duration_ms), step("sweep_ledger")]
    return program
