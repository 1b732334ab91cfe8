"""Storing the full text of a clipped result, under a ref that the poll report includes."""

import hashlib

from pytest_sema.reference.calling import call_store
from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.registry.core import RegistryCore
from pytest_sema.reference.registry.handle import AgentHandle
from pytest_sema.reference.registry.rows import Row, get_ownership

SPILL_FAILED_NOTE = "The full result could not be saved, so the omitted part cannot be read."
SPILL_NOTE = "The full result is stored under the tool-result ref "


class Spilling(RegistryCore):
    async def spill_clipped(
        self, agent_id: str, full: str, clipped: str, session_id: str | None = None
    ) -> str:
        """Return `clipped`, plus the ref of `full` if they differ. Each ref is write-once.

        A cycle has one ref, which is unique without `session_id` and the same for every caller.
        """
        handle = self._table.get(agent_id)
        if handle is None or clipped == full:
            return clipped
        note = await self._spill(handle, full)
        return clipped if note is None else f"{clipped}\n{note}"

    async def _spill(self, handle: AgentHandle, full: str) -> str | None:
        if self._tool_results is None:
            return None
        # Bind before the put, so that a concurrent revival does not inherit this cycle's outcome.
        spills = handle.spills
        ref = self._make_spill_ref(handle.row)
        # After one failure, skip the store for this cycle, or every poll would wait on it.
        if ref not in spills and all(spills.values()):
            try:
                await call_store(self._tool_results.put, ref, full)
            except Exception as error:
                spills.setdefault(ref, False)
                self._warn("spill_failed", handle.id, repr(error))
            else:
                spills.setdefault(ref, True)
        return SPILL_NOTE + ref if spills.get(ref) else SPILL_FAILED_NOTE

    def _make_spill_ref(self, row: Row) -> str:
        identity = [row["scope"], row["handle"], row["createdAt"], *self._cycle_identity(row)]
        return "spill-" + hashlib.sha256(compact_json(identity).encode()).hexdigest()[:40]

    def _cycle_identity(self, row: Row) -> list[object]:
        """The store is write-once, so a ref that two cycles shared would serve the first's text.

        `handle.cycle` is not sufficient: another replica's handle may have the same value.
        """
        return [row["seq"], *get_ownership(row)]
