"""The clauses of a WorkflowRunStore, and the step builders that their examples use."""

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.contracts.common import RACE
from pytest_sema.conformance.contracts.rows import HUGE_BOUND
from pytest_sema.conformance.program import Step, step
from pytest_sema.conformance.values import Json, Record
from pytest_sema.reference.retention import newest_first, select_expired_rows
from pytest_sema.reference.runs import (
    InMemoryWorkflowRunStore,
    next_workflow_run_on_update,
    query_workflow_runs,
    select_runs_to_reap,
    summarize_workflow_run,
)
from pytest_sema.strategies.dice import YEAR_3000


def _make_run(run_id: str, scope: str, fields: Record) -> Record:
    return {
        "id": run_id,
        "scope": scope,
        "status": "completed",
        "createdAt": 10,
        "startedAt": 10,
        "phases": [],
        "agents": [],
        "stats": {"tokens": 1, "nested": {"tokens": 2}},
    } | fields


def put(run_id: str = "a", scope: str = "s", **fields: Json) -> Step:
    return step("put", run_id=run_id, run=_make_run(run_id, scope, fields))


def get(run_id: str = "a") -> Step:
    return step("get", run_id=run_id)


def update(run_id: str = "a", scope: str = "s", expect: Json = None, **fields: Json) -> Step:
    run = _make_run(run_id, scope, fields)
    return step("update", run_id=run_id, scope=scope, run=run, expect_rev=expect)


def listing(scope: str = "s", **options: Json) -> Step:
    return step("list_by_scope", scope=scope, **options)


def reap(scope: str = "s", now: int = 100, **bounds: Json) -> Step:
    return step("reap", scope=scope, now=now, **bounds)


FULL: Record = {
    "endedAt": 12,
    "name": "name",
    "description": "description",
    "originatingSessionId": "a",
    "agentFailures": 1,
    "phases": [{"title": "plan"}, {"title": "build", "notes": ["more"]}],
    "agents": [{"label": {"list": [1]}}],
    "stats": {"tokens": 1, "turns": 3, "nested": {"tokens": 2}},
    "extra": ["more"],
}
_THREE_RUNS = [put("b", createdAt=20), put("c", createdAt=30, status="failed"), put(createdAt=10)]
_READ_THREE_RUNS = [get(), get("b"), get("c"), listing()]
_PHASES = [{"title": title, "status": "completed"} for title in ("plan", "test", "build") * 4]
_AGENTS = [{"status": status} for status in ("failed", "running", "completed", "completed")]
_NO_TOKENS = {"tokens": 0, "nested": {"tokens": 0}}
_EPOCH_MS = 1_700_000_000_001
_LARGE_STATS = {"tokens": 2**52 + 1, "nested": {"tokens": 2**31}}

STORED = Clause(
    "runs.put.stored",
    "stated",
    "A run is read back as it was put.",
    [put(), get(), put("b", status="running", phases=_PHASES), get("b"),
     put("c", agents=[{}] * 101), get("c")],
    rationale="The record is all that a host can show of a run after its process has exited.",
    implemented_by=InMemoryWorkflowRunStore.put,
)  # fmt: skip
CREATE_ONCE = Clause(
    "runs.put.create-once",
    "stated",
    "Putting a taken id raises an error whose code is workflow_run.already_exists, and changes "
    "nothing.",
    [put(), get(), put(status="running"), put(), get(), listing(), put("b", status="running"),
     put("b"), get("b")],
    rationale="A retried or colliding put would otherwise reset a run that has made progress, and "
    "callers identify this case by its code.",
    implemented_by=InMemoryWorkflowRunStore.put,
)  # fmt: skip
IDS_GLOBAL = Clause(
    "runs.put.ids-global",
    "derived",
    "An id that is taken in one scope is taken in all.",
    [put(), put(scope="t", startedAt=11), get(), listing("t")],
    rationale="A run is read by its id alone, so two runs with one id would make that read "
    "ambiguous.",
    implemented_by=InMemoryWorkflowRunStore.put,
)
PUT_ATOMIC = Clause(
    "runs.put.atomic",
    "stated",
    "Of overlapping puts of one id, exactly one wins.",
    rationale="If two puts both succeed, each caller acts as the owner of a run that holds only "
    "one caller's data.",
    implemented_by=InMemoryWorkflowRunStore.put,
    **RACE,
)
UNKNOWN_NONE = Clause(
    "runs.get.unknown-none",
    "stated",
    "An unknown id reads as None.",
    [get(), put("b"), get()],
    rationale="Reading a run that was never written, or was reaped, is routine and must not look "
    "like an outage.",
    implemented_by=InMemoryWorkflowRunStore.get,
)
UPDATE_STORED = Clause(
    "runs.update.stored",
    "stated",
    "An update with no expected rev wins and is stored, whatever it changes or leaves alone.",
    [put(), update(), get(), update(status="running", createdAt=5), get(), listing()],
    rationale="A database that counts only changed rows reports a repeated write as failed, and "
    "the writer concludes that its run was deleted.",
    implemented_by=next_workflow_run_on_update,
)
REPLACES = Clause(
    "runs.update.replaces",
    "derived",
    "An update replaces the whole record, so a field that it leaves out is gone.",
    [put(**FULL), update(), get(), listing()],
    depends_on_payload=True,
    rationale="The engine clears a field by omitting it, so a merge restores an old end time or "
    "failure count.",
    implemented_by=InMemoryWorkflowRunStore.update,
)
NEVER_INSERTS = Clause(
    "runs.update.never-inserts",
    "stated",
    "An update of a missing run returns False and creates nothing.",
    [update(), update(expect=0), get(), listing(), put(), reap(keep=0), update(), get()],
    rationale="A late write would otherwise recreate a run that retention has deleted.",
    implemented_by=InMemoryWorkflowRunStore.update,
)
WRONG_SCOPE = Clause(
    "runs.update.wrong-scope",
    "stated",
    "An update in the wrong scope returns False and changes nothing.",
    [put(), get(), update(scope="t"), update(scope="t", expect="live"), get(), listing("t")],
    rationale="Knowing a run's id must not be enough to rewrite another tenant's run.",
    implemented_by=next_workflow_run_on_update,
)
STALE_REV = Clause(
    "runs.update.stale-rev",
    "stated",
    "An update that expects any rev but the live one returns False and changes nothing.",
    [put(), update(), get(), update(), get(), update(expect="stale", status="failed"),
     update(expect="ahead", status="failed"), get()],
    rationale="A writer that has not read the latest change must not overwrite it.",
    implemented_by=InMemoryWorkflowRunStore.update,
)  # fmt: skip
LIVE_REV = Clause(
    "runs.update.live-rev",
    "stated",
    "An update that expects the live rev wins.",
    [put(), get(), update(expect="live", status="failed"), get(), update(expect="live", rev=0)],
    rationale="An update must be able to succeed right after a read, or the writer's retry loop "
    "never terminates.",
    implemented_by=next_workflow_run_on_update,
)
INCREASES_REV = Clause(
    "runs.update.bumps-rev",
    "stated",
    "A winning update makes the rev greater, whatever rev the new record carries.",
    [put(), get(), *[update(), get()] * 10, update(rev=0), get(), update(rev=1000), get(),
     update(expect="live", rev=1), get()],
    rationale="If the rev is unchanged or is taken from the caller, a stale writer's check passes "
    "and it overwrites newer data.",
    implemented_by=next_workflow_run_on_update,
)  # fmt: skip
UPDATE_ATOMIC = Clause(
    "runs.update.atomic",
    "stated",
    "An update compares and writes in one step: of those that expect one rev, one wins.",
    rationale="If two writers both pass the comparison, one of the updates is lost.",
    implemented_by=InMemoryWorkflowRunStore.update,
    **RACE,
)
COMPLETE = Clause(
    "runs.list.complete",
    "stated",
    "A listing holds each run of the scope once, finished ones too, and no other.",
    [listing(), *_THREE_RUNS, update(status="running", createdAt=40), listing(), reap(keep=1),
     listing()],
    rationale="Users find a run to inspect or resume through the listing, and most such runs have "
    "finished.",
    implemented_by=query_workflow_runs,
)  # fmt: skip
LIST_SCOPE = Clause(
    "runs.list.scope-isolated",
    "stated",
    "A listing holds no run of another scope.",
    [put(originatingSessionId="x"), listing("t"), listing("t", status="completed"),
     listing("t", session="x")],
    rationale="A scope is a tenant, and its listing is shown to that tenant.",
    implemented_by=InMemoryWorkflowRunStore.list_by_scope,
)  # fmt: skip
NEWEST_FIRST = Clause(
    "runs.list.newest-first",
    "stated",
    "A listing is in descending order of createdAt.",
    [put("b", createdAt=999, startedAt=5000), put("c", createdAt=1000), put(createdAt=20),
     listing(), update(createdAt=2000), listing()],
    rationale="Callers display and truncate a listing without sorting it, so the recent runs must "
    "be first.",
    implemented_by=newest_first,
)  # fmt: skip
BY_STATUS = Clause(
    "runs.list.status-filter",
    "stated",
    "A status filter lists exactly the runs that now have that status.",
    [*_THREE_RUNS, listing(status="failed"), update("c", status="running"),
     listing(status="failed"), listing(status="running"), listing(status="completed")],
    rationale="An index that keeps a run's old status shows a finished run as running "
    "indefinitely.",
    implemented_by=query_workflow_runs,
)  # fmt: skip
BY_SESSION = Clause(
    "runs.list.session-filter",
    "stated",
    "A session filter lists exactly that session's runs, and none that has no session.",
    [put(originatingSessionId="x"), put("b"), put("c", originatingSessionId="y"),
     listing(session="x"), update(originatingSessionId="y"), listing(session="x"),
     listing(session="y"), update("c"), listing(session="y", status="completed"),
     listing(session="y", status="failed"), listing(session="")],
    rationale="A session that lists its own workflows must not receive those of other sessions.",
    implemented_by=query_workflow_runs,
)  # fmt: skip
LIMIT = Clause(
    "runs.list.limit",
    "stated",
    "A limit keeps that many of the newest runs.",
    [*_THREE_RUNS, listing(limit=1), listing(limit=2), listing(limit=4), listing(limit=HUGE_BOUND)],
    rationale="A limit that is applied before sorting returns arbitrary runs instead of the "
    "latest.",
    implemented_by=query_workflow_runs,
)
FILTER_FIRST = Clause(
    "runs.list.filter-before-limit",
    "stated",
    "Filters apply before the limit.",
    [*_THREE_RUNS, put("d", createdAt=1, originatingSessionId="x"),
     listing(status="completed", limit=1), listing(session="x", limit=1)],
    rationale="Otherwise a few new finished runs hide an older one that is still running.",
    implemented_by=query_workflow_runs,
)  # fmt: skip
SUMMARY = Clause(
    "runs.list.summary",
    "stated",
    "A listed run is the declared summary of the live record, with no other key.",
    [put(**FULL), listing(), update(status="running", agentFailures=0, name=""), listing(),
     update(phases=_PHASES, agents=_AGENTS, stats=_NO_TOKENS, startedAt=0), listing()],
    depends_on_payload=True,
    rationale="Listings are displayed unmodified, so a stale count misleads and an extra key "
    "exposes a run's contents.",
    implemented_by=summarize_workflow_run,
)  # fmt: skip
REAP_NO_POLICY = Clause(
    "runs.reap.no-policy",
    "stated",
    "A sweep with neither bound deletes nothing.",
    [put(), reap(now=_EPOCH_MS), get()],
    rationale="A host that has configured no retention expects to keep all of its runs.",
    implemented_by=select_expired_rows,
)
REAP_MAX_AGE = Clause(
    "runs.reap.max-age",
    "stated",
    "max_age_ms deletes the finished runs whose endedAt, or else createdAt, is strictly older.",
    [put(createdAt=49), put("b", endedAt=50), put("c", createdAt=60, endedAt=49, status="failed"),
     put("d", createdAt=50, startedAt=1), reap(max_age_ms=50), *_READ_THREE_RUNS,
     update("b", endedAt=900), update("d", createdAt=50, endedAt=5), reap(max_age_ms=900),
     reap(max_age_ms=50), listing()],
    rationale="Measuring age from the start would delete a long run's result as soon as it "
    "finished.",
    implemented_by=select_expired_rows,
)  # fmt: skip
REAP_KEEP = Clause(
    "runs.reap.keep",
    "stated",
    "keep spares exactly that many finished runs, the newest by createdAt.",
    [put(createdAt=10, endedAt=90), put("b", createdAt=20), put("c", createdAt=20),
     put("d", createdAt=30, status="running"), reap(keep=4), reap(keep=1), *_READ_THREE_RUNS,
     put("e", createdAt=5, status="failed"), reap(keep=HUGE_BOUND), reap(keep=1), listing()],
    rationale="Counting running runs towards keep, or deleting the newest first, removes history "
    "that should be retained.",
    implemented_by=select_expired_rows,
)  # fmt: skip
REAP_BOTH_BOUNDS = Clause(
    "runs.reap.both-bounds",
    "stated",
    "With both bounds, a run that fails either is deleted, as the runs stood before the sweep.",
    [put(createdAt=10, endedAt=90), put("b", createdAt=20, endedAt=90), put("c", createdAt=30),
     reap(max_age_ms=50, keep=2), *_READ_THREE_RUNS],
    rationale="An operator sets the age and the count as independent limits, and each must hold.",
    implemented_by=select_expired_rows,
)  # fmt: skip
REAP_KEEPS_RUNNING = Clause(
    "runs.reap.spares-running",
    "stated",
    "A sweep never deletes a running run.",
    [put(status="running"), put("b"), update("b", status="running", endedAt=11), reap(max_age_ms=1),
     reap(keep=1), reap(keep=0), get(), get("b")],
    rationale="An update never inserts, so a run that is deleted while running can never record "
    "its outcome.",
    implemented_by=select_runs_to_reap,
)  # fmt: skip
REAP_SCOPE = Clause(
    "runs.reap.scope-isolated",
    "stated",
    "A sweep touches no other scope.",
    [put(), reap("t", max_age_ms=1), get(), put("b", "t", createdAt=5), reap("t", keep=1),
     reap("t", keep=0), get()],
    rationale="One tenant's retention policy must not delete another's runs.",
    implemented_by=InMemoryWorkflowRunStore.reap,
)  # fmt: skip
REAP_COUNT = Clause(
    "runs.reap.count",
    "stated",
    "A sweep returns the number of runs that it deleted.",
    [*_THREE_RUNS, reap(max_age_ms=75, keep=1), reap(max_age_ms=75), listing(), put(), get()],
    rationale="The count is an operator's only evidence of what retention has removed.",
    implemented_by=InMemoryWorkflowRunStore.reap,
)
REAP_ATOMIC = Clause(
    "runs.reap.atomic",
    "derived",
    "Under overlapping calls no run is deleted while running, and none is counted twice.",
    rationale="A run can return to running between selection and deletion, and its owner's later "
    "updates would then fail.",
    implemented_by=InMemoryWorkflowRunStore.reap,
    **RACE,
)
ZERO = Clause(
    "runs.numbers.zero-is-a-value",
    "derived",
    "0 is a value, not absence: as a limit, a bound, an expected rev or a time.",
    [put(createdAt=90, endedAt=0), get(), listing(), listing(limit=0),
     update(createdAt=90, endedAt=0), get(), update(expect=0), reap(max_age_ms=50), get(),
     put("b", createdAt=0), reap(keep=0), get("b"), put("c"), reap(now=0, max_age_ms=1),
     reap(max_age_ms=0), get("c")],
    rationale="A truthiness test treats 0 as missing, which disables the strictest limit, bound or "
    "rev check.",
    implemented_by=InMemoryWorkflowRunStore.put,
)  # fmt: skip
EXACT = Clause(
    "runs.numbers.exact",
    "derived",
    "Times up to the year 3000 and counts up to 2^53 are kept, ordered and compared exactly.",
    [put(createdAt=_EPOCH_MS + 1, stats=_LARGE_STATS), get(),
     put("b", createdAt=_EPOCH_MS, agentFailures=2**53), get("b"),
     put("c", createdAt=YEAR_3000, startedAt=YEAR_3000, endedAt=YEAR_3000), get("c"),
     put("d", createdAt=_EPOCH_MS + 2), listing(),
     reap(now=_EPOCH_MS + 2**32 + 1, max_age_ms=2**32), *_READ_THREE_RUNS],
    rationale="Epoch milliseconds overflow 32 bits and are rounded in single precision, which "
    "corrupts times, ordering and token counts.",
    implemented_by=InMemoryWorkflowRunStore.put,
)  # fmt: skip
