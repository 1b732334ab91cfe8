"""The model of resume claims.

The model knows only the window in which a claim expires: it is live before `holds_until` and free
after `free_after`. A call that overlaps the window may observe either state. This accounts for
early and late expiry, optional renewal, and slow calls.
"""

import attrs

from pytest_sema.conformance.contract import Limits, Ruling, Violation
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.contracts.journal import claims
from pytest_sema.conformance.contracts.journal.claims import CLAIM, RELEASE
from pytest_sema.conformance.contracts.table import Table
from pytest_sema.conformance.history import Call

# The holder of a claim that a killed process wrote partially. Until that claim expires, the store
# may refuse any caller and report any holder.
_PARTIAL_HOLDER = ""
# A refusal exercises exclusion if the claim is younger than this, and otherwise its lifetime.
_MIN_LIFETIME_AGE_MS = 400


@attrs.define
class Claim:
    """A wrong outcome violates `exclusion_clause`, or `lifetime_clause` once time has passed."""

    holder: str | None
    granted_at: int = 0
    holds_until: int = 0
    free_after: int = 0
    exclusion_clause: str = claims.EXCLUSIVE.id
    lifetime_clause: str | None = None
    previous_holder: str | None = None

    def with_clauses(
        self, exclusion_clause: str, lifetime_clause: str | None, free_after: int | None = None
    ) -> Claim:
        """`self` if nothing differs, so that the state need not be copied."""
        free_after = self.free_after if free_after is None else free_after
        if (
            exclusion_clause == self.exclusion_clause
            and lifetime_clause == self.lifetime_clause
            and free_after == self.free_after
        ):
            return self
        return Claim(
            self.holder,
            self.granted_at,
            self.holds_until,
            free_after,
            exclusion_clause,
            lifetime_clause,
            self.previous_holder,
        )


type Claims = Table[tuple[str], dict[str, Claim]]  # by source run, then scope
_NEVER_CLAIMED = Claim(None, exclusion_clause=claims.FREE_GRANTED.id)
# A foreign release in a claim's own scope explains its loss better than a call in another scope.
_CLAUSES_KEPT_ACROSS_SCOPES = frozenset(
    clause.id for clause in (claims.SCOPE_KEYED, claims.NON_HOLDER_RELEASE, claims.SUCCESSOR_KEPT)
)


class _ClaimView:
    """The state of the claim that one call addresses."""

    def __init__(self, state: Claims, call: Call) -> None:
        self.state, self.call = state, call
        self.source, self.scope = call.args["source_run_id"], call.args["scope"]
        self.caller: str = call.args["new_run_id"]
        self.scopes = state.get((self.source,)) or {}
        claim = self.claim = self.scopes.get(self.scope, _NEVER_CLAIMED)
        self.may_be_free = claim.holder is None or call.latest >= claim.holds_until
        self.may_be_held = claim.holder is not None and call.earliest <= claim.free_after

    def replace_claim(self, claim: Claim) -> Claims:
        scopes = self.scopes
        if scopes.get(self.scope) is not claim:
            scopes = {**scopes, self.scope: claim}
        # A change to this claim must not affect another scope.
        for scope, other in self.scopes.items() if len(scopes) > 1 else ():
            if (
                scope != self.scope
                and other.holder
                and other.exclusion_clause not in _CLAUSES_KEPT_ACROSS_SCOPES
            ):
                keyed = other.with_clauses(claims.SCOPE_KEYED.id, other.lifetime_clause)
                scopes = {**scopes, scope: keyed}
        return self.state if scopes is self.scopes else self.state.put((self.source,), scopes)

    def get_free_clause(self) -> str:
        if self.claim.holder is not None:
            return self.claim.lifetime_clause or claims.EXPIRES.id
        held_in_other_scope = self.claim is _NEVER_CLAIMED and any(
            other.holder for other in self.scopes.values()
        )
        return claims.SCOPE_KEYED.id if held_in_other_scope else self.claim.exclusion_clause

    def get_held_clause(self) -> str:
        if self.call.earliest - self.claim.granted_at < _MIN_LIFETIME_AGE_MS:
            return self.claim.exclusion_clause
        return self.claim.lifetime_clause or claims.LASTS.id

    def is_contended(self) -> bool:
        return any(
            other.op in (CLAIM, RELEASE)
            and (other.args["source_run_id"], other.args["scope"]) == (self.source, self.scope)
            for other in self.call.overlapping
        )

    def list_partial_writes(self, limits: Limits) -> list[Claims]:
        if not self.call.killed:
            return []
        return [
            self.replace_claim(Claim(_PARTIAL_HOLDER, free_after=self.call.latest + limits.free_ms))
        ]


def judge_claim(state: Claims, call: Call, limits: Limits) -> Ruling:
    view = _ClaimView(state, call)
    if call.blind:
        if not view.may_be_free and view.claim.holder != view.caller:
            return Ruling([state], [view.get_held_clause()])
        grant = _judge_grant(view, limits)
        partial_writes = view.list_partial_writes(limits) if view.may_be_free else []
        return Ruling(
            [*grant.states, *partial_writes],
            [clause for clause in grant.clauses if clause != claims.FREE_GRANTED.id],
        )
    result = call.result
    if type(result) is not dict or type(result.get("granted")) is not bool:
        raise Violation(f"journal.{common.RESULT_TYPE}", "{'granted': True} or {'granted': False}")
    if result["granted"]:
        return _judge_grant(view, limits)
    return _judge_refusal(view, result.get("holder"))


def _judge_grant(view: _ClaimView, limits: Limits) -> Ruling:
    claim, call = view.claim, view.call
    free_after = call.latest + limits.free_ms
    if view.may_be_held and claim.holder == view.caller:
        renewed = claim.with_clauses(claim.exclusion_clause, claims.RECLAIM_LIFETIME.id, free_after)
        return Ruling(
            [view.replace_claim(renewed)], () if view.may_be_free else [claims.REGRANTED.id]
        )
    if not view.may_be_free:
        raise Violation(
            view.get_held_clause(), f"a refusal, since {claim.holder!r} holds the claim"
        )
    granted = Claim(view.caller, call.latest, call.earliest + limits.holds_ms, free_after)
    if claim.holder is not None:
        granted.exclusion_clause = granted.lifetime_clause = claims.TAKEOVER.id
        granted.previous_holder = claim.holder
    return Ruling(
        [view.replace_claim(granted)], () if view.may_be_held else [view.get_free_clause()]
    )


def _judge_refusal(view: _ClaimView, reported_holder: object) -> Ruling:
    claim = view.claim
    if view.may_be_held and claim.holder != view.caller:
        if reported_holder not in (None, claim.holder) and claim.holder != _PARTIAL_HOLDER:
            raise Violation(
                claims.HOLDER_NAMED.id, f"a refusal that names {claim.holder!r}, or no one"
            )
        next_state = view.replace_claim(
            claim.with_clauses(claim.exclusion_clause, claims.REFUSAL_LIFETIME.id)
        )
        return Ruling(
            [next_state],
            () if view.may_be_free else [view.get_held_clause(), claims.HOLDER_NAMED.id],
        )
    if reported_holder is None and view.may_be_free and view.is_contended():
        return Ruling([view.state])
    if view.may_be_held:
        raise Violation(claims.REGRANTED.id, "a grant, since the caller holds the claim")
    reason = "is free" if claim.holder is None else "has expired"
    raise Violation(view.get_free_clause(), f"a grant, since the claim {reason}")


def judge_release(state: Claims, call: Call, limits: Limits) -> Ruling:
    view = _ClaimView(state, call)
    claim = view.claim
    if not view.may_be_held:
        return Ruling(
            [view.replace_claim(claim), *view.list_partial_writes(limits)],
            [claims.MISSING_IS_NOOP.id],
        )
    if claim.holder == view.caller:
        clause = claims.FREE_GRANTED if view.may_be_free else claims.FREES
        freed = view.replace_claim(Claim(None, exclusion_clause=clause.id))
        return Ruling([freed, *view.list_partial_writes(limits)])
    was_holder = claim.previous_holder == view.caller
    exclusion_clause = claims.SUCCESSOR_KEPT.id if was_holder else claims.NON_HOLDER_RELEASE.id
    kept = view.replace_claim(claim.with_clauses(exclusion_clause, claims.NON_HOLDER_LIFETIME.id))
    # Only a later refusal verifies this clause, but an exception from this call violates it.
    return Ruling([kept], [exclusion_clause] if call.blind else ())
