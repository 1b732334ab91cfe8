"""The claim atomicity machine: at most one holder has a claim.

resume-claims     a journal's claims, called directly
workflow-resume   two workflow engines that share a journal and a run store
workflow-runs     one workflow engine on stub stores
parked-claims     registries that compete for a parked or finished agent
durable-rows      scripted registry scenarios
"""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition

from pytest_sema.conformance.concurrency.tracer import ANY_LOCATION
from pytest_sema.conformance.contract import Need
from pytest_sema.conformance.contracts.journal.claims import CLAIM, claim, release
from pytest_sema.conformance.machines.claim_atomicity import (
    parked_clauses,
    resume_clauses,
    run_clauses,
    run_scenarios,
)
from pytest_sema.conformance.machines.claim_atomicity.durable_rows import DurableRows
from pytest_sema.conformance.machines.claim_atomicity.ownership_checker import OwnershipChecker
from pytest_sema.conformance.machines.claim_atomicity.reap_checker import ReapChecker
from pytest_sema.conformance.machines.claim_atomicity.reservation_checker import (
    FlipChecker,
    ReservationChecker,
)
from pytest_sema.conformance.machines.claim_atomicity.resume_driver import ResumeDriver
from pytest_sema.conformance.machines.claim_atomicity.resume_model import check_replay
from pytest_sema.conformance.machines.claim_atomicity.rollback_checker import RollbackChecker
from pytest_sema.conformance.machines.claim_atomicity.stubs import FAILING, OVERSIZE
from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import MAX_AGE_MS
from pytest_sema.conformance.machines.registry.operations import (
    CHECKPOINTS,
    OWN_CHECKPOINT,
    PARENT,
    POLICIES,
    UNAUTHORIZED_CALLERS,
)
from pytest_sema.conformance.machines.registry.part import AGENT, FAULT, REPLICA, RegistryPart
from pytest_sema.conformance.machines.support.base import rule
from pytest_sema.conformance.machines.support.claim_rules import REPLICAS, RUNS, SOURCES, ClaimRules
from pytest_sema.conformance.machines.support.fault_injection import NO_FAULT
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.program import Case, ScheduleEntry
from pytest_sema.conformance.values import Record

# One letter per agent: "x" fails, and "z" has a result too large to journal.
SCRIPTS = st.sampled_from(["ab", "a", "aa", "aba", "aab", "abab", "bba", "axa", "", "aza", "aaa"])
RUN_INDEXES = st.sampled_from([0, 0, 0, -1, -1, 1])
MOSTLY_FALSE = st.sampled_from([False, False, False, False, True])


class ResumeClaims(ClaimRules):
    """Each source and scope has at most one live holder, however the calls overlap.

    It inherits the rules `claim` and `release`. The journal's contract checks every call.
    """

    name = "resume-claims"
    machine = "claim_atomicity_machine"
    requires = (CLAIM,)

    @rule(holder=RUNS, source=SOURCES)
    def a_rival_releases(self, holder: str, source: str) -> None:
        """A run claims twice; then another run releases that claim and requests it."""
        holder_claim, rival_claim = claim(holder, source), claim("rival", source)
        self._call_alternately(holder_claim, holder_claim, release("rival", source), rival_claim)

    @rule(paused_at=st.integers(1, 16), replica=REPLICAS)
    def two_runs_claim_at_once(self, paused_at: int, replica: int) -> None:
        """One claim is suspended at preemption point `paused_at` while a second one runs."""
        subject = self.context.get_executor("journal").subject
        if not subject.get_unverified_reason([Need.OVERLAP]):
            handle_index = self.store("journal", replica or subject.capabilities.confined).index
            actors = [[claim("x")], [claim("y").with_handle(handle_index)]]
            race = Case([], actors, [claim("z")], (ScheduleEntry(0, ANY_LOCATION, paused_at),))
            self.box("journal").run_isolated_case(race)


class WorkflowResume(RuntimePart):
    """Two engines never both execute one resume, and a resume repeats no journaled call.

    `source` indexes the runs in order of admission. A run that `waits` stays active until
    `end_workflow`.
    """

    name = "workflow-resume"
    machine = "claim_atomicity_machine"
    kinds = ("journal", "runs")
    components = ("workflow_engine",)
    clauses = resume_clauses.CLAUSES
    steps = 8

    def __init__(self) -> None:
        super().__init__()
        self.workflows = ResumeDriver(self)

    @rule(script=SCRIPTS, parallel=st.booleans(), waits=MOSTLY_FALSE, without_claims=st.booleans())
    def start_workflow(
        self,
        script: str = "ab",
        parallel: bool = False,
        waits: bool = False,
        without_claims: bool = False,
    ) -> None:
        """Start a run; `without_claims` hides the claim methods from it and its resumes."""
        self.workflows.start_run(script, parallel, waits, without_claims)

    @rule(
        source=RUN_INDEXES,
        script=st.none() | SCRIPTS,
        engine=st.integers(0, 1),
        waits=st.sampled_from([True, True, False]),
        other_scope=MOSTLY_FALSE,
        load_fails=MOSTLY_FALSE,
    )
    def resume_workflow(
        self,
        source: int = 0,
        script: str | None = None,
        engine: int = 1,
        waits: bool = False,
        other_scope: bool = False,
        load_fails: bool = False,
    ) -> None:
        """Resume a run on either engine, with `script` or else with the source's script."""
        source_run = self.workflows.get_run(source)
        if other_scope and source_run in self.workflows.active_runs:
            return  # whether an engine refuses this is unspecified
        run = self.workflows.create_resume(source_run, script, waits, other_scope)
        self.workflows.launch_resume(run, engine, load_fails)

    @precondition(lambda self: self.workflows.active_runs)
    @rule(how=st.sampled_from(resume_clauses.ENDINGS), which=st.sampled_from([-1, 0]))
    def end_workflow(self, how: str = "completes", which: int = -1) -> None:
        """End an active run: it reports its true outcome and releases its claim."""
        if active_runs := self.workflows.active_runs:
            self.workflows.end_run(active_runs[which % len(active_runs)], how)

    @rule(source=RUN_INDEXES)
    def another_process_resumes(self, source: int = 0) -> None:
        """Another process requests a run's claim from the journal, or releases the one it holds."""
        source_run = self.workflows.get_run(source)
        if not source_run.without_claims:
            self.workflows.toggle_remote_claim(source_run)

    @precondition(lambda self: self.workflows.unchecked_conflicts)
    @invariant()
    def check_mutual_exclusion(self) -> None:
        """No resume executes while its source is active or its claim is held."""
        while self.workflows.unchecked_conflicts:
            run, clause_id = self.workflows.unchecked_conflicts.pop(0)
            self.workflows.expect_refused(run, clause_id, "it is already in progress")

    @precondition(lambda self: self.workflows.unchecked_records)
    @invariant()
    def check_recorded_outcomes(self) -> None:
        """Every run that has ended has its outcome in the run store within a minute."""
        self.workflows.check_records()

    @precondition(lambda self: self.workflows.unchecked_replays)
    @invariant()
    def check_replayed_prefixes(self) -> None:
        """Every run replays exactly the unchanged, journaled prefix of its source's calls."""
        while self.workflows.unchecked_replays:
            check_replay(self, self.workflows.unchecked_replays.pop(0))

    @precondition(lambda self: self.workflows.active_runs)
    @invariant()
    def check_workflow_timeouts(self) -> None:
        """No run is active after its timeout."""
        while run := self.workflows.find_overdue_run():
            self.workflows.expect_ended(run, "times out")
            self.workflows.check_records()


class WorkflowRuns(RuntimePart):
    """An engine follows the claim protocol, and journals and records each run accurately.

    Each rule is a complete scenario on new stub stores, so no state remains for an invariant.
    """

    name = "workflow-runs"
    machine = "claim_atomicity_machine"
    components = ("workflow_engine",)
    clauses = run_clauses.CLAUSES
    steps = 2

    @rule(
        answer=st.sampled_from(["granted", "refused", "raises"]),
        holder=st.sampled_from([None, "run-7", "run-7\r\n\x00"]),
        aborted_first=st.booleans(),
    )
    def claim_is_answered(
        self, answer: str = "granted", holder: str | None = None, aborted_first: bool = False
    ) -> None:
        """A resume waits for its claim, and releases it once if and only if it was granted."""
        run_scenarios.check_claim_protocol(self, answer, holder, aborted_first)

    @rule(changed=st.booleans())
    def spec_is_rewritten(self, changed: bool = False) -> None:
        """A resume replays a spec whose keys are reordered, but not one with a `changed` value."""
        run_scenarios.check_call_keys(self, changed)

    @rule()
    def script_ignores_a_failed_append(self) -> None:
        """A failed append fails the run, although the script catches the error."""
        run_scenarios.check_failed_append(self)

    @rule(agent=st.sampled_from([FAILING, FAILING, OVERSIZE]))
    def replay_is_stopped_by(self, agent: str = OVERSIZE) -> None:
        """A resume reports whether a failed or an oversize result stopped its replay."""
        run_scenarios.check_replay_stop(self, agent)

    @rule(field=st.sampled_from(["result", "structuredOutput"]))
    def output_is_oversize(self, field: str = "result", character: str = "範") -> None:
        """A result is oversize by its UTF-8 bytes, whichever `field` holds them."""
        run_scenarios.check_oversize_output(self, field, character)

    @rule()
    def result_is_replayed(
        self,
        output: Record | None = None,
        scope: str = "s",
        name: str | None = None,
        timeout_ms: int = 86_400_000,
    ) -> None:
        """A resume with these options replays results whose payload fields are `output`."""
        run_scenarios.check_verbatim_replay(
            self, output or {}, scope=scope, name=name, total_timeout_ms=timeout_ms
        )

    @rule(resumes=st.booleans())
    def finished_run_id_is_reused(self, resumes: bool = False) -> None:
        """A run with the id of a finished run leaves that run's journal unchanged."""
        run_scenarios.check_finished_run_id(self, resumes)

    @rule()
    def run_id_is_reused(self) -> None:
        """A run with the id of an active run is refused, and the active run completes."""
        run_scenarios.check_duplicate_run_id(self)

    @rule()
    def script_outlives_its_run(self) -> None:
        """A script that ignores an abort can start no agent after its run has ended."""
        run_scenarios.check_orphaned_script(self)

    @rule()
    def run_has_no_options(self) -> None:
        """A run and its resume complete without options or a run store, under distinct ids."""
        run_scenarios.check_default_options(self)

    @rule(
        script=st.text("aaaxP.", max_size=24),  # "P" starts a phase, and "." pauses
        agent_ms=st.sampled_from([0, 3, 30]),
        store_ms=st.sampled_from([0, 10]),
    )
    def run_is_watched(self, script: str = "a", agent_ms: int = 0, store_ms: int = 0) -> None:
        """A run's row is up to date a minute into each pause, and a minute after its end."""
        run_scenarios.check_progress(self, script, agent_ms, store_ms)

    @rule(trouble=st.sampled_from(run_clauses.RUN_STORE_FAULTS))
    def run_store_is_broken(self, trouble: str = "put raises") -> None:
        """A run completes although its run store raises errors or rejects updates."""
        run_scenarios.check_run_store_fault(self, trouble)


_CALLER = st.sampled_from([PARENT, PARENT, PARENT, *UNAUTHORIZED_CALLERS])
_DECISION = st.sampled_from(["none", "none", "resolve", "resolve", "expire"])
_RACING_ACTS = st.sampled_from(
    [["reserve", "reserve"], ["wake", "wake"], ["reap", "wake"], ["stop", "approve"]]
)


class ParkedClaims(RegistryPart):
    """One claim on a parked or finished agent wins, and a losing claim changes nothing."""

    name = "parked-claims"
    machine = "claim_atomicity_machine"
    kinds = cluster_kinds = ("agents", "checkpoints")
    components = ("registry",)
    clauses = parked_clauses.CLAUSES
    store_clause = parked_clauses.STORE_CONSISTENCY
    checker_types = OwnershipChecker, ReapChecker, RollbackChecker, ReservationChecker, FlipChecker

    @rule(agent=AGENT, acts=_RACING_ACTS, first_on=REPLICA)
    def contest_agent(self, acts: list[str], agent: str = "a", first_on: int = 0) -> None:
        """Race two acts, so that both replicas have read the row before either writes."""
        self.agents.overlap_acts(acts, agent, "before write", first_on, 1 - first_on)

    @rule(agent=AGENT, replica=REPLICA, caller=_CALLER, decision=_DECISION, trouble=FAULT)
    def reserve_agent(
        self,
        agent: str = "a",
        replica: int = 0,
        caller: str = PARENT,
        decision: str = "none",
        trouble: str = NO_FAULT,
    ) -> None:
        """Reserve a parked agent as `caller`, after `decision` is applied to its checkpoint."""
        target = self.agents.prepare_agent(agent, "parked", replica, decision)
        self.agents.perform_on(replica, operations.reserve_agent, target, trouble, caller=caller)

    @rule(agent=AGENT, checkpoint=st.sampled_from(CHECKPOINTS), replica=REPLICA, trouble=FAULT)
    def park_and_reserve(
        self,
        agent: str = "a",
        checkpoint: str = OWN_CHECKPOINT,
        replica: int = 0,
        trouble: str = NO_FAULT,
    ) -> None:
        """Park an agent under `trouble`, reserve it, then write to its row from its owner."""
        target = self.agents.prepare_agent(agent, "running")
        self.agents.perform_on_owner(operations.park_agent, target, trouble, checkpoint=checkpoint)
        self.agents.perform_act("reserve", target := self.agents.get_or_spawn(agent), replica)
        self.agents.perform_on_owner(operations.write_note, target)

    @rule(agent=AGENT, decision=_DECISION, replica=REPLICA, trouble=FAULT)
    def roll_back_agent(
        self, agent: str = "a", decision: str = "none", replica: int = 0, trouble: str = NO_FAULT
    ) -> None:
        """Roll back a reservation, after `decision` is applied to its checkpoint."""
        target = self.agents.prepare_agent(agent, "reserved", replica, decision)
        self.agents.perform_act("roll back", target, replica, trouble)

    @rule(agent=AGENT, move=st.sampled_from(["flip", "roll_back"]), replica=REPLICA)
    def use_spent_ticket(self, move: str, agent: str = "a", replica: int = 0) -> None:
        """Use a ticket that was rolled back, after the other replica has reserved the agent."""
        self.agents.use_spent_ticket(move, self.agents.prepare_agent(agent, "reserved", replica))

    @rule(agent=AGENT, trouble=FAULT)
    def finalize_agent(self, agent: str = "a", trouble: str = NO_FAULT) -> None:
        """Finalize a resume after its flip."""
        self.agents.perform_from_state("flipped", operations.finalize_resume, agent, trouble)

    @rule(
        agent=AGENT,
        state=st.sampled_from(["parked", "parked", "reserved", "approved"]),
        decision=_DECISION,
        wait=st.booleans(),
        claims_go_stale=st.sampled_from([True, True, False]),
        replica=REPLICA,
        trouble=FAULT,
    )
    def reconcile_agents(
        self,
        agent: str = "a",
        state: str = "parked",
        decision: str = "none",
        wait: bool = False,
        claims_go_stale: bool = True,
        replica: int = 0,
        trouble: str = NO_FAULT,
    ) -> None:
        """Reconcile the scope with an agent in `state`. With `wait`, its claim is stale."""
        target = self.agents.prepare_agent(agent, state, decision=decision)
        if wait:
            self.cluster.advance_time(MAX_AGE_MS + 1)
        reconcile = operations.reconcile_scope
        self.agents.perform_on(replica, reconcile, target, trouble, claims_go_stale=claims_go_stale)

    @rule(agent=AGENT, caller=st.sampled_from(UNAUTHORIZED_CALLERS), replica=REPLICA)
    def wake_as(self, caller: str, agent: str = "a", replica: int = 0) -> None:
        """Try to revive a finished agent as a caller without access."""
        target = self.agents.prepare_agent(agent, "finished")
        self.agents.perform_on(replica, operations.wake_agent, target, caller=caller)

    @rule(agent=AGENT, policy=st.sampled_from(list(POLICIES)), replica=REPLICA, trouble=FAULT)
    def reap_agents(
        self, policy: str, agent: str = "a", replica: int = 0, trouble: str = NO_FAULT
    ) -> None:
        """Finish an agent, then reap the scope under `policy`."""
        target = self.agents.prepare_agent(agent, "finished")
        self.agents.perform_on(replica, operations.reap_scope, target, trouble, policy=policy)

    @rule(agent=AGENT, holder=st.sampled_from(parked_clauses.WINDOW_HOLDERS))
    def contend_for_claim_window(self, holder: str, agent: str = "a") -> None:
        """Try to claim, reap and collect an agent while `holder` has its claim window."""
        self.cluster.get_checker(OwnershipChecker).contend_for_window(self.agents, agent, holder)

    @rule(agent=AGENT, after=st.sampled_from(["anything", "a wake", "a spawn"]), trouble=FAULT)
    def probe_row(self, agent: str = "a", after: str = "anything", trouble: str = NO_FAULT) -> None:
        """Call the row probe, optionally after a revival or after a spawn whose `put` fails."""
        if after == "a wake":
            self.agents.perform_from_state("finished", operations.wake_agent, agent)
        elif after == "a spawn":
            self.agents.spawn_agent(agent, fault="outage before write")
        self.agents.perform_on_owner(operations.probe_row, self.agents.get_or_spawn(agent), trouble)


class ClaimAtomicityMachine(ResumeClaims, WorkflowResume, WorkflowRuns, ParkedClaims, DurableRows):  # type: ignore[misc]
    """At most one holder has a claim, on a run's journal or on a parked agent."""
