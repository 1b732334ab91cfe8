"""Agent stores whose sweep deletes or settles the wrong rows."""

from tests.subjects.baseline.rows import Agents
from tests.support.faults import register_store_fault


@register_store_fault("agents.reap.no-policy")
class HasADefaultRetention(Agents):
    def select_reapable(self, records, now, max_age_ms, keep):
        return super().select_reapable(
            records, now, 86_400_000 if max_age_ms is None else max_age_ms, keep
        )


@register_store_fault("agents.reap.max-age", field_row=28)
class AgesFromCreation(Agents):
    def get_end_time(self, record):
        return record["createdAt"]


@register_store_fault("agents.reap.max-age")
class AgesFromTheLastUpdate(Agents):
    def get_end_time(self, record):
        return record["updatedAt"] if record.get("endedAt") is None else record["endedAt"]


@register_store_fault("agents.reap.max-age")
class NeverDeletesKilledRows(Agents):
    terminal_statuses = ("completed", "failed")


@register_store_fault("agents.reap.keep", field_row=27)
class KeepIsATimeCutOff(Agents):
    def select_reapable(self, records, now, max_age_ms, keep):
        times = sorted(r["createdAt"] for r in records if r["status"] in self.terminal_statuses)[
            ::-1
        ]
        if keep and keep < len(times):
            keep = sum(time >= times[keep - 1] for time in times)
        return super().select_reapable(records, now, max_age_ms, keep)


@register_store_fault("agents.reap.both-bounds")
class KeepCountsOnlyWhatAgeLeft(Agents):
    def delete_reapable(self, scope, now, max_age_ms, keep):
        by_age = super().delete_reapable(scope, now, max_age_ms, None)
        return by_age + super().delete_reapable(scope, now, None, keep)


@register_store_fault("agents.reap.spares-running", field_row=28)
class AnEndTimeMakesARowFinished(Agents):
    def select_reapable(self, records, now, max_age_ms, keep):
        ended = [
            record | {"status": "failed"} if record.get("endedAt") else record for record in records
        ]
        return super().select_reapable(ended, now, max_age_ms, keep)


@register_store_fault("agents.reap.spares-parked", field_row=28)
class WhateverIsNotRunningIsFinished(Agents):
    terminal_statuses = (*Agents.terminal_statuses, "parked")


@register_store_fault("agents.reap.scope-isolated", field_row=19)
class SettlesEveryScope(Agents):
    def settle_stale(self, scope, now, stale_age_ms):
        for other_scope in {record["scope"] for record in self.decode_rows()}:
            super().settle_stale(other_scope, now, stale_age_ms)


@register_store_fault("agents.reap.count")
class CountsSettledRows(Agents):
    def reap(self, scope, now, **bounds):
        stale_age_ms = bounds.get("stale_running_max_age_ms")
        stale = sum(
            self.is_stale(record, now, stale_age_ms) for record in self.list_by_scope(scope)
        )
        return stale + super().reap(scope, now, **bounds)


@register_store_fault("agents.numbers.zero-is-a-value", field_row=25)
class KeepZeroMeansNoBound(Agents):
    def select_reapable(self, records, now, max_age_ms, keep):
        return super().select_reapable(records, now, max_age_ms, keep or None)


@register_store_fault("agents.numbers.zero-is-a-value", field_row=25)
class AStaleBoundOfZeroMeansNone(Agents):
    def is_stale(self, record, now, stale_age_ms):
        return super().is_stale(record, now, stale_age_ms or None)


@register_store_fault("agents.settle.stale-running")
class SettlesOnlyWithARetentionBound(Agents):
    def reap(self, scope, now, **bounds):
        return super().reap(scope, now, **bounds) if bounds.keys() & {"keep", "max_age_ms"} else 0


@register_store_fault("agents.settle.stamps")
class SettlingLeavesTheRev(Agents):
    def build_settled_row(self, record, now):
        return super().build_settled_row(record, now) | {"rev": record["rev"]}


@register_store_fault("agents.settle.stamps")
class SettlingKeepsAnEmptyError(Agents):
    def build_settled_row(self, record, now):
        return super().build_settled_row(record, now) | {
            "error": record.get("error", "went silent")
        }


@register_store_fault("agents.settle.keeps-fields")
class SettlingClearsTheSession(Agents):
    def build_settled_row(self, record, now):
        return super().build_settled_row(record, now) | {"sessionId": None}


@register_store_fault("agents.settle.spares-fresh")
class SettlesARowExactlyAtTheBound(Agents):
    def is_stale(self, record, now, stale_age_ms):
        return super().is_stale(record, now + 1, stale_age_ms)


@register_store_fault("agents.settle.spares-fresh")
class StalenessCountsFromCreation(Agents):
    def is_stale(self, record, now, stale_age_ms):
        return super().is_stale(record | {"updatedAt": record["createdAt"]}, now, stale_age_ms)


@register_store_fault("agents.settle.only-running")
class SettlesParkedRows(Agents):
    def is_stale(self, record, now, stale_age_ms):
        is_active = record["status"] not in self.terminal_statuses
        return is_active and super().is_stale(record | {"status": "running"}, now, stale_age_ms)


@register_store_fault("agents.settle.after-deleting")
class SettlesAndThenDeletes(Agents):
    def reap(self, scope, now, *, max_age_ms=None, keep=None, stale_running_max_age_ms=None):
        with self.acquire_lock():
            self.settle_stale(scope, now, stale_running_max_age_ms)
            return self.delete_reapable(scope, now, max_age_ms, keep)


@register_store_fault("agents.volume.many-rows", field_row=32)
class SettlesOneBatch(Agents):
    def settle_stale(self, scope, now, stale_age_ms):
        stale = [
            r
            for r in self.filter_scope(self.decode_rows(), scope)
            if self.is_stale(r, now, stale_age_ms)
        ]
        for record in stale[:999]:
            self.write(self.get_record_key(record), self.build_settled_row(record, now))


class RowByRow(Agents):
    """Plans from a listing, and checks under the lock that each row is still the one listed."""

    def reap(self, scope, now, *, max_age_ms=None, keep=None, stale_running_max_age_ms=None):
        snapshot, deleted_count = self.list_by_scope(scope), 0
        for record in self.select_reapable(snapshot, now, max_age_ms, keep):
            with self.acquire_lock():
                current_row = self.read(self.get_record_key(record))
                if current_row and self.can_reap(record, current_row):
                    self.remove(self.get_record_key(record))
                deleted_count += self.was_deleted(record, current_row)
        for record in snapshot:
            if self.is_stale(record, now, stale_running_max_age_ms):
                with self.acquire_lock():
                    current_row = self.read(self.get_record_key(record))
                    if current_row and (base := self.get_row_to_settle(record, current_row)):
                        self.write(self.get_record_key(record), self.build_settled_row(base, now))
        return deleted_count

    def can_reap(self, snapshot, current_row):
        return current_row == snapshot

    def was_deleted(self, snapshot, current_row):
        return bool(current_row) and self.can_reap(snapshot, current_row)

    def get_row_to_settle(self, snapshot, current_row):
        return current_row == snapshot and current_row


@register_store_fault("agents.reap.atomic", check="schedules", field_row=28)
class DeletesARowThatWasParkedMeanwhile(RowByRow):
    def can_reap(self, snapshot, current_row):
        return current_row["status"] != "running"


@register_store_fault("agents.reap.atomic", check="schedules")
class DeletesANewRowAtTheSameRev(RowByRow):
    def can_reap(self, snapshot, current_row):
        return current_row["rev"] == snapshot["rev"]


@register_store_fault("agents.reap.atomic", check="schedules")
class CountsARowThatAnotherSweepDeleted(RowByRow):
    def was_deleted(self, snapshot, current_row):
        return current_row is None or self.can_reap(snapshot, current_row)


@register_store_fault("agents.reap.atomic", check="schedules")
class SettlesTheBodyThatItListed(RowByRow):
    def get_row_to_settle(self, snapshot, current_row):
        unchanged = all(current_row[name] == snapshot[name] for name in ("status", "updatedAt"))
        return unchanged and snapshot | {"rev": current_row["rev"]}


@register_store_fault("agents.reap.atomic", check="schedules")
class SettlesDespiteAHeartbeat(RowByRow):
    def get_row_to_settle(self, snapshot, current_row):
        return current_row["status"] == "running" and current_row


@register_store_fault("agents.reap.atomic", check="schedules")
class SettlesARowThatWasParkedMeanwhile(RowByRow):
    def get_row_to_settle(self, snapshot, current_row):
        return current_row["updatedAt"] == snapshot["updatedAt"] and current_row


@register_store_fault("agents.reap.atomic", check="schedules")
class StopsSettlingAtTheFirstLostRace(RowByRow):
    def reap(self, scope, now, **bounds):
        self.has_conflict = False
        return super().reap(scope, now, **bounds)

    def get_row_to_settle(self, snapshot, current_row):
        self.has_conflict |= current_row != snapshot
        return not self.has_conflict and current_row
