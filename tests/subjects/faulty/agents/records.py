"""Agent stores that have faults in `put`, `update`, `delete_if` or `list_by_scope`."""

from tests.subjects.baseline.common import AlreadyExistsError
from tests.subjects.baseline.rows import Agents
from tests.support.faults import register_store_fault


@register_store_fault("agents.put.stored")
class PutStampsTheEndTime(Agents):
    def build_initial_row(self, record):
        ended = (
            {"endedAt": record["updatedAt"]} if record["status"] in self.terminal_statuses else {}
        )
        return ended | super().build_initial_row(record)


@register_store_fault("agents.key.scope-and-handle", field_row=19)
class KeyedByHandleAlone(Agents):
    def make_key(self, *names):
        return names[-1]


@register_store_fault("agents.key.scope-and-handle")
class HandlesAreGlobal(Agents):
    def put(self, record):
        if any(other["handle"] == record["handle"] for other in self.scan()):
            raise AlreadyExistsError("background_agent")
        super().put(record)


@register_store_fault("agents.rev.starts-at-zero")
class RevsStartAtOne(Agents):
    def build_initial_row(self, record):
        return record | {"rev": 1}


@register_store_fault("agents.rev.starts-at-zero")
class RevOutlivesItsRow(Agents):
    def __init__(self):
        super().__init__()
        self.revs = {}

    def remove(self, key):
        self.revs[key] = self.read(key)["rev"]
        super().remove(key)

    def build_initial_row(self, record):
        return record | {"rev": self.revs.get(self.get_record_key(record), 0)}


@register_store_fault("agents.rev.adds-one")
class RevsComeFromOneSequence(Agents):
    last = 0

    def build_updated_row(self, current, record):
        self.last += 1
        return record | {"rev": self.last}


@register_store_fault("agents.rev.adds-one")
class TrustsTheRecordsRev(Agents):
    def build_updated_row(self, current, record):
        return record | {"rev": record.get("rev", current["rev"]) + 1}


@register_store_fault("agents.update.stored", field_row=6)
class AnUnchangedRowCountsAsALoss(Agents):
    def update(self, handle, scope, record, *, expect_rev):
        if self.get(handle, scope) == record | {"rev": expect_rev}:
            return False
        return super().update(handle, scope, record, expect_rev=expect_rev)


@register_store_fault("agents.update.stored")
class UpdateKeepsTheCreationTime(Agents):
    def build_updated_row(self, current, record):
        return super().build_updated_row(current, record) | {"createdAt": current["createdAt"]}


@register_store_fault("agents.update.replaces")
class UpdateMerges(Agents):
    def build_updated_row(self, current, record):
        return current | super().build_updated_row(current, record)


@register_store_fault("agents.payload.optional-none")
class NoneLeavesAFieldAsItWas(Agents):
    def build_updated_row(self, current, record):
        previous_values = {
            name: current.get(name) for name, value in record.items() if value is None
        }
        return super().build_updated_row(current, record | previous_values)


@register_store_fault("agents.update.never-inserts")
class UpdateAtRevZeroInserts(Agents):
    def update(self, handle, scope, record, *, expect_rev):
        if expect_rev == 0 and self.create(self.make_key(scope, handle), record | {"rev": 1}):
            return True
        return super().update(handle, scope, record, expect_rev=expect_rev)


@register_store_fault("agents.update.stale-rev")
class UpdateAcceptsAFutureRev(Agents):
    def has_rev(self, current, rev):
        return current is not None and current["rev"] <= rev


@register_store_fault("agents.update.stale-rev")
class UpdateAcceptsAPastRev(Agents):
    def has_rev(self, current, rev):
        return current is not None and current["rev"] >= rev


@register_store_fault("agents.update.stale-rev")
class AHigherEpochSkipsTheRevCheck(Agents):
    def update(self, handle, scope, record, *, expect_rev):
        if (current := self.get(handle, scope)) and record["writerEpoch"] > current["writerEpoch"]:
            expect_rev = current["rev"]
        return super().update(handle, scope, record, expect_rev=expect_rev)


@register_store_fault("agents.numbers.zero-is-a-value", field_row=25)
class RevZeroMeansAnyRev(Agents):
    def has_rev(self, current, rev):
        return current is not None and (not rev or current["rev"] == rev)


@register_store_fault("agents.update.atomic", field_row=10)
class UpdateComparesOutsideTheLock(Agents):
    def update(self, handle, scope, record, *, expect_rev):
        if not self.has_rev(current := self.get(handle, scope), expect_rev):
            return False
        with self.acquire_lock():
            self.write(self.make_key(scope, handle), self.build_updated_row(current, record))
        return True


@register_store_fault("agents.delete.live-rev")
class DeletesOnlyFinishedRows(Agents):
    def can_delete(self, current, rev):
        return self.has_rev(current, rev) and current["status"] in self.terminal_statuses


@register_store_fault("agents.delete.stale-rev", field_row=1)
class DeleteIgnoresTheRev(Agents):
    def can_delete(self, current, rev):
        return current is not None


@register_store_fault("agents.delete.missing")
class DeletingNothingSucceeds(Agents):
    def delete_if(self, handle, scope, *, expect_rev):
        super().delete_if(handle, scope, expect_rev=expect_rev)
        return self.get(handle, scope) is None


@register_store_fault("agents.delete.atomic", field_row=2)
class DeleteComparesOutsideTheLock(Agents):
    def delete_if(self, handle, scope, *, expect_rev):
        if not self.has_rev(self.get(handle, scope), expect_rev):
            return False
        with self.acquire_lock():
            return self.rows.pop(self.make_key(scope, handle), None) is not None


@register_store_fault("agents.list.complete", field_row=29)
class ListsDeletedRows(Agents):
    def __init__(self):
        super().__init__()
        self.index = {}

    def write(self, key, value):
        super().write(key, value)
        self.index[key] = self.encode(value)

    def scan(self):
        return list(map(self.decode, self.index.values()))


@register_store_fault("agents.list.newest-first", field_row=26)
class SortsTimesAsText(Agents):
    def sort_newest_first(self, records):
        return sorted(records, key=lambda record: str(record["createdAt"]), reverse=True)


@register_store_fault("agents.list.newest-first")
class SortsByLastUpdate(Agents):
    def list_by_scope(self, scope):
        return sorted(super().list_by_scope(scope), key=lambda record: -record["updatedAt"])


@register_store_fault("agents.list.whole-records")
class ListsWithoutRevs(Agents):
    def list_by_scope(self, scope):
        return [record | {"rev": None} for record in super().list_by_scope(scope)]
