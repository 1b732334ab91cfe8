"""Faulty subclasses of the reference journal store, for the machine parts that call a store."""

from pytest_sema.reference import InMemoryWorkflowJournalStore
from pytest_sema.reference.journal import ResumeClaim
from tests.support.faults import register_store_fault


@register_store_fault("journal.claim.exclusive", check="resume-claims")
class LastClaimWins(InMemoryWorkflowJournalStore):
    def resume_claim(self, *, source_run_id, new_run_id, scope):
        with self._lock:
            expiry = self._clock() + self.claim_ttl_ms
            self._claims[scope, source_run_id] = ResumeClaim(new_run_id, expiry)
        return {"granted": True}


@register_store_fault("journal.claim.atomic", check="resume-claims")
class ChecksAndThenClaims(InMemoryWorkflowJournalStore):
    def resume_claim(self, *, source_run_id, new_run_id, scope):
        claim = self._claims.get((scope, source_run_id))
        if claim and claim.excludes(new_run_id, self._clock()):
            return {"granted": False, "holder": claim.holder}
        expiry = self._clock() + self.claim_ttl_ms
        self._claims[scope, source_run_id] = ResumeClaim(new_run_id, expiry)
        return {"granted": True}


@register_store_fault("journal.claim.holder-regranted", check="resume-claims")
class RefusesTheHolder(InMemoryWorkflowJournalStore):
    def resume_claim(self, *, source_run_id, new_run_id, scope):
        claim = self._claims.get((scope, source_run_id))
        if claim and claim.holder == new_run_id:
            return {"granted": False}
        return super().resume_claim(source_run_id=source_run_id, new_run_id=new_run_id, scope=scope)


@register_store_fault("journal.release.foreign-ignored", check="resume-claims")
class AnyoneReleases(InMemoryWorkflowJournalStore):
    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        with self._lock:
            self._claims.pop((scope, source_run_id), None)


@register_store_fault("journal.claim.expires", check="claim-expiry")
class ClaimsNeverExpire(InMemoryWorkflowJournalStore):
    def __init__(self, clock, claim_ttl_ms):
        super().__init__(lambda: 0, claim_ttl_ms)


@register_store_fault("journal.claim.lasts", check="claim-expiry")
class ClaimsLastHalfAsLong(InMemoryWorkflowJournalStore):
    def __init__(self, clock, claim_ttl_ms):
        super().__init__(lambda: clock() * 2, claim_ttl_ms)


@register_store_fault("journal.release.successor-kept", check="claim-expiry")
class AFormerHolderReleases(InMemoryWorkflowJournalStore):
    """Authorises a release by past grants instead of by the current holder."""

    def __init__(self, clock, claim_ttl_ms):
        super().__init__(clock, claim_ttl_ms)
        self._granted = set()

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        key = {"source_run_id": source_run_id, "new_run_id": new_run_id, "scope": scope}
        if (verdict := super().resume_claim(**key))["granted"]:
            self._granted.add((scope, source_run_id, new_run_id))
        return verdict

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        if (scope, source_run_id, new_run_id) in self._granted:
            self._granted.remove((scope, source_run_id, new_run_id))
            self._claims.pop((scope, source_run_id), None)
