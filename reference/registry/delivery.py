"""Messages to a running agent. Each is accepted only if the agent can still read it."""

from typing import Any, Literal

import attrs

from pytest_sema.reference.registry.access import Access
from pytest_sema.reference.registry.core import Refused, RegistryCore
from pytest_sema.reference.registry.handle import AgentHandle, Notify

type DeliveryRefusal = Refused[Literal["not_found", "not_running", "no_channel", "queue_full"]]


@attrs.frozen
class Delivered:
    disposition: Literal["queued", "parked", "pending"]
    """Queued for the agent's next turn, parked for its next cycle, or waiting for its channel."""
    ok: Literal[True] = attrs.field(default=True, init=False)


class Delivery(RegistryCore):
    def attach_notify(self, agent_id: str, notify: Notify, cycle: int | None = None) -> None:
        """Attach the run's inbox and flush pending messages to it. Ignore a stale `cycle`."""
        handle = self._table.get(agent_id)
        if handle is not None and handle.status == "running" and self._is_current(handle, cycle):
            handle.notify = notify
            self._flush_pending(handle)

    async def deliver(
        self, agent_id: str, access: Access, message: Any, *, priority: str | None = None
    ) -> Delivered | DeliveryRefusal:
        handle = self._get_visible_handle(agent_id, access)
        if handle is None:
            return Refused("not_found")
        self._flush_pending(handle)
        if handle.status != "running":
            return Refused("not_running")
        if handle.notify is None and not handle.attaches_channel:
            return Refused("no_channel")
        if handle.notify is not None and not handle.pending_messages:
            return self._send_message(handle, handle.notify, message, priority)
        if len(handle.pending_messages) >= self.config.max_pending_messages:
            return Refused("queue_full")
        handle.pending_messages.append((message, priority))
        return Delivered("pending")

    def _flush_pending(self, handle: AgentHandle) -> None:
        """Deliver in order. A rejected message stays queued, even into the next cycle."""
        while handle.pending_messages and handle.notify is not None:
            pending = handle.pending_messages.popleft()
            if not self._send_message(handle, handle.notify, *pending).ok:
                handle.pending_messages.appendleft(pending)
                return

    def _send_message(
        self, handle: AgentHandle, notify: Notify, message: Any, priority: str | None
    ) -> Delivered | DeliveryRefusal:
        try:
            disposition = notify(message, priority)
            if disposition not in ("queued", "parked", "queue_full"):
                raise ValueError(
                    f"notify gave {disposition!r}, not 'queued', 'parked' or 'queue_full'"
                )
        except Exception as error:
            self._warn("callback_failed", handle.id, repr(error))
            return Refused("no_channel")
        if disposition == "queue_full":
            return Refused("queue_full")
        if disposition == "parked" and not handle.retained:
            # The run has ended and its session is not retained, so no later cycle would read it.
            return Refused("not_running")
        return Delivered(disposition)
