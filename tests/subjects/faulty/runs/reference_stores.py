"""Faulty subclasses of the reference run store, for the machine parts that call a store."""

from pytest_sema.reference import InMemoryWorkflowRunStore
from tests.support.faults import register_store_fault


@register_store_fault("runs.reap.spares-running", check="retention")
class ReapsRunningRuns(InMemoryWorkflowRunStore):
    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        for run in self.list_by_scope(scope, status="running"):
            if max_age_ms is not None and run["createdAt"] < now - max_age_ms:
                del self._runs[run["id"]]
        return super().reap(scope, now, max_age_ms=max_age_ms, keep=keep)


@register_store_fault("runs.reap.no-policy", check="retention")
class ReapsWithoutAPolicy(InMemoryWorkflowRunStore):
    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        is_unbounded = max_age_ms is None and keep is None
        return super().reap(scope, now, max_age_ms=max_age_ms, keep=0 if is_unbounded else keep)
