"""A run store to start from: pytest --sema-store=runs.py:Store"""

import copy
import threading

COPIED = "id scope status startedAt createdAt endedAt name description originatingSessionId"


class AlreadyExists(Exception):
    code = "workflow_run.already_exists"


def summary(run):
    return {field: run.get(field) for field in COPIED.split()} | {
        "agentFailures": run.get("agentFailures") or None,
        "currentPhase": run["phases"][-1]["title"] if run["phases"] else None,
        "phaseCount": len(run["phases"]),
        "agentCount": len(run["agents"]),
        "tokens": run["stats"]["tokens"] + run["stats"]["nested"]["tokens"],
    }


class Store:
    def __init__(self):
        self.lock = threading.Lock()
        self.runs = {}

    def put(self, run_id, run):
        with self.lock:
            if run_id in self.runs:
                raise AlreadyExists(run_id)
            self.runs[run_id] = copy.deepcopy(run) | {"rev": 0}

    def get(self, run_id):
        with self.lock:
            return copy.deepcopy(self.runs.get(run_id))

    def update(self, run_id, scope, run, *, expect_rev=None):
        with self.lock:
            current = self.runs.get(run_id)
            if (
                current is None
                or current["scope"] != scope
                or expect_rev not in (None, current["rev"])
            ):
                return False
            self.runs[run_id] = copy.deepcopy(run) | {"rev": current["rev"] + 1}
            return True

    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        with self.lock:
            return [
                summary(run)
                for run in self._newest_first(scope)
                if status in (None, run["status"])
                and session in (None, run.get("originatingSessionId"))
            ][:limit]

    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        with self.lock:
            finished = [run for run in self._newest_first(scope) if run["status"] != "running"]
            expired_ids = {run["id"] for run in finished[keep:]} if keep is not None else set()
            for run in finished if max_age_ms is not None else ():
                end_time = run["createdAt"] if run.get("endedAt") is None else run["endedAt"]
                if end_time < now - max_age_ms:
                    expired_ids.add(run["id"])
            for run_id in expired_ids:
                del self.runs[run_id]
            return len(expired_ids)

    def _newest_first(self, scope):
        runs = [run for run in self.runs.values() if run["scope"] == scope]
        return sorted(runs, key=lambda run: -run["createdAt"])
