"""In-memory journal stores with races between threads."""

from contextlib import nullcontext
from copy import deepcopy

from tests.subjects.baseline.common import sort_entries
from tests.subjects.baseline.memory import LockedJournal, TryLockJournal
from tests.support.faults import register_store_fault


@register_store_fault("journal.claim.atomic")
class CheckThenSetWithoutCalls(LockedJournal):
    """Nothing is called between the check and the set, so the interpreter seldom switches there."""

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        key, now, own_claim = (scope, source_run_id), self.clock(), self.make_claim(new_run_id)
        claim = self.claims[key] if key in self.claims else own_claim
        if claim["holder"] != new_run_id and now < claim["until"]:
            return {"granted": False, "holder": claim["holder"]}
        self.claims[key] = own_claim
        return {"granted": True}


@register_store_fault("journal.append.concurrent")
class RaceInsideOneLine(LockedJournal):
    def append(self, run_id, scope, entry):
        if not self._is_oversize(entry):
            self.entries[scope, run_id] = [*self.entries.get((scope, run_id), ()), deepcopy(entry)]


@register_store_fault("journal.claim.atomic")
class RaceInTheBaseClass(LockedJournal):
    """Every line of the race is in another module."""

    def acquire_lock(self):
        return nullcontext()


@register_store_fault("journal.claim.atomic", check="schedules")
class TakeoverByTwo(LockedJournal):
    """A free claim is taken atomically, but an expired one is first dropped without the lock."""

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        claim = self.claims.get((scope, source_run_id))
        if claim and claim["until"] <= self.clock():
            self.claims.pop((scope, source_run_id), None)
        return super().resume_claim(source_run_id=source_run_id, new_run_id=new_run_id, scope=scope)


@register_store_fault("journal.release.atomic", field_row=2)
class ReleaseComparesThenDeletes(LockedJournal):
    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        if self.get_holder((scope, source_run_id)) == new_run_id:
            with self.acquire_lock():
                self.claims.pop((scope, source_run_id), None)


@register_store_fault("journal.claim.atomic", check="schedules")
class RenewalOutsideTheLock(LockedJournal):
    """The holder's renewal overwrites the claim of a run that took over concurrently."""

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        claim = self.claims.get((scope, source_run_id))
        if claim and claim["holder"] == new_run_id and self.clock() < claim["until"]:
            self.claims[scope, source_run_id] = self.make_claim(new_run_id)
            return {"granted": True}
        return super().resume_claim(source_run_id=source_run_id, new_run_id=new_run_id, scope=scope)


@register_store_fault("journal.claim.atomic", check="schedules")
class HolderRefusedUnderContention(TryLockJournal):
    def is_live_holder(self, key, run_id):
        return False


@register_store_fault("journal.race.independent-keys")
class RefusesWhileAnyKeyIsBusy(TryLockJournal):
    def resume_claim(self, *, source_run_id, new_run_id, scope):
        self.key_locks.setdefault((scope, source_run_id), self.lock)
        return super().resume_claim(source_run_id=source_run_id, new_run_id=new_run_id, scope=scope)


@register_store_fault("journal.race.independent-keys")
class KeyKeptOnTheHandle(LockedJournal):
    def append(self, run_id, scope, entry):
        self.current = run_id
        super().append(self.current, scope, entry)


@register_store_fault("journal.race.whole-reads")
class EntryVisibleBeforeItIsFilled(LockedJournal):
    def load(self, run_id, scope):
        return sort_entries(self.read_entries((scope, run_id)))

    def add_entry(self, key, entry):
        super().add_entry(key, {"callKey": entry["callKey"]})
        self.entries[key][-1]["result"] = deepcopy(entry["result"])


@register_store_fault("journal.race.independent-keys", check="schedules")
class PrunesAClaimThatWasTakenOver(LockedJournal):
    """Each claim deletes the expired claims of other keys after it releases the lock."""

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        with self.acquire_lock():
            verdict = self.try_claim((scope, source_run_id), new_run_id)
            expired = [key for key, claim in self.claims.items() if claim["until"] <= self.clock()]
        for key in expired:
            self.claims.pop(key, None)
        return verdict
