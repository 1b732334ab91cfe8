"""A workflow journal on Redis: a hash for each run, and an expiring key for each claim.

Errors propagate, and the client's pool replaces a lost connection. Every command is idempotent, so
a client that retries one after a lost reply gets the same answer.

pytest --sema-store=docs/examples/redis_journal.py:RedisJournal --sema-option url=redis://...
"""

import json
import re
from typing import Any

import redis

# Redis runs a script atomically, so no command runs between its check and its write. The holder and
# the expiry are set by one command: no crash can leave a claim that never expires.
CLAIM = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return holder end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return ARGV[1]
"""
RELEASE = """
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end
"""


class RedisJournal:
    def __init__(
        self,
        url: str,
        namespace: str,
        claim_ttl_ms: int = 3_600_000,
        max_result_bytes: int = 1_048_576,
    ) -> None:
        # destroy() matches keys by pattern, which must not match another namespace.
        if not re.fullmatch(r"\w+", namespace):
            raise ValueError(f"namespace {namespace!r} must be letters, digits and underscores")
        self.namespace = namespace
        self.claim_ttl_ms = claim_ttl_ms
        self.max_result_bytes = max_result_bytes
        self.redis = redis.Redis.from_url(url, decode_responses=True)
        self.redis.ping()

    def key(self, kind: str, scope: str, run_id: str) -> str:
        # Joined with a colon, ("a:b", "c") and ("a", "b:c") would be one key.
        return f"{self.namespace}:{kind}:{json.dumps([scope, run_id])}"

    def load(self, run_id: str, scope: str) -> list[dict[str, Any]]:
        entries = self.redis.hgetall(self.key("entries", scope, run_id))
        return [json.loads(entries[ordinal]) for ordinal in sorted(entries, key=int)]

    def append(self, run_id: str, scope: str, entry: dict[str, Any]) -> None:
        result = json.dumps(entry["result"], ensure_ascii=False, separators=(",", ":"))
        if len(result.encode("utf-8", "backslashreplace")) <= self.max_result_bytes:
            ordinal = int(entry["callKey"].partition(":")[0])
            self.redis.hset(self.key("entries", scope, run_id), str(ordinal), json.dumps(entry))

    def resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> dict[str, Any]:
        key = self.key("claim", scope, source_run_id)
        holder = self.redis.eval(CLAIM, 1, key, new_run_id, self.claim_ttl_ms)
        return {"granted": holder == new_run_id, "holder": holder}

    def release_resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> None:
        self.redis.eval(RELEASE, 1, self.key("claim", scope, source_run_id), new_run_id)

    def destroy(self) -> None:
        for key in self.redis.scan_iter(f"{self.namespace}:*", count=1000):
            self.redis.delete(key)

    def close(self) -> None:
        self.redis.close()
