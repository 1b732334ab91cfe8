"""The clauses that every store kind shares, and `define_contract`, which adds them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import attrs

from pytest_sema.conformance.contract import Clause, Command, Contract, Need
from pytest_sema.conformance.contracts.faults import FAULTS_NEED, build_fault_clauses
from pytest_sema.conformance.contracts.shared_examples import (
    CONTENT_ROLES,
    SharedExamples,
)
from pytest_sema.conformance.program import Step
from pytest_sema.conformance.shapes import Role
from pytest_sema.reference.calling import call_store
from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.sql.database import Database, SqlStore
from pytest_sema.reference.sql.postgres import PostgresStore
from pytest_sema.strategies.payloads import NUL_AND_SURROGATE_TEXT

# The name of each shared clause. Its id is `<kind>.<name>`.
RESULT_TYPE = "call.result-type"
NO_UNNAMED_ERROR = "call.no-unnamed-error"
RETURNS = "call.returns"
IDS_ACCEPTED = "ids.accepted"
IDS_DISTINCT = "ids.distinct"
ROUND_TRIP = "payload.round-trip"
UNKNOWN_FIELDS = "payload.unknown-fields"
OPTIONAL_NONE = "payload.optional-none"
NUL_AND_SURROGATES = "payload.nul-and-surrogates"
ARGUMENTS_UNCHANGED = "call.arguments-unchanged"
ALIAS_ARGUMENTS = "alias.arguments"
ALIAS_RESULTS = "alias.results"
LARGE_VALUES = "volume.large-values"
MANY_ROWS = "volume.many-rows"
RESOURCES_BOUNDED = "volume.resources-bounded"
VISIBLE = "shared.visible"
REOPEN = "shared.reopen"
OPEN_RACE = "shared.open-race"
INDEPENDENT_KEYS = "race.independent-keys"
ATOMIC_READS = "race.whole-reads"
CANCEL = "race.cancel"
PROCESS_VISIBLE = "process.visible"
PROCESS_ATOMIC = "process.atomic"
CRASH_ATOMIC_ROWS = "crash.rows-whole"
CRASH_RECOVERS = "crash.later-calls-work"
CRASH_CLAIM = "crash.claim-expires"
DEFAULT_LIFETIME = "claim.default-lifetime"
SWEEP_ISOLATED = "namespace.sweep-isolated"
DESTROY_ISOLATED = "namespace.destroy-isolated"

# No model credits these clauses. A case that was built for one credits it by passing.
CREDITED_ON_PASS = frozenset(
    {RESULT_TYPE, NO_UNNAMED_ERROR, RETURNS, IDS_ACCEPTED, IDS_DISTINCT, ROUND_TRIP, UNKNOWN_FIELDS}
    | {OPTIONAL_NONE, NUL_AND_SURROGATES, ALIAS_ARGUMENTS, ALIAS_RESULTS, LARGE_VALUES, MANY_ROWS}
    | {VISIBLE, REOPEN, PROCESS_VISIBLE, ARGUMENTS_UNCHANGED, DEFAULT_LIFETIME}
)

# The fields of a clause about overlapping calls.
RACE: dict[str, Any] = {"marker": "sema_race", "needs": (Need.OVERLAP,)}


def collect_clauses(*modules: ModuleType) -> list[Clause]:
    """Return the `Clause` constants of `modules`, in definition order."""
    members = (*vars(module).values() for module in modules)
    return [member for member in members if isinstance(member, Clause)]


def define_contract(
    kind: str,
    *,
    clauses: Iterable[Clause],
    commands: Iterable[Command],
    tour: Sequence[Step],
    showcase: Sequence[Step],
    nones: Sequence[Step] = (),
    **fields: Any,
) -> Contract:
    """Build a contract and add the shared clauses. `fields` are the other fields of `Contract`.

    `tour` uses every method on ids "a" and "b" in scopes "s" and "t". `showcase` sends full
    records, with an unknown field, through every write path of id "a", and reads each back.
    `nones` does so with `None` in each optional field.
    """
    contract = Contract(kind, clauses, commands, tour=tour, showcase=showcase, **fields)
    shared_clauses = _SharedClauses(contract, nones).build_all()
    return attrs.evolve(
        contract,
        clauses=[*contract.clauses.values(), *shared_clauses],
        commands=contract.commands.values(),
        requirements={"shared": Need.SHARED, "faults": FAULTS_NEED, **contract.requirements},
    )


class _SharedClauses:
    """Defines each shared clause that applies to a contract, with that kind's examples."""

    def __init__(self, contract: Contract, nones: Sequence[Step]) -> None:
        self._contract, self._nones = contract, nones
        self._examples = SharedExamples(contract)
        commands = contract.commands.values()
        self._read_method = self._find_method(command for command in commands if not command.writes)
        self._write_method = self._find_method(command for command in commands if command.writes)
        self._sweeps = [command for command in commands if command.sweeps]

    def build_all(self) -> Iterator[Clause]:
        yield from self._build_call_clauses()
        yield from self._build_payload_clauses()
        yield self._build_resource_clause()
        yield from self._build_sharing_clauses()
        if self._contract.starts:
            yield from self._build_race_clauses()
            yield from self._build_process_clauses()
            yield from build_fault_clauses(self._contract)

    def _find_method(self, commands: Iterable[Command]) -> Callable[..., object] | None:
        """Return the reference store's method for the first of `commands` that it implements."""
        store = self._contract.reference_store
        methods = (getattr(store, command.name, None) for command in commands)
        return next(filter(callable, methods), None)

    def _define(self, name: str, statement: str, **fields: Any) -> Clause:
        return Clause(self._contract.get_clause_id(name), "derived", statement, **fields)

    def _build_call_clauses(self) -> Iterator[Clause]:
        yield self._define(
            RESULT_TYPE,
            "Each method returns plain JSON of its declared type.",
            rationale="Results go into prompts, other stores and other languages, where a "
            "driver's row object or a 1 for True is misread.",
            implemented_by=self._read_method,
            example=self._contract.tour,
        )
        yield self._define(
            NO_UNNAMED_ERROR,
            "On a healthy backend, a method raises only the errors that the contract names.",
            rationale="The runtime treats any other error as an outage, and retries or fails "
            "valid work.",
            implemented_by=self._write_method,
            example=self._contract.tour,
        )
        yield self._define(
            RETURNS,
            "Every call returns within the timeout.",
            rationale="One call that hangs, for example on a lock that an error left held, blocks "
            "every run that waits for it.",
            implemented_by=Database.execute,
            example=self._contract.tour,
        )
        yield self._define(
            IDS_ACCEPTED,
            "Any id of up to 64 letters, digits, _ and -, and any printable scope of up to 64 "
            "bytes, is accepted.",
            rationale="Callers choose their own ids and tenant names, so a store that accepts "
            "only UUIDs fails in production.",
            implemented_by=self._write_method,
            example=self._examples.build_ordinary_names,
        )
        yield self._define(
            IDS_DISTINCT,
            "No id or scope is altered, or confused with another, however alike they look.",
            rationale="If a collation or a file system treats two names as equal, one tenant can "
            "read and overwrite another's data.",
            implemented_by=self._read_method,
            example=self._examples.build_similar_names,
        )

    def _build_payload_clauses(self) -> Iterator[Clause]:
        roles = self._examples.collect_roles()
        if roles.intersection(CONTENT_ROLES):
            yield self._define(
                ROUND_TRIP,
                "Any JSON value comes back as it was written.",
                rationale="A stored value replaces the work that produced it, so a rounded number "
                "or an altered string changes later behaviour.",
                implemented_by=compact_json,
                example=self._examples.build_edge_payloads,
            )
            texts = NUL_AND_SURROGATE_TEXT
            values = [*texts, *({text: [text]} for text in texts)]
            yield self._define(
                NUL_AND_SURROGATES,
                "Text that holds NUL or a lone surrogate comes back as it was written.",
                rationale="Tool output contains NUL and model output can end in half a surrogate "
                "pair, and neither may cause the record to be lost.",
                implemented_by=compact_json,
                example=lambda limits: self._examples.build_payloads(values, texts),
            )
            yield self._define(
                LARGE_VALUES,
                "A value of up to 256 KiB comes back whole, however many there are.",
                rationale="A column that truncates text does so silently, and only for the long "
                "outputs that cost the most to produce.",
                implemented_by=self._write_method,
                example=self._examples.build_large_values,
                marker="sema_volume",
            )
        if Role.UNKNOWN in roles:
            yield self._define(
                UNKNOWN_FIELDS,
                "Fields that nothing declares are kept.",
                rationale="A newer runtime writes fields that the store does not know, and reads "
                "them back.",
                implemented_by=self._write_method,
                example=self._examples.build_unknown_fields,
            )
        if self._nones:
            yield self._define(
                OPTIONAL_NONE,
                "An optional field may be None as well as absent.",
                rationale="Python callers write None where TypeScript callers omit a field, and "
                "both use the same store.",
                implemented_by=self._write_method,
                example=self._nones,
            )
        arguments = (*step.args.values() for step in self._contract.showcase)
        if any(isinstance(argument, dict) for argument in arguments):
            yield self._define(
                ARGUMENTS_UNCHANGED,
                "A method does not change its arguments.",
                rationale="The runtime sends the same record again on a retry, and keeps it as its "
                "own state.",
                implemented_by=self._write_method,
                example=lambda limits: self._examples.build_argument_programs(self._nones),
                needs=(Need.VISIBLE_ARGUMENTS,),
            )
            yield self._define(
                ALIAS_ARGUMENTS,
                "Changing an argument after the call does not change what is stored.",
                rationale="The runtime keeps mutating the record that it wrote, which must not "
                "bypass the store's checks.",
                implemented_by=self._write_method,
                example=self._examples.build_aliasing(scramble_arguments=True),
                needs=(Need.ALIASING,),
            )
            yield self._define(
                ALIAS_RESULTS,
                "Changing a result does not change what is stored.",
                rationale="The runtime mutates a result to prepare an update, and that must have "
                "no effect if the update fails.",
                implemented_by=self._read_method,
                example=self._examples.build_aliasing(scramble_result=True),
                needs=(Need.ALIASING,),
            )
        if self._contract.bulk:
            yield self._define(
                MANY_ROWS,
                "There is no limit on the number of rows.",
                rationale="A backend's default page size omits rows only at production volumes.",
                implemented_by=self._read_method,
                example=self._examples.build_many_rows,
                marker="sema_volume",
            )

    def _build_resource_clause(self) -> Clause:
        return self._define(
            RESOURCES_BOUNDED,
            "Descriptors, connections and threads do not grow with the number of calls, or of "
            "threads that called.",
            rationale="A server keeps one handle for days and calls it from short-lived threads, "
            "so any leak ends at a limit of the process or the database.",
            implemented_by=Database.execute,
            example=self._contract.tour,
            marker="sema_volume",
            needs=(Need.RESOURCE_COUNTS,),
        )

    def _build_sharing_clauses(self) -> Iterator[Clause]:
        yield self._define(
            VISIBLE,
            "Two handles on the same data act as one store.",
            rationale="Replicas coordinate only through the store, so a handle that answers from "
            "its own cache acts on stale data.",
            implemented_by=Database.execute,
            example=self._examples.build_cross_handle,
            needs=(Need.SHARED,),
        )
        yield self._define(
            REOPEN,
            "Closing a handle loses no data.",
            rationale="Every deployment closes its handles, and work is resumed from the data "
            "that they wrote.",
            implemented_by=SqlStore.close,
            example=self._examples.build_reopen,
            needs=(Need.SHARED,),
        )
        if self._sweeps:
            yield self._define(
                SWEEP_ISOLATED,
                "A sweep, under any policy, deletes or changes no row of another namespace.",
                rationale="Deployments that share a server reuse scope names, so one's retention "
                "policy would delete or fail another's rows.",
                implemented_by=self._find_method(self._sweeps),
                needs=(Need.NAMESPACE_SWEEP,),
            )
        yield self._define(
            DESTROY_ISOLATED,
            "destroy() deletes or changes no row of another namespace.",
            rationale="Removing a test or staging namespace must not remove production's rows "
            "from the same server.",
            implemented_by=PostgresStore.destroy,
            needs=(Need.NAMESPACE_DESTROY,),
        )

    def _build_race_clauses(self) -> Iterator[Clause]:
        yield self._define(
            INDEPENDENT_KEYS,
            "Overlapping calls on different keys each stand alone.",
            rationale="A store that rewrites one file or one value for many keys loses the writes "
            "of unrelated runs.",
            implemented_by=self._write_method,
            **RACE,
        )
        yield self._define(
            ATOMIC_READS,
            "A read that overlaps a write sees whole rows, old or new.",
            rationale="Readers poll during writes, and would treat a partial record as complete.",
            implemented_by=self._read_method,
            **RACE,
        )
        yield self._define(
            CANCEL,
            "A cancelled call takes effect wholly or not at all, and the handle stays usable.",
            rationale="Timeouts and aborts routinely cancel calls, and the cleanup that follows "
            "uses the same handle.",
            implemented_by=call_store,
            marker="sema_race",
            needs=(Need.ASYNC,),
        )
        yield self._define(
            OPEN_RACE,
            "Two handles can be opened on empty storage at the same moment.",
            rationale="Replicas start concurrently on a first deployment, and each tries to "
            "create the tables.",
            implemented_by=Database.schema_transaction,
            marker="sema_race",
            needs=(Need.SHARED,),
        )

    def _build_process_clauses(self) -> Iterator[Clause]:
        needs = (Need.SHARED, Need.PROCESSES)
        yield self._define(
            PROCESS_VISIBLE,
            "Processes with different time zones and hash seeds see the same data.",
            rationale="A key derived from hash(), or a timestamp in local time, changes after a "
            "restart or on another host.",
            implemented_by=Database.execute,
            example=self._examples.build_cross_handle,
            marker="sema_process",
            needs=needs,
        )
        yield self._define(
            PROCESS_ATOMIC,
            "Calls from different processes are atomic too.",
            rationale="An in-memory lock excludes other threads but not other replicas, which are "
            "the usual contenders.",
            implemented_by=Database.transaction,
            marker="sema_process",
            needs=needs,
        )
        yield self._define(
            CRASH_ATOMIC_ROWS,
            "If a process dies inside a call, acknowledged writes survive and each row is old or "
            "new.",
            rationale="Crash recovery begins by reading the rows that were being written.",
            implemented_by=Database.transaction,
            marker="sema_crash",
            needs=needs,
        )
        yield self._define(
            CRASH_RECOVERS,
            "If a process dies inside a call, later writes work and read back.",
            rationale="A stale lock file or a partially written line must not turn one crash into "
            "a permanent outage.",
            implemented_by=Database.transaction,
            marker="sema_crash",
            needs=needs,
        )
        if claims := self._contract.claims:
            yield self._define(
                CRASH_CLAIM,
                "A claim left behind by a process that died inside a call expires.",
                rationale="A claim that is written in two steps can be left with no deadline, and "
                "would block its source permanently.",
                implemented_by=self._find_method([self._contract.commands[claims.method]]),
                marker="sema_crash",
                needs=(*needs, claims.method, Need.TTL),
            )
