"""The state that all parts of the registry share, and the operations that mutate it.

In-memory state is authoritative for this process and changes synchronously, in `_write`. The
handle's lane then writes it to the store. Claims are the exception: replicas compete for them, so a
claim is committed in the store before memory changes.
"""

import asyncio
import itertools
import json
import logging
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import ClassVar, Literal, Self

import attrs

from pytest_sema.reference.agents import BackgroundAgentStore
from pytest_sema.reference.checkpoints import CheckpointStore
from pytest_sema.reference.clock import Clock, SystemClock, Timer
from pytest_sema.reference.detached import call_guarded
from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.registry.access import Access, Audience, can_access
from pytest_sema.reference.registry.config import RegistryConfig
from pytest_sema.reference.registry.gateway import StoreGateway, StoreUnreachableError
from pytest_sema.reference.registry.handle import AgentHandle, AgentView
from pytest_sema.reference.registry.lane import DropReason, LaneHost, WriteLane
from pytest_sema.reference.registry.mailbox import Mailbox
from pytest_sema.reference.registry.rows import Patch, Row, apply_patch
from pytest_sema.reference.registry.table import HandleTable
from pytest_sema.reference.registry.tasks import Tasks
from pytest_sema.reference.registry.transcripts import TranscriptSessions
from pytest_sema.reference.tool_results import ToolResultStore


@attrs.frozen
class Refused[Reason: str]:
    reason: Reason
    ok: Literal[False] = attrs.field(default=False, init=False)


@attrs.frozen
class RegistryWarning:
    """A background failure that has no caller to raise to."""

    code: str
    agent_id: str | None
    message: str


def _log_warning(warning: RegistryWarning) -> None:
    logging.getLogger("pytest_sema.registry").warning("%s: %s: %s", *attrs.astuple(warning))


def _generate_id() -> str:
    return uuid.uuid4().hex


class RegistryCore:
    lane_type: ClassVar[type[WriteLane]] = WriteLane

    def __init__(
        self,
        *,
        agents: BackgroundAgentStore | None = None,
        checkpoints: CheckpointStore | None = None,
        tool_results: ToolResultStore | None = None,
        sessions: TranscriptSessions | None = None,
        mailbox: Mailbox | None = None,
        config: RegistryConfig | None = None,
        clock: Clock | None = None,
        new_id: Callable[[], str] = _generate_id,
        writer_id: str | None = None,
        on_warning: Callable[[RegistryWarning], object] = _log_warning,
    ) -> None:
        """`writer_id` and the values of `new_id` must be unique across replicas and restarts.

        Pass `sessions` only if its `release` deletes the transcript for every process: `reap`
        relies on that when it deletes rows.
        """
        self.config = config or RegistryConfig()
        self.clock = clock or SystemClock()
        self.writer_id = writer_id or f"writer-{new_id()}"
        self._new_id = new_id
        self._on_warning = on_warning
        self._gateway = StoreGateway(agents, self.clock, self.config)
        self._checkpoints = checkpoints
        self._tool_results = tool_results
        self._sessions = sessions
        self._mailbox = mailbox

        self._table = HandleTable()
        self._serials = itertools.count()
        self._lane_steps = Tasks()
        self._store_calls = Tasks()  # calls outside any lane, which `close` also cancels
        self._heartbeat: Timer | None = None
        self._lanes_behind: dict[WriteLane, None] = {}
        self._claim_windows: set[str] = set()
        self._reaping_ids: set[str] = set()
        self._claims_in_doubt: dict[tuple[str, str], int] = {}
        self._quiescence_watchers: dict[Audience, dict[Callable[[], None], None]] = {}
        self._session_reap_hooks: dict[object, Callable[[str], object]] = {}
        self._lane_host = LaneHost(
            gateway=self._gateway,
            tasks=self._lane_steps,
            writer_id=self.writer_id,
            on_behind=self._on_lane_behind,
            on_poisoned=self._on_lane_poisoned,
        )

    def get(self, agent_id: str) -> AgentView | None:
        """Return the in-memory state, with no access check. For the trusted spawner only."""
        handle = self._table.get(agent_id)
        return None if handle is None else handle.view()

    @property
    def size(self) -> int:
        return len(self._table)

    @property
    def closed(self) -> bool:
        return self._lane_steps.closed

    async def flush(self) -> bool:
        """Wait for every queued write. Return False if one failed and awaits a heartbeat."""
        await self._lane_steps.join()
        return not any(lane.behind for lane in self._lanes_behind)

    def close(self) -> None:
        """Stop as in a crash: drop queued writes and cancel in-flight store calls."""
        self._lane_steps.close()
        self._store_calls.close()
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        for handle in self._table.with_status("running"):
            handle.wake_polls()

    async def aclose(self) -> None:
        """`close`, and wait until no task is left."""
        self.close()
        await self._lane_steps.join()
        await self._store_calls.join()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exc_info: object) -> None:
        try:
            await self.flush()
        finally:
            await self.aclose()

    def ensure_heartbeat(self) -> None:
        """Start the timer shared by all lanes. It stops when no row is running or unwritten."""
        if self._heartbeat is None and not self.closed:
            self._heartbeat = self.clock.call_later(self.config.heartbeat_ms, self._send_heartbeats)

    def _send_heartbeats(self) -> None:
        self._heartbeat = None
        self._lanes_behind = {lane: None for lane in self._lanes_behind if lane.behind}
        running = (handle.lane for handle in self._table.with_status("running"))
        for lane in itertools.chain(running, self._lanes_behind):
            if lane is not None and not lane.retired:
                lane.beat()
                self.ensure_heartbeat()

    def _on_lane_behind(self, lane: WriteLane, error: StoreUnreachableError) -> None:
        self._lanes_behind[lane] = None
        self.ensure_heartbeat()
        self._warn("write_failed", lane.row["handle"], f"a heartbeat will try again: {error}")

    def _on_lane_poisoned(self, lane: WriteLane, reason: str) -> None:
        self._warn("lane_poisoned", lane.row["handle"], f"durable writes have stopped: {reason}")

    def _write(
        self,
        handle: AgentHandle,
        patch: Patch,
        on_dropped: Callable[[DropReason], None] | None = None,
    ) -> None:
        # Copy the patch now, so that an unserializable value raises here and not in the lane.
        patch = json.loads(compact_json(dict(patch)))
        if handle.lane is not None:
            handle.lane.write(patch, on_dropped)
        self._set_row(handle, apply_patch(handle.row, patch))

    def _set_row(self, handle: AgentHandle, row: Row) -> None:
        handle.row = apply_patch(row, {"rev": None})
        self._table.upsert(handle)
        if handle.status != "parked":
            handle.resolve_stop = None
        if handle.status != "running":
            handle.notify = None
            handle.wake_polls()
        elif handle.lane is not None:
            self.ensure_heartbeat()

    def _rebind_handle(self, handle: AgentHandle, stored: Row) -> None:
        """Rebind `handle` to the row `stored`, which was read from the store.

        The lane is replaced because its queued writes belong to a finished cycle. The handle object
        is reused because row probes refer to it.
        """
        if handle.lane is not None:
            handle.lane.retire()
        handle.lane = self.lane_type(self._lane_host, stored, created=True)
        self._set_row(handle, stored)

    def _evict(self, handle: AgentHandle) -> None:
        self._table.remove(handle)
        if count := len(handle.pending_messages):
            self._warn("messages_dropped", handle.id, f"{count} never reached the agent")

    def _get_visible_handle(self, agent_id: str, access: Access) -> AgentHandle | None:
        handle = self._table.get(agent_id)
        return handle if handle is not None and can_access(handle.row, access) else None

    def _get_local_handle(self, agent_id: str, scope: str) -> AgentHandle | None:
        handle = self._table.get(agent_id)
        return handle if handle is not None and handle.row["scope"] == scope else None

    def _is_current(self, handle: AgentHandle, cycle: int | None) -> bool:
        """After a revival, a call without `cycle` can only come from an earlier run."""
        return not handle.cycle_required if cycle is None else cycle == handle.cycle

    def _is_locked(self, agent_id: str) -> bool:
        return agent_id in self._claim_windows or agent_id in self._reaping_ids

    async def _read[T](self, read: Callable[[], Awaitable[T]]) -> T:
        return await self._store_calls.start(partial(self._gateway.retrying, read))

    def _require_running_loop(self) -> None:
        self._lane_steps.require_open()
        asyncio.get_running_loop()

    def _warn(self, code: str, agent_id: str | None, message: str) -> None:
        call_guarded(self._on_warning, RegistryWarning(code, agent_id, message))

    def _call_observer(self, agent_id: str | None, observer: Callable[[], object]) -> None:
        if (error := call_guarded(observer)) is not None:
            self._warn("callback_failed", agent_id, repr(error))
