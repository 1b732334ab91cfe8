"""An agent's lifecycle, from registration to collection. The caller executes the run itself."""

import itertools
from collections.abc import Callable
from functools import partial

from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.agents import STALE_RUNNING_ERROR
from pytest_sema.reference.quantities import require_limit
from pytest_sema.reference.registry.access import Access, get_audiences
from pytest_sema.reference.registry.core import RegistryCore
from pytest_sema.reference.registry.handle import AgentHandle, AgentSpec
from pytest_sema.reference.registry.rows import (
    REAP_STOP_ERROR,
    Outcome,
    Row,
    TerminalStatus,
    apply_patch,
    is_terminal,
    make_terminal_patch,
)

_COLLECTED_PER_REGISTRATION = 4
"""Above 1, so that collection outpaces registration; small, to bound the cost of `register`."""


class Lifecycle(RegistryCore):
    def register(self, spec: AgentSpec, abort: AbortController | None = None) -> str:
        """Add a running agent and return its id. Its row is created in the background."""
        self._require_running_loop()
        agent_id = spec.id or f"agent-{self._new_id()}"
        if self._table.get(agent_id) is not None or self._is_locked(agent_id):
            raise ValueError(f"the id {agent_id!r} is taken; to run that agent again, revive it")
        now = self.clock.now()
        identity = {"handle": agent_id, "writerId": self.writer_id, "writerEpoch": 1, "seq": 1}
        initial_fields = {"status": "running", "createdAt": now, "updatedAt": now}
        row = apply_patch({**identity, **initial_fields}, spec.to_row_fields())
        handle = self._create_handle(row)
        handle.abort = abort or handle.abort
        handle.attaches_channel = spec.attaches_channel
        if self._gateway.store is not None:
            handle.lane = self.lane_type(self._lane_host, row, created=False)
        self._write(handle, {})
        return agent_id

    def _create_handle(self, row: Row) -> AgentHandle:
        self._collect_terminal(_COLLECTED_PER_REGISTRATION)
        return AgentHandle(row=row, serial=next(self._serials))

    def active_delegation_handles(self, scope: str, root_session_id: str) -> list[str]:
        """Return the ids of the running agents under one root session, at any depth.

        It is synchronous, so a cap checked here cannot be exceeded before `register`.
        """
        return self._table.list_running_ids(scope, root_session_id)

    def cycle_seq(self, agent_id: str) -> int | None:
        """Return the `seq` of the run being started; if parked, that after the consume flip."""
        handle = self._table.get(agent_id)
        return None if handle is None else int(handle.row["seq"] + (handle.status == "parked"))

    def note_activity(self, agent_id: str, now: int | None = None) -> None:
        """Record activity for `collect_stalled`. Heartbeats show only that the process is alive."""
        handle = self._table.get(agent_id)
        if handle is not None and handle.status == "running":
            handle.row = {**handle.row, "updatedAt": self._resolve_time(now)}

    def mark_retained(self, agent_id: str) -> None:
        """The agent's session is retained, so a message parked for it will be read."""
        if (handle := self._table.get(agent_id)) is not None:
            handle.retained = True

    def unmark_retained(self, agent_id: str) -> None:
        if (handle := self._table.get(agent_id)) is not None:
            handle.retained = False

    def settle(
        self, agent_id: str, outcome: Outcome, cycle: int | None = None
    ) -> TerminalStatus | None:
        """End the run unless it has already ended, and return the status that took effect.

        A revived run must pass its `cycle`. Return None if the handle is missing or `cycle` is
        stale.
        """
        handle = self._table.get(agent_id)
        if handle is None or not self._is_current(handle, cycle):
            return None
        if not self._can_end(handle):
            status: TerminalStatus = handle.row["status"]
            return status
        self._end(handle, outcome)
        return outcome.status

    def _can_end(self, handle: AgentHandle) -> bool:
        return not is_terminal(handle.row)

    def _end(self, handle: AgentHandle, outcome: Outcome, *, notify_watchers: bool = True) -> None:
        self._write(
            handle, make_terminal_patch(handle.row, outcome, self.clock.now(), self._new_id())
        )
        if notify_watchers:
            self._notify_watchers(handle)

    def _kill(
        self,
        handle: AgentHandle,
        by: str,
        error: str | None = None,
        *,
        notify_watchers: bool = True,
    ) -> None:
        # End before aborting: the abort may settle the run synchronously, and the kill must win.
        self._end(handle, Outcome("killed", stopped_by=by, error=error), notify_watchers=False)
        handle.abort.abort(error or f"stopped by {by}")
        if notify_watchers:
            self._notify_watchers(handle)

    def abort_for_owner(
        self,
        access: Access,
        *,
        skip_session_scoped: bool = False,
        session_scoped_only: bool = False,
    ) -> int:
        """Kill the running and parked agents that `access` can see."""
        if skip_session_scoped and session_scoped_only:
            raise ValueError("skip_session_scoped and session_scoped_only exclude each other")
        killed = 0
        live_handles = self._table.visible(access, "running") + self._table.visible(
            access, "parked"
        )
        for handle in live_handles:
            is_exempt = (
                skip_session_scoped if handle.row.get("sessionScoped") else session_scoped_only
            )
            # An earlier abort in this loop may have ended it.
            if not is_exempt and not is_terminal(handle.row):
                self._tear_down(handle)
                killed += 1
        return killed

    def _tear_down(self, handle: AgentHandle) -> None:
        self._kill(handle, "parent", REAP_STOP_ERROR)

    def collect_stalled(
        self,
        stale_ms: int,
        now: int | None = None,
        on_terminal: Callable[[Callable[[], None]], object] | None = None,
    ) -> int:
        """Kill the session-scoped agents that have been inactive for longer than `stale_ms`.

        For each killed agent, `on_terminal` receives a function that notifies the quiescence
        watchers. Without `on_terminal`, they are notified immediately.
        """
        require_limit("stale_ms", stale_ms)
        cutoff = self._resolve_time(now) - stale_ms
        killed = 0
        for handle in self._table.with_status("running"):
            row = handle.row
            if (
                row.get("sessionScoped")
                and row["status"] == "running"
                and row["updatedAt"] < cutoff
            ):
                self._kill(
                    handle, "system", STALE_RUNNING_ERROR, notify_watchers=on_terminal is None
                )
                killed += 1
                if on_terminal is not None:
                    self._call_observer(
                        handle.id, partial(on_terminal, partial(self._notify_watchers, handle))
                    )
        return killed

    def collect_terminal(self) -> int:
        """Evict terminal handles that exceed the TTL or the count limit. Their rows stay."""
        return self._collect_terminal(len(self._table.terminal))

    def _collect_terminal(self, limit: int) -> int:
        terminal = self._table.terminal
        cutoff = self.clock.now() - self.config.terminal_ttl_ms
        collected = 0
        for handle in list(itertools.islice(terminal.values(), limit)):
            is_over_limit = len(terminal) > self.config.max_terminal_handles
            if not is_over_limit and handle.row["endedAt"] >= cutoff:
                continue
            if self._is_collectable(handle):
                self._evict(handle)
                collected += 1
            else:
                terminal.move_to_end(handle.id)
        return collected

    def _is_collectable(self, handle: AgentHandle) -> bool:
        """Until the last write commits, a poll of the stored row would report `running`."""
        return not self._is_locked(handle.id) and not handle.has_unwritten_changes

    def on_quiescent(self, access: Access, callback: Callable[[], object]) -> Callable[[], None]:
        """Call `callback` once, when no agent visible to `access` is running or parked.

        The call may be immediate. Return an unsubscriber.
        """
        audiences = access.audiences

        def unsubscribe() -> None:
            while audiences:
                watchers = self._quiescence_watchers[audience := audiences.pop()]
                del watchers[check]
                if not watchers:
                    del self._quiescence_watchers[audience]

        def check() -> None:
            if audiences and not self._table.has_live_handle(access):
                unsubscribe()
                self._call_observer(None, callback)

        if not audiences:
            raise ValueError(
                "an Access with neither owner nor session_id sees no agent to wait for"
            )
        for audience in audiences:
            self._quiescence_watchers.setdefault(audience, {})[check] = None
        check()
        return unsubscribe

    def _notify_watchers(self, handle: AgentHandle) -> None:
        for audience in get_audiences(handle.row):
            for check in list(self._quiescence_watchers.get(audience, ())):
                check()

    def on_session_reap(self, callback: Callable[[str], object], /) -> Callable[[], object]:
        """Call `callback` with each id passed to `reap_session`. Return an unsubscriber."""
        key = object()
        self._session_reap_hooks[key] = callback
        return lambda: self._session_reap_hooks.pop(key, None)

    def reap_session(self, scope: str, session_id: str) -> int:
        """The session has ended: kill its session-scoped agents, then notify the subscribers."""
        access = Access(scope, session_id=session_id)
        killed = self.abort_for_owner(access, session_scoped_only=True)
        for hook in list(self._session_reap_hooks.values()):
            self._call_observer(None, partial(hook, session_id))
        return killed

    def _resolve_time(self, now: int | None) -> int:
        return self.clock.now() if now is None else now
