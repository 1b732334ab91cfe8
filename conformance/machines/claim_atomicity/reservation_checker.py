"""Checks the forward path of a resume: reservation, checkpoint decision, flip and finalization."""

from pytest_sema.conformance.machines.claim_atomicity import parked_clauses as clauses
from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import Checker, Operation
from pytest_sema.conformance.machines.registry.entities import Agent, Run, Ticket
from pytest_sema.conformance.machines.registry.hooks import Event, on
from pytest_sema.conformance.machines.registry.store_model import (
    RowChange,
    format_row,
    get_ownership,
    is_parked_on,
)
from pytest_sema.conformance.machines.registry.transitions import is_revival
from pytest_sema.conformance.values import Record


def is_reserved_by(row: Record | None, ticket: Ticket) -> bool:
    return is_parked_on(row, ticket.token) and (row or {}).get("parkClaimId") == ticket.claim_id


class ReservationChecker(Checker):
    """One reservation wins, for an authorized caller, and one decision wins the checkpoint."""

    @on(Event.ROW_CHANGE)
    def check_reservation_write(self, agent: Agent, change: RowChange) -> None:
        old, new = change.old, change.new
        if old["status"] != "parked" or not is_parked_on(new, old["checkpointToken"]):
            return
        if new.get("parkClaimId") in (None, old.get("parkClaimId")):
            return
        requests = self.cluster.list_in_flight(operations.reserve_agent, change.replica, agent)
        self.expect(
            clauses.ONE_RESERVATION,
            "parkClaimId" not in old and requests and not change.changes_ownership,
            "a claim id only on an unreserved row, during claim_parked, under the same owner",
            str(change),
        )
        reasons = [self._get_refusal_reason(request, old) for request in requests]
        self.expect(clauses.BINDING, not all(reasons), f"a refusal, as {reasons[0]}", str(change))

    def _get_refusal_reason(self, request: Operation, row: Record) -> str | None:
        """A checkpoint that was decided during `request` may have been read as pending."""
        token, checkpoints = row["checkpointToken"], self.model.checkpoints
        if (caller := request.args.get("caller", operations.PARENT)) != operations.PARENT:
            return f"the caller is {caller!r}"
        if token not in checkpoints:
            return "the checkpoint is missing"
        if (status := request.get_checkpoint_status(token)) not in ("pending", "missing"):
            return f"the checkpoint was {status}"
        if checkpoints[token]["sessionId"] != row.get("sessionId"):
            return "the checkpoint belongs to another session"
        return None

    @on(Event.RETURN, operations.reserve_agent)
    def check_grant_is_stored(self, operation: Operation) -> None:
        if not operation.result.ok:
            return
        ticket, current_row = operation.result.ticket, self.model.rows.get(operation.agent.id)
        written_rows = (change.new for change in operation.changes)
        row = next((row for row in written_rows if row.get("parkClaimId") == ticket.claim_id), {})
        self.expect(
            clauses.ONE_RESERVATION,
            row.get("status") == "parked",
            "a grant only after its claim id is stored on a parked row",
            f"a grant of {ticket.claim_id}, with {format_row(current_row)}",
        )
        expected, actual = row.get("checkpointToken"), ticket.checkpoint_token
        self.expect(clauses.BINDING, actual == expected, f"token {expected}", actual)

    @on(Event.FAULT_FREE_RETURN, operations.reserve_agent)
    def check_reservation_result(self, operation: Operation) -> None:
        row, result = operation.row, operation.result
        if row is None or row["status"] != "parked":
            return
        if reason := self._get_refusal_reason(operation, row):
            self.expect(clauses.BINDING, not result.ok, f"a refusal, as {reason}", result)
        else:
            is_free = "parkClaimId" not in row
            expected = f"{'a grant' if is_free else 'a refusal'} for {format_row(row)}"
            self.expect(clauses.ONE_RESERVATION, result.ok == is_free, expected, result)

    @on(Event.CHECKPOINT_DECISION)
    def check_first_decision_wins(self, old_status: str, won: bool) -> None:
        is_pending = old_status == "pending"
        expected = f"{is_pending} for a checkpoint that is {old_status}"
        self.expect(clauses.ONE_DECISION, won == is_pending, expected, won)

    @on(Event.RETURN, operations.stop_agent)
    def check_stop_expires_checkpoint(self, operation: Operation) -> None:
        before, after = operation.view, operation.replica.get_view(operation.agent)
        if before and after and before.status == "parked" and before.seq == after.seq:
            status = self.model.get_checkpoint_status(before.row["checkpointToken"])
            self.expect(
                clauses.ONE_DECISION,
                after.status != "killed" or status in ("expired", "missing"),
                "a stop to kill a parked agent only by expiring its checkpoint",
                f"the agent is killed, and the checkpoint is {status}",
            )

    @on(Event.FAULT_FREE_RETURN, operations.stop_agent)
    def check_uncontended_stop_wins(self, operation: Operation) -> None:
        view = operation.view
        if view and operation.get_checkpoint_status(view.row.get("checkpointToken")) == "pending":
            status = operation.replica.get_status(operation.agent)
            expected = "killed, after an uncontended stop"
            self.expect(clauses.ONE_DECISION, status == "killed", expected, status)


class FlipChecker(Checker):
    """Only the live ticket flips a row, and the claim id stays until `finalize_resume`."""

    @on(Event.ROW_CHANGE)
    def check_flip_write(self, agent: Agent, change: RowChange) -> None:
        if not change.is_transition("parked", "running") or is_revival(self.cluster, agent, change):
            return
        flips = self.cluster.list_in_flight(operations.flip_ticket, change.replica, agent)
        tickets = [(flip.args["ticket"].token, flip.args["ticket"].claim_id) for flip in flips]
        claim_id = change.old.get("parkClaimId")
        self.expect(
            clauses.FLIP,
            (change.old["checkpointToken"], claim_id) in tickets,
            "a flip only for the ticket whose token and claim id are on the row",
            f"{change}, for tickets {tickets}",
        )
        keeps_claim = change.new.get("parkClaimId") == claim_id
        self.expect(clauses.FLIP, keeps_claim, "the flip to keep the claim id", str(change))

    @on(Event.ROW_CHANGE)
    def check_claim_id_of_running_row(self, agent: Agent, change: RowChange) -> None:
        is_same_run = change.is_transition("running", "running") and not change.changes_ownership
        if is_same_run and "parkClaimId" in change.changed_fields:
            is_finalized = get_ownership(change.old) in agent.finalized_ownerships
            self.expect(
                clauses.FLIP,
                is_finalized and "parkClaimId" not in change.new,
                "the claim id to be present until finalize_resume, and absent after it",
                str(change),
            )

    @on(Event.RETURN, operations.flip_ticket)
    def check_flip_is_stored(self, operation: Operation) -> None:
        if isinstance(operation.result, Run):
            self.expect(
                clauses.FLIP,
                any(change.is_transition("parked", "running") for change in operation.changes),
                "True only after the flip is stored",
                f"True, with {format_row(self.model.rows.get(operation.agent.id))}",
            )

    @on(Event.FAULT_FREE_RETURN, operations.flip_ticket)
    def check_flip_result(self, operation: Operation) -> None:
        ticket, flipped = operation.args["ticket"], bool(operation.result)
        if not is_reserved_by(operation.row, ticket):
            self.expect(clauses.FLIP, not flipped, f"False for {format_row(operation.row)}", True)
        elif operation.view and is_parked_on(operation.view.row, ticket.token):
            status = operation.replica.get_status(operation.agent)
            is_running = flipped and status == "running"
            self.expect(clauses.FLIP, is_running, "True, and running", f"{flipped}, and {status}")

    @on(Event.FAULT_FREE_RETURN, operations.finalize_resume)
    def check_finalize_clears_claim_id(self, operation: Operation) -> None:
        row = self.model.rows.get(operation.agent.id)
        if row and row["status"] == "running" and get_ownership(row) == operation.result.ownership:
            expected = "no claim id after finalize_resume"
            self.expect(clauses.FLIP, "parkClaimId" not in row, expected, format_row(row))
