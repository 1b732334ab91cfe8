"""Checks the ownership of rows: write lanes, revivals, row probes and the claim window."""

from pytest_sema.conformance.machines.claim_atomicity import parked_clauses as clauses
from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import (
    MAX_AGE_MS,
    Checker,
    Operation,
    ReplicaCluster,
)
from pytest_sema.conformance.machines.registry.driver import ACTS, AgentDriver
from pytest_sema.conformance.machines.registry.entities import Agent, Replica, Run
from pytest_sema.conformance.machines.registry.hooks import Event, on
from pytest_sema.conformance.machines.registry.store_model import (
    TERMINAL_STATUSES,
    RowChange,
    format_row,
    get_ownership,
)
from pytest_sema.conformance.machines.registry.transitions import is_presumed_death, is_revival

_RESERVATION_FIELDS = {"parkClaimId", "updatedAt"}
_OUTCOME_FIELDS = {"endedAt", "result", "error", "errorCode", "stoppedBy", "completionId"}
_REVIVED = "a revival"


def _is_authorized(wake: Operation) -> bool:
    return bool(wake.args.get("caller", operations.PARENT) == operations.PARENT)


class OwnershipChecker(Checker):
    """Only a row's owner writes it, and one revival wins the next epoch."""

    def __init__(self, cluster: ReplicaCluster) -> None:
        super().__init__(cluster)
        self._is_window_held = False

    @on(Event.ROW_CHANGE)
    def check_writer(self, agent: Agent, change: RowChange) -> None:
        if is_revival(self.cluster, agent, change):
            self._expect_valid_revival(agent, change)
        elif not is_presumed_death(self.cluster, change):
            self._expect_authorized_write(change)

    def _expect_authorized_write(self, change: RowChange) -> None:
        old, new = change.old, change.new
        is_owner = old["writerId"] == self.cluster.replicas[change.replica].writer_id
        is_parked = old["status"] == "parked"
        if change.changes_ownership:
            holds = (is_owner or is_parked) and new["writerEpoch"] > old["writerEpoch"]
        else:
            holds = is_owner or (is_parked and change.changed_fields <= _RESERVATION_FIELDS)
        expected = "a write only by the row's owner, or by a claim under a later epoch"
        self.expect(clauses.OWNER_WRITES, holds, expected, str(change))

    def _expect_valid_revival(self, agent: Agent, change: RowChange) -> None:
        old, new, replica = change.old, change.new, self.cluster.replicas[change.replica]
        # The row may lag behind a run that this replica has seen end.
        may_lag = old["status"] == "parked" or old["writerId"] == replica.writer_id
        wakes = self.cluster.list_in_flight(operations.wake_agent, change.replica, agent)
        had_terminal_handle = any(
            wake.view and wake.view.status in TERMINAL_STATUSES for wake in wakes
        )
        self.expect(
            clauses.ONE_REVIVAL,
            (old["status"] in TERMINAL_STATUSES or (may_lag and had_terminal_handle))
            and get_ownership(new) == (replica.writer_id, old["writerEpoch"] + 1),
            "a claim only on a finished agent, for this writer, at the next epoch",
            str(change),
        )
        stale_fields = sorted(_OUTCOME_FIELDS & new.keys())
        expected = "the previous cycle's outcome fields to be cleared"
        self.expect(clauses.ONE_REVIVAL, not stale_fields, expected, stale_fields)
        status = replica.get_status(agent)
        expected = "the handle to stay finished until the claim commits"
        self.expect(clauses.ONE_REVIVAL, status != "running", expected, status)

    @on(Event.RETURN, operations.wake_agent)
    def check_revival_is_stored(self, operation: Operation) -> None:
        if not isinstance(operation.result, Run):
            return
        agent = operation.agent
        had_no_row = agent.spawned_with_fault and (operation.row is None or agent.is_deleted)
        self.expect(
            clauses.ONE_REVIVAL,
            (operation.won_claim or had_no_row) and _is_authorized(operation),
            "a revival only for a caller with access, and after its claim is stored",
            f"a revival, with {format_row(self.model.rows.get(agent.id))}",
        )

    @on(Event.ISOLATED_RETURN, operations.wake_agent)
    def check_refusal_starts_no_run(self, operation: Operation) -> None:
        view = operation.view
        if not isinstance(operation.result, Run) and view and view.status in TERMINAL_STATUSES:
            status = operation.replica.get_status(operation.agent)
            self.expect(clauses.ONE_REVIVAL, status != "running", "no run after a refusal", status)

    @on(Event.FAULT_FREE_RETURN, operations.wake_agent)
    def check_revival_result(self, operation: Operation) -> None:
        row, view = operation.row, operation.view
        if row is None or not _is_authorized(operation) or self._is_window_held:
            return
        actual = _REVIVED if isinstance(operation.result, Run) else operation.result.reason
        if row["status"] == "parked":
            expected = "still_running, as the row is parked"
            self.expect(clauses.ONE_REVIVAL, actual == "still_running", expected, actual)
        elif row["status"] in TERMINAL_STATUSES and (not view or view.status in TERMINAL_STATUSES):
            expected = f"a revival of {format_row(row)}"
            self.expect(clauses.ONE_REVIVAL, actual == _REVIVED, expected, actual)

    @on(Event.RETURN, operations.probe_row)
    def check_probe_of_missing_row(self, operation: Operation) -> None:
        if operation.agent.id not in self.model.rows and not operation.agent.is_deleted:
            expected = "False, as no put has committed"
            self.expect(clauses.PROBE, operation.result == (False,), expected, *operation.result)

    @on(Event.FAULT_FREE_RETURN, operations.probe_row)
    def check_probe_of_own_row(self, operation: Operation) -> None:
        row, run = operation.row, operation.run
        if row and run and get_ownership(row) == run.ownership:
            expected = f"True for the owner of {format_row(row)}"
            self.expect(clauses.PROBE, operation.result == (True,), expected, *operation.result)

    def contend_for_window(self, driver: AgentDriver, name: str, holder: str) -> None:
        """Let `holder` take a finished agent's claim window, then try each excluded operation."""
        cluster = self.cluster
        cluster.release_calls(cluster.delayed)
        agent = driver.prepare_agent(name, "running")
        replica = driver.get_owner(agent)
        if not cluster.is_quiescent or agent.is_recreated or driver.get_state(agent) != "running":
            return
        self._expect_begin_claim(agent, replica, False, "the agent is running")
        cluster.perform(operations.finish_run, agent, replica)
        if holder == "begin_claim":
            self._expect_begin_claim(agent, replica, True, "the agent has finished")
            self._expect_exclusion(agent, replica, holder)
            cluster.perform(operations.end_claim, agent, replica)
        else:
            cluster.perform(ACTS[holder].action, agent, replica, "delay before write")
            if cluster.has_delayed_call(agent):
                self._expect_exclusion(agent, replica, holder)
        cluster.release_calls(cluster.delayed)
        if holder == "wake":
            cluster.perform(operations.finish_run, agent, replica)
        self._expect_begin_claim(agent, replica, True, f"{holder} has released the window")
        cluster.perform(operations.end_claim, agent, replica)

    def _expect_begin_claim(
        self, agent: Agent, replica: Replica, expected: bool, reason: str
    ) -> None:
        (actual,) = self.cluster.perform(operations.begin_claim, agent, replica).result
        message = f"{expected} from begin_claim, as {reason}"
        self.expect(clauses.CLAIM_WINDOW, actual == expected, message, actual)

    def _expect_exclusion(self, agent: Agent, replica: Replica, holder: str) -> None:
        cluster, clause, reason = self.cluster, clauses.CLAIM_WINDOW, f"{holder} holds the window"
        self._expect_begin_claim(agent, replica, False, reason)
        self._is_window_held = True
        result = cluster.perform(operations.wake_agent, agent, replica).result
        self._is_window_held = False
        actual = _REVIVED if isinstance(result, Run) else getattr(result, "reason", "no result")
        self.expect(clause, actual == "recycling", f"recycling, as {reason}", actual)
        if holder == "reap":
            return
        cluster.perform(operations.reap_scope, agent, replica)
        has_row = agent.id in self.model.rows
        self.expect(clause, has_row, f"the row to stay, as {reason}", "it was reaped")
        cluster.advance_time(MAX_AGE_MS + 1)
        cluster.perform(operations.collect_handles, agent, replica)
        view = cluster.part.call_in_loop(lambda: replica.get_view(agent))
        self.expect(clause, view, f"the handle to stay, as {reason}", "it was collected")
