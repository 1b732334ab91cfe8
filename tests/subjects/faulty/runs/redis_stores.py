"""Redis run stores that use several commands for one atomic change."""

from tests.subjects.baseline.redis import WatchRuns
from tests.support.faults import register_store_fault


@register_store_fault("runs.update.atomic", field_row=10)
class MultiWithoutWatch(WatchRuns):
    def run_transaction(self, apply_change):
        return self.redis.transaction(apply_change, value_from_callable=True)
