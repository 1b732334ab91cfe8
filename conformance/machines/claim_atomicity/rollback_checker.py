"""Checks how an incomplete resume is undone, by a rollback or by reconciliation."""

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.literals import format_result
from pytest_sema.conformance.machines.claim_atomicity import parked_clauses as clauses
from pytest_sema.conformance.machines.claim_atomicity.reservation_checker import is_reserved_by
from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import (
    MAX_AGE_MS,
    Checker,
    Operation,
    ReplicaCluster,
)
from pytest_sema.conformance.machines.registry.entities import Agent, Replica
from pytest_sema.conformance.machines.registry.hooks import Event, on
from pytest_sema.conformance.machines.registry.store_model import (
    TERMINAL_STATUSES,
    RowChange,
    format_row,
    get_claim_state,
    get_ownership,
    is_parked_on,
)
from pytest_sema.conformance.machines.registry.transitions import list_live_tickets
from pytest_sema.conformance.values import Record


def _is_claim_stale(reconciliation: Operation, row: Record) -> bool:
    has_age_limit = reconciliation.args.get("claims_go_stale", True)
    return bool(has_age_limit and row["updatedAt"] < reconciliation.start_time - MAX_AGE_MS)


def _is_rolled_back(old: Record, new: Record | None) -> bool:
    return get_claim_state(new) == ("parked", get_ownership(old), None)


class RollbackChecker(Checker):
    """A claim is cleared only on a pending checkpoint, by its holder or once it is stale."""

    def __init__(self, cluster: ReplicaCluster) -> None:
        super().__init__(cluster)
        self._exited_tokens: set[str] = set()

    @on(Event.ROW_CHANGE)
    def check_parked_row_write(self, agent: Agent, change: RowChange) -> None:
        old, new = change.old, change.new
        if new["status"] == "parked":
            is_reused = new.get("checkpointToken") in self._exited_tokens
            expected = "no row to park again on a checkpoint that it has left"
            self.expect(clauses.ROLLBACK, not is_reused, expected, str(change))
        if old["status"] != "parked":
            return
        if not is_parked_on(new, old["checkpointToken"]):
            self._exited_tokens.add(old["checkpointToken"])
        elif "parkClaimId" in old and "parkClaimId" not in new:
            self._expect_authorized_clear(agent, change)

    def _expect_authorized_clear(self, agent: Agent, change: RowChange) -> None:
        old, token = change.old, change.old["checkpointToken"]
        rollbacks = self.cluster.list_in_flight(operations.roll_back_ticket, change.replica, agent)
        sweeps = self.cluster.list_in_flight(operations.reconcile_scope, change.replica)
        expected = "the reservation to stay until it is rolled back or stale"
        self.expect(clauses.ONE_RESERVATION, rollbacks or sweeps, expected, str(change))
        authorized = [
            *(undo for undo in rollbacks if undo.args["ticket"].claim_id == old["parkClaimId"]),
            *(sweep for sweep in sweeps if _is_claim_stale(sweep, old)),
        ]
        clause = clauses.RECONCILE_KEEPS_LIVE if sweeps else clauses.ROLLBACK
        self.expect(clause, authorized, expected, str(change))
        initial_statuses = {operation.get_checkpoint_status(token) for operation in authorized}
        self.expect(
            clauses.ROLLBACK,
            initial_statuses & {"pending", "missing"}
            and token in self.model.checkpoints
            and not change.changes_ownership,
            "a claim to be cleared only on a pending checkpoint, under the same owner",
            f"{change}; the checkpoint is {self.model.get_checkpoint_status(token)}",
        )

    @on(Event.RETURN, operations.approve_ticket)
    def record_approval(self, operation: Operation) -> None:
        ticket = operation.args["ticket"]
        if operation.result and operation.get_checkpoint_status(ticket.token) == "pending":
            ticket.approved_while_live = ticket in list_live_tickets(self.model, operation.agent)

    @on(Event.ROW_CHANGE)
    def check_approved_resume_is_not_failed(self, agent: Agent, change: RowChange) -> None:
        if not change.is_transition("parked", "failed"):
            return
        for ticket in agent.tickets:
            if ticket.claim_id == change.old.get("parkClaimId") and ticket.approved_while_live:
                is_stale = change.old["updatedAt"] < self.cluster.clock.now() - MAX_AGE_MS
                self.expect(
                    clauses.RECONCILE_KEEPS_LIVE,
                    ticket.rollback_started or is_stale,
                    "no failure of an approved resume whose claim is not stale",
                    str(change),
                )

    @on(Event.RETURN, operations.roll_back_ticket)
    def check_result_matches_checkpoint(self, operation: Operation) -> None:
        token = operation.args["ticket"].token
        old_status = operation.get_checkpoint_status(token)
        status = self.model.get_checkpoint_status(token)
        # A write can commit and still raise, so only a fault-free rollback implies the row's state.
        is_valid = {"rolled_back": old_status == "pending", "failed": status != "pending"}
        self.expect(
            clauses.ROLLBACK,
            is_valid.get(operation.result, True),
            "'rolled_back' only for a pending checkpoint, and 'failed' only for any other",
            f"{format_result(operation.result)}, with the checkpoint {status}",
        )

    @on(Event.ISOLATED_RETURN, operations.roll_back_ticket)
    def check_retry_writes_nothing(self, operation: Operation) -> None:
        if operation.result == "retry" and not operation.fault.endswith("after write"):
            writes = "; ".join(
                str(change)
                for change in operation.changes
                if change.old["handle"] == operation.agent.id
                and get_claim_state(change.old) != get_claim_state(change.new)
            )
            self.expect(clauses.ROLLBACK, not writes, "'retry' to write nothing", writes)

    @on(Event.FAULT_FREE_RETURN, operations.roll_back_ticket)
    def check_rolled_back_row(self, operation: Operation) -> None:
        ticket, result = operation.args["ticket"], operation.result
        old, new = operation.row, self.model.rows.get(operation.agent.id)
        if old is None or new is None or old["status"] != "parked":
            return
        actual = f"{format_result(result)}, and {format_row(new)}"
        if not is_reserved_by(old, ticket):
            holds = get_claim_state(new) == get_claim_state(old)
            expected = f"a spent ticket not to change {format_row(old)}"
            self.expect(clauses.ROLLBACK, holds, expected, actual)
        elif operation.get_checkpoint_status(ticket.token) == "pending":
            holds = result == "rolled_back" and _is_rolled_back(old, new)
            expected = "'rolled_back', and a parked row with no claim"
            self.expect(clauses.ROLLBACK, holds, expected, actual)
        else:
            holds = result == new["status"] == "failed"
            self.expect(clauses.ROLLBACK, holds, "'failed', and a failed row", actual)
            replica, agent = operation.replica, operation.agent
            self._expect_terminal_handle(clauses.ROLLBACK, replica, agent, ticket.token)

    @on(Event.FAULT_FREE_RETURN, operations.reconcile_scope)
    def check_reconciled_rows(self, operation: Operation) -> None:
        for agent_id, old in operation.rows.items():
            agent = self.cluster.agents[agent_id]
            if old["status"] == "parked" and not agent.is_recreated:
                self._expect_reconciled(operation, agent, old)

    def _expect_reconciled(self, operation: Operation, agent: Agent, old: Record) -> None:
        token, new = old["checkpointToken"], self.model.rows.get(agent.id)
        status, is_claimed = self.model.get_checkpoint_status(token), "parkClaimId" in old
        actual = f"{format_row(new)}; it was {format_row(old)}, with its checkpoint {status}"
        is_resuming = is_claimed and not _is_claim_stale(operation, old)
        is_waiting = status == "pending" and not is_claimed
        is_local = old["writerId"] == operation.replica.writer_id
        if is_waiting or (is_resuming and status in ("pending", "resolved")):
            holds = get_claim_state(new) == get_claim_state(old)
            self.expect(clauses.RECONCILE_KEEPS_LIVE, holds, "an unchanged row", actual)
        elif is_local and operation.replica.get_view(agent) is None:
            return  # neither the pass over handles nor the pass over foreign rows must visit it
        elif status != "pending":
            holds = new is not None and new["status"] == "failed"
            self.expect(clauses.RECONCILE_FREES, holds, "a failed row", actual)
            self._expect_terminal_handle(clauses.RECONCILE_FREES, operation.replica, agent, token)
        elif not is_local:  # only the pass over foreign rows must clear a stale claim
            holds = _is_rolled_back(old, new)
            self.expect(clauses.RECONCILE_FREES, holds, "a stale claim to be cleared", actual)

    def _expect_terminal_handle(
        self, clause: Clause, replica: Replica, agent: Agent, token: str
    ) -> None:
        view = replica.get_view(agent)
        if view is not None and (view.status in TERMINAL_STATUSES or is_parked_on(view.row, token)):
            self.expect(clause, view.status in TERMINAL_STATUSES, "a terminal handle", view.status)
