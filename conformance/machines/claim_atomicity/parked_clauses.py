"""The clauses of the part "parked-claims"."""

from pytest_sema.conformance.machines.registry.operations import (
    CHECKPOINTS,
    POLICIES,
    UNAUTHORIZED_CALLERS,
)
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.conformance.program import step
from pytest_sema.reference.registry.durability import Durability
from pytest_sema.reference.registry.gateway import StoreGateway
from pytest_sema.reference.registry.lane import WriteLane
from pytest_sema.reference.registry.parking import Parking
from pytest_sema.reference.registry.reaping import Reaping
from pytest_sema.reference.registry.reconciliation import Reconciliation
from pytest_sema.reference.registry.revival import Revival
from pytest_sema.reference.registry.stopping import Stopping

WINDOW_HOLDERS = ("begin_claim", "wake", "reap")

ONE_RESERVATION = runtime_clause(
    "parked.claim.one-winner",
    "stated",
    "Of the reservations of a parked agent one wins, and the row stays parked and keeps it.",
    [
        step("overlap_acts", acts=["reserve", "reserve"]),
        step("act_on_agent", act="reserve"),
        step("act_on_agent", act="note"),
    ],
    rationale="Two resumers would each execute the approved action, and a reservation that leaves "
    "the row parked can still be undone.",
    implemented_by=Parking._reserve,
)

BINDING = runtime_clause(
    "parked.claim.needs-binding",
    "stated",
    "A reservation needs access, and the row's own checkpoint, pending and of its session.",
    [
        *(step("reserve_agent", caller=caller) for caller in UNAUTHORIZED_CALLERS),
        step("reserve_agent", decision="resolve"),
        *(step("park_and_reserve", checkpoint=checkpoint) for checkpoint in CHECKPOINTS[::-1]),
    ],
    rationale="Otherwise an approval for one agent could resume another.",
    implemented_by=Parking._check_binding,
)

ONE_DECISION = runtime_clause(
    "parked.checkpoint.one-decision",
    "stated",
    "Of a stop and an approval exactly one wins the checkpoint, and the agent follows it.",
    [
        step("overlap_acts", acts=["stop", "approve"]),
        step("overlap_acts", acts=["stop", "approve"], agent="b", paused="after write"),
        step("reserve_agent"),
        step("act_on_agent", act="stop"),
    ],
    rationale="An agent that was reported as stopped must not execute the approved action.",
    implemented_by=Stopping._arbitrate_stop,
)

ROLLBACK = runtime_clause(
    "parked.rollback.follows-checkpoint",
    "stated",
    "A rollback parks again only on a pending checkpoint, and `retry` writes nothing.",
    [
        step("roll_back_agent", trouble="error before read"),
        step("roll_back_agent", trouble="outage before read"),
        step("roll_back_agent", trouble="outage before write"),
        step("use_spent_ticket", move="roll_back"),
        step("roll_back_agent"),
        step("roll_back_agent", decision="resolve"),
        step("roll_back_agent", decision="expire", replica=1),
    ],
    rationale="An agent that is parked again on a decided checkpoint waits forever.",
    implemented_by=Reconciliation._choose_rollback_action,
)

FLIP = runtime_clause(
    "parked.flip.needs-ticket",
    "stated",
    "The consume flip needs the row's status, token and claim, and keeps the claim id until "
    "finalize.",
    [
        step("flip_agent", replica=1),
        step("act_on_agent", act="note", replica=1),
        step("finalize_agent"),
        step("use_spent_ticket", move="flip"),
        step("overlap_acts", acts=["flip", "roll back"], agent="b"),
    ],
    rationale="A slow resumer whose reservation was cleared must not start a second run beside "
    "its successor's.",
    implemented_by=Parking._flip,
)

ONE_REVIVAL = runtime_clause(
    "parked.revive.one-winner",
    "stated",
    "Of the revivals of a finished agent one wins, in the store before its handle runs.",
    [
        step("wake_agent"),
        step("overlap_acts", acts=["wake", "wake"]),
        step("wake_agent", trouble="outage before write"),
        step("wake_as", caller="stranger"),
        step("reserve_agent"),
        step("act_on_agent", act="wake"),
    ],
    rationale="A loser that had already started would run a whole cycle whose every write is "
    "refused.",
    implemented_by=Revival._claim_row,
)

OWNER_WRITES = runtime_clause(
    "parked.lane.never-overwrites",
    "stated",
    "A replica's writes never commit to a row that another has claimed since.",
    [
        step("take_over_from_a_live_owner"),
        step("flip_agent", agent="b", replica=1),
        step("act_on_agent", act="note", agent="b"),
    ],
    rationale="A late write from the previous owner would mark an agent as finished while its new "
    "owner runs it.",
    implemented_by=WriteLane.owns,
)

CLAIM_WINDOW = runtime_clause(
    "parked.window.shuts-out",
    "stated",
    "The claim window excludes other claims, the reap and the collection of handles.",
    [step("contend_for_claim_window", holder=holder) for holder in WINDOW_HOLDERS],
    rationale="An agent appears finished until its claim commits, and could be deleted in that "
    "interval.",
    implemented_by=Revival.begin_claim,
)

DELETE_BEFORE_RELEASE = runtime_clause(
    "parked.reap.delete-before-release",
    "stated",
    "A transcript and a mailbox are released with their row, and only after its delete has won.",
    [
        step("overlap_acts", acts=["reap", "wake"]),
        step("reap_agents", policy="keep none", trouble="error before write"),
        step("reap_agents", policy="keep none"),
    ],
    rationale="The other order destroys the transcript of an agent that another replica has just "
    "revived.",
    implemented_by=Reaping._delete_then_release,
)

REAP_ONLY_FINISHED = runtime_clause(
    "parked.reap.only-finished",
    "stated",
    "The joint reap deletes only finished rows that a policy selects, and none without one.",
    [
        step("spawn_agent", agent="b"),
        step("reserve_agent", agent="c"),
        *(step("reap_agents", policy=policy, replica=1) for policy in POLICIES),
    ],
    rationale="The reap destroys transcripts as well as rows, and that cannot be undone.",
    implemented_by=Reaping._sweep,
)

PROBE = runtime_clause(
    "parked.probe.sees-the-row",
    "stated",
    "A row probe says whether the row exists, also after a revival.",
    [
        step("probe_row", after="a wake"),
        step("probe_row", after="a spawn", trouble="outage before write"),
    ],
    rationale="A host uses the probe to decide whether a row references a transcript, or the "
    "transcript must be released now.",
    implemented_by=Durability._row_exists,
)

RECONCILE_FREES = runtime_clause(
    "parked.reconcile.frees-decided",
    "stated",
    "Reconciliation leaves no row parked on a checkpoint that is gone or decided elsewhere.",
    [
        *(
            step("reconcile_agents", decision=decision, replica=replica)
            for decision in ("resolve", "expire")
            for replica in (0, 1)
        ),
        step("reconcile_agents", state="reserved", wait=True, replica=1),
        step("reconcile_agents", state="approved", wait=True),
    ],
    rationale="No reap deletes a parked row, so one that lost its checkpoint or its resumer would "
    "stay forever.",
    implemented_by=Reconciliation._choose_reconcile_action,
)

RECONCILE_KEEPS_LIVE = runtime_clause(
    "parked.reconcile.spares-live",
    "stated",
    "Reconciliation does not change a row with a pending checkpoint, or a resume with a fresh "
    "claim.",
    [
        step(
            "overlap_acts",
            acts=["reconcile", "approve"],
            paused="after read",
            first_on=1,
            second_on=0,
        ),
        step("overlap_acts", acts=["reconcile", "approve"], paused="after read"),
        *(step("reconcile_agents", state=state) for state in ("parked", "reserved", "approved")),
        step("reconcile_agents", state="approved", wait=True, claims_go_stale=False),
    ],
    rationale="A healthy resume passes through states that look stuck, and failing it would waste "
    "a person's approval.",
    implemented_by=Reconciliation._choose_reconcile_action,
)

STORE_CONSISTENCY = runtime_clause(
    "parked.store.keeps-its-word",
    "derived",
    "Under a registry, a store answers every call as its earlier writes imply.",
    [step("flip_agent"), step("finalize_agent"), step("reap_agents", policy="keep none")],
    rationale="Every claim is a read followed by a conditional write, so one wrong result gives "
    "an agent two owners or none.",
    implemented_by=StoreGateway.rewrite,
)

CLAUSES = (
    ONE_RESERVATION,
    BINDING,
    ONE_DECISION,
    ROLLBACK,
    FLIP,
    ONE_REVIVAL,
    OWNER_WRITES,
    CLAIM_WINDOW,
    DELETE_BEFORE_RELEASE,
    REAP_ONLY_FINISHED,
    PROBE,
    RECONCILE_FREES,
    RECONCILE_KEEPS_LIVE,
    STORE_CONSISTENCY,
)
