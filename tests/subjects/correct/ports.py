"""Correct components that share no logic with the reference, and vary unspecified behaviour.

They use asyncio's own timers and threads, and `async def` where the reference returns a task.
"""

import asyncio
import copy
import itertools
import math
import shlex
from types import SimpleNamespace

import attrs

from pytest_sema.reference.clock import SystemClock
from pytest_sema.reference.tasks import RunInternals


class ScanningLedger:
    """It tombstones an unknown id but not an abandoned one, and never clears a tombstone."""

    def __init__(self, config, hooks=None, *, clock):
        self.config, self.hooks, self.clock = config, hooks, clock
        self.rows, self.tombstones, self.tasks = {}, [], set()
        self.disposed = False
        self.eviction_failure_count = self.eviction_sink_failure_count = 0
        self.last_eviction_error = None

    @property
    def size(self):
        return len(self.rows)

    def get(self, key):
        return self.rows.get(key)

    def was_evicted(self, key):
        return key in self.tombstones

    def register(self, key, entry):
        if self.disposed:
            return None
        self.sweep_expired()
        if self.size >= self.config.max:
            idle_keys = [
                other_key for other_key in reversed(self.rows) if not self.rows[other_key].running
            ]
            if not idle_keys:
                self._add_tombstone(key)
                return None
            self._evict_detached(
                min(idle_keys, key=lambda other_key: self.rows[other_key].settled_at)
            )
        self.rows[key] = entry
        return entry

    def mark_settled(self, key):
        if row := self.rows.get(key):
            row.running, row.settled, row.settled_at = False, True, self.clock.now()
            asyncio.get_running_loop().call_later(self._get_ttl_ms(row) / 1000, self.sweep_expired)

    def sweep_expired(self, now=None):
        for key, row in reversed(list(self.rows.items())):
            if not row.running and (now or self.clock.now()) - row.settled_at >= self._get_ttl_ms(
                row
            ):
                self._evict_detached(key)

    def abandon(self, key):
        if row := self.rows.pop(key, None):
            row.unmark_continuation()
            if row.deferred_notify:
                row.deferred_notify.flush()
                row.deferred_notify.cancel()

    async def evict(self, key):
        if row := self._remove_row(key):
            await row.release()

    async def dispose_all(self):
        self.disposed, errors = True, []
        for key in list(self.rows):
            try:
                await self.evict(key)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def dispose_all_detached(self, trigger):
        self._detach(self.dispose_all(), trigger)

    def _get_ttl_ms(self, row):
        return self.config.ttl_ms if row.ttl_ms is None else row.ttl_ms

    def _add_tombstone(self, key):
        self.tombstones = [*(other_key for other_key in self.tombstones if other_key != key), key]
        del self.tombstones[: -self.config.max_tombstones]

    def _remove_row(self, key):
        row = self.get(key)
        self.abandon(key)
        self._add_tombstone(key)
        if row and row.active_abort:
            row.active_abort.abort()
        return row

    def _evict_detached(self, key):
        self._detach(self._remove_row(key).release())

    def _detach(self, awaitable, trigger=None):
        async def run_guarded():
            try:
                await awaitable
            except Exception as error:
                self.eviction_failure_count += 1
                self.last_eviction_error = error
                try:
                    self.hooks.on_eviction_error(SimpleNamespace(error=error, trigger=trigger))
                except Exception:
                    self.eviction_sink_failure_count += 1

        self.tasks.add(asyncio.ensure_future(run_guarded()))


async def run_flat_repair_loop(runner, spec, config):
    """It charges a leg as soon as it ends, and opens a fresh session for every attempt."""
    initial_bundle = {
        "failureTrace": "",
        "diagnostics": [],
        "rejectedHypotheses": [],
        "attemptCount": 0,
    }
    bundle = {"oracleTier": "none", "spentMicroUsd": 0, "activeElapsedMs": 0}
    bundle |= copy.deepcopy(config.resume_bundle) or initial_bundle
    result = SimpleNamespace(
        terminal="gave_up",
        bundle=bundle,
        stats={"costMicroUsd": 0},
        oracle_cost_micro_usd=0,
        error_code="repair.attempts_exhausted",
        checkpoint_token=None,
    )
    limit, start_time = config.max_attempts, config.clock.now() - bundle["activeElapsedMs"]
    if not math.isfinite(limit):
        limit = 1
        config.on_warn(UserWarning("max_attempts is not finite"))
    if config.worker_env is None:
        config.on_warn(UserWarning("isolation is not checked"))
    if not await _is_isolated(config):
        result.terminal = "oracle.unprotected"
        return result
    ceilings = {
        "attemptCount": limit + (bundle["attemptCount"] < limit),
        "spentMicroUsd": config.cost_ceiling_micro_usd,
        "activeElapsedMs": config.total_timeout_ms,
    }
    while all(ceiling is None or bundle[key] < ceiling for key, ceiling in ceilings.items()):
        hint = bundle["failureTrace"] if bundle["attemptCount"] < limit else ""
        accounts = {key: bundle[key] for key in ("spentMicroUsd", "activeElapsedMs")}
        leg = await runner.run_task(
            attrs.evolve(spec, objective=spec.objective + hint, session_id=None),
            RunInternals(
                repair_bundle=bundle if bundle["attemptCount"] else None, repair_accounts=accounts
            ),
        )
        cost = leg["stats"]["costMicroUsd"] + leg["stats"]["nested"]["costMicroUsd"]
        result.stats["costMicroUsd"] += cost
        bundle["spentMicroUsd"] += cost
        if leg["status"] == "suspended":
            bundle["activeElapsedMs"] = config.clock.now() - start_time
            result.checkpoint_token, result.error_code = leg["checkpointToken"], "repair.parked"
            break
        verdict = await config.oracle(
            config.grader_env, leg["result"] or repr(leg.get("structuredOutput"))
        )
        result.oracle_cost_micro_usd += verdict.cost_micro_usd or 0
        bundle["spentMicroUsd"] += verdict.cost_micro_usd or 0
        bundle["activeElapsedMs"] = config.clock.now() - start_time
        bundle["attemptCount"] += 1
        bundle |= {"oracleTier": verdict.tier, "failureTrace": verdict.trace or ""}
        if verdict.passed or verdict.tier == "none":
            result.terminal = "needs_human_oracle" if verdict.tier == "none" else "candidate_only"
            break
    return result


async def _is_isolated(config):
    try:
        for path in config.immutable_oracle_paths or ():
            quoted = shlex.quote(path)
            # `find` also prints its errors, such as a directory that it cannot list.
            script = f"touch {quoted}/probe || find -L {quoted} -writable 2>&1 | grep -q ."
            if (await config.worker_env.exec(script)).exit_code != 1:
                return False
    except OSError:
        return False
    return config.grader_env is not config.worker_env


async def retry_recursively(op, policy, *, sleep=None, attempt=1):
    """It calls `sleep` even when the delay is zero."""
    result = await op(attempt)
    if result.ok or attempt >= policy.max_attempts:
        return result
    if result.error.code not in policy.retryable_codes:
        return result
    delay_ms = policy.backoff_ms(attempt) if policy.backoff_ms else 0
    await (sleep(delay_ms) if sleep else asyncio.sleep(delay_ms / 1000))
    return await retry_recursively(op, policy, sleep=sleep, attempt=attempt + 1)


class StampedSessions:
    """It scans for the least recently used ledger, and its `release` never raises."""

    def __init__(self):
        self.ledgers, self.last_use, self.use_counter = {}, {}, itertools.count()

    def get(self, session_id):
        self.last_use[session_id] = next(self.use_counter)
        return self.ledgers.get(session_id)

    def get_or_create(self, session_id, config, hooks=None):
        if self.get(session_id) is None:
            if len(self.ledgers) == 64:
                self._drop(min(self.ledgers, key=self.last_use.get), "session_ledger_lru")
            self.ledgers[session_id] = ScanningLedger(config, hooks, clock=SystemClock())
        return self.ledgers[session_id]

    async def release(self, session_id):
        self._drop(session_id)

    def ensure_reap_hook(self, registry):
        registry.on_session_reap(self._drop)

    def _drop(self, session_id, trigger="session_reap"):
        if ledger := self.ledgers.pop(session_id, None):
            ledger.dispose_all_detached(trigger)
