"""The store and its peer on the same data: an upgrade, and then a rolling deployment."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import attrs

from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.scenarios import ScenarioTable, prioritize_scenarios
from pytest_sema.conformance.checks.sequence import SequenceDecoder
from pytest_sema.conformance.checks.ttl import list_ttl_clauses
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.config.time_mode import TimeMode
from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.contracts import common, interop
from pytest_sema.conformance.execution.options import REUSING
from pytest_sema.conformance.execution.peers import get_peer
from pytest_sema.conformance.execution.plans import Batch, Plan, merge_plans
from pytest_sema.conformance.execution.schedules import ScheduleEnumerator
from pytest_sema.conformance.failures.features import remove_violated_features
from pytest_sema.conformance.program import ADVANCE, OPEN, Case, Step, close, has_wait
from pytest_sema.strategies.dice import DICE_BYTES, decode_cast

_STORE, _PEER = 0, interop.PEER_HANDLES[0]
_CALL_COUNT = 64
_HEADER_SIZE = 24
_FORMAT_CLAUSES = (
    common.IDS_DISTINCT,
    common.ROUND_TRIP,
    common.NUL_AND_SURROGATES,
    common.UNKNOWN_FIELDS,
    common.OPTIONAL_NONE,
    common.LARGE_VALUES,
)


def plan_interop(context: CheckContext, clause: Clause) -> Plan:
    subject, name = context.subject, clause.id.partition(".")[2]
    if name == interop.ATOMIC:
        yield from _plan_races(context, clause)
        return
    if subject.claims_can_expire and not _shares_deadlines(subject):
        context.recorder.add_note(
            "No claim expired between the store and its peer: give both factories the `clock` "
            "and `claim_ttl_ms` parameters."
        )
    if name == interop.UPGRADE:
        cases = list(_generate_handovers(subject, _PEER, _STORE))
    else:
        cases = [*_generate_handovers(subject, _STORE, _PEER), *_generate_mixed_cases(subject)]
    cases = [_adapt_case(subject, case) for case in cases]
    yield Batch(list(filter(interop.uses_peer, cases)), planned_for=[clause.id])


def _shares_deadlines(subject: StoreUnderTest) -> bool:
    peer = get_peer(subject)
    assert peer is not None
    limits, peer_limits = subject.get_limits(), peer.get_limits()
    return subject.capabilities.time_mode is peer.capabilities.time_mode is TimeMode.VIRTUAL and (
        limits.holds_ms,
        limits.free_ms,
    ) == (peer_limits.holds_ms, peer_limits.free_ms)


def _filter_common(subject: StoreUnderTest, steps: Iterable[Step]) -> list[Step]:
    """The steps that both implementations can perform."""
    peer = get_peer(subject)
    assert peer is not None
    can_wait = _shares_deadlines(subject)
    offered = peer.filter_offered(subject.filter_offered(steps))
    return [step for step in offered if can_wait or step.op != ADVANCE]


def _adapt_case(subject: StoreUnderTest, case: Case) -> Case:
    # A clock step runs on the store's handle, so that it never opens the peer's.
    case = case.map(lambda step: step.with_handle(_STORE) if step.op == ADVANCE else step)
    case = remove_violated_features(subject.contract, case, subject.state.violated)
    steps, after = _filter_common(subject, case.steps), _filter_common(subject, case.after)
    return attrs.evolve(case, steps=steps, after=after, remote=(_PEER,))


def _generate_handovers(subject: StoreUnderTest, writer: int, reader: int) -> Iterator[Case]:
    """`writer` makes the first calls and closes. `reader` reads every row, and makes the rest."""
    contract, limits = subject.contract, subject.get_limits()
    # `reader` opens last, since it may convert the data when it does.
    switch = [close(writer), Step(OPEN, {}, reader)]

    def hand_over(first: Sequence[Step], rest: Sequence[Step] = ()) -> Case:
        written = [step.with_handle(writer) for step in first]
        later = [*contract.audit(first), *rest, *(contract.audit(rest) if rest else ())]
        return Case([*written, *switch, *(step.with_handle(reader) for step in later)])

    for starts in contract.starts.values():
        yield from map(hand_over, filter(None, starts))
    for program in (contract.showcase, contract.tour):
        for index, step in enumerate(program, 1):
            if contract.is_write(step):
                yield hand_over(program[:index], program[index:])
    for clause in list_ttl_clauses(subject) if _shares_deadlines(subject) else ():
        for case in _sample_cases(subject, clause.build_cases(limits)):
            *first, last = case.steps
            written = [step.with_handle(writer) for step in first]
            yield Case([*written, *switch, last.with_handle(reader)])
    for name in _FORMAT_CLAUSES:
        if format_clause := contract.clauses.get(contract.get_clause_id(name)):
            cases = _sample_cases(subject, format_clause.build_cases(limits))
            yield from (hand_over(case.steps) for case in cases)
    for steps in _generate_sequences(subject, b"handover"):
        yield hand_over(steps[: len(steps) // 2], steps[len(steps) // 2 :])


def _sample_cases(subject: StoreUnderTest, cases: Sequence[Case]) -> Sequence[Case]:
    return cases[:: len(cases) // subject.settings.profile.sequence_count + 1]


def _generate_mixed_cases(subject: StoreUnderTest) -> Iterator[Case]:
    contract = subject.contract
    visible = contract.clauses[contract.get_clause_id(common.VISIBLE)]
    for case, handles in itertools.product(
        visible.build_cases(subject.get_limits()), [(_STORE, _PEER), (_PEER, _STORE)]
    ):
        yield Case([step.with_handle(handles[step.handle]) for step in case.steps])
    for steps in _generate_sequences(subject, b"mixed"):
        yield Case([step.with_handle(_PEER if step.handle else _STORE) for step in steps])


def _generate_sequences(subject: StoreUnderTest, salt: bytes) -> Iterator[list[Step]]:
    """Random programs on handles 0 and 1."""
    for index in range(subject.settings.profile.sequence_count // 4):
        entropy = hashlib.shake_128(b"%d %d %b" % (subject.settings.seed, index, salt))
        data = entropy.digest(_HEADER_SIZE + _CALL_COUNT * DICE_BYTES)
        decoder = SequenceDecoder(subject, decode_cast(data[:16], None), data[16:_HEADER_SIZE])
        decoder.handles = 2
        yield decoder.decode(data[_HEADER_SIZE:])


def _plan_races(context: CheckContext, clause: Clause) -> Plan:
    """Each scenario twice: with the store's call paused, and with the peer's."""
    subject, profile = context.subject, context.profile
    scenarios = [
        scenario
        for scenario in ScenarioTable(subject).list_races([(0, 1)])
        if all(_filter_common(subject, actor) == list(actor) for actor in scenario.case.actors)
        and (_shares_deadlines(subject) or not has_wait(scenario.case.steps))
    ]
    # A foreign store can be paused inside a sync call only in a process of its own.
    is_remote = subject.config.external_command and "path" in subject.parameters
    remote = (_STORE, _PEER) if is_remote else (_PEER,)

    def enumerate_schedules(case: Case, handles: tuple[int, int]) -> Plan:
        case = case.map(lambda step: step.with_handle(handles[step.handle]))
        steps, after = _filter_common(subject, case.steps), _filter_common(subject, case.after)
        yield from ScheduleEnumerator(
            subject,
            attrs.evolve(case, steps=steps, after=after, remote=remote),
            attrs.evolve(REUSING, blocked_timeout=0),
            planned_for=[clause.id],
            max_count=profile.max_schedule_count,
        ).enumerate_schedules()

    selected = prioritize_scenarios(context.contract, scenarios, profile.process_scenario_count)
    yield from merge_plans(
        enumerate_schedules(scenario.case, handles)
        for scenario in selected
        for handles in ((_STORE, _PEER), (_PEER, _STORE))
    )
