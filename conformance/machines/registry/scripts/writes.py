"""Scenarios for a row's writes: their content, their retries, heartbeats, and when they stop."""

from copy import deepcopy
from typing import Any

from pytest_sema.conformance.machines.registry.cluster import CONFIG, HEARTBEAT_MS, MAX_AGE_MS
from pytest_sema.conformance.machines.registry.scripts.context import (
    AGENT_ID,
    SCOPE,
    TICK_MS,
    ScriptContext,
    get_session_id,
    get_status,
    make_access,
    make_outcome,
)
from pytest_sema.conformance.machines.registry.scripts.scenario import (
    ScenarioExamples,
    pairwise_scenario,
    scenario,
)
from pytest_sema.conformance.machines.registry.store_model import TERMINAL_STATUSES
from pytest_sema.conformance.machines.support.combinations import MULTI_BYTE, PAST_32_BITS
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.conformance.values import is_json_equal, scramble
from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.registry import AgentSpec
from pytest_sema.reference.registry.core import RegistryCore
from pytest_sema.reference.registry.durability import Durability
from pytest_sema.reference.registry.lane import WriteLane

MAX_REDRIVES = 4
_ADMISSION_VERDICT = {"admitted": ["org"]}


async def _expect_lane_state(
    context: ScriptContext, registry: Any, is_active: bool, condition: str
) -> None:
    actual = await registry.row_probe(AGENT_ID)(), registry.is_armed(AGENT_ID)
    context.expect_one_of(f"the probe and is_armed {condition}", actual, (is_active, is_active))


def expect_recent_heartbeat(context: ScriptContext) -> None:
    age = context.clock.now() - context.get_row().get("updatedAt", 0)
    context.expect(0 <= age <= HEARTBEAT_MS, "a running row to be one heartbeat old at most", age)


@scenario()
async def record_facts(context: ScriptContext) -> None:
    registry, start_time = context.create_registry(), context.clock.now()
    spec = AgentSpec(
        scope=SCOPE,
        owner="task",
        parent_session_id="chat",
        root_session_id="root",
        session_scoped=True,
        name="Ann",
        description="a job",
    )
    agent, second_agent = registry.register(spec), registry.register(spec)
    context.expect(agent != second_agent, "a distinct id for each agent", agent)
    registry.bind_session(agent, "transcript")
    registry.record_org_admission(agent, _ADMISSION_VERDICT)
    registry.write(agent, patch := {"note": "as given", "turn": 1, "spare": 1})
    patch["note"] = "changed later"
    registry.write(agent, {"turn": 2}, ["spare"])
    context.expect_one_of("flush", await registry.flush(), True)
    context.expect_row("as registered", agent, owner="task", name="Ann", description="a job")
    context.expect_row("as registered", agent, parentSessionId="chat", rootSessionId="root")
    context.expect_row(
        "as registered", agent, sessionScoped=True, createdAt=start_time, status="running"
    )
    context.expect_row(
        "after its writes", agent, sessionId="transcript", orgAdmission=_ADMISSION_VERDICT
    )
    context.expect_row("after its writes", agent, note="as given", turn=2, spare=None)
    registry.release_transcript_anchor(agent)
    await registry.flush()
    context.expect_row("after release_transcript_anchor", agent, sessionId=None, turn=2)
    context.expect_one_of("warnings when no write failed", context.warnings, [])


@scenario(status=[*TERMINAL_STATUSES])
async def record_an_ending(context: ScriptContext, status: str) -> None:
    await context.spawn_agent(registry := context.create_registry())
    await context.advance_clock()
    failure = {"error": "it broke", "error_code": "E1", "retryable": True, "retry_after_ms": 7}
    fields: Any = {"failed": failure, "killed": {"stopped_by": "user"}}.get(status, {})
    registry.settle(AGENT_ID, make_outcome(status, result="short", result_full="in full", **fields))
    now = context.clock.now()
    await registry.flush()
    context.expect_row(
        "once settled",
        status=status,
        endedAt=now,
        result="short",
        resultFull="in full",
        error=fields.get("error"),
        errorCode=fields.get("error_code"),
        errorRetryable=fields.get("retryable"),
        errorRetryAfterMs=fields.get("retry_after_ms"),
    )
    if status == "killed":
        context.expect_row("once settled", stoppedBy="user")


@scenario(sweep=["teardown", "stall"])
async def settle_during_a_sweep(context: ScriptContext, sweep: str) -> None:
    """The first abort settles every run synchronously. `settle` must return the stored status."""
    registry = context.create_registry()
    settled_statuses: dict[str, str] = {}
    aborts = {agent: AbortController() for agent in ("first", "second")}

    def settle_all() -> None:
        for agent in aborts:
            settled_statuses.setdefault(agent, registry.settle(agent, make_outcome("completed")))

    for agent, abort in aborts.items():
        spec = AgentSpec(scope=SCOPE, id=agent, parent_session_id="chat", session_scoped=True)
        registry.register(spec, abort)
        abort.signal.add_listener(settle_all)
    if sweep == "teardown":
        registry.abort_for_owner(make_access())
    else:
        registry.collect_stalled(0, context.clock.now() + 1)
    await registry.flush()
    for agent in aborts:
        context.expect_row(
            "matching the result of settle", agent, status=settled_statuses.get(agent, "aborted")
        )


@scenario()
async def record_nothing(context: ScriptContext) -> None:
    """Without a store, or for an unknown agent, there is no write lane and no error."""
    await context.spawn_agent(storeless := context.create_registry(agents=None))
    for registry in (storeless, context.create_registry()):
        registry.record_org_admission(AGENT_ID, _ADMISSION_VERDICT)
        registry.bind_session(AGENT_ID, "transcript")
        registry.release_transcript_anchor(AGENT_ID)
        registry.finalize_resume(AGENT_ID)
        registry.end_claim(AGENT_ID)
        registry.ensure_heartbeat()
        actual = registry.is_armed(AGENT_ID), registry.row_probe(AGENT_ID)
        context.expect_one_of("is_armed and row_probe with no write lane", actual, (False, None))
    await context.advance_clock(HEARTBEAT_MS + TICK_MS)
    context.expect_one_of(
        "the row and the warnings", (context.get_row(), context.warnings), ({}, [])
    )


@pairwise_scenario(
    method=["write", "record_org_admission"],
    value=[0, False, "", [], {}, PAST_32_BITS, {MULTI_BYTE: [MULTI_BYTE]}],
    lane=["idle", "busy", "behind"],
)
async def overwrite_a_field(context: ScriptContext, method: str, value: Any, lane: str) -> None:
    """The caller mutates its argument at every depth once the call has returned."""
    await context.spawn_agent(registry := context.create_registry())
    field, expected = "note", value

    def write_field(content: Any) -> None:
        argument = deepcopy(content)
        if method == "write":
            registry.write(AGENT_ID, {field: argument})
        else:
            registry.record_org_admission(AGENT_ID, argument)
        scramble(argument)

    if method != "write":
        field, expected = "orgAdmission", value if isinstance(value, dict) else {"admitted": value}
    with context.interceptor.inject_outage(*["agents"] * (lane == "behind")):
        write_field({"admitted": ["org"], "earlier": True})
        if lane != "busy":
            await context.advance_clock()
        write_field(expected)
        await context.advance_clock()
    await context.advance_clock(HEARTBEAT_MS)
    actual = context.get_row().get(field)
    description = f"the {field} of the last {method}, as it was at the call: {expected!a}"
    context.expect(is_json_equal(expected, actual), description, ascii(actual))


@pairwise_scenario(
    text=["x", MULTI_BYTE],
    retryable=[None, False, True],
    retry_after_ms=[None, 0, PAST_32_BITS],
    revived=[False, True],
)
async def record_a_failure(context: ScriptContext, text: str, revived: bool, **facts: Any) -> None:
    registry = context.create_registry()
    await context.spawn_agent(registry, "completed" if revived else "running", description=text)
    outcome = make_outcome("failed", result=text, error=text, error_code=text, **facts)
    if revived:
        registry.settle_revived(AGENT_ID, await context.revive_agent(registry), outcome)
    else:
        registry.settle(AGENT_ID, outcome)
    await registry.flush()
    context.expect_row(
        "once settled",
        **dict.fromkeys(("description", "result", "error", "errorCode"), text),
        errorRetryable=facts["retryable"],
        errorRetryAfterMs=facts["retry_after_ms"],
    )


@scenario(sweep=["abort_for_owner", "reap_session"])
async def tear_down_a_parked_agent(context: ScriptContext, sweep: str) -> None:
    """A teardown may skip a parked agent, but one that it ends can no longer be reserved."""
    await context.spawn_agent(registry := context.create_registry(), "parked", session_scoped=True)
    if sweep == "abort_for_owner":
        registry.abort_for_owner(make_access())
    else:
        registry.reap_session(SCOPE, "chat")
    await context.advance_clock()
    status = get_status(registry)
    context.expect_row("matching its handle after a teardown", status=status)
    if status != "parked":
        claim = await context.create_registry().claim_parked(AGENT_ID, make_access())
        context.expect(not claim.ok, "no reservation of an agent that was torn down", claim)


ROW_RECORDS_FIELDS = runtime_clause(
    "durable.row.records-facts",
    "stated",
    "Registered, written and settled values reach the row in call order, as they were at the time"
    " of the call.",
    ScenarioExamples(
        record_facts,
        record_an_ending,
        settle_during_a_sweep,
        record_nothing,
        overwrite_a_field,
        record_a_failure,
        tear_down_a_parked_agent,
    ),
    rationale="The row is the only record of the agent that another replica, or this one after a "
    "restart, can read.",
    implemented_by=RegistryCore._write,
)


@scenario(
    trouble=[
        "error before write",
        "error after write",
        "outage before write",
        "outage after write",
    ],
    strikes=["spawn", "settle"],
)
async def write_through_trouble(context: ScriptContext, trouble: str, strikes: str) -> None:
    registry = context.create_registry()
    if strikes == "settle":
        await context.spawn_agent(registry)
    with context.interceptor.inject_fault(trouble):
        if strikes == "spawn":
            await context.spawn_agent(registry)
        registry.settle(AGENT_ID, make_outcome("completed", result="done"))
        flushed = await registry.flush()
        if context.get_row().get("status") != "completed":
            context.expect_one_of("flush while a write is pending", flushed, False)
        context.expect_one_of("is_armed while the store fails", registry.is_armed(AGENT_ID), True)
    await context.advance_clock(2 * HEARTBEAT_MS)
    condition = "two heartbeats after the store recovered"
    context.expect_row(
        condition, status="completed", result="done", sessionId=get_session_id(AGENT_ID), seq=1
    )
    context.expect_one_of(f"flush {condition}", await registry.flush(), True)
    await _expect_lane_state(context, registry, True, condition)


@scenario(then=["heartbeat", "settle"])
async def outlive_a_reapers_guess(context: ScriptContext, then: str) -> None:
    await context.spawn_agent(registry := context.create_registry())
    context.fail_row_as_stale()
    if then == "settle":
        registry.settle(AGENT_ID, make_outcome("completed"))
    await context.advance_clock(HEARTBEAT_MS + TICK_MS)
    status = "completed" if then == "settle" else "running"
    context.expect_row(f"after its owner's {then}", status=status, stoppedBy=None, error=None)


@scenario()
async def probe_a_queued_write(context: ScriptContext) -> None:
    registry = context.create_registry()
    registry.register(AgentSpec(scope=SCOPE, id=AGENT_ID, owner="task"))
    await _expect_lane_state(context, registry, True, "while the first put is queued")


@scenario()
async def write_through_two_outages(context: ScriptContext) -> None:
    """Retries are bounded, and only consecutive failed heartbeats count towards `max_redrives`."""
    registry = context.create_registry({"max_redrives": MAX_REDRIVES})
    await context.spawn_agent(registry, "completed")
    for note in ("first", "second", "third"):
        with context.interceptor.inject_outage("agents.update"):
            context.interceptor.calls.clear()
            registry.write(AGENT_ID, {"note": note})
            await context.advance_clock()
            if note == "first":  # no heartbeat is due yet
                attempt_count = context.interceptor.calls.count("agents.update")
                expected = f"at most store_attempts ({CONFIG.store_attempts}) attempts"
                context.expect(attempt_count <= CONFIG.store_attempts, expected, attempt_count)
            await context.advance_clock((MAX_REDRIVES - 2) * HEARTBEAT_MS)
        await context.advance_clock(2 * HEARTBEAT_MS - TICK_MS)
        context.expect_row("after an outage shorter than max_redrives", note=note)


WRITE_SURVIVES_FAULTS = runtime_clause(
    "durable.write.lands-after-trouble",
    "stated",
    "A write that meets a store error is retried a bounded number of times, and a heartbeat "
    "commits it after the store recovers.",
    ScenarioExamples(
        write_through_trouble,
        outlive_a_reapers_guess,
        probe_a_queued_write,
        write_through_two_outages,
    ),
    rationale="The terminal status is often a row's last write, so dropping it leaves the row "
    "running indefinitely.",
    implemented_by=WriteLane._flush,
)


@scenario(row=["taken first", "another writer's", "at a later epoch", "deleted"])
async def lose_the_row(context: ScriptContext, row: str) -> None:
    registry = context.create_registry()
    await context.spawn_agent(
        context.create_registry() if row == "taken first" else registry, "parked"
    )
    if row == "deleted":
        context.delete_row()
    elif row == "another writer's":
        context.update_row(writerId="rival")
    elif row == "at a later epoch":
        context.update_row(writerEpoch=context.get_row()["writerEpoch"] + 1)
    previous_row = context.get_row()
    if row == "taken first":
        await context.spawn_agent(registry)
    registry.write(AGENT_ID, {"note": "late"})
    await context.advance_clock()
    await _expect_lane_state(context, registry, False, f"with the row {row}")
    context.expect(context.warnings, "a warning that the writes have stopped", "none")
    context.interceptor.calls.clear()
    registry.write(AGENT_ID, {"note": "later"})
    await context.advance_clock(HEARTBEAT_MS)
    writes = [call for call in context.interceptor.calls if call in ("agents.put", "agents.update")]
    context.expect_one_of("store writes after the write lane has stopped", writes, [])
    context.expect_one_of(f"the row that was {row}", context.get_row(), previous_row)


@scenario(status=["running", "completed"])
async def reach_the_redrive_ceiling(context: ScriptContext, status: str) -> None:
    registry = context.create_registry({"max_redrives": MAX_REDRIVES})
    await context.spawn_agent(registry, status)
    with context.interceptor.inject_outage("agents"):
        registry.write(AGENT_ID, {"note": "lost"})
        await context.advance_clock((MAX_REDRIVES + 1) * HEARTBEAT_MS + TICK_MS)
    await _expect_lane_state(
        context, registry, False, "after more than max_redrives failed heartbeats"
    )


WRITES_STOP_PERMANENTLY = runtime_clause(
    "durable.write.stops-for-good",
    "stated",
    "A deleted row, a row with another owner, or too many failed heartbeats stops an agent's "
    "writes and disarms it.",
    ScenarioExamples(lose_the_row, reach_the_redrive_ceiling),
    rationale="Further writes would overwrite another owner's, or recreate a reaped row.",
    implemented_by=WriteLane._attempt,
)


@scenario(run=["spawned", "revived", "revived elsewhere"])
async def let_a_run_go_on(context: ScriptContext, run: str) -> None:
    registry = context.create_registry()
    await context.spawn_agent(registry, "parked", "reserved")
    claimed_at = context.clock.now()
    context.update_row("reserved", parkClaimId="rival", updatedAt=claimed_at)
    await context.spawn_agent(
        registry, "running" if run == "spawned" else "failed", session_scoped=True
    )
    if run != "spawned":
        # With nothing running, the heartbeat may stop.
        await context.advance_clock(2 * HEARTBEAT_MS)
        registry = registry if run == "revived" else context.create_registry()
        await context.revive_agent(registry)
    await context.advance_clock()
    for _ in range(3):
        await context.advance_clock(HEARTBEAT_MS)
        expect_recent_heartbeat(context)
    registry.write("reserved", {"note": "late"})
    await registry.flush()
    context.expect_row("so that its claim can become stale", "reserved", updatedAt=claimed_at)
    context.expect_one_of(
        "stalled agents, as a heartbeat is not activity", registry.collect_stalled(MAX_AGE_MS), 1
    )


HEARTBEAT_REFRESHES_ROWS = runtime_clause(
    "durable.heartbeat.refreshes-running",
    "stated",
    "Each heartbeat refreshes the running rows. It does not renew a reservation, or count as an "
    "agent's activity.",
    ScenarioExamples(let_a_run_go_on),
    rationale="A sweep treats a row with no recent update as a dead process, and a stale claim as"
    " a dead resume.",
    implemented_by=RegistryCore._send_heartbeats,
)


@scenario(lane=["stopped", "behind"])
async def lose_an_admission(context: ScriptContext, lane: str) -> None:
    """The warning must differ from the warnings for any other lost write."""
    await context.spawn_agent(registry := context.create_registry())
    if lane == "stopped":
        context.update_row(writerId="rival")
    with context.interceptor.inject_outage(*["agents"] * (lane == "behind")):
        registry.write(AGENT_ID, {"note": "lost"})
        await context.advance_clock()
        earlier_warnings = set(map(repr, context.warnings))
        registry.record_org_admission(AGENT_ID, _ADMISSION_VERDICT)
        await context.advance_clock()
        new_warnings = set(map(repr, context.warnings)) - earlier_warnings
        context.expect(new_warnings, "a warning that the verdict was not recorded", "none")


LOST_ADMISSION_WARNS = runtime_clause(
    "durable.admission.loss-is-disclosed",
    "stated",
    "An admission verdict that does not reach the row causes a distinct warning.",
    ScenarioExamples(lose_an_admission),
    rationale="The next revival would start from the wider verdict that is still on the row.",
    implemented_by=Durability.record_org_admission,
)
