"""Redis stores that mishandle a lost connection, a driver's retry or a restart."""

import contextlib
import json

import redis

from docs.examples.redis_journal import RedisJournal
from tests.subjects.correct.drivers import AsyncRedisResults, RetryingRedisResults
from tests.support.faults import register_store_fault


@register_store_fault("journal.fault.success", check="faults")
class ClaimFailsOpen(RedisJournal):
    def resume_claim(self, **claim):
        try:
            return super().resume_claim(**claim)
        except redis.ConnectionError:
            return {"granted": True}


@register_store_fault("journal.fault.read", check="faults")
class ConnectionErrorMeansNoEntries(RedisJournal):
    def load(self, run_id, scope):
        try:
            return super().load(run_id, scope)
        except redis.ConnectionError:
            return []


@register_store_fault("tool_results.fault.read", check="faults")
class AsyncErrorMeansCacheMiss(AsyncRedisResults):
    async def get(self, ref):
        with contextlib.suppress(redis.RedisError):
            return await super().get(ref)


@register_store_fault("tool_results.fault.success", check="faults")
class RetryCollidesWithItsReservation(RetryingRedisResults):
    """After a lost reply, the driver's retry finds its own reservation, so no text is written."""

    def put(self, ref, text):
        field = json.dumps(ref)
        if self.redis.hsetnx(self.key, f"reserved {field}", 1):
            self.redis.hset(self.key, field, json.dumps(text))


class ScriptLoadedOnce(RetryingRedisResults):
    """Rejected only with a restart command."""

    def __init__(self, url, namespace):
        super().__init__(url, namespace)
        self.digest = self.redis.script_load("redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2])")

    def put(self, ref, text):
        self.redis.evalsha(self.digest, 1, self.key, json.dumps(ref), json.dumps(text))
