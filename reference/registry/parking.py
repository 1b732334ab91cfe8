"""Parking an agent on a checkpoint, and resuming it.

    park             running -> parked       the checkpoint must already exist
    claim_parked     still parked            one resumer's `parkClaimId` goes on the row
    (the caller resolves the checkpoint; a stop competes by expiring it)
    consume_parked   parked -> running       new writer, epoch and `seq`
    finalize_resume  running                 `parkClaimId` is cleared

A reservation does not transfer ownership, so it can be rolled back. Resolving the checkpoint
cannot: after that, the row either flips to running or fails. `reconciliation` handles every
interrupted resume.
"""

from functools import partial
from typing import Literal

import attrs

from pytest_sema.reference.calling import call_store
from pytest_sema.reference.checkpoints import Checkpoint, CheckpointStore
from pytest_sema.reference.registry.access import Access, can_access
from pytest_sema.reference.registry.core import Refused
from pytest_sema.reference.registry.gateway import StoreUnreachableError
from pytest_sema.reference.registry.handle import AgentHandle, ResolveStop
from pytest_sema.reference.registry.lane import WriteLane
from pytest_sema.reference.registry.revival import Revival
from pytest_sema.reference.registry.rows import Row, apply_patch, is_parked_on, make_seq_patch

type ClaimRefusal = Refused[
    Literal[
        "not_found",
        "not_parked",
        "binding_broken",
        "checkpoint_not_pending",
        "claim_lost",
        "store_unreachable",
    ]
]


@attrs.frozen(kw_only=True)
class ParkedClaimTicket:
    agent_id: str
    scope: str
    checkpoint_token: str
    claim_id: str
    row: Row = attrs.field(eq=False, repr=False)
    """The row as the reservation stored it."""


@attrs.frozen
class Reserved:
    ticket: ParkedClaimTicket
    ok: Literal[True] = attrs.field(default=True, init=False)


class Parking(Revival):
    def park(
        self,
        agent_id: str,
        checkpoint_token: str,
        *,
        seq: int | None = None,
        resolve_stop: ResolveStop | None = None,
        cycle: int | None = None,
    ) -> bool:
        """Park a running agent. On False the run has ended: the caller must expire the checkpoint.

        A stop calls `resolve_stop`; by default it expires the token in the agent's scope.
        """
        if not isinstance(checkpoint_token, str) or not checkpoint_token:
            raise ValueError(f"checkpoint_token must be a non-empty str, not {checkpoint_token!r}")
        handle = self._table.get(agent_id)
        if handle is None or handle.status != "running":
            return False
        if cycle is not None and not self._is_current(handle, cycle):
            return False
        parked = {"status": "parked", "checkpointToken": checkpoint_token, "parkClaimId": None}
        self._write(
            handle, {**parked, **make_seq_patch(handle.row, seq), "updatedAt": self.clock.now()}
        )
        handle.resolve_stop = resolve_stop
        return True

    async def claim_parked(self, agent_id: str, access: Access) -> Reserved | ClaimRefusal:
        """Reserve a parked agent for one resumer.

        `access` determines only whether the row is visible. The caller must already have checked
        that the resumer is authorized to approve.
        """
        self._require_checkpoints("claim_parked")
        if (
            handle := self._get_visible_handle(agent_id, access)
        ) is not None and handle.lane is not None:
            await handle.lane.drain()
        try:
            row = await self._store_calls.start(partial(self._reserve, agent_id, access))
        except StoreUnreachableError:
            return Refused("store_unreachable")
        if isinstance(row, Refused):
            return row
        return Reserved(
            ParkedClaimTicket(
                agent_id=agent_id,
                scope=access.scope,
                checkpoint_token=row["checkpointToken"],
                claim_id=row["parkClaimId"],
                row=row,
            )
        )

    async def _reserve(self, agent_id: str, access: Access) -> Row | ClaimRefusal:
        initial_row = await self._read(partial(self._gateway.get, agent_id, access.scope))
        if initial_row is None or not can_access(initial_row, access):
            return Refused("not_found")
        if initial_row["status"] != "parked":
            return Refused("not_parked")
        # The token comes from the row, so a caller cannot substitute another agent's checkpoint.
        if not (token := initial_row.get("checkpointToken")):
            return Refused("binding_broken")
        if refusal := self._check_binding(initial_row, await self._read_checkpoint(token)):
            return refusal
        claim_id = self._new_id()

        def decide(row: Row | None) -> Row | ClaimRefusal:
            if not is_parked_on(row, token) or not self._is_unreserved(row):
                return Refused("claim_lost")
            if row.get("sessionId") != initial_row.get("sessionId"):
                return Refused("binding_broken")
            return {**row, "parkClaimId": claim_id, "updatedAt": self.clock.now()}

        return await self._gateway.rewrite(agent_id, access.scope, decide)

    def _check_binding(self, row: Row, checkpoint: Checkpoint | None) -> ClaimRefusal | None:
        if checkpoint is None or checkpoint["status"] != "pending":
            return Refused("checkpoint_not_pending")
        if not row.get("sessionId") or checkpoint["sessionId"] != row["sessionId"]:
            return Refused("binding_broken")
        return None

    def _is_unreserved(self, row: Row) -> bool:
        return row.get("parkClaimId") is None

    async def consume_parked(self, ticket: ParkedClaimTicket) -> bool:
        """Flip to running once the checkpoint is resolved. After False, roll the claim back.

        The agent needs a handle here: one that parked here, or one from `adopt_parked`.
        """
        handle = self._get_parked_handle(ticket.agent_id, ticket.scope, ticket.checkpoint_token)
        if handle is None or handle.lane is None:
            return False
        if handle.lane.retired:
            self._rebind_handle(handle, ticket.row)
        # Run as a lane step, or a concurrent write would see the new epoch and poison the lane.
        return await handle.lane.run(partial(self._flip, handle, handle.lane, ticket))

    async def _flip(self, handle: AgentHandle, lane: WriteLane, ticket: ParkedClaimTicket) -> bool:
        def is_still_parked() -> bool:
            return not lane.retired and is_parked_on(handle.row, ticket.checkpoint_token)

        def decide(row: Row | None) -> Row | None:
            if row is None or not is_still_parked() or not self._matches_ticket(row, ticket):
                return None
            return {
                **self._build_claimed_row(lane.apply_unsent(row)),
                "parkClaimId": ticket.claim_id,
            }

        try:
            flipped = await self._gateway.rewrite(ticket.agent_id, ticket.scope, decide)
        except StoreUnreachableError as error:
            self._warn("claim_failed", handle.id, f"the consume flip may have landed: {error}")
            return False
        if flipped is None or lane.retired:
            return False
        lane.continue_from(flipped)
        # If the handle ended meanwhile, that write is queued and commits under the new ownership.
        resumed = is_still_parked()
        fields = ["writerId", "writerEpoch", "seq"]
        if resumed:
            fields += ["status", "updatedAt", "checkpointToken", "parkClaimId"]
            handle.cycle_required = False
        self._set_row(
            handle, apply_patch(handle.row, {field: flipped.get(field) for field in fields})
        )
        return resumed

    def _matches_ticket(self, row: Row, ticket: ParkedClaimTicket) -> bool:
        return is_parked_on(row, ticket.checkpoint_token) and (
            row.get("parkClaimId") == ticket.claim_id
        )

    def finalize_resume(self, agent_id: str) -> None:
        """The resumed run is live, so its claim is complete. Idempotent."""
        handle = self._table.get(agent_id)
        if handle is not None and handle.status == "running" and handle.row.get("parkClaimId"):
            self._write(handle, {"parkClaimId": None})

    def _get_parked_handle(
        self, agent_id: str, scope: str, token: str | None
    ) -> AgentHandle | None:
        handle = self._get_local_handle(agent_id, scope)
        return handle if handle is not None and is_parked_on(handle.row, token) else None

    def _require_checkpoints(self, purpose: str) -> CheckpointStore:
        if self._checkpoints is None:
            raise ValueError(f"{purpose} needs a registry built with checkpoints=")
        return self._checkpoints

    async def _read_checkpoint(self, token: str) -> Checkpoint | None:
        checkpoints = self._require_checkpoints("reading a checkpoint")
        return await self._read(lambda: call_store(checkpoints.get, token))
