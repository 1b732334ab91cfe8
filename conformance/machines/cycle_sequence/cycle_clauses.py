"""The clauses of the part "cycle-sequences"."""

from pytest_sema.conformance.machines.registry.store_model import TERMINAL_STATUSES
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.conformance.program import step
from pytest_sema.reference.registry.core import RegistryCore
from pytest_sema.reference.registry.gateway import StoreGateway
from pytest_sema.reference.registry.lifecycle import Lifecycle
from pytest_sema.reference.registry.output import build_poll_details
from pytest_sema.reference.registry.rows import make_next_cycle_patch
from pytest_sema.reference.registry.spilling import Spilling
from pytest_sema.reference.retain.entry import SubagentRetainEntry
from pytest_sema.reference.retain.resume import resume_retained

MAX_RESUMES = 8
STALE_CALL_NAMES = ("settle", "settle_revived", "attach")
ACTS_AFTER_DEFERRAL = ("nothing", "wake", "evict", "wake and evict")

INITIAL_SEQ = runtime_clause(
    "cycle.seq.fresh-is-one",
    "stated",
    "A fresh spawn is cycle 1, and a revived one takes the `seq` of the row that it claimed.",
    [step("wake_agent"), step("wake_agent", replica=1), step("wake_agent")],
    rationale="A parent uses this number to distinguish a new completion from a repeated one, "
    "whichever replica ran the agent.",
    implemented_by=make_next_cycle_patch,
)

LEDGER_SEQ = runtime_clause(
    "cycle.ledger.counts-launches",
    "stated",
    "Only a resume that launches increments the ledger's cycle, and at most eight do.",
    [
        step("wake_agent", trouble="outage before write"),
        step("wake_repeatedly", times=MAX_RESUMES + 1),
    ],
    rationale="A resume that the registry refuses must not count towards the limit, or put the "
    "ledger's cycle ahead of the row's.",
    implemented_by=resume_retained,
)

FLIP_SEQ = runtime_clause(
    "cycle.seq.flip-adds-one",
    "stated",
    "Park, reservation and rollback do not change `seq`; the flip adds the one that a parked "
    "handle already reports.",
    [
        step("act_on_agent", act="park"),
        step("act_on_agent", act="roll back"),
        step("flip_agent"),
        step("flip_agent", replica=1),
    ],
    rationale="The resumed run labels its output before the flip, and that label must match the "
    "row after it.",
    implemented_by=Lifecycle.cycle_seq,
)

STALE_CALLS = runtime_clause(
    "cycle.stale.does-nothing",
    "stated",
    "A settle or an attach with an earlier cycle's stamp does nothing.",
    [step("call_from_a_stale_cycle", call=call) for call in STALE_CALL_NAMES],
    rationale="A run that was stopped can report late, and must not end or take over the cycle "
    "that followed it.",
    implemented_by=RegistryCore._is_current,
)

FIRST_OUTCOME_WINS = runtime_clause(
    "cycle.terminal.first-wins",
    "stated",
    "A cycle's first outcome is final, in the store too, and is what settle returns.",
    [
        step("end_twice", first="stop", second="completed"),
        step("end_twice", first="completed", second="failed"),
        step("end_twice", first="presume dead", second="completed"),
    ],
    rationale="A stop can race with a completion, and the notification, the poll and the row must "
    "all report the same outcome.",
    implemented_by=Lifecycle.settle,
)

ONE_FRAME = runtime_clause(
    "cycle.frame.at-most-one",
    "stated",
    "A cycle yields at most one completion frame, and a wake cancels one that is deferred.",
    [
        *(step("spawn_agent"), step("finish_before_its_helper", then=then))
        for then in ACTS_AFTER_DEFERRAL
    ],
    rationale="Each frame prompts the parent to act, so a repeated or outdated one makes it act "
    "on the same result twice.",
    implemented_by=SubagentRetainEntry.take_deferred_notify,
)

STALE_WRITES = runtime_clause(
    "cycle.writes.end-with-their-cycle",
    "stated",
    "What a cycle writes once a claim has begun never commits under the new ownership.",
    [
        step("act_on_agent", act="note"),
        step("write_while_waking"),
        step("take_over_from_a_live_owner"),
    ],
    rationale="A queued write from the previous cycle would put its status or result on the "
    "running one.",
    implemented_by=RegistryCore._rebind_handle,
)

SPILL_REF = runtime_clause(
    "cycle.spill.ref-per-cycle",
    "stated",
    "A spill ref is stable within a cycle and holds that cycle's text; a failed spill is not "
    "retried.",
    [
        step("spill_result"),
        step("spill_result", trouble="error before write"),
        step("spill_result"),
        step("wake_agent", replica=1),
        step("spill_result"),
        step("wake_while_spilling"),
    ],
    rationale="Tool results are write-once, so a reused ref would return an earlier cycle's text.",
    implemented_by=Spilling._make_spill_ref,
)

SAME_DETAILS = runtime_clause(
    "cycle.poll.same-details",
    "stated",
    "A live poll and one served from the stored row give the same details.",
    [
        *[
            *(step("finish_agent", status=status), step("poll_agent"))
            for status in TERMINAL_STATUSES
        ],
        step("act_on_agent", act="wake"),
        step("act_on_agent", act="park"),
        step("poll_agent"),
    ],
    rationale="The result of a poll must not depend on which replica serves it.",
    implemented_by=build_poll_details,
)

STORE_CONSISTENCY = runtime_clause(
    "cycle.store.keeps-its-word",
    "derived",
    "Across cycles, a store answers every call as its earlier writes imply.",
    [step("finish_agent", status="failed"), step("wake_agent", replica=1), step("flip_agent")],
    rationale="Each cycle starts from the previous cycle's row, so it inherits any field that was "
    "wrongly lost or kept.",
    implemented_by=StoreGateway.rewrite,
)

CLAUSES = (
    INITIAL_SEQ,
    LEDGER_SEQ,
    FLIP_SEQ,
    STALE_CALLS,
    FIRST_OUTCOME_WINS,
    ONE_FRAME,
    STALE_WRITES,
    SPILL_REF,
    SAME_DETAILS,
    STORE_CONSISTENCY,
)
