"""The write lane: one row's durable writes, in order, for one owner.

The registry updates memory immediately and queues the same patch here. Each step applies its patch
to the lane's target row and writes that by compare-and-swap at the last known `rev`. On a conflict,
the lane reads the stored row to determine the cause:

    the stored row                       what happened                      the lane
    has the lane's writer and epoch      our write raised but committed;    adopts the rev and
                                         a reaper marked the row stale;     writes again
                                         or a resumer reserved it
    has any other, or is gone            a later claim, or a reap           is poisoned permanently

A write that exhausts its attempts leaves the lane `behind`. No update is lost: the next write or
heartbeat sends the whole row.

A *guest* lane is attached to a parked row that another writer owns and may still update. It buffers
its patches until it takes ownership, by the consume flip or by a terminal write.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

import attrs

from pytest_sema.reference.registry.gateway import (
    MAX_CONFLICTS,
    ContentionError,
    StoreGateway,
    StoreUnreachableError,
)
from pytest_sema.reference.registry.rows import (
    Patch,
    Row,
    apply_patch,
    get_ownership,
    is_parked_on,
    is_terminal,
    make_takeover_patch,
)
from pytest_sema.reference.registry.tasks import Tasks

type DropReason = Literal["refused", "unwritten"]


@attrs.frozen(kw_only=True)
class LaneHost:
    """The registry's dependencies and callbacks that a lane uses."""

    gateway: StoreGateway
    tasks: Tasks
    writer_id: str
    on_behind: Callable[[WriteLane, StoreUnreachableError], None]
    on_poisoned: Callable[[WriteLane, str], None]


class WriteLane:
    def __init__(self, host: LaneHost, row: Row, *, created: bool) -> None:
        """`created` means that `row` is already stored. A parked `row` makes a guest lane."""
        self._host = host
        self._lock = asyncio.Lock()  # asyncio.Lock is FIFO
        self._steps: dict[asyncio.Task[object], None] = {}
        self.retired = False
        self._guest_token: str | None = None
        self.continue_from(row)
        self.created = created
        if row["status"] == "parked":
            self._guest_token = row["checkpointToken"]
            self.row = apply_patch(row, make_takeover_patch(row, host.writer_id))

    def continue_from(self, stored: Row) -> None:
        """Make `stored`, which a step of this lane has just written, the lane's current row."""
        self.row = stored
        self.created = True
        self._guest_token = None
        self._unsent: Row = {}
        self._failed = False
        self._failed_heartbeat_count = 0

    @property
    def behind(self) -> bool:
        """Whether the last write exhausted its attempts. The next heartbeat retries it."""
        return self._failed and not self.retired

    @property
    def busy(self) -> bool:
        return bool(self._steps)

    def write(self, patch: Patch, on_dropped: Callable[[DropReason], None] | None = None) -> None:
        async def step() -> None:
            if not self.retired:
                self.row = apply_patch(self.row, patch)
                self._unsent.update(patch)
                await self._flush()
            if on_dropped is not None and (self.retired or self.behind):
                on_dropped("refused" if self.retired else "unwritten")

        if not self._host.tasks.closed:
            self.run(step)

    def beat(self) -> None:
        # Skip a busy lane, so that heartbeats do not accumulate behind a hung call.
        if not self.busy and not self.retired:
            self.run(self._redrive)

    def run[T](self, step: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        """Run `step` exclusively, in FIFO order with the lane's other steps."""

        async def run_exclusively() -> T:
            async with self._lock:
                return await step()

        task = self._host.tasks.start(run_exclusively)
        self._steps[task] = None
        task.add_done_callback(self._steps.pop)
        return task

    async def drain(self) -> None:
        while self._steps:
            await asyncio.wait(self._steps)

    def retire(self) -> None:
        """Discard all queued and future writes."""
        self.retired = True

    def owns(self, stored: Row) -> bool:
        same_owner = get_ownership(stored) == get_ownership(self.row)
        if self._guest_token is None:
            return same_owner
        return is_parked_on(stored, self._guest_token) or (same_owner and is_terminal(stored))

    def apply_unsent(self, stored: Row) -> Row:
        """Return `stored` with this lane's uncommitted patches applied."""
        return apply_patch(stored, self._unsent) if self.owns(stored) else stored

    async def _redrive(self) -> None:
        await self._flush()
        self._failed_heartbeat_count += self.behind
        if self.behind and self._failed_heartbeat_count >= self._host.gateway.config.max_redrives:
            self._poison(f"the store failed {self._failed_heartbeat_count} heartbeats in a row")

    async def _flush(self) -> None:
        if self._guest_token is not None and self.row["status"] == "parked":
            return
        try:
            await self._host.gateway.retrying(self._attempt)
        except StoreUnreachableError as error:
            self._failed = True
            self._host.on_behind(self, error)

    async def _attempt(self) -> None:
        for _ in range(MAX_CONFLICTS):
            if self.retired or await self._send():
                return None
            stored = await self._host.gateway.get(self.row["handle"], self.row["scope"])
            if stored is None:
                return self._poison("its row was deleted")
            if not self.owns(stored):
                return self._poison(f"its row now belongs to {get_ownership(stored)}")
            self._adopt(stored)
        raise ContentionError

    async def _send(self) -> bool:
        gateway = self._host.gateway
        row = self.row
        if row["status"] == "running":
            # Set the timestamp now, or a write delayed by an outage would commit already stale.
            row = {**row, "updatedAt": gateway.clock.now()}
        if self.created:
            stored = await gateway.swap(row)
        else:
            stored = {**row, "rev": 0} if await gateway.create(row) else None
        if stored is not None:
            self.continue_from(stored)
        return stored is not None

    def _adopt(self, stored: Row) -> None:
        self.created = True
        if self._guest_token is not None:  # the owner may have written since the guest's read
            claim = {field: self.row[field] for field in ("writerId", "writerEpoch")}
            self.row = apply_patch(self.apply_unsent(stored), claim)
        self.row = apply_patch(
            self.row, {"rev": stored["rev"], **self._get_reservation_patch(stored)}
        )

    def _get_reservation_patch(self, stored: Row) -> Patch:
        """Reservations bypass the lane, so preserve one on a row that stays parked."""
        if not is_parked_on(stored, self.row.get("checkpointToken")):
            return {}
        return {"parkClaimId": stored.get("parkClaimId"), "updatedAt": stored["updatedAt"]}

    def _poison(self, reason: str) -> None:
        if not self.retired:
            self.retire()
            self._host.on_poisoned(self, reason)
