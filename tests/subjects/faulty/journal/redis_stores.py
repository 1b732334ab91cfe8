"""Redis journal stores that use several commands for one atomic change."""

from docs.examples.redis_journal import RedisJournal
from tests.support.faults import register_store_fault


@register_store_fault("journal.claim.atomic")
class GetThenSet(RedisJournal):
    def resume_claim(self, *, source_run_id, new_run_id, scope):
        key = self.key("claim", scope, source_run_id)
        if (holder := self.redis.get(key)) not in (None, new_run_id):
            return {"granted": False, "holder": holder}
        self.redis.set(key, new_run_id, px=self.claim_ttl_ms)
        return {"granted": True}


@register_store_fault("journal.release.atomic", check="schedules", field_row=2)
class GetThenDelete(RedisJournal):
    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        key = self.key("claim", scope, source_run_id)
        if self.redis.get(key) == new_run_id:
            self.redis.delete(key)


@register_store_fault("journal.crash.claim-expires", field_row=4)
class SetnxThenExpire(RedisJournal):
    def resume_claim(self, *, source_run_id, new_run_id, scope):
        key = self.key("claim", scope, source_run_id)
        holder = self.redis.set(key, new_run_id, nx=True, get=True)
        if holder is None:
            self.redis.pexpire(key, self.claim_ttl_ms)
        return {"granted": holder in (None, new_run_id), "holder": holder}
