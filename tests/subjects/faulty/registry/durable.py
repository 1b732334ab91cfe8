"""Registries that the part "durable-rows" must reject."""

from functools import partial

import attrs

from pytest_sema.reference.registry import AgentRegistry, Refused, WriteLane
from pytest_sema.reference.registry.rows import apply_patch
from tests.support.faults import register_component_fault

register_registry_fault = partial(register_component_fault, component="registry")


@register_registry_fault("durable.row.records-facts")
class KeepsAReleasedAnchor(AgentRegistry):
    def release_transcript_anchor(self, agent_id):
        pass


@register_registry_fault("durable.write.lands-after-trouble")
class RedrivesOnlyRunningRows(AgentRegistry):
    class lane_type(WriteLane):
        def beat(self):
            if self.row["status"] == "running":
                super().beat()


@register_registry_fault("durable.write.stops-for-good")
class RecreatesADeletedRow(AgentRegistry):
    class lane_type(WriteLane):
        def _poison(self, reason):
            if "deleted" in reason:
                self.created = False
                self.write({})
            else:
                super()._poison(reason)


@register_registry_fault("durable.heartbeat.refreshes-running")
class HeartbeatCountsAsActivity(AgentRegistry):
    def _send_heartbeats(self):
        for handle in self._table.with_status("running"):
            self.note_activity(handle.id)
        super()._send_heartbeats()


@register_registry_fault("durable.admission.loss-is-disclosed")
class LosesAVerdictQuietly(AgentRegistry):
    def record_org_admission(self, agent_id, verdict):
        self.write(agent_id, {"orgAdmission": verdict})


@register_registry_fault("durable.revive.follows-the-row")
class TrustsTheUnconfirmedPut(AgentRegistry):
    async def _claim_row(self, agent_id, access, lane):
        if lane is not None and not lane.created:
            return Refused("not_found")
        return await super()._claim_row(agent_id, access, lane)


@register_registry_fault("durable.collect.only-finished")
class StampsStartOverWithTheHandle(AgentRegistry):
    def _bind_handle(self, stored):
        handle = super()._bind_handle(stored)
        handle.cycle = 0
        return handle


@register_registry_fault("durable.claim.names-its-reason")
class CallsEveryRefusalALostClaim(AgentRegistry):
    def _check_binding(self, row, checkpoint):
        return super()._check_binding(row, checkpoint) and Refused("claim_lost")


@register_registry_fault("durable.ticket.binds-to-the-row")
class TakesANamesakeForItsHandle(AgentRegistry):
    def _get_local_handle(self, agent_id, scope):
        return self._table.get(agent_id)


@register_registry_fault("durable.resume.carries-on")
class AdoptionDropsTheAbort(AgentRegistry):
    def adopt_parked(self, row, abort=None):
        return super().adopt_parked(row)


@register_registry_fault("durable.reconcile.follows-the-table")
class FailsARowUnderItsOldEpoch(AgentRegistry):
    def _build_failed_row(self, row, decision):
        return {**super()._build_failed_row(row, decision), "writerEpoch": row["writerEpoch"]}


@register_registry_fault("durable.reap.applies-the-policy")
class ReapsWhatItCannotRelease(AgentRegistry):
    async def _reap_row(self, row, tally):
        has_no_sessions = self._sessions is None
        await super()._reap_row(
            apply_patch(row, {"sessionId": None}) if has_no_sessions else row, tally
        )


@register_registry_fault("durable.reap.fails-the-silent")
class TakesOverTheRowsThatItFails(AgentRegistry):
    async def _fail_stale_row(self, failed, tally):
        await super()._fail_stale_row({**failed, "writerId": self.writer_id}, tally)


@register_registry_fault("durable.reap.releases-orphans")
class GivesATranscriptNoGrace(AgentRegistry):
    async def _list_placed(self, scope, now, grace_ms, tally):
        return await super()._list_placed(scope, now, 0, tally)


@register_registry_fault("durable.poll.gates-the-facts")
class ShowsTheErrorUnfenced(AgentRegistry):
    async def _serve(self, row, note=None, timed_out=False):
        report = await super()._serve(row, note, timed_out)
        error = report.details.error and row["error"]
        return attrs.evolve(report, details=attrs.evolve(report.details, error=error))


@register_registry_fault("durable.poll.needs-access")
class ServesAnyStoredRow(AgentRegistry):
    async def _poll_stored(self, agent_id, access):
        if row := await self._gateway.get(agent_id, access.scope):
            return await self._serve_stored(row)
        return self._report_not_found(agent_id, access)


@register_registry_fault("durable.poll.waits-for-the-end")
class WaitIgnoresTheSignal(AgentRegistry):
    async def _wait(self, handle, deadline, signal):
        return await super()._wait(handle, deadline, None)


@register_registry_fault("durable.poll.clips-and-spills")
class SpillsWhatWasNotCut(AgentRegistry):
    async def spill_clipped(self, agent_id, full, clipped, session_id=None):
        await self._spill(self._table.get(agent_id), full)
        return await super().spill_clipped(agent_id, full, clipped, session_id)


@register_registry_fault("durable.deliver.reaches-a-reader")
class RetentionCannotBeRevoked(AgentRegistry):
    def unmark_retained(self, agent_id):
        pass


@register_registry_fault("durable.row.records-facts")
class CopiesOnlyTheTopOfAPatch(AgentRegistry):
    def _write(self, handle, patch, on_dropped=None):
        if handle.lane is not None:
            handle.lane.write(dict(patch), on_dropped)
        self._set_row(handle, apply_patch(handle.row, patch))


@register_registry_fault("durable.row.records-facts")
class TearsDownAParkedAgentOnlyInMemory(AgentRegistry):
    def _tear_down(self, handle):
        if handle.status == "parked":
            handle.lane = None
        super()._tear_down(handle)


@register_registry_fault("durable.poll.clips-and-spills")
class SpillRefOfEachCaller(AgentRegistry):
    caller_session_id = None

    async def poll(self, agent_id, access, **options):
        self.caller_session_id = access.session_id
        return await super().poll(agent_id, access, **options)

    def _cycle_identity(self, row):
        return [self.caller_session_id, *super()._cycle_identity(row)]


@register_registry_fault("durable.reap.applies-the-policy")
class AwaitsTheMailboxBeforeTheRelease(AgentRegistry):
    async def _release_transcript(self, row, counts):
        if self._mailbox is not None:
            with self._counting_errors(counts, row["handle"]):
                await self._mailbox.drop(row["scope"], row["handle"])
        await super()._release_transcript(row, counts)


@register_registry_fault("durable.reap.applies-the-policy")
class MailboxErrorSkipsTheRelease(AgentRegistry):
    async def _delete_then_release(self, row, counts):
        errors = counts["errors"]
        if await self._delete_row(row, counts):
            await self._drop_mailbox(row, counts)
            if counts["errors"] == errors:
                await self._release_transcript(row, counts)


@register_registry_fault("durable.row.records-facts")
class MergesOrgAdmissions(AgentRegistry):
    def record_org_admission(self, agent_id, verdict):
        view = self.get(agent_id)
        super().record_org_admission(
            agent_id, ((view and view.row.get("orgAdmission")) or {}) | verdict
        )


@register_registry_fault("durable.ticket.binds-to-the-row")
class TreatsKeepZeroAsAbsent(AgentRegistry):
    async def reap(self, scope, now=None, *, keep=None, **policy):
        return await super().reap(scope, now, keep=keep or None, **policy)
