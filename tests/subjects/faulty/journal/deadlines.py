"""Journals with a wrong default lifetime, or whose earlier deadlines end a later claim."""

import threading
import time

from tests.subjects.baseline.sequential import Journal
from tests.support.faults import register_store_fault


@register_store_fault("journal.claim.lasts", check="timelines")
class ReleaseLeavesItsTimer(Journal):
    """It takes no `clock`, so its timers run in real time."""

    def __init__(self, claim_ttl_ms, max_result_bytes):
        super().__init__(lambda: time.monotonic() * 1000, claim_ttl_ms, max_result_bytes)
        self.timers, self.live_timers = [], {}

    def grant_claim(self, key, caller):
        if key in self.live_timers:
            self.live_timers[key].cancel()
        timer = threading.Timer(self.ttl_ms / 1000, self.claims.pop, (key, None))
        self.live_timers[key] = timer
        self.timers.append(timer)
        timer.start()
        return super().grant_claim(key, caller)

    def release_claim(self, key, caller):
        if self.get_holder(key) == caller:
            del self.live_timers[key]
        super().release_claim(key, caller)

    def close(self):
        for timer in self.timers:
            timer.cancel()


@register_store_fault("journal.claim.lasts", check="timelines")
class ReleaseLeavesTheRenewalsDeadline(Journal):
    """A renewal queues a deletion, which only another renewal replaces."""

    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        super().__init__(clock, claim_ttl_ms, max_result_bytes)
        self.deletion_times = {}

    def get_holder(self, key):
        if self.deletion_times.get(key, float("inf")) <= self.clock():
            del self.deletion_times[key]
            self.claims.pop(key, None)
        return super().get_holder(key)

    def grant_claim(self, key, caller):
        if self.get_holder(key) == caller:
            self.deletion_times[key] = self.clock() + self.ttl_ms
        return super().grant_claim(key, caller)


@register_store_fault("journal.claim.default-lifetime")
class DefaultInSeconds(Journal):
    def __init__(self, clock, max_result_bytes, claim_ttl_ms=3600):
        super().__init__(clock, claim_ttl_ms, max_result_bytes)


@register_store_fault("journal.claim.default-lifetime")
class ConstantInSeconds(Journal):
    def __init__(self, clock, max_result_bytes):
        super().__init__(clock, 3600, max_result_bytes)


@register_store_fault("journal.claim.default-lifetime")
class NoExpiryByDefault(Journal):
    def __init__(self, clock, max_result_bytes, claim_ttl_ms=None):
        super().__init__(clock, claim_ttl_ms or float("inf"), max_result_bytes)
