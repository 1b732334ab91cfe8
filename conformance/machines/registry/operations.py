"""The requests that a host makes of a registry, through its public methods only.

Each coroutine function is an action for `ReplicaCluster.perform`. It is valid in any state, and
returns None if it does not apply. A result in a 1-tuple is checked even if it is None.
"""

from typing import Any

from pytest_sema.conformance.machines.registry.cluster import (
    CONFIG,
    MAX_AGE_MS,
    Operation,
    ReplicaCluster,
)
from pytest_sema.conformance.machines.registry.entities import Run, Ticket
from pytest_sema.conformance.machines.registry.store_model import get_ownership, is_parked_on
from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.registry import Access, AgentSpec, Outcome

PARENT = "parent"
UNAUTHORIZED_CALLERS = ("stranger", "nobody", "other scope")
OWN_CHECKPOINT = "own"
CHECKPOINTS = (OWN_CHECKPOINT, "another session's", "missing")
DEFAULT_POLICY = "keep none"
POLICIES: dict[str, dict[str, int]] = {
    "none": {},
    DEFAULT_POLICY: {"keep": 0},
    "old": {"max_age_ms": MAX_AGE_MS},
    "silent": {"stale_running_max_age_ms": MAX_AGE_MS},
    "all running": {"stale_running_max_age_ms": 0},
}

_OUTCOME_FIELDS: dict[str, dict[str, Any]] = {
    "completed": {},
    "failed": {"error": "it broke", "error_code": "E1", "retryable": False, "retry_after_ms": 0},
    "killed": {"stopped_by": "parent"},
}


def make_access(cluster: ReplicaCluster, caller: str = PARENT) -> Access:
    """Neither agents nor callers have an `owner`: two absent owners must not count as a match."""
    prefix = cluster.part.mark
    return {
        PARENT: Access(cluster.scope, session_id=f"{prefix}chat"),
        "stranger": Access(cluster.scope, session_id=f"{prefix}other"),
        "nobody": Access(cluster.scope),
        "other scope": Access(f"{prefix}elsewhere", session_id=f"{prefix}chat"),
    }[caller]


def get_reap_time(operation: Operation) -> int:
    """1 ms after the start, so that a row that was just written is older than 0 ms."""
    return operation.start_time + 1


def _launch_run(operation: Operation, stamp: int) -> Run:
    replica, agent = operation.replica, operation.agent
    operation.won_claim = replica.won_claims.pop(agent.id, None)
    row = operation.won_claim.new if operation.won_claim else replica.get_view(agent).row
    run = Run(replica, operation.cluster.generate_id("run"), stamp, row["seq"], get_ownership(row))
    replica.runs[agent.id] = run
    replica.probes.setdefault(agent.id, replica.registry.row_probe(agent.id))
    replica.registry.attach_notify(agent.id, run.receive_message, stamp)
    return run


async def spawn_agent(operation: Operation) -> Run:
    cluster, agent, registry = operation.cluster, operation.agent, operation.registry
    parent_id = make_access(cluster).session_id
    registry.register(AgentSpec(scope=cluster.scope, id=agent.id, parent_session_id=parent_id))
    await cluster.transcripts.place(agent.session_id, scope=cluster.scope, handle=agent.id)
    registry.bind_session(agent.id, agent.session_id)
    return _launch_run(operation, registry.get(agent.id).cycle)


async def finish_run(
    operation: Operation, status: Any = "completed", oversized: bool = False
) -> tuple[Outcome, Any] | None:
    """Return the reported outcome, and the result of `settle`."""
    run = operation.run
    if run is None or operation.view is None or operation.view.status == "parked":
        return None
    text = f"{run.label} {status}" + " and so on" * CONFIG.clip_chars * oversized
    outcome = Outcome(status, result=text, **_OUTCOME_FIELDS[status])
    run.has_reported_outcome = True
    return outcome, operation.registry.settle(operation.agent.id, outcome, run.stamp)


async def write_note(operation: Operation) -> str | None:
    if operation.run is None or operation.view is None:
        return None
    text = f"{operation.run.label} {operation.serial}"
    operation.registry.write(operation.agent.id, {"note": text})
    return text


async def stop_agent(operation: Operation) -> Any:
    return await operation.registry.stop(operation.agent.id, make_access(operation.cluster))


async def park_agent(operation: Operation, checkpoint: str = OWN_CHECKPOINT) -> str | None:
    if operation.run is None or operation.view is None or operation.view.status != "running":
        return None
    cluster, agent = operation.cluster, operation.agent
    token = cluster.generate_id("token")
    is_own = checkpoint == OWN_CHECKPOINT
    record = {
        "token": token,
        "scope": cluster.scope,
        "sessionId": agent.session_id if is_own else cluster.generate_id("session"),
        "status": "pending",
        "createdAt": cluster.clock.now(),
        "state": {"gate": "human"},
    }
    if checkpoint != "missing":
        await cluster.observer.stores["checkpoints"].put(token, record)
    await finalize_resume(operation)
    return token if operation.registry.park(agent.id, token) else None


async def decide_externally(operation: Operation, decision: str = "resolve") -> Any:
    """Resolve or expire the row's checkpoint without a reservation."""
    if operation.row is None or not (token := operation.row.get("checkpointToken")):
        return None
    store, scope = operation.cluster.observer.stores["checkpoints"], operation.cluster.scope
    if decision == "expire":
        return await store.expire(token, scope)
    return await store.resolve(token, scope, {})


async def reserve_agent(operation: Operation, caller: str = PARENT) -> Any:
    access = make_access(operation.cluster, caller)
    result = await operation.registry.claim_parked(operation.agent.id, access)
    if result.ok:
        value = result.ticket
        ticket = Ticket(operation.replica, value, value.claim_id, value.checkpoint_token)
        operation.agent.tickets.append(ticket)
    return result


async def approve_ticket(operation: Operation, ticket: Ticket) -> bool | None:
    replica, agent, view = operation.replica, operation.agent, operation.view
    if not is_parked_on(view and view.row, ticket.token) and replica.get_status(agent) != "running":
        replica.discard_runs(agent)
    if replica.registry.adopt_parked(ticket.value.row) is None:
        return None
    store, scope = replica.stores["checkpoints"], operation.cluster.scope
    ticket.is_approved |= bool(await store.resolve(ticket.token, scope, {"ok": True}))
    return ticket.is_approved


async def flip_ticket(operation: Operation, ticket: Ticket) -> Run | bool | None:
    if not ticket.is_approved or ticket.flip_started:
        return None
    ticket.flip_started = True
    if not await operation.registry.consume_parked(ticket.value):
        return False
    operation.agent.tickets.remove(ticket)
    return _launch_run(operation, operation.replica.get_view(operation.agent).cycle)


async def finalize_resume(operation: Operation) -> Run | None:
    if operation.run is not None:
        operation.agent.finalized_ownerships.add(operation.run.ownership)
        operation.registry.finalize_resume(operation.agent.id)
    return operation.run


async def roll_back_ticket(operation: Operation, ticket: Ticket) -> Any:
    ticket.rollback_started = True
    return await operation.registry.rollback_claim(ticket.value)


async def reconcile_scope(operation: Operation, claims_go_stale: bool = True) -> Any:
    max_age_ms = MAX_AGE_MS if claims_go_stale else None
    return await operation.registry.reconcile_parked(
        operation.cluster.scope, operation.start_time, stale_claim_max_age_ms=max_age_ms
    )


async def wake_agent(
    operation: Operation, caller: str = PARENT, abort: AbortController | None = None
) -> Any:
    """Return the new run, or the registry's refusal."""
    replica, agent = operation.replica, operation.agent
    if operation.view is None:
        replica.discard_runs(agent)
    access = make_access(operation.cluster, caller)
    result = await replica.registry.revive_stored(agent.id, access, abort)
    if not result.ok:
        return result
    if agent.id in replica.runs:
        replica.previous_runs[agent.id] = replica.runs[agent.id]
    return _launch_run(operation, result.cycle)


async def reap_scope(operation: Operation, policy: str = DEFAULT_POLICY) -> Any:
    now = get_reap_time(operation)
    return await operation.registry.reap(operation.cluster.scope, now, **POLICIES[policy])


async def collect_handles(operation: Operation) -> Any:
    return operation.registry.collect_terminal()


async def probe_row(operation: Operation) -> tuple[bool] | None:
    probe = operation.replica.probes.get(operation.agent.id)
    return None if probe is None or operation.run is None else (await probe(),)


async def begin_claim(operation: Operation) -> tuple[bool]:
    return (operation.registry.begin_claim(operation.agent.id),)


async def end_claim(operation: Operation) -> None:
    operation.registry.end_claim(operation.agent.id)
