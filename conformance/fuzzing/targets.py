"""The fuzz targets. Their names and their decoding of inputs are the corpus format.

Each decodes any bytes into a case, so every mutation is a valid input.
"""

import random
from collections.abc import Callable, Collection, Iterator
from functools import partial

import attrs

from pytest_sema.conformance.checks.fault_scenarios import list_fault_scenarios, make_fault_case
from pytest_sema.conformance.checks.faults import FAULTS_BY_OPERATION, find_supervision_limit
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.checks.scenarios import ScenarioTable
from pytest_sema.conformance.checks.sequence import SequenceDecoder
from pytest_sema.conformance.concurrency.tracer import ANY_LOCATION
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Need
from pytest_sema.conformance.contracts.faults import FAULTS_NEED
from pytest_sema.conformance.execution.dry_run import record_dry_run
from pytest_sema.conformance.execution.plans import search_plan
from pytest_sema.conformance.failures.features import remove_violated_features
from pytest_sema.conformance.probing.processes import BOTH_PROCESSES
from pytest_sema.conformance.program import IO_PREFIX, Case, ScheduleEntry
from pytest_sema.strategies.dice import DICE_BYTES, Dice, decode_cast
from pytest_sema.strategies.payloads import MAX_SAFE_INTEGER

MARKERS = ("sema_sequence", "sema_ttl", "sema_race", "sema_process", "sema_crash", "sema_fault")

_HEADER_BYTES = 3 * DICE_BYTES
_SEQUENCE_BYTES = _HEADER_BYTES + 384 * DICE_BYTES
_RACE_BYTES = 4 * DICE_BYTES


@attrs.frozen
class FuzzTarget:
    """`share` is its relative share of the fuzzing time. Its inputs are `size` bytes long."""

    name: str
    share: int
    size: int
    decode: Callable[[bytes], Case]
    blocked_timeout: float = 0


def list_fuzz_targets(context: CheckContext, markers: Collection[str]) -> Iterator[FuzzTarget]:
    subject, contract = context.subject, context.contract
    table, limits = ScenarioTable(subject), subject.get_limits()

    def decode_sequence(data: bytes, *, timed: bool = False) -> Case:
        cast = decode_cast(data[:16], _generate_payload(random.Random(data[16:28]), depth=3))
        decoder = SequenceDecoder(subject, cast, data[28:_HEADER_BYTES], timed=timed)
        return remove_violated_features(
            contract, Case(decoder.decode(data[_HEADER_BYTES:])), subject.state.violated
        )

    def decode_race(data: bytes, **options: bool) -> Case:
        return table.draw_race(Dice(int.from_bytes(data)), **options)

    def decode_stress(data: bytes) -> Case:
        opens = subject.capabilities.shared and data[0] % 16 == 0
        return table.list_open_races()[0].case if opens else decode_race(data, scheduled=False)

    if "sema_sequence" in markers:
        yield FuzzTarget("sequence", 4, _SEQUENCE_BYTES, decode_sequence)
    if "sema_ttl" in markers and subject.claims_can_expire and not limits.real_time:
        yield FuzzTarget("ttl", 1, _SEQUENCE_BYTES, partial(decode_sequence, timed=True))
    if (
        "sema_fault" in markers
        and contract.starts
        and not context.find_unmet_need([FAULTS_NEED, Need.SHARED, Need.PROCESSES])
        and find_supervision_limit(context)[0] is None
    ):
        scenarios = [case for case in list_fault_scenarios(subject) if len(case.actors[0]) == 1]
        yield FuzzTarget("faults", 1, _RACE_BYTES, partial(_decode_faults, subject, scenarios))
    concurrent_markers = {"sema_race", "sema_process", "sema_crash"}.intersection(markers)
    if (
        not concurrent_markers
        or not contract.starts
        or subject.get_unverified_reason([Need.OVERLAP])
    ):
        return
    dry_run = search_plan(context.executor, record_dry_run(subject, table.list_races()[0].case))
    if dry_run.counterexample:
        context.recorder.record_counterexample(dry_run.counterexample)
    blocked_timeout = dry_run.blocked_timeout
    if "sema_race" in markers:
        yield FuzzTarget(
            "schedules", 2, _RACE_BYTES, partial(decode_race, scheduled=True), blocked_timeout
        )
        yield FuzzTarget("stress", 1, _RACE_BYTES, decode_stress)
    if concurrent_markers == {"sema_race"} or context.find_unmet_need(
        [Need.SHARED, Need.PROCESSES]
    ):
        return
    if "sema_process" in markers:

        def decode_process_race(data: bytes) -> Case:
            return attrs.evolve(
                decode_race(data, scheduled=True, own_handles=True), remote=BOTH_PROCESSES
            )

        yield FuzzTarget("processes", 1, _RACE_BYTES, decode_process_race, blocked_timeout + 0.002)
    crashes = [
        crash.case
        for crash in table.generate_crashes()
        if not (limits.real_time and crash.case.settings)
    ]
    if "sema_crash" in markers and crashes:
        yield FuzzTarget("crashes", 1, _RACE_BYTES, partial(_decode_crash, subject, crashes))


def _decode_crash(subject: StoreUnderTest, scenarios: list[Case], data: bytes) -> Case:
    dice = Dice(int.from_bytes(data))
    nth = 1 + dice.below(dice.pick((16, 128)))
    entry = ScheduleEntry(0, ANY_LOCATION, nth, then="kill")
    if "path" in subject.parameters and dice.below(2):
        entry = attrs.evolve(entry, then="tear", size=dice.below(dice.pick((512, 2**18))))
    return attrs.evolve(dice.pick(scenarios), schedule=(entry,))


def _decode_faults(subject: StoreUnderTest, scenarios: list[Case], data: bytes) -> Case:
    """Up to three calls. Each gets several faults, since it may not reach the point of one."""
    dice = Dice(int.from_bytes(data))
    calls = [dice.pick(scenarios).actors[0][0] for _ in range(1 + dice.below(3))]
    entries = []
    for call_index in range(len(calls)):
        for _ in range(4):
            operation, faults = dice.pick(list(FAULTS_BY_OPERATION.items()))
            location, nth = IO_PREFIX + operation, 1 + dice.below(dice.pick((1, 2, 8)))
            entries.append(ScheduleEntry(0, location, nth, call_index, dice.pick(faults)))
    return make_fault_case(subject, dice.pick(scenarios).steps, calls).with_schedule(*entries)


def _generate_text(rng: random.Random) -> str:
    ranges = [(1, 0x80), (0x80, 0xD800), (0xE000, 0x110000)]
    return "".join(chr(rng.randrange(*rng.choice(ranges))) for _ in range(rng.randrange(6)))


def _generate_payload(rng: random.Random, depth: int) -> object:
    match rng.randrange(6 if depth else 4):
        case 0:
            return _generate_text(rng)
        case 1:
            return rng.randint(-MAX_SAFE_INTEGER, MAX_SAFE_INTEGER) >> rng.randrange(54)
        case 2:
            return rng.uniform(-1, 1) * 10.0 ** rng.randint(-300, 300)
        case 3:
            return rng.choice((None, True, False))
        case 4:
            return [_generate_payload(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {_generate_text(rng): _generate_payload(rng, depth - 1) for _ in range(rng.randrange(3))}


def mutate_input(rng: random.Random, data: bytes, other: bytes) -> bytes:
    """Randomize ranges of calls, or copy them from `other`, which has the same length."""
    changed = bytearray(data)
    for _ in range(rng.choice((1, 2, 8))):
        start = rng.randrange(0, len(data), DICE_BYTES)
        stop = min(len(data), start + DICE_BYTES * rng.choice((1, 1, 4, 64)))
        match rng.randrange(3):
            case 0:
                changed[start:stop] = rng.randbytes(stop - start)
            case 1:
                changed[start:stop] = other[start:stop]
            case 2:
                changed[rng.randrange(start, stop)] = rng.randrange(256)
    return bytes(changed)
