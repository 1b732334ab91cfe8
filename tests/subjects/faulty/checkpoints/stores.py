"""Checkpoint stores that have faults in `put`, `resolve`, `expire` or `list_by_scope`."""

import copy

from tests.subjects.baseline.common import AlreadyExistsError
from tests.subjects.baseline.rows import Checkpoints, FileRows
from tests.support.faults import register_store_fault


@register_store_fault("checkpoints.put.stored")
class LosesTheAttemptCount(Checkpoints):
    def put(self, token, checkpoint):
        checkpoint = copy.deepcopy(checkpoint)
        (checkpoint["state"].get("repairBundle") or {}).pop("attemptCount", None)
        super().put(token, checkpoint)


@register_store_fault("checkpoints.put.create-once")
class ReusesADecidedToken(Checkpoints):
    def put(self, token, checkpoint):
        if (current := self.get(token)) and current["status"] != "pending":
            self.remove(self.make_key(token))
        super().put(token, checkpoint)


@register_store_fault("checkpoints.put.tokens-global")
class TokensAreUniqueOnlyInAScope(Checkpoints):
    def put(self, token, checkpoint):
        if (current := self.get(token)) and current["scope"] == checkpoint["scope"]:
            raise AlreadyExistsError("checkpoint")
        self.write(self.make_key(token), checkpoint)


@register_store_fault("checkpoints.get.any-status")
class ReadsOnlyPending(Checkpoints):
    def get(self, token):
        current = super().get(token)
        return current if current and current["status"] == "pending" else None


@register_store_fault("checkpoints.get.any-status")
class ExpiresByDeleting(Checkpoints):
    def expire(self, token, scope):
        if succeeded := super().expire(token, scope):
            self.remove(self.make_key(token))
        return succeeded


@register_store_fault("checkpoints.resolve.stored")
class ForgetsTheDecision(Checkpoints):
    def apply_outcome(self, current, outcome):
        return current | {"status": outcome["status"]}


@register_store_fault("checkpoints.resolve.stored", field_row=25)
class StoresAnEmptyDecisionAsNull(Checkpoints):
    def resolve(self, token, scope, decision):
        return super().resolve(token, scope, decision or None)


@register_store_fault("checkpoints.expire.stored")
class ExpiresAsResolved(Checkpoints):
    def expire(self, token, scope):
        return self.decide(token, scope, {"status": "resolved"})


@register_store_fault("checkpoints.decide.keeps-fields")
class ClearsTheStateOnceDecided(Checkpoints):
    def apply_outcome(self, current, outcome):
        return current | outcome | {"state": {}}


@register_store_fault("checkpoints.decide.keeps-fields")
class StampsTheDecisionTime(Checkpoints):
    def apply_outcome(self, current, outcome):
        return current | outcome | {"decidedAt": 1}


@register_store_fault("checkpoints.decide.once")
class ResolvesAnExpiredCheckpoint(Checkpoints):
    def can_decide(self, current, scope, outcome):
        return current["scope"] == scope and current["status"] not in (
            "resolved",
            outcome["status"],
        )


@register_store_fault("checkpoints.decide.once", field_row=6)
class ARepeatedDecisionWinsAgain(Checkpoints):
    """Returns whether the stored row equals the requested outcome."""

    def decide(self, token, scope, outcome):
        super().decide(token, scope, outcome)
        current = self.get(token)
        return bool(current) and current["scope"] == scope and current | outcome == current


@register_store_fault("checkpoints.decide.once")
class ALoserOverwritesTheDecision(Checkpoints):
    def resolve(self, token, scope, decision):
        succeeded = super().resolve(token, scope, decision)
        if (current := self.get(token)) and current["scope"] == scope:
            self.write(self.make_key(token), current | {"decision": decision})
        return succeeded


@register_store_fault("checkpoints.decide.wrong-scope", field_row=19)
class ExpireIgnoresTheScope(Checkpoints):
    def expire(self, token, scope):
        return super().expire(token, (self.get(token) or {"scope": scope})["scope"])


@register_store_fault("checkpoints.decide.wrong-scope", field_row=19)
class ResolveIgnoresTheScope(Checkpoints):
    def resolve(self, token, scope, decision):
        return super().resolve(token, (self.get(token) or {"scope": scope})["scope"], decision)


@register_store_fault("checkpoints.decide.unknown-token")
class ExpiringNothingSucceeds(Checkpoints):
    def expire(self, token, scope):
        return self.get(token) is None or super().expire(token, scope)


@register_store_fault("checkpoints.decide.atomic", field_row=10)
class ChecksTheStatusOutsideTheLock(Checkpoints):
    def decide(self, token, scope, outcome):
        current = self.get(token)
        if current is None or not self.can_decide(current, scope, outcome):
            return False
        with self.acquire_lock():
            self.write(self.make_key(token), current | outcome)
        return True


@register_store_fault("checkpoints.decide.atomic", check="schedules")
class ExpireAndResolveTakeDifferentLocks(Checkpoints):
    def __init__(self):
        super().__init__()
        self.expiry_store = Checkpoints()
        self.expiry_store.rows = self.rows

    def expire(self, token, scope):
        return self.expiry_store.expire(token, scope)


@register_store_fault("checkpoints.crash.rows-whole", check="crashes")
class WritesTheStatusAndThenTheDecision(FileRows, Checkpoints):
    def get(self, token):
        with self.acquire_lock():
            return super().get(token)

    def apply_outcome(self, current, outcome):
        self.write(self.make_key(current["token"]), current | {"status": outcome["status"]})
        return current | outcome


@register_store_fault("checkpoints.list.pending-only", field_row=29)
class ListsExpiredCheckpoints(Checkpoints):
    def is_listed(self, checkpoint):
        return checkpoint.get("decision") is None


@register_store_fault("checkpoints.list.pending-only", field_row=25)
class ListsThoseWithAnEmptyDecision(Checkpoints):
    def is_listed(self, checkpoint):
        return checkpoint["status"] != "expired" and not checkpoint.get("decision")


@register_store_fault("checkpoints.list.complete")
class ListsOneCheckpointASession(Checkpoints):
    def list_by_scope(self, scope):
        return list({row["sessionId"]: row for row in super().list_by_scope(scope)}.values())


@register_store_fault("checkpoints.alias.arguments", field_row=18)
class KeepsTheCallersDecision(Checkpoints):
    decode = staticmethod(copy.deepcopy)

    def encode(self, value):
        return copy.deepcopy(value) | {key: value[key] for key in value.keys() & {"decision"}}
