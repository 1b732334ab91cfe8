"""Registries that the part "live-handles" must reject."""

from functools import partial

import attrs

from pytest_sema.reference.registry import AgentRegistry, NameNotFound
from pytest_sema.reference.registry.access import get_root_session
from tests.support.faults import register_component_fault

register_registry_fault = partial(register_component_fault, component="registry")


@register_registry_fault("handles.status.follows-the-calls")
class StopIgnoresItsArbiter(AgentRegistry):
    async def _arbitrate_stop(self, handle, token):
        return True


@register_registry_fault("handles.active.running-in-the-tree")
class CountsOnlyDirectChildren(AgentRegistry):
    def active_delegation_handles(self, scope, root_session_id):
        tree = super().active_delegation_handles(scope, root_session_id)
        return [
            agent_id for agent_id in tree if self.get(agent_id).row.get("rootSessionId") is None
        ]


@register_registry_fault("handles.names.follow-the-ladder")
class AlwaysPrefersARunningNamesake(AgentRegistry):
    def _find_latest(self, access, label, prefer_running):
        return super()._find_latest(access, label, True)


@register_registry_fault("handles.listings.running-and-visible")
class FooterRepeatsNamedAgents(AgentRegistry):
    def running_footer(self, access):
        all_labels = tuple(self.running_labels(access))
        return attrs.evolve(super().running_footer(access), background=all_labels)


@register_registry_fault("handles.teardown.aborts-its-own")
class TeardownTakesTheSessionsAgents(AgentRegistry):
    def abort_for_owner(self, access, *, skip_session_scoped=False, session_scoped_only=False):
        return super().abort_for_owner(access, session_scoped_only=session_scoped_only)


@register_registry_fault("handles.stall.kills-the-silent")
class CollectsByAge(AgentRegistry):
    def note_activity(self, agent_id, now=None):
        pass


@register_registry_fault("handles.watcher.told-once")
class AKillTellsNoWatcher(AgentRegistry):
    def _kill(self, handle, by, error=None, *, notify_watchers=True):
        super()._kill(handle, by, error, notify_watchers=False)


@register_registry_fault("handles.stall.kills-the-silent")
class ActivityIgnoresItsNowArgument(AgentRegistry):
    def note_activity(self, agent_id, now=None):
        super().note_activity(agent_id)


@register_registry_fault("handles.active.running-in-the-tree")
class DelegationCountIgnoresTheScope(AgentRegistry):
    def active_delegation_handles(self, scope, root_session_id):
        running = self._table.with_status("running")
        return [handle.id for handle in running if get_root_session(handle.row) == root_session_id]


@register_registry_fault("handles.names.follow-the-ladder")
class NormalizesNamesWithoutNfkc(AgentRegistry):
    def resolve_name(self, name, access, **options):
        result = super().resolve_name(name, access, **options)
        if result.status != "found":
            return result
        row = self.get(result.agent_id).row
        labels = [row.get(field, "").lower() for field in ("name", "description")]
        return result if name.lower() in labels else NameNotFound()
