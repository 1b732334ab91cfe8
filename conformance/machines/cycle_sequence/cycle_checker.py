"""Checks the boundaries of cycles: their numbers, their outcomes, and late writes and calls."""

from typing import Any

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.machines.cycle_sequence import cycle_clauses as clauses
from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import Checker, Operation, ReplicaCluster
from pytest_sema.conformance.machines.registry.entities import Agent
from pytest_sema.conformance.machines.registry.hooks import Event, on
from pytest_sema.conformance.machines.registry.store_model import (
    TERMINAL_STATUSES,
    RowChange,
    format_row,
    get_ownership,
)
from pytest_sema.conformance.machines.registry.transitions import is_revival, list_live_tickets
from pytest_sema.conformance.values import Record
from pytest_sema.reference.registry import Outcome


def get_outcome_fields(row: Record) -> dict[str, Any]:
    return {field: row.get(field) for field in ("status", "result", "completionId")}


class SequenceChecker(Checker):
    """`seq` starts at 1, and only a revival or a flip increments it."""

    @on(Event.ROW_CREATE)
    def check_initial_seq(self, agent: Agent, row: Record) -> None:
        if not agent.spawned_with_fault:
            self.expect(clauses.INITIAL_SEQ, row["seq"] == 1, "a new row at seq 1", format_row(row))

    @on(Event.ROW_CHANGE)
    def check_seq_increment(self, agent: Agent, change: RowChange) -> None:
        # After a spawn with a fault, the owner may still be bringing the row up to date.
        if agent.spawned_with_fault and not change.changes_ownership:
            return
        if is_revival(self.cluster, agent, change):
            clause, increment = clauses.INITIAL_SEQ, 1
        elif "parked" in (change.old["status"], change.new["status"]):
            clause, increment = clauses.FLIP_SEQ, int(change.is_transition("parked", "running"))
        else:
            return
        expected = change.old["seq"] + increment
        self.expect(clause, change.new["seq"] == expected, f"seq {expected}", str(change))

    def _expect_seq(self, clause: Clause, operation: Operation, expected: int, reason: str) -> None:
        actual = operation.registry.cycle_seq(operation.agent.id)
        self.expect(clause, actual == expected, f"cycle_seq {expected} {reason}", actual)

    @on(Event.RETURN, operations.spawn_agent)
    def check_seq_after_spawn(self, operation: Operation) -> None:
        self._expect_seq(clauses.INITIAL_SEQ, operation, 1, "after a spawn")

    @on(Event.RETURN, operations.wake_agent)
    def check_seq_after_wake(self, operation: Operation) -> None:
        if claim := operation.won_claim:
            seq = claim.new["seq"]
            self._expect_seq(clauses.INITIAL_SEQ, operation, seq, "as on the claimed row")

    @on(Event.RETURN, operations.park_agent)
    def check_seq_after_park(self, operation: Operation) -> None:
        assert operation.run is not None
        seq = operation.run.seq + 1
        self._expect_seq(clauses.FLIP_SEQ, operation, seq, "for the run that a flip will start")

    @on(Event.FAULT_FREE_RETURN, operations.approve_ticket)
    def check_seq_before_flip(self, operation: Operation) -> None:
        row, agent = operation.row, operation.agent
        is_live = operation.args["ticket"] in list_live_tickets(self.model, agent)
        if is_live and row and operation.replica.get_status(agent) == row["status"] == "parked":
            self._expect_seq(clauses.FLIP_SEQ, operation, row["seq"] + 1, "before the flip")

    @on(Event.RETURN, operations.flip_ticket)
    def check_seq_after_flip(self, operation: Operation) -> None:
        if claim := operation.won_claim:
            self._expect_seq(clauses.FLIP_SEQ, operation, claim.new["seq"], "as on the flipped row")


class OutcomeChecker(Checker):
    """A cycle's first outcome is final, in the handle and in the row."""

    @on(Event.ROW_CHANGE)
    def check_stored_outcome_is_final(self, agent: Agent, change: RowChange) -> None:
        if change.changes_ownership or agent.spawned_with_fault or agent.is_presumed_dead:
            return
        if change.old["status"] in TERMINAL_STATUSES:
            old, new = get_outcome_fields(change.old), get_outcome_fields(change.new)
            self.expect(clauses.FIRST_OUTCOME_WINS, old == new, f"the row to keep {old}", new)

    @on(Event.RETURN, operations.finish_run)
    def check_settle_result(self, operation: Operation) -> None:
        before, after = operation.view, operation.replica.get_view(operation.agent)
        outcome, returned_status = operation.result
        if before.status in TERMINAL_STATUSES:
            expected = (before.status, before.status, before.row.get("result"))
        else:
            expected = (outcome.status, outcome.status, outcome.result)
        actual = (returned_status, after.status, after.row.get("result"))
        message = f"return value, status and result {expected}"
        self.expect(clauses.FIRST_OUTCOME_WINS, actual == expected, message, actual)


class StaleCycleChecker(Checker):
    """The writes and calls of an earlier cycle have no effect on a later one."""

    def __init__(self, cluster: ReplicaCluster) -> None:
        super().__init__(cluster)
        self._writes_by_note: dict[str, Operation] = {}

    @on(Event.RETURN, operations.write_note)
    def record_note(self, operation: Operation) -> None:
        self._writes_by_note[operation.result] = operation

    @on(Event.ROW_CHANGE)
    def check_note_commits_in_its_cycle(self, agent: Agent, change: RowChange) -> None:
        write = self._writes_by_note.get(change.new.get("note", ""))
        if write is None or write.run is None or "note" not in change.changed_fields:
            return
        if is_revival(self.cluster, agent, change):
            # A claim may include the writes that were pending when it began.
            wakes = self.cluster.list_in_flight(operations.wake_agent, change.replica, agent)
            holds = write.serial < min(wake.serial for wake in wakes)
        else:
            # A flip keeps the handle, and therefore its queued writes.
            ownership = get_ownership(change.old)
            holds = (
                ownership == write.run.ownership
                or (write.replica.index == change.replica and ownership in agent.flipped_ownerships)
                or (change.old["status"] == "parked" and change.changes_ownership)
            )
        self.expect(
            clauses.STALE_WRITES,
            holds,
            f"a write of cycle {write.run.seq} to commit only under {write.run.ownership}",
            f"it committed when {change}",
        )

    async def call_with_stale_stamp(self, operation: Operation, call: str) -> None:
        agent, run, registry = operation.agent, operation.run, operation.registry
        stale_run = operation.replica.previous_runs.get(agent.id)
        if stale_run is None or run is None or operation.view is None:
            return
        if call == "attach":
            registry.attach_notify(agent.id, stale_run.receive_message, stale_run.stamp)
        elif call == "settle":
            registry.settle(agent.id, Outcome("killed"), stale_run.stamp)
        else:
            registry.settle_revived(agent.id, stale_run.stamp, Outcome("killed"))
        expected, status = operation.view.status, operation.replica.get_status(agent)
        self.expect(clauses.STALE_CALLS, status == expected, f"status {expected}", status)
        if status == "running":
            message = {"id": operation.serial}
            await registry.deliver(agent.id, operations.make_access(self.cluster), message)
            recipients = [cycle.seq for cycle in (stale_run, run) if message in cycle.inbox]
            self.expect(
                clauses.STALE_CALLS,
                recipients == [run.seq],
                f"a message to reach only cycle {run.seq}",
                f"it reached cycles {recipients}",
            )
