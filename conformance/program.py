"""Programs: the calls that a check makes, as data that can be shrunk, printed and saved."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, get_args

import attrs

from pytest_sema.conformance.values import Json, Record

# Steps that the kit performs itself. Every other step names a method of the store.
ADVANCE = "@advance"
OPEN = "@open"
CLOSE = "@close"

# In a repeated step, "$i" inside a string is the round index, and "$i+5" alone is an integer.
ROUND = "$i"
ROUND_SUM = re.compile(r"\$i\+(\d+)")

MAX_HANDLES = 4

# The location of an I/O point is this prefix and an operation, such as "io:rename".
IO_PREFIX = "io:"
ANY_IO = "io:*"
IO_IDLE = "io:idle"  # before the call, if the store has a connection open
IO_RETURN = "io:return"  # after the call's last I/O

Fault = Literal["ENOSPC", "EMFILE", "EIO", "short-write", "disconnect", "restart"]
FAULTS: tuple[Fault, ...] = get_args(Fault)


# The field names of Step, ScheduleEntry and Case are the keys of replay files: do not rename them.
@attrs.define
class Step:
    """One call. Steps are shared between programs, so they must not be mutated."""

    op: str
    args: Record
    handle: int = 0
    scramble_arguments: bool = False
    scramble_result: bool = False
    ignore_result: bool = False
    rounds: int = 0

    def with_handle(self, handle: int) -> Step:
        return self if handle == self.handle else attrs.evolve(self, handle=handle)

    def with_rounds(self, rounds: int) -> Step:
        return attrs.evolve(self, rounds=rounds)

    def list_round_arguments(self) -> Iterator[Record]:
        return (_substitute_round(self.args, index) for index in range(self.rounds))


def _substitute_round(value: Json, index: int) -> Json:
    if isinstance(value, dict):
        return {key: _substitute_round(item, index) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    offset = ROUND_SUM.fullmatch(value)
    return index + int(offset[1]) if offset else value.replace(ROUND, str(index))


def step(op: str, /, **args: Json) -> Step:
    """A call of method `op`. Arguments that are `None` are omitted."""
    return Step(op, {name: value for name, value in args.items() if value is not None})


def advance(ms: int) -> Step:
    return Step(ADVANCE, {"ms": ms})


def has_wait(steps: Iterable[Step]) -> bool:
    return any(step.op == ADVANCE for step in steps)


def remove_waits(steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if step.op != ADVANCE]


def close(handle: int = 0) -> Step:
    """Close a handle. The next step that uses it opens a new one on the same data."""
    return Step(CLOSE, {}, handle)


@attrs.frozen
class ScheduleEntry:
    """An actor runs until the `nth` pause point at `at` in its call number `call`.

    `at` is "file.py:line", an I/O point, or "*" to count every line. With no `at` the actor runs to
    its end. With `then="tear"` it continues to the next line, with file sizes limited to `size`. At
    an I/O point, a tear or a short write stops after `size` bytes, or half of them if that is 0.
    After a fault the actor continues. A restart has no `at`, and precedes the call.
    """

    actor: int
    at: str = ""
    nth: int = 1
    call: int = 0
    then: Literal["pause", "cancel", "kill", "tear", Fault] = "pause"
    size: int = 0

    @property
    def is_fault(self) -> bool:
        return self.then in FAULTS


def _freeze_steps(steps: Iterable[Step]) -> tuple[Step, ...]:
    return tuple(steps)


def _freeze_actors(actors: Iterable[Iterable[Step]]) -> tuple[tuple[Step, ...], ...]:
    return tuple(map(tuple, actors))


@attrs.frozen
class Case:
    """Sequential `steps`, then concurrent `actors`, then the sequential steps `after`.

    With no schedule the actors run unsynchronized. `remote` lists the handles that are in separate
    processes, and `settings` are factory arguments that override the defaults.
    """

    steps: tuple[Step, ...] = attrs.field(default=(), converter=_freeze_steps)
    actors: tuple[tuple[Step, ...], ...] = attrs.field(default=(), converter=_freeze_actors)
    after: tuple[Step, ...] = attrs.field(default=(), converter=_freeze_steps)
    schedule: tuple[ScheduleEntry, ...] | None = None
    remote: tuple[int, ...] = ()
    settings: dict[str, int] = attrs.Factory(dict)

    def list_steps(self) -> list[Step]:
        return [*self.steps, *[*actor for actor in self.actors], *self.after]

    def map(self, transform_step: Callable[[Step], Step]) -> Case:
        return attrs.evolve(
            self,
            steps=map(transform_step, self.steps),
            actors=[map(transform_step, actor) for actor in self.actors],
            after=map(transform_step, self.after),
        )

    def replace_step(self, old: Step, new: Step) -> Case:
        return self.map(lambda step: new if step is old else step)

    def without_waits(self) -> Case:
        return attrs.evolve(
            self,
            steps=remove_waits(self.steps),
            actors=map(remove_waits, self.actors),
            after=remove_waits(self.after),
        )

    def serialize_actors(self, order: Iterable[int] | None = None) -> Case:
        """The same calls without overlap: the actors run one after another."""
        actors = self.actors if order is None else [self.actors[index] for index in order]
        steps = [*self.steps, *[*actor for actor in actors], *self.after]
        return attrs.evolve(self, steps=steps, actors=(), after=(), schedule=None)

    def with_schedule(self, *entries: ScheduleEntry) -> Case:
        return attrs.evolve(self, schedule=entries)

    def has_schedule_action(self, *actions: str) -> bool:
        return any(entry.then in actions for entry in self.schedule or ())

    @property
    def crashes(self) -> bool:
        return self.has_schedule_action("kill", "tear")

    @property
    def has_faults(self) -> bool:
        return self.has_schedule_action(*FAULTS)
