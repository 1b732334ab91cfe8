"""Stores that change an argument, although what they store is correct."""

from tests.subjects.baseline.rows import Agents, Checkpoints
from tests.subjects.baseline.sequential import Journal, Runs
from tests.support.faults import register_store_fault


@register_store_fault("agents.call.arguments-unchanged")
class AssigningTheRev(Agents):
    def build_updated_row(self, current, record):
        record["rev"] = current["rev"] + 1
        return record


@register_store_fault("checkpoints.call.arguments-unchanged")
class ClearingTheDecision(Checkpoints):
    def resolve(self, token, scope, decision):
        is_resolved = super().resolve(token, scope, decision)
        decision.clear()
        return is_resolved


@register_store_fault("runs.call.arguments-unchanged")
class DeletingNoneFields(Runs):
    def copy_in(self, run):
        for key in [key for key in ("name", "endedAt") if run.get(key, "") is None]:
            del run[key]
        return super().copy_in(run)


@register_store_fault("journal.call.arguments-unchanged")
class PoppingTheCallKey(Journal):
    def copy_in(self, entry):
        return super().copy_in({"callKey": entry.pop("callKey"), **entry})


@register_store_fault("journal.call.arguments-unchanged", check="journal.oversize.skipped")
class TruncatingAnOversizeArgument(Journal):
    def append(self, run_id, scope, entry):
        if self.is_oversize(entry):
            entry["result"]["result"] = "too large"
        else:
            super().append(run_id, scope, entry)
