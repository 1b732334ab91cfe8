"""Registries, ledgers and stores that the part "cycle-sequences" must reject."""

from functools import partial

import attrs

from pytest_sema.reference import InMemoryBackgroundAgentStore, InMemoryToolResultStore
from pytest_sema.reference.registry import AgentRegistry, WriteLane
from pytest_sema.reference.registry.rows import apply_patch, is_terminal
from pytest_sema.reference.retain import SubagentRetainLedger
from tests.support.faults import register_component_fault

register_registry_fault = partial(register_component_fault, component="registry")
register_ledger_fault = partial(register_component_fault, component="retain_ledger")


@register_registry_fault("cycle.seq.fresh-is-one")
class SeededCycleStartsOver(AgentRegistry):
    def _bind_handle(self, stored):
        handle = super()._bind_handle(stored)
        if stored["status"] == "running":
            handle.row = {**handle.row, "seq": 1}
        return handle


@register_ledger_fault("cycle.seq.fresh-is-one")
class LedgerCountsFromZero(SubagentRetainLedger):
    def register(self, parent_tool_call_id, entry):
        if (row := super().register(parent_tool_call_id, entry)) is not None:
            row.cycle_seq = 0
        return row


@register_ledger_fault("cycle.ledger.counts-launches")
class SettleForgetsTheResumes(SubagentRetainLedger):
    def mark_settled(self, parent_tool_call_id):
        super().mark_settled(parent_tool_call_id)
        if entry := self.get(parent_tool_call_id):
            entry.resume_count = 0


@register_ledger_fault("cycle.ledger.counts-launches")
class SettleBumpsTheCycle(SubagentRetainLedger):
    def mark_settled(self, parent_tool_call_id):
        super().mark_settled(parent_tool_call_id)
        if entry := self.get(parent_tool_call_id):
            entry.cycle_seq += 1


@register_registry_fault("cycle.seq.flip-adds-one")
class ParkedHandleReportsTheOldCycle(AgentRegistry):
    def cycle_seq(self, agent_id):
        return (view := self.get(agent_id)) and view.seq


@register_registry_fault("cycle.seq.flip-adds-one")
class FlipKeepsTheSeq(AgentRegistry):
    def _build_claimed_row(self, row):
        claimed = super()._build_claimed_row(row)
        return {**claimed, "seq": row["seq"]} if row["status"] == "parked" else claimed


@register_registry_fault("cycle.stale.does-nothing")
class IgnoresTheStamp(AgentRegistry):
    def _is_current(self, handle, cycle):
        return True


@register_registry_fault("cycle.stale.does-nothing")
class AttachIgnoresTheStamp(AgentRegistry):
    def attach_notify(self, agent_id, notify, cycle=None):
        super().attach_notify(agent_id, notify, self.get(agent_id).cycle)


@register_registry_fault("cycle.terminal.first-wins")
class LastEndingWins(AgentRegistry):
    def _can_end(self, handle):
        return True


@register_registry_fault("cycle.terminal.first-wins")
class SettleReturnsItsOwnStatus(AgentRegistry):
    def settle(self, agent_id, outcome, cycle=None):
        return super().settle(agent_id, outcome, cycle) and outcome.status


@register_registry_fault("cycle.terminal.first-wins")
class AReapersGuessStands(AgentRegistry):
    class lane_type(WriteLane):
        def owns(self, stored):
            return super().owns(stored) and not (is_terminal(stored) and "result" not in stored)


@register_registry_fault("cycle.frame.at-most-one")
class WatcherCannotUnsubscribe(AgentRegistry):
    def on_quiescent(self, access, callback):
        super().on_quiescent(access, callback)
        return lambda: None


@register_ledger_fault("cycle.frame.at-most-one")
class FlushesAVoidedFrame(SubagentRetainLedger):
    def mark_settled(self, parent_tool_call_id):
        super().mark_settled(parent_tool_call_id)
        if (entry := self.get(parent_tool_call_id)) and entry.deferred_notify:
            entry.unmark_continuation = entry.deferred_notify.flush

    def _remove(self, key):
        if (entry := self.get(key)) and entry.deferred_notify:
            entry.unmark_continuation = None
        return super()._remove(key)


@register_registry_fault("cycle.writes.end-with-their-cycle")
class RevivalKeepsTheOldLane(AgentRegistry):
    def _rebind_handle(self, handle, stored):
        if handle.lane is None or handle.lane.retired or stored["status"] != "running":
            super()._rebind_handle(handle, stored)
        else:
            handle.lane.continue_from(stored)
            self._set_row(handle, stored)


@register_registry_fault("cycle.writes.end-with-their-cycle")
class LaneReappliesItsPatchToAnyRow(AgentRegistry):
    class lane_type(WriteLane):
        async def _attempt(self):
            if set(self._unsent) == {"note"} and not self.retired:
                stored = await self._host.gateway.get(self.row["handle"], self.row["scope"])
                if stored is not None and stored["status"] == "running":
                    self.row = apply_patch(stored, self._unsent)
            await super()._attempt()


@register_registry_fault("cycle.spill.ref-per-cycle")
class SpillRefWithoutTheCycle(AgentRegistry):
    def _cycle_identity(self, row):
        return []


@register_registry_fault("cycle.spill.ref-per-cycle")
class SpillRefOfEachPoll(AgentRegistry):
    def _cycle_identity(self, row):
        return [self._new_id()]


@register_registry_fault("cycle.spill.ref-per-cycle")
class RetriesAFailedSpill(AgentRegistry):
    async def _spill(self, handle, full):
        handle.spills = {ref: True for ref, stored in handle.spills.items() if stored}
        return await super()._spill(handle, full)


@register_registry_fault("cycle.spill.ref-per-cycle")
class LateSpillLandsOnTheNextCycle(AgentRegistry):
    async def _spill(self, handle, full):
        if handle.spills:
            return next(iter(handle.spills))
        note = await super()._spill(attrs.evolve(handle, spills={}), full)
        handle.spills = {note: True}
        return note


@register_component_fault("cycle.spill.ref-per-cycle", kind="tool_results")
class CutsLongTexts(InMemoryToolResultStore):
    def put(self, ref, text):
        super().put(ref, text[:255])


@register_registry_fault("cycle.poll.same-details")
class StoredPollLosesTheError(AgentRegistry):
    async def _serve_stored(self, row):
        return await super()._serve_stored(apply_patch(row, {"error": None}))


@register_registry_fault("cycle.poll.same-details")
class StoredPollDropsFalsyFacts(AgentRegistry):
    async def _serve_stored(self, row):
        return await super()._serve_stored({field: value for field, value in row.items() if value})


@register_component_fault("cycle.store.keeps-its-word", kind="agents")
class HasNoColumnForTheErrorCode(InMemoryBackgroundAgentStore):
    def update(self, handle, scope, record, *, expect_rev):
        stored_record = apply_patch(record, {"errorCode": None})
        return super().update(handle, scope, stored_record, expect_rev=expect_rev)
