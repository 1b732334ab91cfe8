"""Running a finished agent again.

Replicas can compete for a revival, so the row is claimed first: one compare-and-swap from terminal
to running, with a new writer, epoch and `seq`. Memory changes only after that succeeds. In the
opposite order, the losing replica would report `running` while its poisoned lane dropped every
write.

Within a process, the claim window provides the same exclusion: while it is open for an id, no other
claim, reap or handle collection modifies that agent.
"""

from collections.abc import Awaitable, Callable
from copy import deepcopy
from functools import partial
from typing import Literal

import attrs

from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.registry.access import Access, can_access
from pytest_sema.reference.registry.core import Refused
from pytest_sema.reference.registry.gateway import StoreUnreachableError
from pytest_sema.reference.registry.handle import AgentHandle
from pytest_sema.reference.registry.lane import WriteLane
from pytest_sema.reference.registry.lifecycle import Lifecycle
from pytest_sema.reference.registry.rows import (
    Outcome,
    Row,
    TerminalStatus,
    apply_patch,
    get_ownership,
    is_parked_on,
    is_terminal,
    make_next_cycle_patch,
    make_takeover_patch,
)

type ReviveRefusal = Refused[Literal["not_found", "still_running", "recycling"]]


@attrs.frozen
class Revived:
    cycle: int
    """The `cycle` argument for this run's `attach_notify` and `settle`."""
    ok: Literal[True] = attrs.field(default=True, init=False)


class Revival(Lifecycle):
    def begin_claim(self, agent_id: str) -> bool:
        """Open the claim window. After True, call `end_claim` in a `finally`."""
        handle = self._table.get(agent_id)
        if self._is_locked(agent_id) or (handle is not None and handle.status == "running"):
            return False
        self._claim_windows.add(agent_id)
        return True

    def end_claim(self, agent_id: str) -> None:
        self._claim_windows.discard(agent_id)

    async def revive(
        self, agent_id: str, access: Access, abort: AbortController | None = None
    ) -> Revived | ReviveRefusal:
        """Start the next cycle of an agent whose handle is in this process.

        `recycling` means "try again": a claim or reap is in progress, or the store is unreachable.
        """
        handle = self._get_visible_handle(agent_id, access)
        if handle is None:
            return Refused("not_found")
        if not is_terminal(handle.row):
            return Refused("still_running")
        claim = partial(self._revive_handle, handle, access, abort)
        lane = handle.lane
        return await self._run_in_claim_window(
            agent_id, claim if lane is None else partial(lane.run, claim)
        )

    async def revive_stored(
        self, agent_id: str, access: Access, abort: AbortController | None = None
    ) -> Revived | ReviveRefusal:
        """Like `revive`, but also for an agent that has a stored row and no handle here."""
        if self._table.get(agent_id) is not None:
            return await self.revive(agent_id, access, abort)

        async def claim() -> Revived | ReviveRefusal:
            row = await self._claim_row(agent_id, access, None)
            if isinstance(row, Refused):
                return row
            return self._open_cycle(self._bind_handle(row), abort)

        return await self._run_in_claim_window(agent_id, partial(self._store_calls.start, claim))

    def settle_revived(self, agent_id: str, cycle: int, outcome: Outcome) -> TerminalStatus | None:
        return self.settle(agent_id, outcome, cycle)

    def adopt_parked(self, row: Row, abort: AbortController | None = None) -> int | None:
        """Create a handle for a reserved row, for `consume_parked`, and return its cycle.

        Return None if `row` is stale: the agent has run or ended here since it was read.
        """
        self._require_running_loop()
        if row["status"] != "parked":
            raise ValueError(f"agent {row['handle']!r} is {row['status']}, not parked")
        handle = self._table.get(row["handle"])
        if handle is None or self._is_superseded(handle, row):
            handle = self._bind_handle(deepcopy(row))
            self._open_cycle(handle, abort)
        elif handle.row["scope"] != row["scope"] or not is_parked_on(
            handle.row, row["checkpointToken"]
        ):
            return None
        handle.abort = abort or handle.abort
        handle.cycle_required = False
        return handle.cycle

    def _is_superseded(self, handle: AgentHandle, stored: Row) -> bool:
        return bool(
            handle.status != "running"
            and handle.row["scope"] == stored["scope"]
            and handle.row["writerEpoch"] < stored["writerEpoch"]
        )

    def _bind_handle(self, stored: Row) -> AgentHandle:
        handle = self._table.get(stored["handle"])
        if handle is None:
            handle = self._create_handle(stored)
            # Every cycle increments `seq`, so the next `cycle` exceeds any of an evicted handle.
            handle.cycle = stored["seq"] - 2
        self._rebind_handle(handle, stored)
        return handle

    async def _run_in_claim_window(
        self, agent_id: str, claim: Callable[[], Awaitable[Revived | ReviveRefusal]]
    ) -> Revived | ReviveRefusal:
        self._require_running_loop()
        if not self.begin_claim(agent_id):
            return Refused("recycling")
        try:
            return await claim()
        finally:
            self.end_claim(agent_id)

    async def _revive_handle(
        self, handle: AgentHandle, access: Access, abort: AbortController | None
    ) -> Revived | ReviveRefusal:
        if not is_terminal(handle.row):  # adopted for a resume while this claim was queued
            return Refused("still_running")
        lane = handle.lane
        if lane is not None:
            claimed = await self._claim_row(handle.id, access, lane)
            if not isinstance(claimed, Refused):
                self._rebind_handle(handle, claimed)
                return self._open_cycle(handle, abort)
            # Checked after the claim's own read: a put may raise and still commit.
            never_stored = claimed.reason == "not_found" and not lane.created and not lane.retired
            if not never_stored:
                return claimed
        # No row is stored, so no other replica can have claimed it.
        self._write(handle, make_next_cycle_patch(handle.row, self.clock.now()))
        return self._open_cycle(handle, abort)

    async def _claim_row(
        self, agent_id: str, access: Access, lane: WriteLane | None
    ) -> Row | ReviveRefusal:
        key = access.scope, agent_id
        # An earlier claim that raised may still have committed.
        unacknowledged = self.writer_id, self._claims_in_doubt.get(key)

        def decide(row: Row | None) -> Row | ReviveRefusal:
            if row is None or not can_access(row, access):
                return Refused("not_found")
            if row["status"] == "running" and get_ownership(row) == unacknowledged:
                return {**row, "updatedAt": self.clock.now()}
            if not self._is_claimable(row, lane):
                return Refused("still_running")
            claimed = self._build_claimed_row(row if lane is None else lane.apply_unsent(row))
            self._claims_in_doubt[key] = claimed["writerEpoch"]
            return claimed

        try:
            result = await self._gateway.rewrite(agent_id, access.scope, decide)
        except StoreUnreachableError as error:
            self._warn("claim_failed", agent_id, f"the revival claim may have landed: {error}")
            return Refused("recycling")
        self._claims_in_doubt.pop(key, None)
        return result

    def _is_claimable(self, row: Row, lane: WriteLane | None) -> bool:
        """A non-terminal row that `lane` owns is claimable: its terminal write is pending."""
        return is_terminal(row) or (lane is not None and lane.owns(row))

    def _build_claimed_row(self, row: Row) -> Row:
        changes = {
            **make_next_cycle_patch(row, self.clock.now()),
            **make_takeover_patch(row, self.writer_id),
        }
        return apply_patch(row, changes)

    def _open_cycle(self, handle: AgentHandle, abort: AbortController | None) -> Revived:
        handle.cycle += 1
        handle.cycle_required = True
        handle.abort = abort or AbortController()
        handle.attaches_channel = True
        handle.resolve_stop = None
        handle.spills = {}
        return Revived(handle.cycle)
