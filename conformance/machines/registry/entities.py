"""The machine's records of agents, replicas, runs and tickets."""

from typing import Any

import attrs

from pytest_sema.conformance.machines.registry.store_model import Ownership, RowChange
from pytest_sema.conformance.machines.support.fault_injection import FaultInjector


@attrs.define(eq=False)
class Agent:
    id: str
    session_id: str
    spawned_with_fault: bool = False
    """Its spawner may not know whether a row exists, and may then revive it in memory only."""
    is_deleted: bool = False
    is_recreated: bool = False
    """Its first `put` was retried after a reap. `rev` restarts at 0, so no guarantee holds."""
    is_presumed_dead: bool = False
    """Its row's terminal status was written by a reap, not by its run."""
    flipped_ownerships: set[Ownership] = attrs.Factory(set)
    finalized_ownerships: set[Ownership] = attrs.Factory(set)
    tickets: list[Ticket] = attrs.Factory(list)


@attrs.define(eq=False)
class Replica:
    """One process, until it is restarted. The dicts after `stores` are keyed by agent id."""

    index: int
    writer_id: str
    injector: FaultInjector
    registry: Any
    stores: dict[str, Any]
    runs: dict[str, Run] = attrs.Factory(dict)
    previous_runs: dict[str, Run] = attrs.Factory(dict)
    """The run that preceded the latest revival of the same handle."""
    probes: dict[str, Any] = attrs.Factory(dict)
    """The row probe that was created for the handle's first run."""
    won_claims: dict[str, RowChange] = attrs.Factory(dict)
    """Claims that have committed, and that the registry has not yet returned to a caller."""

    def get_view(self, agent: Agent) -> Any:
        return self.registry.get(agent.id)

    def get_status(self, agent: Agent) -> str | None:
        view = self.get_view(agent)
        return None if view is None else str(view.status)

    def discard_runs(self, agent: Agent) -> None:
        """Stamps and probes are valid for one handle, which was removed or replaced."""
        for records in (self.runs, self.previous_runs, self.probes):
            records.pop(agent.id, None)


@attrs.define(eq=False)
class Run:
    """One cycle of one agent. Every text that it writes contains its `label`."""

    replica: Replica
    label: str
    stamp: int
    seq: int
    ownership: Ownership
    has_reported_outcome: bool = False
    inbox: list[object] = attrs.Factory(list)

    def receive_message(self, message: object, priority: str | None) -> str:
        self.inbox.append(message)
        return "queued"


@attrs.define(eq=False)
class Ticket:
    """A granted reservation. `value` is the object that the registry returned."""

    replica: Replica
    value: Any
    claim_id: str
    token: str
    is_approved: bool = False
    """Its holder resolved the checkpoint."""
    approved_while_live: bool = False
    """The row had its `claim_id` when the checkpoint was resolved."""
    flip_started: bool = False
    rollback_started: bool = False
