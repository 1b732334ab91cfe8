"""Registries and stores that the part "parked-claims" must reject."""

from copy import deepcopy
from functools import partial

import attrs

from pytest_sema.reference import InMemoryBackgroundAgentStore, InMemoryCheckpointStore
from pytest_sema.reference.registry import AgentRegistry, Refused, WriteLane
from pytest_sema.reference.registry.rows import (
    apply_patch,
    is_parked_on,
    is_terminal,
    make_next_cycle_patch,
)
from tests.support.faults import register_component_fault

register_registry_fault = partial(register_component_fault, component="registry")


@register_registry_fault("parked.claim.one-winner")
class ReservesOverAReservation(AgentRegistry):
    def _is_unreserved(self, row):
        return True


@register_registry_fault("parked.claim.one-winner")
class LaneDropsTheReservation(AgentRegistry):
    class lane_type(WriteLane):
        def _get_reservation_patch(self, stored):
            return {}


@register_component_fault("parked.claim.one-winner", kind="agents")
class UpdateIgnoresTheRev(InMemoryBackgroundAgentStore):
    def update(self, handle, scope, record, *, expect_rev):
        current = self.get(handle, scope)
        return current is not None and super().update(
            handle, scope, record, expect_rev=current["rev"]
        )


@register_registry_fault("parked.claim.needs-binding")
class TakesAnotherSessionsCheckpoint(AgentRegistry):
    def _check_binding(self, row, checkpoint):
        return super()._check_binding(
            row, checkpoint and {**checkpoint, **row, "status": "pending"}
        )


@register_registry_fault("parked.claim.needs-binding")
class ReservesADecidedCheckpoint(AgentRegistry):
    def _check_binding(self, row, checkpoint):
        return super()._check_binding(row, checkpoint and {**checkpoint, "status": "pending"})


@register_registry_fault("parked.claim.needs-binding")
class AbsentOwnersMatch(AgentRegistry):
    async def _reserve(self, agent_id, access):
        row = await self._read(partial(self._gateway.get, agent_id, access.scope))
        if row is not None and row.get("owner") == access.owner:
            access = attrs.evolve(access, session_id=row["parentSessionId"])
        return await super()._reserve(agent_id, access)


@register_registry_fault("parked.checkpoint.one-decision")
class StopIgnoresALostExpiry(AgentRegistry):
    async def _arbitrate_stop(self, handle, token):
        await super()._arbitrate_stop(handle, token)
        return True


@register_component_fault("parked.checkpoint.one-decision", kind="checkpoints")
class ExpiresAResolvedCheckpoint(InMemoryCheckpointStore):
    def expire(self, token, scope):
        checkpoint = self._checkpoints.get(token)
        if checkpoint is not None and checkpoint["status"] == "resolved":
            checkpoint["status"] = "pending"
        return super().expire(token, scope)


@register_registry_fault("parked.rollback.follows-checkpoint")
class RollsBackBlindly(AgentRegistry):
    def _choose_rollback_action(self, ticket, decision, claimed):
        return super()._choose_rollback_action(ticket, "pending", claimed)


@register_registry_fault("parked.rollback.follows-checkpoint")
class RollsBackAnotherTicket(AgentRegistry):
    def _choose_rollback_action(self, ticket, decision, claimed):
        own_claim = claimed and {**claimed, "parkClaimId": ticket.claim_id}
        return super()._choose_rollback_action(ticket, decision, own_claim)


@register_registry_fault("parked.rollback.follows-checkpoint")
class TakesAnUnreadCheckpointForMissing(AgentRegistry):
    async def _read_checkpoint(self, token):
        try:
            return await self._checkpoints.get(token)
        except ConnectionError:
            return None


@register_registry_fault("parked.flip.needs-ticket")
class FlipIgnoresTheClaim(AgentRegistry):
    def _matches_ticket(self, row, ticket):
        return is_parked_on(row, ticket.checkpoint_token)


@register_registry_fault("parked.flip.needs-ticket")
class FlipFinalizesAtOnce(AgentRegistry):
    async def consume_parked(self, ticket):
        flipped = await super().consume_parked(ticket)
        self.finalize_resume(ticket.agent_id)
        return flipped


@register_registry_fault("parked.flip.needs-ticket")
class NeverFinalizes(AgentRegistry):
    def finalize_resume(self, agent_id):
        pass


@register_registry_fault("parked.revive.one-winner")
class FlipsMemoryBeforeTheClaim(AgentRegistry):
    async def _revive_handle(self, handle, access, abort):
        self._set_row(
            handle, apply_patch(handle.row, make_next_cycle_patch(handle.row, self.clock.now()))
        )
        claimed = await self._claim_row(handle.id, access, handle.lane)
        if isinstance(claimed, Refused):
            return claimed
        self._rebind_handle(handle, claimed)
        return self._open_cycle(handle, abort)


@register_registry_fault("parked.revive.one-winner")
class RevivesByAPlainWrite(AgentRegistry):
    async def _revive_handle(self, handle, access, abort):
        self._write(handle, make_next_cycle_patch(handle.row, self.clock.now()))
        return self._open_cycle(handle, abort)


@register_registry_fault("parked.revive.one-winner")
class RevivesARunningRow(AgentRegistry):
    def _is_claimable(self, row, lane):
        return row["status"] != "parked"


@register_registry_fault("parked.lane.never-overwrites")
class LaneAdoptsAnyRow(AgentRegistry):
    class lane_type(WriteLane):
        def owns(self, stored):
            return True

    def _is_claimable(self, row, lane):
        return is_terminal(row)


@register_registry_fault("parked.window.shuts-out")
class ReapIgnoresTheWindow(AgentRegistry):
    def _is_in_use(self, agent_id, scope):
        handle = self._get_local_handle(agent_id, scope)
        return handle is not None and (not is_terminal(handle.row) or handle.has_unwritten_changes)


@register_registry_fault("parked.window.shuts-out")
class CollectionIgnoresTheWindow(AgentRegistry):
    def _is_collectable(self, handle):
        return not handle.has_unwritten_changes


@register_registry_fault("parked.window.shuts-out")
class ClaimsWhatIsBeingReaped(AgentRegistry):
    def _is_locked(self, agent_id):
        return agent_id in self._claim_windows


@register_registry_fault("parked.reap.delete-before-release")
class ReleasesBeforeTheDelete(AgentRegistry):
    async def _delete_then_release(self, row, tally):
        await self._release_transcript(row, tally)
        await self._delete_row(row, tally)


@register_registry_fault("parked.reap.delete-before-release")
class ReleasesAfterALostDelete(AgentRegistry):
    async def _delete_then_release(self, row, tally):
        await self._delete_row(row, tally)
        await self._release_transcript(row, tally)


@register_registry_fault("parked.reap.delete-before-release")
class LeavesItToTheStoresReap(AgentRegistry):
    async def _reap_row(self, row, tally):
        if not self._is_in_use(row["handle"], row["scope"]):
            with self._lock_agent(row["handle"]), self._counting_errors(tally, row["handle"]):
                await self._gateway.store.reap(row["scope"], self.clock.now(), keep=0)


@register_registry_fault("parked.reap.only-finished")
class ReapsWithoutAPolicy(AgentRegistry):
    async def reap(self, scope, now=None, **policy):
        return await super().reap(scope, now, **policy or {"keep": 0})


@register_registry_fault("parked.reap.only-finished")
class ReapsParkedRows(AgentRegistry):
    async def _sweep(self, scope, now, max_age_ms, keep, stale_ms):
        report = await super()._sweep(scope, now, max_age_ms, keep, stale_ms)
        for row in await self._list_unmanaged_parked_rows(scope) if keep == 0 else ():
            await self._gateway.delete(row)
        return report


@register_registry_fault("parked.probe.sees-the-row")
class ProbeBoundToARetiredLane(AgentRegistry):
    def _make_row_probe(self, handle):
        lane = handle.lane
        return partial(self._row_exists, lambda: lane)


@register_registry_fault("parked.probe.sees-the-row")
class ProbeTakesArmedForStored(AgentRegistry):
    async def _row_exists(self, current_lane):
        return not current_lane().retired


@register_registry_fault("parked.reconcile.frees-decided")
class SkipsEveryResolvedCheckpoint(AgentRegistry):
    def _choose_reconcile_action(self, stale_before, decision, claimed):
        if decision == "resolved":
            return "leave"
        return super()._choose_reconcile_action(stale_before, decision, claimed)


@register_registry_fault("parked.reconcile.frees-decided")
class ReconcilesOnlyItsOwnHandles(AgentRegistry):
    async def _list_unmanaged_parked_rows(self, scope):
        return []


@register_registry_fault("parked.reconcile.spares-live")
class FailsAResumeInFlight(AgentRegistry):
    def _choose_reconcile_action(self, stale_before, decision, claimed):
        if decision == "resolved":
            return "fail"
        return super()._choose_reconcile_action(stale_before, decision, claimed)


@register_registry_fault("parked.reconcile.spares-live")
class JudgesByAnOldListing(AgentRegistry):
    async def _list_unmanaged_parked_rows(self, scope):
        rows = await super()._list_unmanaged_parked_rows(scope)
        self._unclaimed = {row["handle"] for row in rows if "parkClaimId" not in row}
        return rows

    async def _list_parked_handles(self, scope):
        self._unclaimed = set()
        return await super()._list_parked_handles(scope)

    def _choose_reconcile_action(self, stale_before, decision, claimed):
        if claimed is not None and claimed["handle"] in self._unclaimed:
            claimed = None
        return super()._choose_reconcile_action(stale_before, decision, claimed)


@register_component_fault("parked.store.keeps-its-word", kind="agents")
class UpdateMergesFields(InMemoryBackgroundAgentStore):
    def update(self, handle, scope, record, *, expect_rev):
        merged = {**(self.get(handle, scope) or {}), **deepcopy(record)}
        return super().update(handle, scope, merged, expect_rev=expect_rev)
