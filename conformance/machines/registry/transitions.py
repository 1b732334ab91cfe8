"""Classifies a row change by the operations that were in flight when it committed."""

from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import Checker, ReplicaCluster
from pytest_sema.conformance.machines.registry.entities import Agent, Ticket
from pytest_sema.conformance.machines.registry.hooks import Event, on
from pytest_sema.conformance.machines.registry.store_model import (
    RowChange,
    StoreModel,
    get_ownership,
)


def is_presumed_death(cluster: ReplicaCluster, change: RowChange) -> bool:
    """Whether a reap failed a running row because its writer appeared dead."""
    return (
        change.is_transition("running", "failed")
        and not change.changes_ownership
        and change.new.get("stoppedBy") == "system"
        and bool(cluster.list_in_flight(operations.reap_scope, change.replica))
    )


def is_revival(cluster: ReplicaCluster, agent: Agent, change: RowChange) -> bool:
    """The old row may still be parked, if its owner has seen the run end but not yet stored it."""
    return (
        change.changes_ownership
        and change.new["status"] == "running"
        and bool(cluster.list_in_flight(operations.wake_agent, change.replica, agent))
        and not (change.old["status"] == "parked" and "parkClaimId" in change.new)
    )


def list_live_tickets(model: StoreModel, agent: Agent) -> list[Ticket]:
    """The tickets whose holder is alive and whose claim id is on the row."""
    claim_id = model.rows.get(agent.id, {}).get("parkClaimId")
    return [
        ticket
        for ticket in agent.tickets
        if ticket.claim_id == claim_id and not ticket.replica.injector.is_dead
    ]


class TransitionRecorder(Checker):
    """Is registered last, so that other checkers see an agent as it was before the change."""

    @on(Event.ROW_CHANGE)
    def record_transition(self, agent: Agent, change: RowChange) -> None:
        agent.is_presumed_dead = is_presumed_death(self.cluster, change)
        if change.changes_ownership and change.new["status"] == "running":
            self.cluster.replicas[change.replica].won_claims[agent.id] = change
            if not is_revival(self.cluster, agent, change):
                agent.flipped_ownerships.add(get_ownership(change.new))
