"""The definition of a store kind: clauses, commands, and a pure model that judges each call.

A command's `judge` is its part of the model. Given a state and a call with its outcome, it returns
every state that the store may now be in, or raises `Violation`. It never mutates a state.
Sequential and concurrent checks call the same functions.
"""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import attrs

from pytest_sema.conformance import shapes
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.program import Case, Step
from pytest_sema.conformance.shapes import Role, Shape
from pytest_sema.conformance.values import Json, Record
from pytest_sema.strategies import Cast, Dice

type State = Any
type Standing = Literal["stated", "derived"]

_REFERENCE = "pytest_sema.reference."
DAY_MS = 86_400_000
MAX_PAYLOAD_BYTES = 256 * 1024
# As a case's setting, this means that the factory is not given the parameter.
FACTORY_DEFAULT = 0
MIN_DEFAULT_TTL_MS = 10_000
MAX_TTL_MS = 1000 * DAY_MS  # a longer one counts as infinite


class Need(enum.StrEnum):
    """A capability that a clause requires. `Clause.needs` may also name an optional method."""

    TTL = "ttl"
    DEFAULT_TTL = "default ttl"
    SIZE_CAP = "size cap"
    SHARED = "shared"
    OVERLAP = "overlap"
    ONE_HANDLE_OVERLAP = "overlap on one handle"
    ASYNC = "async"
    ALIASING = "aliasing"
    VISIBLE_ARGUMENTS = "arguments after the call"
    PROCESSES = "processes"
    RESOURCE_COUNTS = "resource counts"
    NAMESPACE_SWEEP = "a sweep in a namespace"
    NAMESPACE_DESTROY = "destroy() in a namespace"


@attrs.frozen
class Limits:
    """The store's limits. A claim must be live before `holds_ms`, and free after `free_ms`."""

    ttl_ms: int = 3_600_000
    holds_ms: int = 3_599_000
    free_ms: int = 3_601_000
    max_result_bytes: int | None = None
    frozen: bool = True
    real_time: bool = False

    @property
    def latest_live_ms(self) -> int:
        """The longest wait after which a claim must be live, with a margin for a running clock."""
        return self.holds_ms - (1 if self.frozen else min(300, self.holds_ms // 6))

    @property
    def earliest_free_ms(self) -> int:
        """The shortest wait after which a claim must be free."""
        return self.free_ms + (1 if self.frozen else 5)

    @property
    def payload_bytes(self) -> int:
        """The size of the largest text that an ordinary record may carry."""
        cap = self.max_result_bytes
        return min(MAX_PAYLOAD_BYTES, cap // 4 if cap else MAX_PAYLOAD_BYTES) - 512


type Example = Sequence[Step] | Callable[[Limits], Iterable[Sequence[Step]]]


class SourceLocation(NamedTuple):
    """A function or class of the reference. `file` is relative to `reference/`."""

    file: str
    qualified_name: str


@attrs.frozen
class Clause:
    """One rule. Its example is a program, or a function from the limits to several.

    A clause about overlap or crashes has no example: it uses the first scenario that the command
    table yields for it. If `depends_on_payload` is set, a failure stays attributed to this clause
    even if it needs an unusual payload. `rationale` says what breaks without the rule, and
    `implemented_by` is the function or class of the reference that implements it.
    """

    id: str
    standing: Standing
    statement: str
    example: Example = attrs.field(default=(), repr=False)
    needs: tuple[str, ...] = ()
    marker: str = "sema_examples"
    depends_on_payload: bool = False
    settings: dict[str, int] = attrs.Factory(dict)
    rationale: str = attrs.field(default="", kw_only=True, repr=False)
    implemented_by: Callable[..., object] | None = attrs.field(
        default=None, kw_only=True, repr=False
    )

    @property
    def implementation(self) -> SourceLocation | None:
        """The file and qualified name of `implemented_by`, if it is in the reference."""
        if self.implemented_by is None or not self.implemented_by.__module__.startswith(_REFERENCE):
            return None
        module = self.implemented_by.__module__.removeprefix(_REFERENCE)
        return SourceLocation(module.replace(".", "/") + ".py", self.implemented_by.__qualname__)

    def build_cases(self, limits: Limits) -> list[Case]:
        programs = self.example(limits) if callable(self.example) else [self.example]
        return [Case(steps, settings=self.settings) for steps in programs if steps]


@attrs.define
class Ruling:
    """The states that may follow a call, and the clauses that its outcome exercised.

    For a blind call the states are those in which it took effect, and the clauses are those that
    an exception from it would violate. If `may_raise` is set, an exception violates none.
    """

    states: Sequence[State]
    clauses: Sequence[str] = ()
    may_raise: bool = False


@attrs.frozen
class IntermediateState:
    """A state in the middle of a call that need not be atomic. `rest` takes its next step."""

    state: State
    rest: Callable[[State], Ruling]


class Violation(Exception):
    """The model allows no such outcome. `expected` and `got` are text; `got` may be left out."""

    def __init__(self, clause: str, expected: str, got: str | None = None) -> None:
        super().__init__(clause, expected)
        self.clause, self.expected, self.got = clause, expected, got


class UndecidedError(Exception):
    """The model allows too many states to track, so the rest of the program is inconclusive."""


@attrs.frozen
class Command:
    """One method of a store.

    `positional` and `keywords` give its parameters' shapes; an optional keyword ends in "?". `roll`
    makes random arguments. `rivals` are calls on id "a" in scope "s" of one `table`, from which
    races and crashes are built. A failed race is attributed to the `atomic` clause of whichever of
    its commands comes last in the contract. `self_race_steps` race only their own command.
    """

    name: str
    judge: Callable[[State, Call, Limits], Ruling]
    roll: Callable[[Dice, Cast], Record]
    positional: dict[str, Shape] = attrs.Factory(dict)
    keywords: dict[str, Shape] = attrs.Factory(dict)
    writes: bool = False
    sweeps: bool = False
    optional: bool = False
    error_code: str | None = None
    weight: int = 2
    table: str = "rows"
    rivals: Sequence[Step] = ()
    self_race_steps: Sequence[Step] = ()
    atomic: str | None = None

    @property
    def shape(self) -> dict[str, Shape]:
        return self.positional | self.keywords


@attrs.frozen
class ClaimSpec:
    """What the engine must know of a kind whose claims expire.

    `make_step(key, holder)` calls `method`. `is_granted` reads its result, and returns `None` for a
    malformed one. `timelines` gives programs that let time pass, beyond the clauses' own examples.
    `release_method` frees a claim, given the arguments that took it.
    """

    method: str
    make_step: Callable[[str, str], Step]
    is_granted: Callable[[Json], bool | None]
    timelines: Callable[[Limits], Iterable[Sequence[Step]]]
    release_method: str | None = None


class Introduction(NamedTuple):
    """The title of a spec page, and the Markdown that precedes its clauses."""

    title: str
    text: str


def _keep_arguments(state: State, step: Step) -> Record:
    return step.args


def _index_by_id(clauses: Iterable[Clause]) -> dict[str, Clause]:
    return {clause.id: clause for clause in clauses}


def _index_by_name(commands: Iterable[Command]) -> dict[str, Command]:
    return {command.name: command for command in commands}


@attrs.frozen(eq=False)
class Contract:
    """A store kind. `contracts.common.define_contract` adds the shared clauses.

    - `audit` returns the calls that read the state that the given steps wrote.
    - `tour` uses every method, and begins with a write.
    - `starts` gives, for each table, the steps that lead to each initial state of a race.
    - `race_cases` are races that no pair of rivals forms, such as one call against two.
    - `resolve` turns a step's symbolic arguments into values, given the model's state.
    - `may_overlap` rules out pairs of calls that the contract never makes at once.
    - `bulk` gives a program over that many rows.
    - `branch_fields` name the fields of a result that show which path a call took.
    - `requirements` maps a `--sema-require` name to the corresponding need.
    - `requires_explicit_kind` prevents the kind from being inferred from a store's methods.
    - `reference_store` builds a correct in-memory store, for a machine that is given no other.
    - `introduction` opens the kind's page of the spec.
    """

    kind: str
    clauses: dict[str, Clause] = attrs.field(converter=_index_by_id, repr=False)
    commands: dict[str, Command] = attrs.field(converter=_index_by_name, repr=False)
    initial: State = attrs.field(repr=False)
    audit: Callable[[Sequence[Step]], list[Step]]
    tour: Sequence[Step] = attrs.field(default=(), repr=False)
    starts: Mapping[str, Sequence[Sequence[Step]]] = attrs.field(factory=dict, repr=False)
    race_cases: Sequence[Case] = attrs.field(default=(), repr=False)
    resolve: Callable[[State, Step], Record] = _keep_arguments
    may_overlap: Callable[[Step, Step], bool] = lambda first, second: True
    bulk: Callable[[int], Sequence[Step]] | None = None
    claims: ClaimSpec | None = None
    branch_fields: Sequence[str] = ()
    requirements: Mapping[str, str] = attrs.Factory(dict)
    requires_explicit_kind: bool = False
    showcase: Sequence[Step] = attrs.field(default=(), repr=False)
    reference_store: Callable[..., object] | None = attrs.field(default=None, kw_only=True)
    introduction: Introduction | None = attrs.field(default=None, kw_only=True, repr=False)

    def get_clause_id(self, name: str) -> str:
        return f"{self.kind}.{name}"

    def transform_step(self, step: Step, change: Callable[[Role, Json], Json]) -> Step:
        command = self.commands.get(step.op)
        if command is None:
            return step
        return attrs.evolve(step, args=shapes.transform(command.shape, step.args, change))

    def rename_step(self, step: Step, rename: Callable[[Role, str], str]) -> Step:
        def change(role: Role, value: Json) -> Json:
            is_name = role in (Role.ID, Role.SCOPE) and value is not None
            return rename(role, value) if is_name else value

        return self.transform_step(step, change)

    def list_names(self, step: Step) -> list[tuple[Role, str]]:
        names: list[tuple[Role, str]] = []

        def record_name(role: Role, name: str) -> str:
            names.append((role, name))
            return name

        self.rename_step(step, record_name)
        return names

    def is_write(self, step: Step) -> bool:
        return step.op in self.commands and self.commands[step.op].writes

    def is_sweep(self, step: Step) -> bool:
        return step.op in self.commands and self.commands[step.op].sweeps


RUNTIME = "runtime"
