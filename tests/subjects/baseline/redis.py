"""A correct run store on Redis. The journal that uses Lua is `docs/examples/redis_journal.py`."""

import json

import redis

from pytest_sema.reference.runs import (
    WorkflowRunStoreError,
    next_workflow_run_on_update,
    query_workflow_runs,
    select_runs_to_reap,
)


class WatchRuns:
    """One hash of runs. A read-modify-write is retried if WATCH detects a change."""

    def __init__(self, url, namespace):
        self.redis = redis.Redis.from_url(url)
        self.key = namespace

    def run_transaction(self, apply_change):
        return self.redis.transaction(apply_change, self.key, value_from_callable=True)

    def put(self, run_id, run):
        if not self.redis.hsetnx(self.key, json.dumps(run_id), json.dumps(run)):
            raise WorkflowRunStoreError.already_exists(run_id)

    def get(self, run_id):
        return json.loads(self.redis.hget(self.key, json.dumps(run_id)) or "null")

    def update(self, run_id, scope, run, *, expect_rev=None):
        def apply_change(pipe):
            current = self.get(run_id)
            row = next_workflow_run_on_update(current, run_id, scope, run, expect_rev=expect_rev)
            if row is not None:
                pipe.multi()
                pipe.hset(self.key, json.dumps(run_id), json.dumps(row))
            return row is not None

        return self.run_transaction(apply_change)

    def list_by_scope(self, scope, **filters):
        return query_workflow_runs(self.read_all_rows(), scope, **filters)

    def reap(self, scope, now, **bounds):
        def apply_change(pipe):
            reapable_runs = select_runs_to_reap(self.read_all_rows(), scope, now, **bounds)
            pipe.multi()
            for run in reapable_runs:
                pipe.hdel(self.key, json.dumps(run["id"]))
            return len(reapable_runs)

        return self.run_transaction(apply_change)

    def read_all_rows(self):
        return [json.loads(row) for row in self.redis.hvals(self.key)]

    def destroy(self):
        self.redis.delete(self.key)

    def close(self):
        self.redis.close()
