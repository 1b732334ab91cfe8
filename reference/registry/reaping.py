"""The joint reap: retention for rows together with their transcripts and mailboxes.

A store's own `reap` deletes rows and orphans their transcripts. Here each row is deleted
conditionally on its `rev`, and its transcript is released only after that delete succeeds. A crash
in between leaks a transcript, which a later sweep releases as an orphan. The opposite order could
delete the transcript of an agent that a replica has just revived.

Store errors are counted, not retried or raised. The next sweep completes the work.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import cast

import attrs

from pytest_sema.reference.agents import AgentRecord, select_agents_to_reap, settle_stale_agents
from pytest_sema.reference.calling import call_store
from pytest_sema.reference.detached import wait_with_timeout
from pytest_sema.reference.registry.lifecycle import Lifecycle
from pytest_sema.reference.registry.rows import Row, is_terminal
from pytest_sema.reference.registry.transcripts import PlacedSession
from pytest_sema.reference.retention import require_non_negative


@attrs.frozen(kw_only=True)
class ReapReport:
    rows_reaped: int = 0
    sessions_released: int = 0
    skipped_no_sessions: int = 0
    """Rows kept because they anchor a transcript and the registry has no `sessions`."""
    orphan_placed_released: int = 0
    errors: int = 0
    pending_mailbox_drops: int = 0
    """Drops that the sweep stopped waiting for. They continue in the background."""


class Reaping(Lifecycle):
    async def reap(
        self,
        scope: str,
        now: int | None = None,
        *,
        max_age_ms: int | None = None,
        keep: int | None = None,
        stale_running_max_age_ms: int | None = None,
    ) -> ReapReport:
        """Apply the bounds of the store's `reap`. If all are None, nothing changes."""
        require_non_negative(
            max_age_ms=max_age_ms, keep=keep, stale_running_max_age_ms=stale_running_max_age_ms
        )
        if self._gateway.store is None:
            raise ValueError("reap needs a registry built with agents=")
        policy = max_age_ms, keep, stale_running_max_age_ms
        return await self._store_calls.start(
            partial(self._sweep, scope, self._resolve_time(now), *policy)
        )

    async def _sweep(
        self, scope: str, now: int, max_age_ms: int | None, keep: int | None, stale_ms: int | None
    ) -> ReapReport:
        counts: Counter[str] = Counter()
        records: list[AgentRecord] = []
        with self._counting_errors(counts, None):
            records = cast(list[AgentRecord], await self._gateway.list_by_scope(scope))
        for expired in select_agents_to_reap(records, now, max_age_ms=max_age_ms, keep=keep):
            await self._reap_row(dict(expired), counts)
        for failed in settle_stale_agents(records, now, stale_ms):
            await self._fail_stale_row(dict(failed), counts)
        if max_age_ms is not None or keep is not None:
            grace_ms = max(max_age_ms or 0, self.config.orphan_grace_ms)
            for placed in await self._list_placed(scope, now, grace_ms, counts):
                await self._release_if_orphan(placed, counts)
        return ReapReport(**counts)

    async def _reap_row(self, row: Row, counts: Counter[str]) -> None:
        if self._is_in_use(row["handle"], row["scope"]):
            return
        if row.get("sessionId") and self._sessions is None:
            counts["skipped_no_sessions"] += 1
            return
        with self._lock_agent(row["handle"]), self._counting_errors(counts, row["handle"]):
            await self._delete_then_release(row, counts)

    async def _delete_then_release(self, row: Row, counts: Counter[str]) -> None:
        if await self._delete_row(row, counts):
            with self._counting_errors(counts, row["handle"]):
                await self._release_transcript(row, counts)
            await self._drop_mailbox(row, counts)

    async def _delete_row(self, row: Row, counts: Counter[str]) -> bool:
        if not await self._gateway.delete(row):
            return False
        counts["rows_reaped"] += 1
        handle = self._get_local_handle(row["handle"], row["scope"])
        if handle is not None and handle.lane is not None and is_terminal(handle.row):
            handle.lane.retire()
            self._evict(handle)
        return True

    async def _drop_mailbox(self, row: Row, counts: Counter[str]) -> None:
        """After one timeout the sweep waits for no further drop, so a hang delays it only once."""
        if (mailbox := self._mailbox) is None:
            return

        async def drop() -> None:
            with self._counting_errors(counts, row["handle"]):
                await call_store(mailbox.drop, row["scope"], row["handle"])

        task = self._store_calls.start(drop)
        if not counts["pending_mailbox_drops"]:
            await wait_with_timeout(self.clock, self.config.mailbox_timeout_ms, [task])
        counts["pending_mailbox_drops"] += not task.done()

    async def _release_transcript(self, row: Row, counts: Counter[str]) -> None:
        if row.get("sessionId"):
            await self._release_session(row["sessionId"], row["handle"], counts)
            counts["sessions_released"] += 1

    async def _release_session(self, session_id: str, agent_id: str, counts: Counter[str]) -> None:
        assert self._sessions is not None
        if unpin := getattr(self._sessions, "unpin", None):
            with self._counting_errors(counts, agent_id):
                await call_store(unpin, session_id)
        await call_store(self._sessions.release, session_id)

    async def _fail_stale_row(self, failed: Row, counts: Counter[str]) -> None:
        """Keep the writer and epoch, so that a slow but live owner overwrites the failure."""
        if not self._is_in_use(failed["handle"], failed["scope"]):
            with self._counting_errors(counts, failed["handle"]):
                await self._gateway.swap({**failed, "rev": failed["rev"] - 1})

    async def _list_placed(
        self, scope: str, now: int, grace_ms: int, counts: Counter[str]
    ) -> list[PlacedSession]:
        placements: list[PlacedSession] = []
        if list_placed := getattr(self._sessions, "list_placed", None):
            with self._counting_errors(counts, None):
                placements = await call_store(
                    list_placed, "subagent", older_than_ms=grace_ms, scope=scope
                )
        # The filters are applied again because a release cannot be undone.
        return [
            placed
            for placed in placements
            if placed.get("scope") == scope
            and placed.get("handle")
            and placed["placedAt"] < now - grace_ms
        ]

    async def _release_if_orphan(self, placed: PlacedSession, counts: Counter[str]) -> None:
        agent_id, scope = placed["handle"], placed["scope"]
        handle = self._get_local_handle(agent_id, scope)
        if self._is_in_use(agent_id, scope) or (handle is not None and handle.retained):
            return
        with self._lock_agent(agent_id), self._counting_errors(counts, agent_id):
            if await self._gateway.get(agent_id, scope) is None:
                await self._release_session(placed["sessionId"], agent_id, counts)
                counts["orphan_placed_released"] += 1

    def _is_in_use(self, agent_id: str, scope: str) -> bool:
        """Check the in-memory state, which can be newer than the row that the sweep listed."""
        handle = self._get_local_handle(agent_id, scope)
        return self._is_locked(agent_id) or (
            handle is not None and (not is_terminal(handle.row) or handle.has_unwritten_changes)
        )

    @contextlib.contextmanager
    def _lock_agent(self, agent_id: str) -> Iterator[None]:
        self._reaping_ids.add(agent_id)
        try:
            yield
        finally:
            self._reaping_ids.discard(agent_id)

    @contextlib.contextmanager
    def _counting_errors(self, counts: Counter[str], agent_id: str | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            counts["errors"] += 1
            self._warn("reap_failed", agent_id, repr(error))
