"""Race and crash scenarios, derived from a contract's command table."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from pytest_sema.conformance.concurrency.tracer import ANY_LOCATION
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Command, Contract
from pytest_sema.conformance.execution.real_time import REAL_TIME_MARGIN_MS
from pytest_sema.conformance.failures.attribution import get_race_clause
from pytest_sema.conformance.program import (
    ADVANCE,
    OPEN,
    Case,
    ScheduleEntry,
    Step,
    advance,
    close,
    has_wait,
)
from pytest_sema.conformance.shapes import Role
from pytest_sema.strategies import Dice

_REAL_TIME_SETTINGS = {"claim_ttl_ms": 2000}


@attrs.frozen
class Scenario:
    """A case without its schedule. `needs_new_instance` is set if it tests a store's first use."""

    case: Case
    needs_new_instance: bool = False
    is_race_case: bool = False

    @property
    def waits_in_setup(self) -> bool:
        return has_wait(self.case.steps)

    @property
    def waits_in_race(self) -> bool:
        return any(map(has_wait, self.case.actors))


def interleave[T](groups: Iterable[Iterable[T]], rounds: int | None = None) -> list[T]:
    """The first of each group, then the second of each, and so on."""
    rows = itertools.islice(itertools.zip_longest(*groups), rounds)
    return [item for row in rows for item in row if item is not None]


def prioritize_scenarios(
    contract: Contract, scenarios: Iterable[Scenario], rounds: int | None = None
) -> list[Scenario]:
    """The contract's race cases, then the others round-robin by method pair, with writes first.

    An enumeration that reaches its time limit has then covered every method pair.
    """
    race_cases: list[Scenario] = []
    groups: dict[tuple[Any, ...], list[Scenario]] = {}
    for scenario in scenarios:
        case = scenario.case
        first, second = case.actors[0][0], case.actors[1][-1]
        key = (
            not contract.is_write(first),
            not contract.is_write(second),
            first.op != second.op,
            -second.handle,
            get_race_clause(contract, case),
            first.op,
            second.op,
            scenario.waits_in_setup,
            scenario.waits_in_race,
        )
        if scenario.is_race_case:
            race_cases.append(scenario)
        else:
            groups.setdefault(key, []).append(scenario)
    ordered = [groups[key] for key in sorted(groups)]
    for group in ordered:
        # Only a call that creates a row succeeds on an empty key. Try the others on full ones.
        if not any(creates_row(contract, step) for step in group[0].case.actors[0]):
            by_start = [
                list(run) for _, run in itertools.groupby(group, lambda item: item.case.steps)
            ]
            group[:] = [*run for run in reversed(by_start)]
    race_cases.sort(key=lambda race: -race.case.actors[1][0].handle)
    return race_cases + interleave(ordered, rounds)


def creates_row(contract: Contract, step: Step) -> bool:
    command = contract.commands.get(step.op)
    return command is not None and contract.starts[command.table][-1][0].op == step.op


class ScenarioTable:
    """The order of its scenarios, and of its `Dice` draws, is part of the corpus format."""

    def __init__(self, subject: StoreUnderTest) -> None:
        self._subject, self._contract = subject, subject.contract
        capabilities = subject.capabilities
        self._filter_offered = subject.filter_offered
        self._claims = claims = subject.contract.claims if subject.claims_can_expire else None
        self._claim_table = subject.contract.commands[claims.method].table if claims else None
        real_time = subject.uses_real_time
        self._settings = _REAL_TIME_SETTINGS if real_time and claims else {}
        self._limits = limits = subject.get_limits(self._settings)
        # In real time, wait only until the claim has probably expired. The model allows both.
        real_expiry_ms = limits.ttl_ms + REAL_TIME_MARGIN_MS
        self._expiry_ms = real_expiry_ms if real_time else limits.earliest_free_ms
        self._handle_pairs = [] if capabilities.confined else [(0, 0)]
        if capabilities.shared:
            self._handle_pairs.append((0, 1))

    def _list_commands(self, table: str) -> list[Command]:
        methods = self._subject.capabilities.methods
        offered = (command for name, command in self._contract.commands.items() if name in methods)
        return [command for command in offered if command.table == table and command.rivals]

    def _generate_starts(self, *, include_expired: bool = True) -> Iterator[tuple[str, list[Step]]]:
        for table, starts in self._contract.starts.items():
            if self._list_commands(table):
                yield from ((table, self._filter_offered(start)) for start in starts)
                if include_expired and table == self._claim_table:
                    yield table, [*starts[-1], advance(self._expiry_ms)]

    def _rename_key(self, step: Step, old: str = "a", new: str = "b") -> Step:
        return self._contract.rename_step(step, lambda _, name: new if name == old else name)

    def _make_case(self, start: Sequence[Step], actors: Sequence[Sequence[Step]]) -> Case:
        """Every handle reads the start state before the race, and the result after it."""
        contract = self._contract
        concurrent_steps = [*actor for actor in actors]
        audit = self._filter_offered(contract.audit([*start, *concurrent_steps]))
        other_handles = sorted({step.handle for step in concurrent_steps} - {0})
        reads = [step for step in audit if not contract.is_write(step)]
        cache_reads = [
            read.with_handle(handle) for handle in other_handles for read in reads[:1] if start
        ]
        after = [
            *audit,
            *(read.with_handle(handle) for handle in other_handles for read in reads[:1]),
        ]
        settings = self._settings if has_wait([*start, *concurrent_steps]) else {}
        return Case([*start, *cache_reads], actors, after, settings=settings)

    def _may_overlap(self, actors: Sequence[Sequence[Step]]) -> bool:
        return all(
            self._contract.may_overlap(first, second)
            for left, right in itertools.combinations(actors, 2)
            for first in left
            for second in right
        )

    def _generate_same_key_pairs(self) -> Iterator[tuple[list[Step], Step, Step]]:
        is_write = self._contract.is_write
        for table, start in self._generate_starts():
            commands = self._list_commands(table)
            for command in commands:
                variants = [*command.rivals, *command.self_race_steps] if command.writes else []
                for first, second in itertools.permutations(variants, 2):
                    if first in command.rivals or second in command.rivals:
                        yield start, first, second
                if len(variants) == 1 or command.sweeps:
                    yield from ((start, step, step) for step in variants[:1])
            for left, right in itertools.permutations(commands, 2):
                for first, second in itertools.product(left.rivals, right.rivals):
                    if is_write(first) or is_write(second):
                        yield start, first, second

    def _has_effect(self, start: Sequence[Step], *steps: Step) -> bool:
        """On an empty store, `steps` have no effect unless one of them creates a row."""
        return bool(start) or any(creates_row(self._contract, step) for step in steps)

    def _generate_cross_key_pairs(self) -> Iterator[tuple[list[Step], Step, Step]]:
        for table, starts in self._contract.starts.items():
            commands = self._list_commands(table)
            setup = self._filter_offered(starts[-1])
            two_key_setup = [*setup, *map(self._rename_key, setup)]
            for left, right in itertools.product(commands, repeat=2):
                # Two calls of one method differ in their data too, or mixing it up would not show.
                variants = (left is right and right.self_race_steps) or right.rivals
                first, second = left.rivals[0], self._rename_key(variants[0])
                if left is right and setup and left.name == setup[0].op:
                    yield [], first, second
                    yield [], first, self._rename_key(second, "s", "t")
                if second != first and (left.writes or right.writes or left is right):
                    yield two_key_setup, first, second
                # A refused write, which may roll back, concurrent with a successful one.
                if setup and left.name == setup[0].op:
                    yield setup, self._rename_key(first), right.rivals[0]
                    yield setup, right.rivals[0], self._rename_key(first)

    def _generate_read_pairs(self) -> Iterator[tuple[list[Step], Step, Step]]:
        """A read may modify state, as when an LRU cache removes a row and inserts it again."""
        for table, starts in self._contract.starts.items():
            for command in self._list_commands(table):
                if not command.writes:
                    yield self._filter_offered(starts[-1]), command.rivals[0], command.rivals[0]

    def _generate_expired_claim_pairs(self) -> Iterator[tuple[list[Step], Step, Step]]:
        """A call on one key may delete another key's expired claim during its takeover."""
        for table, start in self._generate_starts():
            if self._claims and table == self._claim_table and start and start[-1].op == ADVANCE:
                takeover = self._claims.make_step("a", "w")
                for command in self._list_commands(table):
                    yield start, self._rename_key(command.rivals[0]), takeover

    def list_races(self, handle_pairs: Iterable[tuple[int, int]] | None = None) -> list[Scenario]:
        """Actor 0 is paused."""
        pairs = [pair for pair in self._generate_same_key_pairs() if self._has_effect(*pair)]
        pairs += [*self._generate_cross_key_pairs(), *self._generate_expired_claim_pairs()]
        pairs += self._generate_read_pairs()
        race_cases = [(race.steps, *race.actors) for race in self._contract.race_cases]
        candidates: list[Sequence[Sequence[Step]]] = [*race_cases]
        candidates += [(start, [first], [second]) for start, first, second in pairs]
        scenarios: dict[str, Scenario] = {}
        first_uses = set()
        handle_pairs = list(handle_pairs or self._handle_pairs)
        for (start, *programs), handles in itertools.product(candidates, handle_pairs):
            actors = [
                [step.with_handle(handle) for step in program]
                for program, handle in zip(programs, handles, strict=True)
            ]
            if self._may_overlap(actors) and list(map(self._filter_offered, actors)) == actors:
                needs_new_instance = not start and (actors[0][0].op, handles) not in first_uses
                if needs_new_instance:
                    first_uses.add((actors[0][0].op, handles))
                case, is_declared = self._make_case(start, actors), (start, *programs) in race_cases
                scenarios.setdefault(
                    repr((start, actors)), Scenario(case, needs_new_instance, is_declared)
                )
        return [*scenarios.values(), *self._generate_expiry_races(handle_pairs)]

    def _generate_expiry_races(self, handle_pairs: Iterable[tuple[int, int]]) -> Iterator[Scenario]:
        """A claim expires, and is taken over, while a call on it is paused."""
        if self._claims is None or self._claim_table is None:
            return
        setup = list(self._contract.starts[self._claim_table][-1])
        wait_ms = self._expiry_ms
        if self._limits.real_time:
            wait_ms = 2 * REAL_TIME_MARGIN_MS
            setup.append(advance(self._expiry_ms - wait_ms))
            # Real-time executions are slow, and two handles detect every fault that one does.
            handle_pairs = list(handle_pairs)[-1:]
        takeover = [advance(wait_ms), self._claims.make_step("a", "w")]
        calls = [*command.rivals for command in self._list_commands(self._claim_table)]
        for (paused_handle, other_handle), call in itertools.product(handle_pairs, calls):
            actors = [
                [call.with_handle(paused_handle)],
                [step.with_handle(other_handle) for step in takeover],
            ]
            yield Scenario(self._make_case(setup, actors))

    def generate_deep_races(self) -> Iterator[tuple[Case, Case]]:
        """A write to a claim, or a sweep, and another write: alone, and with a third actor.

        The third creates the row or claim anew, which a guard on its old value cannot tell apart.
        """
        contract = self._contract
        capabilities = self._subject.capabilities
        # No third handle unless it is needed, since each may open a whole pool of connections.
        handles = (0, 1, 1 + capabilities.confined) if capabilities.shared else (0, 0, 0)
        claim_command = contract.claims and contract.commands[contract.claims.method]
        for table, start in self._generate_starts(include_expired=not self._limits.real_time):
            writers = [command for command in self._list_commands(table) if command.writes]
            is_claim_table = claim_command and claim_command.table == table
            leaders = [command.rivals[0] for command in writers if command.sweeps or is_claim_table]
            others = [(command.self_race_steps or command.rivals)[0] for command in writers]
            creators = [
                command.rivals[-1]
                if is_claim_table
                else [*command.self_race_steps, *command.rivals][0]
                for command in writers
                if creates_row(contract, command.rivals[0])
            ]
            for steps in itertools.product(leaders, others, creators):
                actors = [
                    [step.with_handle(handle)] for step, handle in zip(steps, handles, strict=True)
                ]
                if self._has_effect(start, *steps[:2]) and self._may_overlap(actors):
                    yield self._make_case(start, actors[:2]), self._make_case(start, actors)

    def draw_race(self, dice: Dice, *, scheduled: bool, own_handles: bool = False) -> Case:
        """Up to four actors of up to two calls. With `own_handles`, two with a handle each."""
        capabilities = self._subject.capabilities
        starts = self._generate_starts(include_expired=not self._limits.real_time)
        table, start = dice.pick(list(starts))
        commands = self._list_commands(table)
        steps = [*(*command.rivals, *command.self_race_steps) for command in commands]
        steps += map(self._rename_key, steps[:: dice.pick((99, 99, 2))])
        actor_count = 2 if own_handles else dice.pick((2, 3) if scheduled else (2, 3, 4))
        handle_count = actor_count
        if not (own_handles or capabilities.confined):
            handle_count = 1 + dice.below(2 if capabilities.shared else 1)
        actors: list[list[Step]] = []
        for index in range(actor_count):
            calls = [
                dice.pick(steps).with_handle(index % handle_count) for _ in range(1 + dice.below(2))
            ]
            actors.append([step for step in calls if self._may_overlap([*actors, [step]])])
        case = self._make_case(start, actors)
        if not scheduled:
            return case
        can_suspend = capabilities.on_loop and not own_handles
        entries = [
            ScheduleEntry(
                dice.below(actor_count),
                ANY_LOCATION,
                1 + dice.below(6 if can_suspend else dice.pick((12, 24, 96))),
                dice.pick((0, 0, 1)),
                "cancel" if can_suspend and dice.one_in(5) else "pause",
            )
            for _ in range(2 + dice.below(4))
        ]
        return attrs.evolve(case, schedule=tuple(entries))

    def list_open_races(self) -> list[Scenario]:
        """Two handles are opened at once on empty storage, and each is used."""
        write = self._contract.tour[0]
        actors = [
            [Step(OPEN, {}, 0), write],
            [Step(OPEN, {}, 1), self._rename_key(write).with_handle(1)],
        ]
        return [Scenario(self._make_case([], actors), needs_new_instance=True)]

    def generate_cancellations(self) -> Iterator[Scenario]:
        """Actor 0 is cancelled. Actor 1 then writes through the same handle."""
        for table, start in self._generate_starts(include_expired=False):
            commands = self._list_commands(table)
            writers = [command for command in commands if command.writes]
            for command in commands:
                same_key = (command.self_race_steps or writers[0].rivals)[0]
                for next_write in (same_key, self._rename_key(writers[0].rivals[0])):
                    case = self._make_case(start, [[command.rivals[0]], [next_write]])
                    if self._subject.capabilities.shared:
                        case = attrs.evolve(
                            case, after=[*case.after, same_key.with_handle(1), *case.after]
                        )
                    yield Scenario(case)

    def generate_crashes(self) -> Iterator[Scenario]:
        """The only actor, on handle 0, is killed. Handle 1 then reads the remaining state."""
        contract = self._contract
        large_text = "x" * min(self._limits.payload_bytes, 200_000)
        for table, start in self._generate_starts():
            writers = [command for command in self._list_commands(table) if command.writes]
            unrelated_rows = map(self._rename_key, self._filter_offered(contract.starts[table][-1]))
            later_writes = [(command.self_race_steps or command.rivals)[0] for command in writers]
            setup = [*unrelated_rows, *start] if start else []
            for write in (*command.rivals for command in writers):
                if self._has_effect(start, write):
                    yield self._make_crash(table, setup, write, later_writes)
                    large_write = contract.transform_step(
                        write, lambda role, old: large_text if role is Role.TEXT else old
                    )
                    if large_write != write:
                        yield self._make_crash(table, setup, large_write, later_writes)

    def make_open_crash(self) -> Scenario:
        """The first handle on empty storage is killed while it opens. Another uses each table."""
        contract = self._contract
        writes = [*self._filter_offered(starts[-1]) for starts in contract.starts.values()]
        audit = self._filter_offered(contract.audit(writes))
        reads = [step for step in audit if not contract.is_write(step)]
        after = [step.with_handle(1) for step in (*reads, *writes, close(), *audit)]
        return Scenario(Case([], [[Step(OPEN, {}, 0)]], after, remote=(0,)), True)

    def generate_recovery_races(self) -> Iterator[Scenario]:
        """Actor 0 is killed in a write. Two other processes then race that write's method."""
        for table, starts in self._contract.starts.items():
            for command in self._list_commands(table):
                if not command.writes or command.sweeps:
                    continue
                killed = command.rivals[0]
                start = (
                    [] if creates_row(self._contract, killed) else starts[min(1, len(starts) - 1)]
                )
                first, second = [*command.self_race_steps, *command.rivals, killed][:2]
                # The read shows a write that actor 2 later overwrites.
                audit = self._filter_offered(self._contract.audit([first]))
                reads = [step for step in audit if not self._contract.is_write(step)]
                first_steps = [step.with_handle(1) for step in (first, *reads[:1])]
                actors = [[killed], first_steps, [second.with_handle(2)]]
                if self._may_overlap(actors[1:]):
                    case = self._make_case(self._filter_offered(start), actors)
                    after = [step.with_handle(step.handle or 1) for step in case.after]
                    yield Scenario(attrs.evolve(case, after=after, remote=(0, 1, 2)))

    def _make_crash(
        self, table: str, setup: list[Step], write: Step, later_writes: list[Step]
    ) -> Scenario:
        audit = self._filter_offered(self._contract.audit([*setup, write]))
        after, settings = [close(), *audit], {}
        if self._claims and table == self._claim_table:
            takeover, settings = self._claims.make_step("a", "w"), self._settings
            after += [close(), advance(self._limits.earliest_free_ms), takeover]
        for later_write in later_writes:
            after += [later_write, *audit]
        if setup and setup[-1].op == ADVANCE:
            setup = [*setup[:-1], close(), setup[-1]]  # releases the child process during the wait
        after = [step.with_handle(1) for step in after]
        return Scenario(Case(setup, [[write]], after, remote=(0,), settings=settings))
