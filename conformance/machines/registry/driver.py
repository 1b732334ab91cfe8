"""Brings agents to a given state, and composes operations for the rules."""

from typing import Any, NamedTuple

from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import REPLICA_COUNT, ReplicaCluster
from pytest_sema.conformance.machines.registry.entities import Agent, Replica
from pytest_sema.conformance.machines.registry.hooks import Action
from pytest_sema.conformance.machines.registry.store_model import TERMINAL_STATUSES, get_ownership
from pytest_sema.conformance.machines.registry.transitions import list_live_tickets
from pytest_sema.conformance.machines.support.fault_injection import NO_FAULT


class Act(NamedTuple):
    initial_state: str
    action: Action
    args: frozendict[str, Any] = frozendict()


# Keyed by the values of the rule keywords `act` and `acts`.
ACTS = {
    "finish": Act("running", operations.finish_run),
    "park": Act("running", operations.park_agent),
    "note": Act("running", operations.write_note),
    "presume dead": Act("running", operations.reap_scope, frozendict(policy="all running")),
    "wake": Act("finished", operations.wake_agent),
    "reap": Act("finished", operations.reap_scope),
    "collect": Act("finished", operations.collect_handles),
    "reserve": Act("parked", operations.reserve_agent),
    "resolve elsewhere": Act("parked", operations.decide_externally),
    "reconcile": Act("parked", operations.reconcile_scope),
    "stop": Act("reserved", operations.stop_agent),
    "approve": Act("reserved", operations.approve_ticket),
    "roll back": Act("reserved", operations.roll_back_ticket),
    "flip": Act("approved", operations.flip_ticket),
}
_TICKET_ACTS = ("approve", "roll back", "flip")
_SPENT_TICKET_ACTIONS: dict[str, list[Action]] = {
    "flip": [operations.approve_ticket, operations.flip_ticket],
    "roll_back": [operations.roll_back_ticket],
}
_STUCK = "stuck"


class AgentDriver:
    """Rules refer to an agent by `name`, and to a replica by its index."""

    def __init__(self, cluster: ReplicaCluster) -> None:
        self.cluster = cluster
        self._agents_by_name: dict[str, Agent] = {}

    def spawn_agent(self, name: str, replica: int = 0, fault: str = NO_FAULT) -> Agent:
        """Bind `name` to a new agent. Agent ids are never reused."""
        agent_id = self.cluster.generate_id(name)
        agent = Agent(agent_id, f"{agent_id}-session", spawned_with_fault=fault != NO_FAULT)
        self._agents_by_name[name] = self.cluster.agents[agent_id] = agent
        self.perform_on(replica, operations.spawn_agent, agent, fault)
        return agent

    def get_or_spawn(self, name: str) -> Agent:
        agent = self._agents_by_name.get(name)
        return self.spawn_agent(name) if agent is None or agent.is_deleted else agent

    def get_owner(self, agent: Agent) -> Replica:
        """The replica of the agent's latest run, or replica 0 if no replica has one."""
        replicas = self.cluster.replicas
        runs = [run for replica in replicas if (run := replica.runs.get(agent.id))]
        return max(runs, key=lambda run: run.ownership[1]).replica if runs else replicas[0]

    def get_index_from_owner(self, agent: Agent, offset: int) -> int:
        return (self.get_owner(agent).index + offset) % REPLICA_COUNT

    def get_state(self, agent: Agent) -> str:
        """One of running, finished, parked, reserved, approved, flipped and stuck."""
        owner, model = self.get_owner(agent), self.cluster.model
        row, run = model.rows.get(agent.id), owner.runs.get(agent.id)
        if row is not None and row["status"] == "parked":
            if tickets := list_live_tickets(model, agent):
                return "approved" if tickets[0].is_approved else "reserved"
            is_pending = model.get_checkpoint_status(row["checkpointToken"]) == "pending"
            return "parked" if is_pending and "parkClaimId" not in row else _STUCK
        status = self.cluster.part.call_in_loop(lambda: owner.get_status(agent))
        if run and status == "running" and (row is None or get_ownership(row) == run.ownership):
            is_finalized = run.ownership in agent.finalized_ownerships
            return "flipped" if row and "parkClaimId" in row and not is_finalized else "running"
        return "finished" if (row["status"] if row else status) in TERMINAL_STATUSES else _STUCK

    def prepare_agent(
        self, name: str, state: str, resumer: int = 0, decision: str = "none"
    ) -> Agent:
        """Bring the agent to `state` without faults, then apply `decision` to its checkpoint.

        If `state` is unreachable, a new agent replaces it. An agent with work in flight is never
        replaced, so that the work overlaps the next operation.
        """
        agent = self.get_or_spawn(name)
        has_operation = any(operation.agent is agent for operation in self.cluster.in_flight)
        is_busy = has_operation or self.cluster.has_delayed_call(agent)
        if not self._reach_state(agent, state, resumer) and not is_busy:
            self._reach_state(agent := self.spawn_agent(name), state, resumer)
        if decision != "none":
            self.perform_on(0, operations.decide_externally, agent, decision=decision)
        return agent

    def _reach_state(self, agent: Agent, target_state: str, resumer: int) -> bool:
        visited_states = {_STUCK}
        while (state := self.get_state(agent)) != target_state and state not in visited_states:
            visited_states.add(state)
            match state, target_state:
                case "running", "finished":
                    self.perform_on_owner(operations.finish_run, agent)
                case "running", _:
                    self.perform_on_owner(operations.park_agent, agent)
                case "finished", _:
                    self.perform_on_owner(operations.wake_agent, agent)
                case "parked", _:
                    self.perform_on(resumer, operations.reserve_agent, agent)
                case "reserved", "parked":
                    self._use_live_ticket(operations.roll_back_ticket, agent)
                case "reserved", _:
                    self._use_live_ticket(operations.approve_ticket, agent)
                case "approved", _:
                    self._use_live_ticket(operations.flip_ticket, agent)
                case "flipped", _:
                    self.perform_on_owner(operations.finalize_resume, agent)
        return state == target_state

    def _use_live_ticket(self, action: Action, agent: Agent) -> None:
        ticket = list_live_tickets(self.cluster.model, agent)[0]
        self.cluster.perform(action, agent, ticket.replica, ticket=ticket)

    def perform_on(
        self, replica: int, action: Action, agent: Agent, fault: str = NO_FAULT, **args: Any
    ) -> None:
        self.cluster.perform(action, agent, self.cluster.replicas[replica], fault, **args)

    def perform_on_owner(
        self, action: Action, agent: Agent, fault: str = NO_FAULT, **args: Any
    ) -> None:
        self.cluster.perform(action, agent, self.get_owner(agent), fault, **args)

    def perform_from_state(
        self, state: str, action: Action, name: str, fault: str = NO_FAULT, **args: Any
    ) -> None:
        """Bring the agent to `state`, then perform `action` on its owner."""
        self.perform_on_owner(action, self.prepare_agent(name, state), fault, **args)

    def perform_act(self, act: str, agent: Agent, replica: int, fault: str = NO_FAULT) -> None:
        """An act that needs a ticket runs on its holder. `replica` reserves one if none is live."""
        cluster, (_, action, args) = self.cluster, ACTS[act]
        if act not in _TICKET_ACTS:
            self.perform_on(replica, action, agent, fault, **args)
            return
        if not list_live_tickets(cluster.model, agent):
            self.perform_on(replica, operations.reserve_agent, agent)
        for ticket in list_live_tickets(cluster.model, agent):
            if act == "flip" and not ticket.is_approved:
                cluster.perform(operations.approve_ticket, agent, ticket.replica, ticket=ticket)
            cluster.perform(action, agent, ticket.replica, fault, ticket=ticket)

    def overlap_acts(
        self, acts: list[str], name: str, pause_point: str, first_offset: int, second_offset: int
    ) -> None:
        """Perform the second act while the first is delayed. Offsets count from the owner."""
        first_act, second_act = acts
        agent = self.prepare_agent(name, ACTS[first_act].initial_state, second_offset)
        first_replica = self.get_index_from_owner(agent, first_offset)
        second_replica = self.get_index_from_owner(agent, second_offset)
        with self.cluster.release_new_calls_on_exit():
            self.perform_act(first_act, agent, first_replica, f"delay {pause_point}")
            self.perform_act(second_act, agent, second_replica)

    def use_spent_ticket(self, act: str, agent: Agent) -> None:
        """Roll back the live ticket, reserve on the other replica, then reuse the first ticket."""
        for ticket in list_live_tickets(self.cluster.model, agent):
            holder = ticket.replica
            self.cluster.perform(operations.roll_back_ticket, agent, holder, ticket=ticket)
            self.perform_on((holder.index + 1) % REPLICA_COUNT, operations.reserve_agent, agent)
            for action in _SPENT_TICKET_ACTIONS[act]:
                self.cluster.perform(action, agent, holder, ticket=ticket)
