"""Faulty retain ledgers."""

import asyncio
import functools
import time

import attrs

from pytest_sema.reference.detached import call_guarded, detach
from pytest_sema.reference.retain import SessionRetainLedgers
from pytest_sema.reference.retain import SubagentRetainLedger as Ledger
from pytest_sema.reference.tasks import RunInternals
from tests.support.faults import register_component_fault


def register_fault(clause):
    return register_component_fault(f"ledger.{clause}", component="retain_ledger")


@register_fault("ttl.running-never-expires")
class TimerEvictsARunningResume(Ledger):
    def _is_idle(self, entry):
        return entry.settled


@register_fault("ttl.running-never-expires")
class SweepIgnoresRunning(Ledger):
    def sweep_expired(self, now=None):
        for key, entry in list(self._entries.items()):
            if self._is_expired(entry, now or self._clock.now()):
                self._evict_detached(key, "ttl_sweep")


@register_fault("ttl.from-last-settle")
class KeepsTheFirstSettleTime(Ledger):
    def mark_settled(self, key):
        if (entry := self.get(key)) and entry.settled:
            entry.running = False
        else:
            super().mark_settled(key)


@register_fault("ttl.from-last-settle")
class ExpiresEarly(Ledger):
    def _expires_at(self, entry):
        return super()._expires_at(entry) - (entry.ttl_ms is None)


@register_fault("ttl.own-overrides")
class IgnoresOwnTtl(Ledger):
    def _expires_at(self, entry):
        return entry.settled_at + self.ttl_ms


@register_fault("ttl.own-overrides")
class TakesZeroTtlForAbsent(Ledger):
    def _expires_at(self, entry):
        return entry.settled_at + (entry.ttl_ms or self.ttl_ms)


@register_fault("ttl.timer-expires")
class OnlySweeps(Ledger):
    def _arm_timer(self, key):
        pass


@register_fault("ttl.timer-expires")
class ArmsOnlyTheFirstTimer(Ledger):
    def _arm_timer(self, key):
        if not self._entries[key].resume_count:
            super()._arm_timer(key)


@register_fault("ttl.touch-sweeps")
class TrustsItsTimers(Ledger):
    def sweep_expired(self, now=None):
        pass


@register_fault("size.bounded")
class EvictsWhatWasRegisteredFirst(Ledger):
    def _select_overflow_key(self):
        return next((key for key, entry in self._entries.items() if self._is_idle(entry)), None)


@register_fault("size.bounded")
class OverflowEvictsARunningChild(Ledger):
    def _select_overflow_key(self):
        return super()._select_overflow_key() or next(iter(self._entries), None)


@register_fault("size.bounded")
class GrowsWhenAllAreRunning(Ledger):
    @property
    def max(self):
        return self._config.max if self._select_overflow_key() else self.size + 1


@register_fault("removal.synchronous")
class RemovesAfterTheRelease(Ledger):
    async def evict(self, key):
        if entry := self.get(key):
            try:
                await entry.release()
            finally:
                self._remove(key)
                if entry.active_abort:
                    entry.active_abort.abort()


@register_fault("removal.synchronous")
class SweepsInATask(Ledger):
    def sweep_expired(self, now=None):
        if now is None:
            super().sweep_expired()
        else:
            asyncio.get_running_loop().call_soon(super().sweep_expired, now)


@register_fault("removal.releases-once")
class LeavesTheResumeRunning(Ledger):
    def _start_eviction(self, key):
        if entry := self.get(key):
            entry.active_abort = None
        return super()._start_eviction(key)


@register_fault("removal.releases-once")
class StaleTimerReleasesAgain(Ledger):
    def evict(self, key):
        if (entry := self.get(key)) and not entry.running:
            self._clock.call_later(self.ttl_ms, lambda: detach(entry.release()))
        return super().evict(key)


@register_fault("removal.abandon-never-releases")
class AbandonReleases(Ledger):
    def abandon(self, key):
        self._start_eviction(key)


@register_fault("removal.flushes-frame")
class AbandonDropsTheFrame(Ledger):
    def abandon(self, key):
        if entry := self.get(key):
            entry.deferred_notify = None
        super().abandon(key)


@register_fault("removal.flushes-frame")
class CancelsBeforeItFlushes(Ledger):
    def _remove(self, key):
        if (entry := self.get(key)) and entry.deferred_notify:
            entry.deferred_notify.cancel()
        return super()._remove(key)


@register_fault("tombstones.bounded-fifo")
class KeepsEveryTombstone(Ledger):
    def _tombstone(self, key):
        self._tombstones[key] = None


@register_fault("tombstones.bounded-fifo")
class NeverRefreshesATombstone(Ledger):
    def _tombstone(self, key):
        if key not in self._tombstones:
            super()._tombstone(key)


@register_fault("failures.counted")
class ForgetsDetachedReleases(Ledger):
    def _evict_detached(self, key, trigger):
        self._start_eviction(key)


@register_fault("failures.sink-counted-apart")
class CountsTheSinkAsAnEviction(Ledger):
    def note_detached_failure(self, *details):
        super().note_detached_failure(*details)
        self.eviction_failure_count += self.eviction_sink_failure_count
        self.eviction_sink_failure_count = 0


@register_fault("disposal.final")
class DisposalStopsAtAFailure(Ledger):
    async def dispose_all(self):
        self._disposed = True
        for key in list(self._entries):
            await self.evict(key)


@register_fault("disposal.final")
class RegistersAfterDisposal(Ledger):
    def register(self, key, entry):
        self._disposed = False
        return super().register(key, entry)


@register_fault("cycle.bumps-on-launch")
class EverySettleBumpsTheCycle(Ledger):
    def mark_settled(self, key):
        if entry := self.get(key):
            entry.cycle_seq += 1
        super().mark_settled(key)


@register_fault("cycle.resume-cap")
class SettleResetsTheResumeCount(Ledger):
    def mark_settled(self, key):
        if entry := self.get(key):
            entry.resume_count = 0
        super().mark_settled(key)


@register_fault("cycle.one-frame")
class FlushesAFrameThatAWakeVoided(Ledger):
    def mark_settled(self, key):
        if (entry := self.get(key)) and (frame := entry.deferred_notify):
            entry.deferred_notify = attrs.evolve(frame, flush=lambda: None)
            unmark = entry.unmark_continuation
            entry.unmark_continuation = lambda: (unmark(), call_guarded(frame.flush))
        super().mark_settled(key)


@register_fault("cycle.row-shows-state")
class NeverSaysSettled(Ledger):
    def mark_settled(self, key):
        super().mark_settled(key)
        if entry := self.get(key):
            entry.settled = False

    def _is_idle(self, entry):
        return not entry.running


@register_fault("cycle.resumes-the-same-child")
class DropsTheInternals(Ledger):
    def register(self, key, entry):
        return super().register(key, attrs.evolve(entry, internals_snapshot=RunInternals()))


@register_fault("size.bounded")
class OrdersOnlyAFewChildren(Ledger):
    def _select_overflow_key(self):
        idle = [key for key, entry in self._entries.items() if self._is_idle(entry)]
        return min(idle[:4], key=lambda key: self._entries[key].settled_at, default=None)


def register_sessions_fault(clause):
    return register_component_fault(f"sessions.{clause}", component="session_ledgers")


@register_sessions_fault("ledger.one-each")
class ALookUpCreates(SessionRetainLedgers):
    def get(self, session_id):
        return super().get(session_id) or Ledger()


@register_sessions_fault("table.bounded-lru")
class AReadIsNoUse(SessionRetainLedgers):
    def get(self, session_id):
        return self._ledgers.get(session_id)


@register_sessions_fault("table.bounded-lru")
def holds_one_too_few():
    return SessionRetainLedgers(limit=63)


@register_sessions_fault("ledger.ends-with-its-session")
class HooksOnlyTheFirstRegistry(SessionRetainLedgers):
    def ensure_reap_hook(self, registry):
        if not self._hooked:
            super().ensure_reap_hook(registry)


@register_sessions_fault("failures.reported")
class DropsTheHooks(SessionRetainLedgers):
    def get_or_create(self, session_id, config, hooks=None):
        return super().get_or_create(session_id, config)


@register_component_fault("runtime.call.no-error", component="retain_ledger", part="retain-ledger")
class TimerOfAnEvictedChildRaises(Ledger):
    def _untrack(self, key):
        self._idle_by_age.discard(key)
        self._idle_by_expiry.discard(key)

    def _on_timer(self, key):
        if not self._entries[key].running:
            super()._on_timer(key)


class Spins(Ledger):
    """Not registered, because detecting it takes the whole timeout."""

    def abandon(self, key):
        while True:
            time.sleep(0.01)


@register_fault("ttl.own-overrides")
class ClampedTimerEvictsEarly(Ledger):
    def _arm_timer(self, key):
        delay_ms = min(self._expires_at(self._entries[key]) - self._clock.now(), 2**31 - 1)
        evict = functools.partial(self._evict_detached, key, "ttl_timer")
        self._timers[key] = self._clock.call_later(delay_ms, evict)


@register_fault("ttl.own-overrides")
class CapsOwnTtlAtTheLedgers(Ledger):
    def _expires_at(self, entry):
        return min(super()._expires_at(entry), entry.settled_at + self.ttl_ms)


@register_fault("ttl.touch-sweeps")
class RegisterDoesNotSweep(Ledger):
    def register(self, key, entry):
        self.sweep_expired = lambda now=None: None
        try:
            return super().register(key, entry)
        finally:
            del self.sweep_expired


@register_fault("ttl.touch-sweeps")
class SweepIgnoresItsNowArgument(Ledger):
    def sweep_expired(self, now=None):
        super().sweep_expired()


@register_fault("failures.counted")
class KeepsTheFirstEvictionError(Ledger):
    def note_detached_failure(self, *args, **kwargs):
        first = self.last_eviction_error
        super().note_detached_failure(*args, **kwargs)
        self.last_eviction_error = first or self.last_eviction_error


@register_component_fault("sessions.ledger.ends-with-its-session", component="session_ledgers")
class ReleaseKeepsTheDisposedLedger(SessionRetainLedgers):
    async def release(self, session_id):
        if (ledger := self._ledgers.get(session_id)) is not None:
            await ledger.dispose_all()
