"""Polling an agent: from its handle if this process has one, otherwise from its stored row."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from pytest_sema.reference.abort import AbortSignal
from pytest_sema.reference.calling import call_store
from pytest_sema.reference.registry.access import Access, can_access
from pytest_sema.reference.registry.addressing import Addressing
from pytest_sema.reference.registry.gateway import StoreUnreachableError
from pytest_sema.reference.registry.handle import AgentHandle
from pytest_sema.reference.registry.output import (
    AgentState,
    TaskReport,
    agent_state_of,
    get_result_text,
    serve_row,
)
from pytest_sema.reference.registry.rows import Row
from pytest_sema.reference.registry.spilling import Spilling

_WILL_NOTIFY = "You will be notified when it completes."
_POLL_AGAIN = "No notification can reach this run. Poll again with a deadline to wait for it."


class Polling(Addressing, Spilling):
    async def poll(
        self,
        agent_id: str,
        access: Access,
        *,
        deadline: int | None = None,
        signal: AbortSignal | None = None,
        one_shot: bool = False,
    ) -> TaskReport:
        """With a `deadline` (epoch ms), first wait while the agent runs in this process.

        `one_shot` says that the caller has no later turn in which to receive a notification.
        """
        handle = self._get_visible_handle(agent_id, access)
        if handle is None:
            return await self._poll_stored(agent_id, access)
        timed_out = deadline is not None and await self._wait(handle, deadline, signal)
        row, note = handle.row, None
        if handle.status == "running":
            note = _POLL_AGAIN if one_shot else _WILL_NOTIFY
        elif len(full := get_result_text(row)) > self.config.clip_chars:
            note = await self._spill(handle, full)
        return await self._serve(row, note, timed_out)

    async def _poll_stored(self, agent_id: str, access: Access) -> TaskReport:
        try:
            row = await self._read(partial(self._gateway.get, agent_id, access.scope))
        except StoreUnreachableError:
            return TaskReport(
                "The agent store is unreachable. Try again.", None, "store_unreachable"
            )
        if row is None or not can_access(row, access):
            return self._report_not_found(agent_id, access)
        return await self._serve_stored(row)

    async def _serve_stored(self, row: Row) -> TaskReport:
        return await self._serve(row)

    async def _serve(
        self, row: Row, note: str | None = None, timed_out: bool = False
    ) -> TaskReport:
        state = await self.read_agent_state(row)
        limit = self.config.clip_chars
        return serve_row(row, state, clip_chars=limit, timed_out=timed_out, note=note)

    async def read_agent_state(self, row: Mapping[str, Any]) -> AgentState:
        """Return the row's state. A failed checkpoint read gives `approval unreadable`."""
        checkpoint = None
        if self._checkpoints is not None and (token := row.get("checkpointToken")):
            with contextlib.suppress(Exception):
                checkpoint = await call_store(self._checkpoints.get, token)
        return agent_state_of(row, checkpoint)

    async def _wait(self, handle: AgentHandle, deadline: int, signal: AbortSignal | None) -> bool:
        """Wait while the agent runs. Return True if `deadline` passed first."""
        while handle.status == "running" and not self.closed:
            if signal is not None and signal.aborted:
                return False
            if (remaining_ms := deadline - self.clock.now()) <= 0:
                return True
            wakeup = asyncio.Event()
            with contextlib.ExitStack() as cleanup:
                handle.polls[wakeup] = None
                cleanup.callback(handle.polls.pop, wakeup)
                cleanup.callback(self.clock.call_later(remaining_ms, wakeup.set).cancel)
                if signal is not None:
                    cleanup.callback(signal.add_listener(wakeup.set))
                await wakeup.wait()
        return False
