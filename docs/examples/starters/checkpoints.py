"""A checkpoint store to start from: pytest --sema-store=checkpoints.py:Store"""

import copy
import threading


class AlreadyExists(Exception):
    code = "checkpoint.already_exists"


class Store:
    def __init__(self):
        self.lock = threading.Lock()
        self.checkpoints = {}

    def put(self, token, checkpoint):
        with self.lock:
            if token in self.checkpoints:
                raise AlreadyExists(token)
            self.checkpoints[token] = copy.deepcopy(checkpoint)

    def get(self, token):
        with self.lock:
            return copy.deepcopy(self.checkpoints.get(token))

    def resolve(self, token, scope, decision):
        return self._decide(token, scope, status="resolved", decision=copy.deepcopy(decision))

    def expire(self, token, scope):
        return self._decide(token, scope, status="expired")

    def list_by_scope(self, scope):
        with self.lock:
            return [
                {"token": token} for token in self.checkpoints if self._is_pending(token, scope)
            ]

    def _decide(self, token, scope, **changes):
        with self.lock:
            if not self._is_pending(token, scope):
                return False
            self.checkpoints[token].update(changes)
            return True

    def _is_pending(self, token, scope):
        checkpoint = self.checkpoints.get(token, {})
        return checkpoint.get("scope") == scope and checkpoint["status"] == "pending"
