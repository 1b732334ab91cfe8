"""The clauses about a backend that fails, which every store kind shares."""

from collections.abc import Callable, Iterator

from pytest_sema.conformance.contract import Clause, Contract, Need
from pytest_sema.reference.sql.database import Database

MARKER = "sema_fault"
# What the clauses need: I/O that the kit can fail, and a command that restarts the server.
FAULTS_NEED = "faults"
RESTART_NEED = "restart"

# The name of each clause. Its id is `<kind>.<name>`.
SUCCESS = "fault.success"
READ = "fault.read"
ATOMIC = "fault.atomic"
RECOVERY = "fault.recovery"
OPEN = "fault.open"
RESTART = "fault.restart"


def build_fault_clauses(contract: Contract) -> Iterator[Clause]:
    def define_clause(
        name: str, statement: str, rationale: str, implemented_by: Callable[..., object]
    ) -> Clause:
        return Clause(
            contract.get_clause_id(name),
            "derived",
            statement,
            needs=(RESTART_NEED if name == RESTART else FAULTS_NEED, Need.SHARED, Need.PROCESSES),
            marker=MARKER,
            rationale=rationale,
            implemented_by=implemented_by,
        )

    yield define_clause(
        SUCCESS,
        "If an I/O call fails inside a write that still reports success, another handle sees its "
        "effect.",
        "The runtime acts on a grant or an acknowledgement at once, and never repeats the write.",
        Database.transaction,
    )
    yield define_clause(
        READ,
        "If an I/O call fails inside a read, it raises or is right. It never gives an empty or "
        "partial result in place of an error.",
        "The runtime takes a missing row for work that was never done, and repeats its side "
        "effects.",
        Database.execute,
    )
    yield define_clause(
        ATOMIC,
        "A write that fails leaves each row whole, old or new, and acknowledged writes intact.",
        "A full disk or a dropped connection passes, but a row that it damaged stays damaged.",
        Database.transaction,
    )
    yield define_clause(
        RECOVERY,
        "After a failed I/O call, the same handle and any other work again within the timeout.",
        "The runtime retries on the same handle, so a dead connection or an open transaction "
        "turns one error into a permanent outage.",
        Database.execute,
    )
    yield define_clause(
        OPEN,
        "If an I/O call fails while a handle opens, it raises or works, no data is lost, and the "
        "next handle opens.",
        "A store that takes an unreadable file for an empty one overwrites it, and a half-made "
        "schema stops every replica from starting.",
        Database.schema_transaction,
    )
    yield define_clause(
        RESTART,
        "After its server restarts, acknowledged writes are there and the same handle works again.",
        "A restart drops connections, cached scripts and unlogged tables, and every deployment "
        "has one sooner or later.",
        Database.execute,
    )
