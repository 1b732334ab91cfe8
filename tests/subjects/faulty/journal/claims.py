"""Journals with claim faults that sequential calls expose."""

import datetime
import time

from tests.subjects.baseline.sequential import Journal, SqliteJournal
from tests.support.faults import register_store_fault

HOUR_MS = 3_600_000


def get_wall_time_ms():
    return time.time_ns() // 10**6


@register_store_fault("journal.claim.free-granted")
class OneClaimAScope(Journal):
    def make_claim_key(self, source_run_id, scope):
        return scope


@register_store_fault("journal.claim.exclusive")
class LastCallerWins(Journal):
    def resume_claim(self, *, source_run_id, new_run_id, scope):
        return self.grant_claim(self.make_claim_key(source_run_id, scope), new_run_id)


@register_store_fault("journal.claim.exclusive", check="sequence")
class ReleasesAllThatTheCallerHolds(Journal):
    def release_claim(self, key, caller):
        for other in [other for other in self.claims if other[1] == key[1]]:
            super().release_claim(other, caller)


@register_store_fault("journal.claim.holder-regranted", field_row=6)
class RowCountIsTheVerdict(SqliteJournal):
    def is_holder(self, *claim):
        return False


@register_store_fault("journal.claim.holder-regranted", field_row=8)
class HolderComesBackAsBytes(SqliteJournal):
    def is_holder(self, source, scope, caller):
        query = "SELECT CAST(holder AS BLOB) FROM claims WHERE source = ? AND scope = ?"
        return caller in self.select_column(query, source, scope)


@register_store_fault("journal.claim.holder-named")
class NamesTheCaller(Journal):
    def refuse_claim(self, key, caller):
        return {"granted": False, "holder": caller}


@register_store_fault("journal.claim.scope-keyed", field_row=19)
class ClaimIgnoresScope(Journal):
    def make_claim_key(self, source_run_id, scope):
        return source_run_id


@register_store_fault("journal.claim.scope-keyed", field_row=19)
class ReleaseIgnoresScope(SqliteJournal):
    async def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        statement = "DELETE FROM claims WHERE source = ? AND holder = ?"
        self.execute_update(statement, source_run_id, new_run_id)


@register_store_fault("journal.ids.distinct", field_row=20)
class JoinsTheKeyWithAColon(Journal):
    def make_claim_key(self, source_run_id, scope):
        return f"{scope}:{source_run_id}"


@register_store_fault("journal.ids.distinct", field_row=21)
class ReleaseMatchesAPrefixOfTheHolder(Journal):
    def release_claim(self, key, caller):
        if (self.get_holder(key) or "").startswith(caller):
            del self.claims[key]


@register_store_fault("journal.call.result-type")
class VerdictIsABool(Journal):
    def refuse_claim(self, key, caller):
        return False


@register_store_fault("journal.release.frees")
class NeedsAReleaseForEachGrant(Journal):
    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        super().__init__(clock, claim_ttl_ms, max_result_bytes)
        self.depth = {}

    def grant_claim(self, key, caller):
        self.depth[key] = self.depth[key] + 1 if self.get_holder(key) else 1
        return super().grant_claim(key, caller)

    def release_claim(self, key, caller):
        if self.get_holder(key) == caller:
            self.depth[key] -= 1
            if not self.depth[key]:
                del self.claims[key]


@register_store_fault("journal.release.missing-is-noop")
class ReleaseRaisesIfMissing(Journal):
    def release_claim(self, key, caller):
        if self.claims[key][0] == caller:
            del self.claims[key]


@register_store_fault("journal.release.foreign-ignored", field_row=1)
class ReleaseIgnoresTheHolder(Journal):
    def release_claim(self, key, caller):
        self.claims.pop(key, None)


@register_store_fault("journal.claim.lasts")
class TakesMillisecondsForMicroseconds(Journal):
    def is_expired(self, granted_at):
        return (self.clock() - granted_at) * 1000 >= self.ttl_ms


@register_store_fault("journal.claim.expires")
class IgnoresTheGivenLifetime(Journal):
    def is_expired(self, granted_at):
        return self.clock() - granted_at >= HOUR_MS


@register_store_fault("journal.claim.expires", check="timelines", field_row=7)
class AgeDropsWholeDays(Journal):
    def is_expired(self, granted_at):
        return (
            datetime.timedelta(milliseconds=self.clock() - granted_at).seconds >= self.ttl_ms / 1000
        )


@register_store_fault("journal.claim.expires", check="timelines")
class AgeWrapsAt32Bits(Journal):
    def is_expired(self, granted_at):
        return (self.clock() - granted_at) % 2**32 >= self.ttl_ms


@register_store_fault("journal.claim.expires", check="timelines")
class AnyGrantRenewsEveryLiveClaim(Journal):
    def grant_claim(self, key, caller):
        self.claims = {
            k: (self.get_holder(k), self.clock()) for k in self.claims if self.get_holder(k)
        }
        return super().grant_claim(key, caller)


@register_store_fault("journal.claim.lasts", check="timelines")
class LifetimeIsAtMostADay(Journal):
    def is_expired(self, granted_at):
        return self.clock() - granted_at >= min(self.ttl_ms, 24 * HOUR_MS)


@register_store_fault("journal.claim.reclaim-lifetime")
class ReclaimAddsALifetime(Journal):
    def grant_claim(self, key, caller):
        granted_at = self.claims[key][1] + self.ttl_ms if self.get_holder(key) else self.clock()
        self.claims[key] = (caller, granted_at)
        return {"granted": True}


@register_store_fault("journal.claim.refusal-keeps-lifetime", field_row=5)
class RefusalRenews(Journal):
    def refuse_claim(self, key, caller):
        self.claims[key] = (self.get_holder(key), self.clock())
        return super().refuse_claim(key, caller)


@register_store_fault("journal.claim.takeover-holds")
class TakeoverKeepsTheOldTime(Journal):
    def grant_claim(self, key, caller):
        self.claims[key] = (caller, self.claims.get(key, (None, self.clock()))[1])
        return {"granted": True}


@register_store_fault("journal.release.foreign-keeps-lifetime")
class ForeignReleasePutsTheClaimBack(Journal):
    def release_claim(self, key, caller):
        holder = self.get_holder(key)
        self.claims.pop(key, None)
        if holder not in (None, caller):
            self.grant_claim(key, holder)


@register_store_fault("journal.release.successor-kept")
class ReleaseTrustsItsOwnGrants(Journal):
    granted = frozenset()

    def grant_claim(self, key, caller):
        self.granted |= {(key, caller)}
        return super().grant_claim(key, caller)

    def release_claim(self, key, caller):
        if (key, caller) in self.granted:
            self.granted -= {(key, caller)}
            self.claims.pop(key, None)


@register_store_fault("journal.shared.reopen")
class OpeningRenewsEveryClaim(SqliteJournal):
    def connect(self, path):
        super().connect(path)
        self.execute_update("UPDATE claims SET until = ?", self.clock() + self.ttl_ms)


# The same faults, in stores without a `clock` or a `claim_ttl_ms` parameter.


@register_store_fault("journal.claim.refusal-keeps-lifetime", field_row=5)
def refusal_renews_in_real_time(claim_ttl_ms, max_result_bytes):
    return RefusalRenews(get_wall_time_ms, claim_ttl_ms, max_result_bytes)


@register_store_fault("journal.claim.refusal-keeps-lifetime", field_row=5)
def refusal_renews_by_the_process_clock(max_result_bytes):
    return RefusalRenews(get_wall_time_ms, HOUR_MS, max_result_bytes)


@register_store_fault("journal.claim.expires", check="timelines", field_row=7)
def age_drops_whole_days_by_the_process_clock(max_result_bytes):
    return AgeDropsWholeDays(get_wall_time_ms, HOUR_MS, max_result_bytes)


@register_store_fault("journal.claim.lasts")
def states_a_longer_lifetime_than_it_gives(max_result_bytes):
    store = Journal(get_wall_time_ms, HOUR_MS, max_result_bytes)
    store.claim_ttl_ms = 2 * HOUR_MS
    return store


@register_store_fault("journal.claim.expires")
def never_expires_and_states_no_lifetime(clock, max_result_bytes):
    return Journal(clock, float("inf"), max_result_bytes)


@register_store_fault("journal.claim.takeover-holds")
def takeover_keeps_the_old_time_and_states_no_lifetime(clock, max_result_bytes):
    return TakeoverKeepsTheOldTime(clock, HOUR_MS, max_result_bytes)
