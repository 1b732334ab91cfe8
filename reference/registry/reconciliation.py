"""Reconciling a parked row with the status of its checkpoint.

    checkpoint          no claim    fresh claim    stale or rolled-back claim
    pending             leave       leave          clear the claim
    resolved            fail        leave          fail
    expired, missing    fail        fail           fail

The checkpoint is read before the row. In the opposite order, a resumer could reserve and resolve
between the two reads, and its valid resume would look like "resolved with no claim".

A row is failed through its handle where this process manages one, so that polls, stops and the
store agree. Otherwise it is failed in the store under a new epoch, so that its owner's late write
cannot park it again.

A parked handle whose row another replica has resumed is evicted, not failed. Polls then read the
stored row.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Literal

import attrs

from pytest_sema.reference.quantities import require_limit
from pytest_sema.reference.registry.gateway import StoreUnreachableError
from pytest_sema.reference.registry.handle import AgentHandle
from pytest_sema.reference.registry.parking import ParkedClaimTicket, Parking
from pytest_sema.reference.registry.rows import (
    Outcome,
    Row,
    apply_patch,
    is_parked_on,
    is_terminal,
    make_takeover_patch,
    make_terminal_patch,
)

type Decision = Literal["pending", "resolved", "expired", "missing"]
type Verdict = Literal["leave", "clear_claim", "fail", "evict"]
type Disposition = Literal["rolled_back", "failed", "lost", "retry"]
type Policy = Callable[[Decision, Row | None], Verdict]
"""Receives the row only if the row has a claim on this checkpoint, otherwise None."""

_FAILURES: dict[Decision, tuple[str, str]] = {
    "expired": ("park.expired", "The agent's checkpoint expired before anyone decided it."),
    "missing": ("park.checkpoint_missing", "The agent's checkpoint no longer exists."),
    "resolved": (
        "park.outcome_unknown",
        "The agent's checkpoint was decided, but no resume took over this run. "
        "What was approved may or may not have happened.",
    ),
}


@attrs.frozen
class ReconcileReport:
    failed: int = 0
    rolled_back: int = 0


class Reconciliation(Parking):
    async def rollback_claim(self, ticket: ParkedClaimTicket) -> Disposition:
        """Release a reservation. `lost` means that `ticket` is no longer valid."""
        self._require_checkpoints("rollback_claim")
        policy = partial(self._choose_rollback_action, ticket)
        return await self._reconcile_row(
            ticket.agent_id, ticket.scope, ticket.checkpoint_token, policy
        )

    def _choose_rollback_action(
        self, ticket: ParkedClaimTicket, decision: Decision, claimed: Row | None
    ) -> Verdict:
        if claimed is None or claimed["parkClaimId"] != ticket.claim_id:
            return "leave"
        return "clear_claim" if decision == "pending" else "fail"

    async def reconcile_parked(
        self, scope: str, now: int | None = None, *, stale_claim_max_age_ms: int | None = None
    ) -> ReconcileReport:
        """Reconcile this process's parked handles, then the parked rows that it does not manage.

        With no `stale_claim_max_age_ms`, no claim is ever stale. Rows that cannot be read are
        skipped.
        """
        self._require_checkpoints("reconcile_parked")
        stale_before = None
        if stale_claim_max_age_ms is not None:
            require_limit("stale_claim_max_age_ms", stale_claim_max_age_ms)
            stale_before = self._resolve_time(now) - stale_claim_max_age_ms
        policy = partial(self._choose_reconcile_action, stale_before)
        counts: Counter[Disposition] = Counter()
        for list_rows in (self._list_parked_handles, self._list_unmanaged_parked_rows):
            for row in await list_rows(scope):
                token = row.get("checkpointToken")
                counts[await self._reconcile_row(row["handle"], scope, token, policy)] += 1
        return ReconcileReport(failed=counts["failed"], rolled_back=counts["rolled_back"])

    def _choose_reconcile_action(
        self, stale_before: int | None, decision: Decision, claimed: Row | None
    ) -> Verdict:
        if decision in ("expired", "missing"):
            return "fail"
        if claimed is None:
            return "leave" if decision == "pending" else "fail"
        if stale_before is None or claimed["updatedAt"] >= stale_before:
            return "leave"
        return "clear_claim" if decision == "pending" else "fail"

    async def _list_parked_handles(self, scope: str) -> list[Row]:
        rows = (handle.row for handle in self._table.with_status("parked"))
        return [row for row in rows if row["scope"] == scope]

    async def _list_unmanaged_parked_rows(self, scope: str) -> list[Row]:
        try:
            rows = await self._read(partial(self._gateway.list_by_scope, scope))
        except StoreUnreachableError as error:
            self._warn("reconcile_failed", None, f"scope {scope!r} could not be listed: {error}")
            return []
        return [row for row in rows if row["status"] == "parked" and not self._is_managed_here(row)]

    async def _reconcile_row(
        self, agent_id: str, scope: str, token: str | None, policy: Policy
    ) -> Disposition:
        reconcile = partial(self._apply_policy, agent_id, scope, token, policy)
        handle = self._get_local_handle(agent_id, scope)
        lane = None if handle is None else handle.lane
        # Run as a lane step, so that it cannot interleave with a consume flip of this process.
        task = self._store_calls.start(reconcile) if lane is None else lane.run(reconcile)
        try:
            disposition = await task
        except StoreUnreachableError as error:
            self._warn("reconcile_failed", agent_id, f"the row is unchanged: {error}")
            return "retry"
        if lane is not None:
            await lane.drain()
        return disposition

    async def _apply_policy(
        self, agent_id: str, scope: str, token: str | None, policy: Policy
    ) -> Disposition:
        checkpoint = await self._read_checkpoint(token) if token else None
        decision: Decision = "missing" if checkpoint is None else checkpoint["status"]

        def decide(row: Row | None) -> Row | Verdict:
            if row is None or not (is_parked_on(row, token) or self._is_unacknowledged_flip(row)):
                verdict = policy(decision, None)
                return "evict" if verdict == "fail" and self._is_resumed_elsewhere(row) else verdict
            # A row that has flipped can never be parked again, regardless of its checkpoint.
            effective_decision = "resolved" if row["status"] == "running" else decision
            verdict = policy(effective_decision, row if row.get("parkClaimId") else None)
            if verdict == "clear_claim":
                return apply_patch(row, {"parkClaimId": None})
            if verdict == "fail" and not self._is_managed_here(row):
                return self._build_failed_row(row, effective_decision)
            return verdict

        result = await self._gateway.rewrite(agent_id, scope, decide)
        handle = self._get_parked_handle(agent_id, scope, token)
        if isinstance(result, dict):
            return self._apply_stored_row(handle, result)
        if result == "fail" and handle is not None:
            self._end(handle, _build_failure(decision))
            return "failed"
        if result == "evict" and handle is not None and not self._is_locked(agent_id):
            self._evict(handle)
            self._notify_watchers(handle)
        return "lost"

    def _is_resumed_elsewhere(self, row: Row | None) -> bool:
        if row is None or self._is_managed_here(row):
            return False
        handle = self._get_local_handle(row["handle"], row["scope"])
        return handle is not None and row["seq"] > handle.row["seq"]

    def _build_failed_row(self, row: Row, decision: Decision) -> Row:
        ended = make_terminal_patch(row, _build_failure(decision), self.clock.now(), self._new_id())
        return apply_patch(row, {**ended, **make_takeover_patch(row, self.writer_id)})

    def _apply_stored_row(self, handle: AgentHandle | None, stored: Row) -> Disposition:
        if not is_terminal(stored):
            return "rolled_back"
        if handle is not None:
            self._rebind_handle(handle, stored)
            self._notify_watchers(handle)
        return "failed"

    def _is_managed_here(self, row: Row) -> bool:
        handle = self._get_local_handle(row["handle"], row["scope"])
        lane = None if handle is None else handle.lane
        return lane is not None and not lane.retired and lane.owns(row)

    def _is_unacknowledged_flip(self, row: Row) -> bool:
        """Whether this process's consume flip raised but committed, so that no run started."""
        handle = self._get_local_handle(row["handle"], row["scope"])
        return (
            row["status"] == "running"
            and row["writerId"] == self.writer_id
            and row.get("parkClaimId") is not None
            and not (handle is not None and handle.status == "running")
            and not self._is_managed_here(row)
        )


def _build_failure(decision: Decision) -> Outcome:
    code, error = _FAILURES[decision]
    return Outcome("failed", error=error, error_code=code, stopped_by="system")
