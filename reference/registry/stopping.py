"""Stopping an agent on request.

A running agent is killed immediately. A parked agent may be concurrently approved on any replica,
and its checkpoint decides the race: the stop succeeds only if it expires the checkpoint before the
resume resolves it. A teardown does not wait for that race: it would kill the resumed run too.
"""

from copy import copy
from functools import partial

import attrs

from pytest_sema.reference.calling import call_store
from pytest_sema.reference.registry.access import Access
from pytest_sema.reference.registry.handle import AgentHandle
from pytest_sema.reference.registry.output import TaskReport
from pytest_sema.reference.registry.parking import Parking
from pytest_sema.reference.registry.polling import Polling
from pytest_sema.reference.registry.rows import is_parked_on, is_terminal

_NOT_STOPPED = {
    "resuming": "Not stopped: its checkpoint was decided first. Stop it again once it runs.",
    "store_unreachable": "Not stopped: its checkpoint could not be expired. Try again.",
}


class Stopping(Parking, Polling):
    async def stop(self, agent_id: str, access: Access, *, by: str = "user") -> TaskReport:
        """Stop an agent whose handle is in this process. `details.status` is its new status."""
        handle = self._get_visible_handle(agent_id, access)
        if handle is None:
            return self._report_not_found(agent_id, access)
        cycle = handle.cycle
        # The agent may resume, and even park again, during the call to the checkpoint store.
        while handle.status == "parked" and handle.cycle == cycle:
            token = handle.row["checkpointToken"]
            arbitration = self._store_calls.start(partial(self._arbitrate_stop, handle, token))
            try:
                is_expired = await arbitration
            except Exception as error:
                self._warn("stop_failed", agent_id, repr(error))
                report = await self._serve(handle.row, _NOT_STOPPED["store_unreachable"])
                return attrs.evolve(report, error="store_unreachable")
            if is_parked_on(handle.row, token):
                if is_expired:
                    break
                report = await self._serve(handle.row, _NOT_STOPPED["resuming"])
                return attrs.evolve(report, error="resuming")
        if is_terminal(handle.row) or handle.cycle != cycle:
            return await self._serve(handle.row, "The run had already ended.")
        self._kill(handle, by)
        return await self._serve(handle.row)

    def _tear_down(self, handle: AgentHandle) -> None:
        if handle.status == "parked" and not self.closed:
            # A copy, because the kill clears the handle's token and `resolve_stop`.
            self._lane_steps.start(partial(self._expire_checkpoint, copy(handle)))
        super()._tear_down(handle)

    async def _expire_checkpoint(self, handle: AgentHandle) -> None:
        try:
            await self._arbitrate_stop(handle, handle.row["checkpointToken"])
        except Exception as error:
            self._warn("stop_failed", handle.id, f"its checkpoint may still be pending: {error!r}")

    async def _arbitrate_stop(self, handle: AgentHandle, token: str) -> bool:
        if handle.resolve_stop is not None:
            return await handle.resolve_stop()
        if (checkpoints := self._checkpoints) is None:
            return True
        scope = handle.row["scope"]
        if await self._gateway.retrying(lambda: call_store(checkpoints.expire, token, scope)):
            return True
        # An earlier `expire` attempt may have raised but committed, so read the status.
        checkpoint = await self._read_checkpoint(token)
        if checkpoint is not None and checkpoint["status"] == "pending":
            raise ValueError(f"checkpoint {token!r} is outside scope {scope!r}: pass resolve_stop")
        return checkpoint is None or checkpoint["status"] == "expired"
