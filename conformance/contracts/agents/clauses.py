"""The clauses of a BackgroundAgentStore."""

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.contracts.agents.steps import (
    FULL,
    REGISTRY_FIELDS,
    delete,
    get,
    listing,
    put,
    reap,
    update,
)
from pytest_sema.conformance.contracts.common import RACE
from pytest_sema.conformance.contracts.rows import HUGE_BOUND
from pytest_sema.conformance.values import Record
from pytest_sema.reference.agents import (
    InMemoryBackgroundAgentStore,
    select_agents_to_reap,
    settle_stale_agents,
)
from pytest_sema.reference.retention import newest_first, select_expired_rows
from pytest_sema.strategies.dice import YEAR_3000

_EVERY_FIELD = FULL | REGISTRY_FIELDS
_STATUSES = ("running", "parked", "completed", "failed", "killed")
_PUT_EVERY_STATUS = [
    put(handle, status=status) for handle, status in zip("abcde", _STATUSES, strict=True)
]
_READ_ALL = [*map(get, "abcde"), listing()]
_THREE_ROWS = [
    put("b", createdAt=20, status="killed"),
    put("c", createdAt=30, status="failed"),
    put(),
]
_PARKED: Record = {"sessionId": "x", "checkpointToken": "y", "parkClaimId": "z"}
_EPOCH_MS = 1_700_000_000_001


STORED = Clause(
    "agents.put.stored",
    "derived",
    "A record of any status is read back as it was put, with nothing stamped on it.",
    [*_PUT_EVERY_STATUS, *_READ_ALL],
    rationale="Another replica answers polls from this row, and uses its timestamps to decide "
    "whether the agent is alive.",
    implemented_by=InMemoryBackgroundAgentStore.put,
)
CREATE_ONCE = Clause(
    "agents.put.create-once",
    "derived",
    "Putting a handle that is taken in its scope raises an error whose code is "
    "background_agent.already_exists, and changes nothing.",
    [put(), put(status="running"), put(), get(), update(status="running"), put(), get(), listing()],
    rationale="A writer that retries a put learns from this code that the row exists, and must not "
    "reset later updates.",
    implemented_by=InMemoryBackgroundAgentStore.put,
)
PUT_ATOMIC = Clause(
    "agents.put.atomic",
    "derived",
    "Of overlapping puts of one key, exactly one wins.",
    rationale="If two puts both succeed, two replicas each act as the owner of one agent.",
    implemented_by=InMemoryBackgroundAgentStore.put,
    **RACE,
)
KEYED_BY_SCOPE = Clause(
    "agents.key.scope-and-handle",
    "derived",
    "The same handle in two scopes is two rows, and no call reaches from one to the other.",
    [put(), get(scope="t"), update(scope="t"), delete(scope="t"), put(scope="t", seq=2), get(),
     get(scope="t"), update(seq=3), get(scope="t"), update(scope="t", seq=4), get(), delete(),
     get(scope="t")],
    rationale="Hosts may choose their own handles, so two tenants can use the same one.",
    implemented_by=InMemoryBackgroundAgentStore.get,
)  # fmt: skip
UNKNOWN_NONE = Clause(
    "agents.get.unknown-none",
    "derived",
    "An unknown handle reads as None.",
    [get(), put("b"), get()],
    rationale="Polling a handle that was never registered, or was reaped, is routine and must not "
    "look like an outage.",
    implemented_by=InMemoryBackgroundAgentStore.get,
)
FIRST_REV = Clause(
    "agents.rev.starts-at-zero",
    "derived",
    "A new row's rev is 0 or absent, also where a deleted row had the same key.",
    [put(), get(), put("b", rev=0), get("b"), update(), delete(), put(), get(), update(),
     reap(keep=0), put(), get()],
    rationale="A put returns nothing, so its writer expects rev 0 in its first update without "
    "reading the row.",
    implemented_by=InMemoryBackgroundAgentStore.put,
)  # fmt: skip
NEXT_REV = Clause(
    "agents.rev.adds-one",
    "derived",
    "A winning update adds exactly one to the rev, whatever it changes and whatever rev the new "
    "record carries.",
    [put(), put("b"), update("b"), *[update(), get()] * 11, update(rev=0), get(), update(rev=1000),
     get(), get("b")],
    rationale="An update returns only True, so the writer computes its next expected rev by adding "
    "one.",
    implemented_by=InMemoryBackgroundAgentStore.update,
)  # fmt: skip
UPDATE_STORED = Clause(
    "agents.update.stored",
    "derived",
    "An update that expects the live rev wins and is stored as sent, whatever it changes.",
    [put(), update(), get(), update(status="running", createdAt=5, updatedAt=4), get(),
     update(status="parked", writerId="x", writerEpoch=3, seq=3), get(), update(status="killed"),
     get(), update(status="failed"), update(), get(), listing()],
    rationale="Heartbeats, claims and terminal statuses are all updates, so a field that the store "
    "ignores breaks one of them.",
    implemented_by=InMemoryBackgroundAgentStore.update,
)  # fmt: skip
REPLACES = Clause(
    "agents.update.replaces",
    "derived",
    "An update replaces the whole record, so a field that it leaves out is gone.",
    [put(**_EVERY_FIELD), update(), get(), listing()],
    depends_on_payload=True,
    rationale="The registry clears a field by omitting it, so a merge restores an old error, end "
    "time or claim.",
    implemented_by=InMemoryBackgroundAgentStore.update,
)
NEVER_INSERTS = Clause(
    "agents.update.never-inserts",
    "derived",
    "An update of a missing row returns False and creates nothing.",
    [update(), update(expect=1), get(), put(), delete(), update(), get(), listing()],
    rationale="A late heartbeat would otherwise recreate a row that retention has deleted.",
    implemented_by=InMemoryBackgroundAgentStore.update,
)
UPDATE_STALE = Clause(
    "agents.update.stale-rev",
    "derived",
    "An update that expects any rev but the live one returns False and changes nothing.",
    [put(), update(expect="ahead", seq=2), update(), update(), update(expect="stale"),
     update(expect="stale", seq=2, rev=2), update(expect="ahead", writerEpoch=2), get()],
    rationale="A replica that has lost ownership must not overwrite the new owner's row.",
    implemented_by=InMemoryBackgroundAgentStore.update,
)  # fmt: skip
UPDATE_ATOMIC = Clause(
    "agents.update.atomic",
    "derived",
    "An update compares and writes in one step: of those that expect one rev, one wins.",
    rationale="If two replicas both pass the comparison, both act as the owner and one update is "
    "lost.",
    implemented_by=InMemoryBackgroundAgentStore.update,
    **RACE,
)
DELETES = Clause(
    "agents.delete.live-rev",
    "derived",
    "delete_if at the live rev returns True and deletes that row alone, whatever its status.",
    [*_PUT_EVERY_STATUS, update(status="running"), delete(), *_READ_ALL, *map(delete, "bcde"),
     *_READ_ALL, put(status="parked", **_PARKED), delete(), get()],
    rationale="The registry releases a transcript when delete_if returns True, so the row must be "
    "deleted.",
    implemented_by=InMemoryBackgroundAgentStore.delete_if,
)  # fmt: skip
DELETE_STALE = Clause(
    "agents.delete.stale-rev",
    "derived",
    "delete_if at any rev but the live one returns False and changes nothing.",
    [put(), delete(expect="ahead"), update(), update(), delete(expect="stale"),
     delete(expect="ahead"), get(), listing()],
    rationale="A changed rev may mean that the agent was revived, and its row and transcript are "
    "in use again.",
    implemented_by=InMemoryBackgroundAgentStore.delete_if,
)  # fmt: skip
DELETE_MISSING = Clause(
    "agents.delete.missing",
    "derived",
    "delete_if of a missing row returns False.",
    [delete(), delete(expect=1), put(), delete(), delete(), get()],
    rationale="Of two replicas that reap one row, only the one that deleted it may release its "
    "transcript.",
    implemented_by=InMemoryBackgroundAgentStore.delete_if,
)
DELETE_ATOMIC = Clause(
    "agents.delete.atomic",
    "derived",
    "delete_if compares and deletes in one step, so it never takes a row just updated.",
    rationale="An agent that is revived between the comparison and the delete would lose its row "
    "while it runs.",
    implemented_by=InMemoryBackgroundAgentStore.delete_if,
    **RACE,
)
COMPLETE = Clause(
    "agents.list.complete",
    "derived",
    "A listing holds each row of the scope once, whatever its status, and no other.",
    [listing(), *_PUT_EVERY_STATUS, listing(), update(createdAt=40), listing(), delete("b"),
     listing(), reap(keep=1), listing(), put("b"), listing()],
    rationale="Reaping and reconciliation find rows only by listing, so an omitted row is never "
    "cleaned up.",
    implemented_by=InMemoryBackgroundAgentStore.list_by_scope,
)  # fmt: skip
LIST_SCOPE = Clause(
    "agents.list.scope-isolated",
    "derived",
    "A listing holds no row of another scope.",
    [put(), listing("t"), put(scope="t", seq=2), listing("t"), listing()],
    rationale="The registry reaps and reconciles every listed row on behalf of the scope's tenant.",
    implemented_by=InMemoryBackgroundAgentStore.list_by_scope,
)
NEWEST_FIRST = Clause(
    "agents.list.newest-first",
    "derived",
    "A listing is in descending order of createdAt.",
    [put("b", createdAt=999, updatedAt=5000), put("c", createdAt=1000), put(createdAt=20),
     listing(), update(createdAt=2000), listing()],
    rationale="Callers display and truncate a listing without sorting it, so the recent agents "
    "must be first.",
    implemented_by=newest_first,
)  # fmt: skip
WHOLE_RECORDS = Clause(
    "agents.list.whole-records",
    "derived",
    "A listed row is the whole live record, with its rev.",
    [put(**_EVERY_FIELD), listing(), update(status="running"), listing(), reap(stale=1), listing()],
    depends_on_payload=True,
    rationale="The registry deletes and settles rows directly from the listing, using the listed "
    "rev.",
    implemented_by=InMemoryBackgroundAgentStore.list_by_scope,
)
REAP_NO_POLICY = Clause(
    "agents.reap.no-policy",
    "derived",
    "A sweep with neither retention bound deletes nothing.",
    [put(), reap(now=_EPOCH_MS), get(), reap(now=_EPOCH_MS, stale=1), get()],
    rationale="A host that only settles stale agents expects to keep all of its finished rows.",
    implemented_by=select_expired_rows,
)
REAP_MAX_AGE = Clause(
    "agents.reap.max-age",
    "derived",
    "max_age_ms deletes the finished rows whose endedAt, or else createdAt, is strictly older.",
    [put(createdAt=49, updatedAt=90), put("b", endedAt=50),
     put("c", createdAt=60, endedAt=49, status="failed"), put("d", createdAt=50, updatedAt=1),
     put("e", status="killed"), reap(max_age_ms=50), *_READ_ALL],
    rationale="Measuring age from creation would delete a long-running agent's result before it is "
    "polled.",
    implemented_by=select_expired_rows,
)  # fmt: skip
REAP_KEEP = Clause(
    "agents.reap.keep",
    "derived",
    "keep spares exactly that many finished rows, the newest by createdAt.",
    [put(endedAt=90, updatedAt=90, status="killed"), put("b", createdAt=20, status="failed"),
     put("c", createdAt=20), put("d", createdAt=30, status="running"),
     put("e", createdAt=40, status="parked"), reap(keep=HUGE_BOUND), reap(keep=4), reap(keep=1),
     *_READ_ALL],
    rationale="Counting running or parked rows towards keep, or deleting the newest first, removes "
    "results that should be retained.",
    implemented_by=select_expired_rows,
)  # fmt: skip
REAP_BOTH_BOUNDS = Clause(
    "agents.reap.both-bounds",
    "derived",
    "With both bounds, a row that fails either is deleted, as the rows stood before the sweep.",
    [put(endedAt=90), put("b", createdAt=20, endedAt=90), put("c", createdAt=30),
     reap(max_age_ms=50, keep=2), get(), get("b"), get("c")],
    rationale="max_age_ms and keep are independent limits, so deleting by one must not relax the "
    "other.",
    implemented_by=select_expired_rows,
)  # fmt: skip
REAP_KEEPS_RUNNING = Clause(
    "agents.reap.spares-running",
    "stated",
    "A sweep never deletes a running row.",
    [put(status="running"), put("b"), update("b", status="running", endedAt=11), reap(max_age_ms=1),
     reap(keep=1), reap(keep=0), get(), get("b")],
    rationale="An update never inserts, so an agent that is deleted while running can never record "
    "its result.",
    implemented_by=select_agents_to_reap,
)  # fmt: skip
REAP_KEEPS_PARKED = Clause(
    "agents.reap.spares-parked",
    "derived",
    "A sweep never deletes a parked row.",
    [put(status="parked"), put("b"), update("b", status="parked", endedAt=11), reap(max_age_ms=1),
     reap(keep=1), reap(keep=0), get(), get("b")],
    rationale="A parked agent may wait days for approval, and only its row links the checkpoint to "
    "it.",
    implemented_by=select_agents_to_reap,
)  # fmt: skip
REAP_SCOPE = Clause(
    "agents.reap.scope-isolated",
    "derived",
    "A sweep deletes and settles nothing in another scope.",
    [put(), put("b", status="running"), reap("t", max_age_ms=1), reap("t", stale=1), get(),
     get("b"), put(scope="t", createdAt=5), put("b", "t", status="running"), reap("t", keep=1),
     reap("t", keep=0, stale=1), get(), get("b")],
    rationale="One tenant's retention policy must not delete or fail another's agents.",
    implemented_by=InMemoryBackgroundAgentStore.reap,
)  # fmt: skip
REAP_COUNT = Clause(
    "agents.reap.count",
    "derived",
    "A sweep returns the number of rows that it deleted, and counts none that it settled.",
    [*_THREE_ROWS, put("d", status="running"), reap(max_age_ms=75, keep=1), reap(stale=1),
     reap(max_age_ms=75), listing()],
    rationale="A settled row still exists, so counting it overstates what retention has removed.",
    implemented_by=InMemoryBackgroundAgentStore.reap,
)  # fmt: skip
REAP_ATOMIC = Clause(
    "agents.reap.atomic",
    "derived",
    "Under overlapping calls no row is deleted while running or parked, none is counted twice, and "
    "a row is settled only as it then stands.",
    rationale="An agent can be revived between selection and deletion, and its owner's later "
    "updates would then fail.",
    implemented_by=InMemoryBackgroundAgentStore.reap,
    **RACE,
)
SETTLES = Clause(
    "agents.settle.stale-running",
    "derived",
    "stale_running_max_age_ms settles each running row whose updatedAt is strictly older, even "
    "with neither retention bound.",
    [put(status="running", createdAt=90, updatedAt=49), put("b", status="running", endedAt=90),
     put("c"), update("c", status="running"), reap(stale=50), get(), get("b"), get("c")],
    rationale="An agent whose process crashed would otherwise be reported as running indefinitely.",
    implemented_by=settle_stale_agents,
)  # fmt: skip
SETTLED_FIELDS = Clause(
    "agents.settle.stamps",
    "derived",
    "A settled row is failed, stopped by the system, ended and updated at now, has a non-empty "
    "error, and has its rev raised by one.",
    [put(status="running"), put("b"),
     update("b", status="running", endedAt=11, stoppedBy="user", error=""), reap(stale=50), get(),
     get("b"), listing(), update("b", expect="stale"), update("b"), get("b")],
    depends_on_payload=True,
    rationale="A poll must report that the system ended the agent, and a writer must detect the "
    "change by the rev.",
    implemented_by=settle_stale_agents,
)  # fmt: skip
KEEPS_FIELDS = Clause(
    "agents.settle.keeps-fields",
    "derived",
    "Settling a row keeps its other fields.",
    [put(status="running", seq=3, writerEpoch=4, **_EVERY_FIELD), reap(stale=50), get()],
    depends_on_payload=True,
    rationale="The settled row still references the agent's transcript, and determines who may "
    "read and revive it.",
    implemented_by=settle_stale_agents,
)
FRESH_NOT_SETTLED = Clause(
    "agents.settle.spares-fresh",
    "derived",
    "A running row is left as it is unless stale_running_max_age_ms is given and has passed since "
    "its updatedAt.",
    [put(status="running", updatedAt=50), put("b", status="running"),
     update("b", status="running", updatedAt=200), reap(now=_EPOCH_MS), reap(max_age_ms=1, keep=0),
     reap(stale=50), get(), get("b"), reap(stale=50, max_age_ms=1), reap(stale=101), get()],
    rationale="An agent that is still sending heartbeats must not be marked as failed, however "
    "long ago it started.",
    implemented_by=settle_stale_agents,
)  # fmt: skip
SETTLES_ONLY_RUNNING = Clause(
    "agents.settle.only-running",
    "derived",
    "A parked or finished row is never settled, however old it is.",
    [put(status="parked", **_PARKED), *_PUT_EVERY_STATUS[1:], reap(stale=1), *_READ_ALL],
    rationale="Parked and finished agents send no heartbeats, so an old updatedAt does not "
    "indicate a crash.",
    implemented_by=settle_stale_agents,
)
SETTLES_AFTER_DELETE = Clause(
    "agents.settle.after-deleting",
    "derived",
    "A sweep deletes before it settles, so a row that it settles is neither deleted by it nor "
    "counted towards keep.",
    [put(status="running", createdAt=20), reap(keep=0, stale=1), get(),
     put("b", status="running", createdAt=30), reap(keep=1, stale=1), get(), get("b"),
     put("c", status="running"), reap(max_age_ms=1, keep=1, stale=1), get(), get("c")],
    rationale="The failed row must remain long enough to be polled, and must not displace a real "
    "result from retention.",
    implemented_by=InMemoryBackgroundAgentStore.reap,
)  # fmt: skip
ZERO = Clause(
    "agents.numbers.zero-is-a-value",
    "derived",
    "0 is a value, not absence: as a bound, an expected rev, a count or a time.",
    [put(createdAt=90, endedAt=0, updatedAt=0, seq=0, writerEpoch=0), get(),
     update(createdAt=90, endedAt=0), get(), update(expect=0), delete(expect=0),
     reap(max_age_ms=50), get(), put("b", createdAt=0), get("b"), reap(keep=0), get("b"), put("c"),
     reap(max_age_ms=0), get("c"), put("d", status="running", updatedAt=99), reap(stale=0),
     get("d"), put("e", status="running", createdAt=90, updatedAt=0),
     reap(now=0, max_age_ms=0, stale=0), get("d"), get("e"), reap(stale=50), get("e")],
    rationale="A truthiness test treats 0 as missing, which skips the rev check on every new row "
    "and disables the strictest bound.",
    implemented_by=InMemoryBackgroundAgentStore.put,
)  # fmt: skip
EXACT = Clause(
    "agents.numbers.exact",
    "derived",
    "Times up to the year 3000 and counts up to 2^53 are kept, ordered and compared exactly.",
    [put(createdAt=_EPOCH_MS + 1, seq=2**53, writerEpoch=2**52 + 1), get(),
     put("b", createdAt=_EPOCH_MS),
     put("c", createdAt=YEAR_3000, updatedAt=YEAR_3000, endedAt=YEAR_3000), get("c"),
     put("d", status="running", createdAt=_EPOCH_MS + 2, updatedAt=_EPOCH_MS),
     put("e", status="running", updatedAt=_EPOCH_MS + 1), listing(),
     reap(now=_EPOCH_MS + 2**32 + 1, max_age_ms=2**32, stale=2**32), *_READ_ALL],
    rationale="Epoch milliseconds overflow 32 bits and are rounded in single precision, which "
    "makes live agents appear stale.",
    implemented_by=InMemoryBackgroundAgentStore.put,
)  # fmt: skip
