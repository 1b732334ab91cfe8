"""The model of the part "workflow-resume": which claims are held, and what a resume replays.

Every agent's result is unique, so the results that a script received show which calls were
replayed. They are also what its journal must hold, so the model never reads a journal.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from pytest_sema.conformance.machines.claim_atomicity import resume_clauses as clauses
from pytest_sema.conformance.machines.claim_atomicity.stubs import FAILING, OVERSIZE, ResumableRun
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.values import is_json_equal


class ClaimKey(NamedTuple):
    source: ResumableRun
    scope: str


@attrs.define
class ClaimModel:
    """`requested_at` holds the `time.monotonic()` of each claim that may still be held."""

    get_ttl_ms: Callable[[], float]
    requested_at: dict[ClaimKey, float] = attrs.Factory(dict)
    released_by_engine: set[ClaimKey] = attrs.Factory(set)

    def is_certainly_held(self, key: ClaimKey) -> bool:
        """A journal may use the real clock. A claim that may have expired stays undetermined."""
        if key not in self.requested_at:
            return False
        age_ms = (time.monotonic() - self.requested_at[key]) * 1000
        return key.source.without_claims or age_ms < self.get_ttl_ms()

    def release(self, key: ClaimKey, *, by_engine: bool) -> None:
        if self.is_certainly_held(key):
            del self.requested_at[key]
            if by_engine:
                self.released_by_engine.add(key)

    def select_admission_clause(self, key: ClaimKey) -> str:
        """The id of the clause that a refusal of the free claim `key` would violate."""
        if any(held.source is key.source and held != key for held in self.requested_at):
            return clauses.SCOPE_ISOLATED.id
        if key in self.released_by_engine:
            return clauses.CLAIM_RELEASED.id
        return clauses.TRUE_OUTCOME.id


def check_replay(part: RuntimePart, run: ResumableRun) -> None:
    """`run` replayed exactly the reusable prefix of its source's results, and ran the rest."""
    source = run.source
    journaled = source.received if source and source.scope == run.scope else []
    prefix_length = min(_count_reusable_calls(run), len(journaled))
    actual = f"{len(run.produced)} agents ran"
    if source and (count := min(source.replayed_count, prefix_length)):
        expected = f"the {count} calls that the source replayed are replayed again"
        part.expect(clauses.REPLAY_JOURNALED.id, run.replayed_count >= count, expected, actual)

    if source is None:
        clause = clauses.TRUE_OUTCOME
    elif source.scope != run.scope:
        clause = clauses.SCOPE_ISOLATED
    elif run.letters == source.letters and prefix_length == len(journaled):
        clause = clauses.UNCHANGED_REPLAYED
    else:
        clause = clauses.EXACT_PREFIX
    expected = f"{prefix_length} of the calls of {run.letters!r} are replayed, and the rest run"
    part.expect(clause.id, run.replayed_count == prefix_length, expected, actual)
    for ordinal, result in enumerate(run.received):
        is_replayed = ordinal < prefix_length
        candidates = [journaled[ordinal]] if is_replayed else run.produced
        matches = any(contains_fields(result, candidate) for candidate in candidates)
        expected = f"call {ordinal} gets {'its recorded' if is_replayed else 'a new'} result"
        part.expect(clause.id, matches, expected, result)


def _count_reusable_calls(run: ResumableRun) -> int:
    """The index of the first call that is changed, new, failed or too large to journal."""
    source_letters = run.source.letters if run.source else ""
    for index, letter in enumerate(run.letters):
        is_oversize = letter == OVERSIZE and run.oversize_bytes
        if letter != source_letters[index : index + 1] or letter == FAILING or is_oversize:
            return index
    return len(run.letters)


def contains_fields(actual: Any, expected: Any) -> bool:
    """`actual` may have additional fields, such as an optional one set to `None`."""
    if not (isinstance(actual, dict) and isinstance(expected, dict)):
        return is_json_equal(expected, actual)
    return all(contains_fields(actual.get(key), value) for key, value in expected.items())
