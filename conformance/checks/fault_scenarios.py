"""The calls into which faults are injected, derived from a contract's command table."""

from collections.abc import Iterator, Sequence

from pytest_sema.conformance.checks.scenarios import creates_row
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.program import OPEN, Case, Step, advance
from pytest_sema.conformance.shapes import Role

# More than the buffer of a file or a socket, so that a value takes several I/O calls.
_LARGE_TEXT_LENGTH = 200_000


def list_fault_scenarios(subject: StoreUnderTest) -> list[Case]:
    """The only actor is on handle 0, in a child process. The cases have no schedule yet."""
    contract = subject.contract
    large_text = "x" * min(subject.get_limits().payload_bytes, _LARGE_TEXT_LENGTH)

    def enlarge_step(step: Step) -> Step:
        return contract.transform_step(
            step, lambda role, old: large_text if role is Role.TEXT else old
        )

    cases = []
    for setup, call in _generate_calls(subject):
        if not contract.is_write(call):  # so that no cache of handle 0 answers it
            setup = [step.with_handle(1) for step in setup]
        cases.append(make_fault_case(subject, setup, [call]))
        if contract.is_write(call) and enlarge_step(call) != call:
            cases.append(make_fault_case(subject, setup, [enlarge_step(call)]))
        elif not contract.is_write(call) and (large := [*map(enlarge_step, setup)]) != setup:
            cases.append(make_fault_case(subject, large, [call]))
    # A store may open its files or connections in its factory, or in its first call.
    first_write = contract.tour[0]
    for setup in ([], [first_write.with_handle(1)]):
        calls = [Step(OPEN, {}), _rename_key(contract, first_write, "b")]
        cases.append(make_fault_case(subject, setup, calls))
    return cases


def make_fault_case(subject: StoreUnderTest, setup: Sequence[Step], calls: Sequence[Step]) -> Case:
    """Handle 1 sees the result first. Handle 0 then reads, retries its call, and adds a row."""
    contract, last_call = subject.contract, calls[-1]
    table = contract.commands[last_call.op].table
    new_row = subject.filter_offered(contract.starts.get(table, [contract.tour])[-1][:1])
    later_calls = [last_call, *(_rename_key(contract, step, "c") for step in new_row)]
    audit = subject.filter_offered(contract.audit([*setup, *calls]))
    reads = [step for step in audit if not contract.is_write(step)]
    final_audit = subject.filter_offered(contract.audit([*setup, *calls, *later_calls]))
    after = [
        *(step.with_handle(1) for step in audit),
        *reads,
        *(step.with_handle(1) for step in reads),
        *later_calls,
        *(step.with_handle(1) for step in final_audit),
    ]
    return Case(setup, [calls], after, remote=(0,))


def _rename_key(contract: Contract, step: Step, new_name: str) -> Step:
    return contract.rename_step(step, lambda _, name: new_name if name == "a" else name)


def _generate_calls(subject: StoreUnderTest) -> Iterator[tuple[list[Step], Step]]:
    """Each call with its set-up, which includes an unrelated row."""
    contract = subject.contract
    for command in contract.commands.values():
        if command.name not in subject.capabilities.methods:
            continue
        calls = command.rivals or [step for step in contract.tour if step.op == command.name][:1]
        starts = contract.starts.get(command.table) or [contract.tour[:1]]
        unrelated_rows = [_rename_key(contract, step, "b") for step in starts[-1]]
        setups = [subject.filter_offered([*unrelated_rows, *start]) for start in starts if start]
        is_claim = contract.claims and command.name == contract.claims.method
        if is_claim and subject.claims_can_expire and not subject.uses_real_time:
            setups.append([*setups[-1], advance(subject.get_limits().earliest_free_ms)])
        for call in calls:
            if command.table in contract.starts and creates_row(contract, call):
                yield [], call
                yield subject.filter_offered(unrelated_rows), call
            yield from ((setup, call) for setup in setups)
