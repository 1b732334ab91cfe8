"""A journal store to start from: pytest --sema-store=journal.py:Store"""

import json
import threading


class Store:
    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        self.clock = clock
        self.claim_ttl_ms = claim_ttl_ms
        self.max_result_bytes = max_result_bytes
        self.lock = threading.Lock()
        self.entries = {}  # (scope, run) -> {ordinal: JSON}
        self.claims = {}  # (scope, source run) -> (holder, expires at)

    def load(self, run_id, scope):
        with self.lock:
            entries = sorted(self.entries.get((scope, run_id), {}).items())
        return [json.loads(text) for _, text in entries]

    def append(self, run_id, scope, entry):
        compact = json.dumps(entry["result"], ensure_ascii=False, separators=(",", ":"))
        if len(compact.encode(errors="surrogatepass")) > self.max_result_bytes:
            return
        ordinal = int(entry["callKey"].partition(":")[0])
        with self.lock:
            self.entries.setdefault((scope, run_id), {})[ordinal] = json.dumps(entry)

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        with self.lock:
            now = self.clock()
            holder, expires_at = self.claims.get((scope, source_run_id), (None, 0))
            if holder != new_run_id and now < expires_at:
                return {"granted": False, "holder": holder}
            self.claims[scope, source_run_id] = new_run_id, now + self.claim_ttl_ms
            return {"granted": True}

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        with self.lock:
            if self.claims.get((scope, source_run_id), (None,))[0] == new_run_id:
                del self.claims[scope, source_run_id]
