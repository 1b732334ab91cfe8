"""The cycle sequence machine. A cycle is one run of an agent, from its start to its outcome.

    cycle-sequences   below: two replicas, each with a registry and a retain ledger
    live-handles      live_handles.py: one registry without a store, against a model of its handles

`RegistryPart` adds the rules that spawn, finish, wake, resume, overlap and restart. A property of
a single commit or result is checked when it occurs, by one of `checker_types`: a later write in
the same rule could hide the violation from an invariant.
"""

from hypothesis import strategies as st
from hypothesis.stateful import invariant

from pytest_sema.conformance.machines.cycle_sequence import cycle_clauses
from pytest_sema.conformance.machines.cycle_sequence.cycle_checker import (
    OutcomeChecker,
    SequenceChecker,
    StaleCycleChecker,
)
from pytest_sema.conformance.machines.cycle_sequence.live_handles import LiveHandles
from pytest_sema.conformance.machines.cycle_sequence.poll_checker import PollChecker
from pytest_sema.conformance.machines.cycle_sequence.retaining_host import RetainingHost
from pytest_sema.conformance.machines.registry.entities import Agent
from pytest_sema.conformance.machines.registry.operations import finish_run, wake_agent
from pytest_sema.conformance.machines.registry.part import (
    AGENT,
    FAULT,
    PAUSE_POINT,
    STATUS,
    RegistryPart,
    requires_cluster,
)
from pytest_sema.conformance.machines.registry.store_model import TERMINAL_STATUSES
from pytest_sema.conformance.machines.support.base import rule
from pytest_sema.conformance.machines.support.fault_injection import NO_FAULT

_FIRST_OUTCOME = st.sampled_from(["stop", "presume dead", *TERMINAL_STATUSES])


class CycleSequences(RegistryPart):
    """Each cycle has its own number, outcome, frame and output, and does not affect the next."""

    name = "cycle-sequences"
    machine = "cycle_sequence_machine"
    kinds = cluster_kinds = ("agents", "checkpoints", "tool_results")
    components = ("registry", "retain_ledger")
    clauses = cycle_clauses.CLAUSES
    store_clause = cycle_clauses.STORE_CONSISTENCY
    checker_types = StaleCycleChecker, SequenceChecker, OutcomeChecker, PollChecker, RetainingHost

    @requires_cluster
    @invariant()
    def check_ledger_cycles(self) -> None:
        """A settled ledger entry's cycle is one more than its launches, which are at most eight."""
        self.call_in_loop(self.cluster.get_checker(RetainingHost).assert_cycles_count_launches)

    @requires_cluster
    @invariant()
    def check_completion_frames(self) -> None:
        """A cycle has sent at most one completion frame, and none after a wake cancelled it."""
        self.cluster.get_checker(RetainingHost).assert_frames_sent_at_most_once()

    @rule(agent=AGENT, times=st.sampled_from([2, 2, 2, cycle_clauses.MAX_RESUMES + 1]))
    def wake_repeatedly(self, times: int, agent: str = "a") -> None:
        """Finish and revive an agent `times` times, possibly past the ledger's resume limit."""
        for _ in range(times):
            self.agents.perform_from_state("finished", wake_agent, agent)

    @rule(agent=AGENT, call=st.sampled_from(cycle_clauses.STALE_CALL_NAMES))
    def call_from_a_stale_cycle(self, call: str, agent: str = "a") -> None:
        """Make `call` on a revived agent with the stamp of its previous cycle."""
        target = self.agents.get_or_spawn(agent)
        if target.id not in self.agents.get_owner(target).previous_runs:
            self.agents.perform_from_state("finished", wake_agent, agent)
        checker = self.cluster.get_checker(StaleCycleChecker)
        self.agents.perform_from_state("running", checker.call_with_stale_stamp, agent, call=call)

    @rule(agent=AGENT, first=_FIRST_OUTCOME, second=STATUS, trouble=FAULT)
    def end_twice(self, first: str, second: str, agent: str = "a", trouble: str = NO_FAULT) -> None:
        """End one cycle twice. `first` is final, unless it is another replica's "presume dead"."""
        target = self.agents.prepare_agent(agent, "running")
        if first in TERMINAL_STATUSES:
            self.agents.perform_on_owner(finish_run, target, trouble, status=first)
        else:
            replica = self.agents.get_index_from_owner(target, 0 if first == "stop" else 1)
            self.agents.perform_act(first, target, replica, trouble)
        self.agents.perform_on_owner(finish_run, target, status=second)
        self._compare_polls(target)

    @rule(agent=AGENT, then=st.sampled_from(cycle_clauses.ACTS_AFTER_DEFERRAL), trouble=FAULT)
    def finish_before_its_helper(
        self, then: str, agent: str = "a", trouble: str = NO_FAULT
    ) -> None:
        """Defer a completion frame, perform `then`, and end the helper. `trouble` is the wake's."""
        target = self.agents.prepare_agent(agent, "running")
        host, owner = self.cluster.get_checker(RetainingHost), self.agents.get_owner(target)
        self.cluster.perform(host.start_helper, target, owner)
        self.cluster.perform(finish_run, target, owner)
        if "wake" in then:
            self.cluster.perform(wake_agent, target, owner, trouble)
        if not owner.injector.is_dead:
            if "evict" in then:
                self.cluster.perform(host.evict_child, target, owner)
            self.cluster.perform(host.finish_helpers, target, owner)

    @rule(agent=AGENT, trouble=FAULT)
    def poll_agent(self, agent: str = "a", trouble: str = NO_FAULT) -> None:
        """Poll an agent on its owner, and on a replica that has only the stored row."""
        self._compare_polls(self.agents.get_or_spawn(agent), trouble)

    @rule(agent=AGENT, status=STATUS, trouble=FAULT)
    def spill_result(
        self, agent: str = "a", status: str = "completed", trouble: str = NO_FAULT
    ) -> None:
        """Finish with a result over the clip limit, then poll twice: first under `trouble`."""
        self.agents.perform_from_state("running", finish_run, agent, status=status, oversized=True)
        self._compare_polls(target := self.agents.get_or_spawn(agent), trouble)
        self._compare_polls(target)

    @rule(agent=AGENT, paused=PAUSE_POINT)
    def write_while_waking(self, agent: str = "a", paused: str = "before write") -> None:
        """Write from the finished cycle while the claim of the next is paused."""
        self.agents.overlap_acts(["wake", "note"], agent, paused, 0, 0)

    @rule(agent=AGENT, paused=PAUSE_POINT)
    def wake_while_spilling(self, agent: str = "a", paused: str = "before write") -> None:
        """Run the next cycle while the spill of the previous result is paused, then poll."""
        with self.cluster.release_new_calls_on_exit():
            self.agents.perform_from_state("running", finish_run, agent, oversized=True)
            self._compare_polls(self.agents.get_or_spawn(agent), f"delay {paused}")
            self.agents.perform_from_state("running", finish_run, agent, oversized=True)
        self._compare_polls(self.agents.get_or_spawn(agent))

    def _compare_polls(self, agent: Agent, fault: str = NO_FAULT) -> None:
        owner = self.agents.get_owner(agent)
        self.cluster.get_checker(PollChecker).compare_polls(agent, owner, fault)


class CycleSequenceMachine(CycleSequences, LiveHandles):  # type: ignore[misc]
    """An agent's cycles are numbered in order, and a stale cycle has no effect."""
