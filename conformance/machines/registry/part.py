"""The rules and invariants that "parked-claims" and "cycle-sequences" share.

Most rules first bring their agent to the state that the operation applies to, so that short
programs reach deep states. `act_on_agent` and the second act of `overlap_acts` do not.
"""

import functools
from typing import ClassVar

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import (
    HEARTBEAT_MS,
    MAX_AGE_MS,
    REPLICA_COUNT,
    Checker,
    ReplicaCluster,
)
from pytest_sema.conformance.machines.registry.driver import ACTS, AgentDriver
from pytest_sema.conformance.machines.registry.store_model import TERMINAL_STATUSES
from pytest_sema.conformance.machines.registry.transitions import TransitionRecorder
from pytest_sema.conformance.machines.support.base import rule
from pytest_sema.conformance.machines.support.fault_injection import FAULTS, NO_FAULT
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart

AGENT = st.sampled_from(["a", "a", "b"])
REPLICA = st.integers(0, REPLICA_COUNT - 1)
STATUS = st.sampled_from(TERMINAL_STATUSES)
FAULT = st.sampled_from([NO_FAULT] * 20 + FAULTS + [fault for fault in FAULTS if "write" in fault])
PAUSE_POINT = st.sampled_from(["before write", "before write", "after write", "after read"])

_CONFLICTS = {
    "wake": ["wake", "wake", "note", "note", "reap", "collect"],
    "reap": ["wake", "wake"],
    "reserve": ["reserve", "reserve", "resolve elsewhere", "stop", "note"],
    "stop": ["approve", "flip"],
    "roll back": ["approve", "resolve elsewhere"],
    "reconcile": ["approve", "flip"],
    "flip": ["stop", "reconcile", "roll back", "note"],
    "finish": ["presume dead", "wake"],
    "park": ["presume dead", "stop"],
    "presume dead": ["finish", "wake"],
}
_ACT_PAIR = st.sampled_from([[act, other] for act in _CONFLICTS for other in _CONFLICTS[act]])

requires_cluster = precondition(lambda part: part.has_cluster)


class RegistryPart(RuntimePart):
    """Two replicas over shared stores. `checker_types` check every commit and every result."""

    steps = 20
    cluster_kinds: ClassVar[tuple[str, ...]]  # in a whole machine, `kinds` may be another part's
    checker_types: ClassVar[tuple[type[Checker], ...]]
    store_clause: ClassVar[Clause]
    has_cluster = False

    @functools.cached_property
    def cluster(self) -> ReplicaCluster:
        checker_types = (*self.checker_types, TransitionRecorder)
        cluster = ReplicaCluster(self, self.cluster_kinds, checker_types, self.store_clause)
        self.has_cluster = True
        return cluster

    @functools.cached_property
    def agents(self) -> AgentDriver:
        return AgentDriver(self.cluster)

    @requires_cluster
    @invariant()
    def check_committed_writes(self) -> None:
        """Every store call has passed the part's checkers, including those that a timer made."""
        self.cluster.raise_deferred_failure()

    @requires_cluster
    @invariant()
    def release_overdue_calls(self) -> None:
        """No store call stays delayed for more than three further rules."""
        self.cluster.release_overdue_calls()

    @rule(agent=AGENT, replica=REPLICA, trouble=FAULT)
    def spawn_agent(self, agent: str = "a", replica: int = 0, trouble: str = NO_FAULT) -> None:
        """Register a new agent on `replica`."""
        self.agents.spawn_agent(agent, replica, trouble)

    @rule(agent=AGENT, status=STATUS, trouble=FAULT)
    def finish_agent(
        self, agent: str = "a", status: str = "completed", trouble: str = NO_FAULT
    ) -> None:
        """Settle a running agent with `status`."""
        finish_run = operations.finish_run
        self.agents.perform_from_state("running", finish_run, agent, trouble, status=status)

    @rule(agent=AGENT, replica=REPLICA, trouble=FAULT)
    def wake_agent(self, agent: str = "a", replica: int = 0, trouble: str = NO_FAULT) -> None:
        """Revive a finished agent on `replica`."""
        target = self.agents.prepare_agent(agent, "finished")
        self.agents.perform_act("wake", target, replica, trouble)

    @rule(agent=AGENT, replica=REPLICA, trouble=FAULT)
    def flip_agent(self, agent: str = "a", replica: int = 0, trouble: str = NO_FAULT) -> None:
        """Resume a parked agent up to the consume flip, reserving it on `replica` if necessary."""
        target = self.agents.prepare_agent(agent, "approved", replica)
        self.agents.perform_act("flip", target, replica, trouble)

    @rule(agent=AGENT, act=st.sampled_from(list(ACTS)), replica=REPLICA, trouble=FAULT)
    def act_on_agent(
        self, act: str, agent: str = "a", replica: int = 0, trouble: str = NO_FAULT
    ) -> None:
        """Perform `act` on the agent in its current state."""
        self.agents.perform_act(act, self.agents.get_or_spawn(agent), replica, trouble)

    @rule(agent=AGENT, acts=_ACT_PAIR, paused=PAUSE_POINT, first_on=REPLICA, second_on=REPLICA)
    def overlap_acts(
        self,
        acts: list[str],
        agent: str = "a",
        paused: str = "before write",
        first_on: int = 0,
        second_on: int = 1,
    ) -> None:
        """Perform the second act while the first is paused. Replica 0 is the agent's owner."""
        self.agents.overlap_acts(acts, agent, paused, first_on, second_on)

    @rule(agent=AGENT, act=st.sampled_from(["note", "finish", "park"]), trouble=FAULT)
    def take_over_from_a_live_owner(
        self, agent: str = "a", act: str = "note", trouble: str = NO_FAULT
    ) -> None:
        """Fail and revive a running agent on the other replica, then perform `act` on the first."""
        target = self.agents.prepare_agent(agent, "running")
        owner, peer = (self.agents.get_index_from_owner(target, offset) for offset in (0, 1))
        self.agents.perform_act("presume dead", target, peer)
        self.agents.perform_act("wake", target, peer)
        self.agents.perform_act(act, target, owner, trouble)

    @rule(newest_first=st.booleans())
    def release_delayed_calls(self, newest_first: bool = False) -> None:
        """Let every delayed store call continue."""
        self.cluster.release_calls(self.cluster.delayed[:: -1 if newest_first else 1])

    @rule(ms=st.sampled_from([HEARTBEAT_MS, MAX_AGE_MS + 1]))
    def let_heartbeats_pass(self, ms: int = HEARTBEAT_MS) -> None:
        """Advance the clock by `ms`."""
        self.cluster.advance_time(ms)

    @rule(replica=REPLICA)
    def restart_replica(self, replica: int = 0) -> None:
        """Kill `replica`, and replace it with an empty registry."""
        self.cluster.restart_replica(replica)
