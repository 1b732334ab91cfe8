"""The clauses and programs of resume claims, which keep two resumes from forking a run."""

import itertools
from collections.abc import Sequence

from pytest_sema.conformance.contract import DAY_MS, FACTORY_DEFAULT, Clause, Limits, Need
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.contracts.shared_examples import Programs
from pytest_sema.conformance.program import Step, advance, step
from pytest_sema.reference.journal import InMemoryWorkflowJournalStore, ResumeClaim

CLAIM, RELEASE = "resume_claim", "release_resume_claim"


def claim(holder: str, source: str = "a", scope: str = "s") -> Step:
    return step(CLAIM, source_run_id=source, new_run_id=holder, scope=scope)


def release(holder: str, source: str = "a", scope: str = "s") -> Step:
    return step(RELEASE, source_run_id=source, new_run_id=holder, scope=scope)


def _probe_deadline(limits: Limits, setup: Sequence[Step], *, elapsed_ms: int = 0) -> Programs:
    """Contend just before and just after the deadline of a claim that is `elapsed_ms` old."""
    yield [*setup, advance(limits.latest_live_ms - elapsed_ms), claim("z")]
    yield [*setup, advance(limits.earliest_free_ms - elapsed_ms), claim("z")]


def _build_interference_programs(limits: Limits, interference: Step) -> Programs:
    for elapsed_ms in (limits.latest_live_ms // 4, limits.latest_live_ms * 7 // 8):
        yield from _probe_deadline(
            limits, [claim("h"), advance(elapsed_ms), interference], elapsed_ms=elapsed_ms
        )


def _build_reclaim_programs(limits: Limits) -> Programs:
    elapsed_ms = limits.latest_live_ms // 4
    setup = [claim("h"), advance(elapsed_ms), claim("h")]
    yield [*setup, advance(limits.latest_live_ms - elapsed_ms), claim("z")]
    yield [*setup, advance(limits.earliest_free_ms), claim("z")]


def _build_takeover_programs(limits: Limits) -> Programs:
    for successor in ("x", "h"):
        setup = [claim("h"), advance(limits.earliest_free_ms), claim(successor)]
        yield [*setup, claim("z")]
        yield from _probe_deadline(limits, setup)


def _build_stale_release_programs(limits: Limits) -> Programs:
    yield [claim("h"), advance(limits.earliest_free_ms), claim("x"), release("h"), claim("z")]


def _build_stale_deadline_programs(limits: Limits) -> Programs:
    """Combine each transition of an earlier claim with each way for a later claim to follow it.

    The grant and the transition may each leave a timer or an index entry that is due one TTL later.
    The later claim is probed on both sides of its own deadline, after both of those are due.
    """
    elapsed_ms = limits.latest_live_ms // 4
    before_deadline = advance(max(limits.ttl_ms - 2 * elapsed_ms, 0))
    remaining_ms = limits.earliest_free_ms - limits.latest_live_ms
    probes = [advance(limits.latest_live_ms), claim("z"), advance(remaining_ms), claim("z")]
    transitions: list[list[Step]] = [[], [claim("h")], [claim("y")], [release("y")]]
    endings = [
        [release("h"), before_deadline],
        [before_deadline, release("h")],
        [advance(limits.earliest_free_ms)],
    ]
    for transition, ending, successor in itertools.product(transitions, endings, "hx"):
        if ending is not endings[1] or not transition:
            yield [claim("h"), advance(elapsed_ms), *transition, *ending, claim(successor), *probes]
    for other_key in (claim("h", "b"), claim("h", scope="t")):
        yield [other_key, advance(elapsed_ms), before_deadline, claim("h"), *probes]


def build_timelines(limits: Limits) -> Programs:
    """Yield further programs: polling, stale deadlines, and counter overflows."""
    interval_ms = max(limits.ttl_ms // 8, 1)
    for polling_step in (claim("x"), release("x")):
        yield [
            claim("h"),
            *[advance(interval_ms), polling_step] * (limits.free_ms // interval_ms + 1),
            claim("z"),
        ]
    yield from _build_stale_deadline_programs(limits)
    elapsed_ms = limits.latest_live_ms // 2
    yield [claim("h"), advance(limits.earliest_free_ms), release("h"), claim("x"), claim("z")]
    # Another key's claim or expiry must not affect this one.
    for other in (claim("x", "b"), claim("x", scope="t")):
        yield from _probe_deadline(
            limits, [claim("h"), advance(elapsed_ms), other], elapsed_ms=elapsed_ms
        )
        yield [other, advance(limits.earliest_free_ms - elapsed_ms), claim("h"),
               advance(elapsed_ms),
               other, claim("z")]  # fmt: skip
    if not limits.real_time:
        for period_ms in (DAY_MS, 2**31, 2**32, 7 * DAY_MS, 365 * DAY_MS):
            jump_ms = (limits.free_ms // period_ms + 1) * period_ms + min(
                2000, limits.holds_ms // 2
            )
            yield [
                claim("h"),
                advance(jump_ms),
                claim("x"),
                claim("z"),
                advance(jump_ms),
                claim("z"),
            ]


_CLAIMS = (CLAIM,)
_RELEASES = (CLAIM, RELEASE)

FREE_GRANTED = Clause(
    "journal.claim.free-granted",
    "stated",
    "A claim that no one holds or contends for is granted.",
    [claim("h"), claim("x", "b")],
    needs=_CLAIMS,
    rationale="If a free claim is refused, the source run cannot be resumed.",
    implemented_by=InMemoryWorkflowJournalStore.resume_claim,
)
EXCLUSIVE = Clause(
    "journal.claim.exclusive",
    "stated",
    "While one run holds a claim, every other run is refused it.",
    [claim("h"), claim("x"), claim("z"), claim("h", "b"), claim("x")],
    needs=_CLAIMS,
    rationale="Two resumes of one run would each execute its remaining agents, and repeat their "
    "side effects.",
    implemented_by=ResumeClaim.excludes,
)
REGRANTED = Clause(
    "journal.claim.holder-regranted",
    "stated",
    "The run that holds a claim is granted it again.",
    [claim("h"), claim("h"), claim("x"), claim("h")],
    needs=_CLAIMS,
    rationale="A resume that retries after a lost reply would otherwise be blocked by its own "
    "claim.",
    implemented_by=ResumeClaim.excludes,
)
HOLDER_NAMED = Clause(
    "journal.claim.holder-named",
    "stated",
    "A refusal that names a holder names the run that holds the claim.",
    [claim("h"), claim("x"), claim("z")],
    needs=_CLAIMS,
    rationale="The holder appears in the refusal's message, and a wrong one makes an operator "
    "investigate the wrong run.",
    implemented_by=InMemoryWorkflowJournalStore.resume_claim,
)
SCOPE_KEYED = Clause(
    "journal.claim.scope-keyed",
    "stated",
    "Claims on one source run in different scopes do not affect each other.",
    [claim("h"), claim("h", scope="t"), release("h", scope="t"), claim("x"), claim("x", scope="u")],
    needs=_CLAIMS,
    rationale="Otherwise one tenant could block another's resume, and learn its run id, by "
    "claiming the same source.",
    implemented_by=InMemoryWorkflowJournalStore.resume_claim,
)
ATOMIC = Clause(
    "journal.claim.atomic",
    "stated",
    "Of overlapping claims on one key at most one is granted, and a grant means possession.",
    needs=(*_CLAIMS, Need.OVERLAP),
    marker="sema_race",
    rationale="Replicas retry a failed run concurrently, and a check followed by a separate write "
    "then grants both.",
    implemented_by=InMemoryWorkflowJournalStore.resume_claim,
)
LASTS = Clause(
    "journal.claim.lasts",
    "stated",
    "A claim holds for its lifetime, give or take one second.",
    lambda limits: [[claim("h"), advance(limits.latest_live_ms), claim("z")]],
    needs=(*_CLAIMS, Need.TTL),
    marker="sema_ttl",
    rationale="A claim that expires early lets a second resume start while the first is still "
    "running.",
    implemented_by=ResumeClaim.excludes,
)
EXPIRES = Clause(
    "journal.claim.expires",
    "stated",
    "A claim that is never released is free once its lifetime has passed.",
    lambda limits: [[claim("h"), advance(limits.earliest_free_ms), claim("z")]],
    needs=(*_CLAIMS, Need.TTL),
    marker="sema_ttl",
    rationale="A holder that crashes never releases, so without expiry its source could never be "
    "resumed again.",
    implemented_by=ResumeClaim.excludes,
)
DEFAULT_LIFETIME = Clause(
    f"journal.{common.DEFAULT_LIFETIME}",
    "derived",
    "The lifetime that a factory gives a claim by default is between 10 seconds and 1,000 days.",
    lambda limits: _probe_deadline(limits, [claim("h")]),
    needs=(*_CLAIMS, Need.TTL, Need.DEFAULT_TTL),
    marker="sema_ttl",
    settings={"claim_ttl_ms": FACTORY_DEFAULT},
    rationale="Production uses the default, and one that is written in seconds lets a second "
    "resume start almost at once.",
    implemented_by=InMemoryWorkflowJournalStore.__init__,
)
RECLAIM_LIFETIME = Clause(
    "journal.claim.reclaim-lifetime",
    "derived",
    "A claim by the holder leaves the lifetime as it was, or starts it again.",
    _build_reclaim_programs,
    needs=(*_CLAIMS, Need.TTL),
    marker="sema_ttl",
    rationale="A retry must neither shorten the holder's lifetime nor accumulate one that delays "
    "recovery from its crash.",
    implemented_by=InMemoryWorkflowJournalStore.resume_claim,
)
REFUSAL_LIFETIME = Clause(
    "journal.claim.refusal-keeps-lifetime",
    "derived",
    "A refusal neither lengthens nor shortens the claim.",
    lambda limits: _build_interference_programs(limits, claim("x")),
    needs=(*_CLAIMS, Need.TTL),
    marker="sema_ttl",
    rationale="If a refusal renewed the claim, contenders that poll would keep a crashed holder's "
    "claim from expiring.",
    implemented_by=InMemoryWorkflowJournalStore.resume_claim,
)
TAKEOVER = Clause(
    "journal.claim.takeover-holds",
    "derived",
    "A claim taken after another expired is exclusive, and has a lifetime of its own.",
    _build_takeover_programs,
    needs=(*_CLAIMS, Need.TTL),
    marker="sema_ttl",
    rationale="A takeover that inherits the old deadline is already expired, so every contender is "
    "granted the claim.",
    implemented_by=InMemoryWorkflowJournalStore.resume_claim,
)
FREES = Clause(
    "journal.release.frees",
    "stated",
    "A release by the holder frees the claim at once.",
    [claim("h"), release("h"), claim("x"), claim("x"), release("x"), claim("z"), release("z"),
     claim("z"), claim("h")],
    needs=_RELEASES,
    rationale="After a resume has failed, the next attempt should not have to wait for the claim "
    "to expire.",
    implemented_by=InMemoryWorkflowJournalStore.release_resume_claim,
)  # fmt: skip
MISSING_IS_NOOP = Clause(
    "journal.release.missing-is-noop",
    "stated",
    "Releasing a claim that is not there does nothing, and is no error.",
    [release("h"), claim("h"), release("h"), release("h"), claim("x")],
    needs=_RELEASES,
    rationale="Every resume releases during cleanup, by which time the claim may have expired and "
    "been deleted.",
    implemented_by=InMemoryWorkflowJournalStore.release_resume_claim,
)
NON_HOLDER_RELEASE = Clause(
    "journal.release.foreign-ignored",
    "stated",
    "A release by a run that does not hold the claim leaves it held.",
    [claim("h"), release("x"), claim("z")],
    needs=_RELEASES,
    rationale="Otherwise a refused run could free the holder's claim during cleanup.",
    implemented_by=InMemoryWorkflowJournalStore.release_resume_claim,
)
NON_HOLDER_LIFETIME = Clause(
    "journal.release.foreign-keeps-lifetime",
    "derived",
    "A release by a run that does not hold the claim leaves its lifetime as it was.",
    lambda limits: _build_interference_programs(limits, release("x")),
    needs=(*_RELEASES, Need.TTL),
    marker="sema_ttl",
    rationale="A release that deletes and reinserts the claim would move the holder's deadline.",
    implemented_by=InMemoryWorkflowJournalStore.release_resume_claim,
)
SUCCESSOR_KEPT = Clause(
    "journal.release.successor-kept",
    "stated",
    "A run whose claim expired cannot release its successor's.",
    _build_stale_release_programs,
    needs=(*_RELEASES, Need.TTL),
    marker="sema_ttl",
    rationale="A holder that finishes late would otherwise let a third resume run concurrently "
    "with the second.",
    implemented_by=InMemoryWorkflowJournalStore.release_resume_claim,
)
RELEASE_ATOMIC = Clause(
    "journal.release.atomic",
    "stated",
    "A release that overlaps other calls removes only a claim that the caller holds.",
    needs=(*_RELEASES, Need.OVERLAP),
    marker="sema_race",
    rationale="The holder can change between the comparison and the delete, which would remove the "
    "new holder's claim.",
    implemented_by=InMemoryWorkflowJournalStore.release_resume_claim,
)
