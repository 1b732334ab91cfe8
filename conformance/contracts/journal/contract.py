"""The `journal` kind: a WorkflowJournalStore has entries and claims, which are independent.

Both keep their state in one table: entries under a run id, claims under a 1-tuple.
"""

from collections.abc import Iterator, Sequence

from pytest_sema.conformance.contract import ClaimSpec, Command, Introduction, Limits, Need
from pytest_sema.conformance.contracts.common import collect_clauses, define_contract
from pytest_sema.conformance.contracts.journal import claim_model, claims, entries, entry_model
from pytest_sema.conformance.contracts.journal.claims import claim, release
from pytest_sema.conformance.contracts.journal.entries import append, load
from pytest_sema.conformance.contracts.table import Table
from pytest_sema.conformance.program import Step, advance, step
from pytest_sema.conformance.shapes import ID, SCOPE, Shape
from pytest_sema.conformance.values import Json, Record
from pytest_sema.reference import InMemoryWorkflowJournalStore
from pytest_sema.strategies import Cast, Dice
from pytest_sema.strategies.records import roll_journal_entry


def _roll_run(dice: Dice, cast: Cast) -> Record:
    return {"run_id": dice.pick(cast.ids), "scope": dice.pick(cast.scopes)}


def _roll_append(dice: Dice, cast: Cast) -> Record:
    # A run that two scopes append to has few guarantees, so nearly always use the run's own scope.
    index = dice.below(len(cast.ids))
    scope = cast.scopes[(index + dice.one_in(64)) % len(cast.scopes)]
    return {"run_id": cast.ids[index], "scope": scope, "entry": roll_journal_entry(dice, cast)}


def _roll_claim(dice: Dice, cast: Cast) -> Record:
    return {
        "source_run_id": dice.pick(cast.ids[:2]),
        "new_run_id": dice.pick(cast.ids),
        "scope": dice.pick(cast.scopes),
    }


def _build_audit_steps(steps: Sequence[Step]) -> list[Step]:
    runs = {
        (step.args["run_id"], step.args["scope"]): None for step in steps if step.op == "append"
    }
    keys = {
        (step.args["source_run_id"], step.args["scope"]): None
        for step in steps
        if "new_run_id" in step.args
    }
    return [*(load(*run) for run in runs), *(claim("z", *key) for key in keys)]


def _may_overlap(first: Step, second: Step) -> bool:
    """One run is never appended to through two handles at once."""
    both_append = first.op == second.op == "append"
    return (
        not both_append
        or first.handle == second.handle
        or (first.args["run_id"] != second.args["run_id"])
    )


def _build_timelines(limits: Limits) -> Iterator[Sequence[Step]]:
    yield from claims.build_timelines(limits)
    # Entries outlive a claim on their run, and using them does not renew the claim.
    elapsed_ms = limits.latest_live_ms * 7 // 8
    yield [
        *(append("0:h"), claim("h"), advance(elapsed_ms), append("1:h"), load()),
        *(advance(limits.earliest_free_ms - elapsed_ms), claim("z"), load()),
    ]
    yield [append("0:h"), advance(limits.earliest_free_ms), load()]


def _is_granted(result: Json) -> bool | None:
    granted = result.get("granted") if isinstance(result, dict) else None
    return granted if isinstance(granted, bool) else None


def _build_bulk_program(row_count: int) -> list[Step]:
    other_run_count = min(row_count, 1_100)
    return [
        claim("h"),
        append("0:old"),  # overwritten early, so that log compaction must keep the newer entry
        append("$i:h").with_rounds(row_count),
        load(),
        append("0:g"),
        append("0:h", "r$i").with_rounds(other_run_count),
        claim("h", "r$i").with_rounds(other_run_count),
        load(),
        load("r0"),
        claim("z"),
    ]


_RUN: dict[str, Shape] = {"run_id": ID, "scope": SCOPE}
_CLAIM: dict[str, Shape] = {"source_run_id": ID, "new_run_id": ID, "scope": SCOPE}
_FULL: Record = {
    "result": "text",
    "structuredOutput": {"list": [{"n": 1}]},
    "errorCode": "code",
    "stats": {"tokens": 1, "turns": 3, "nested": {"tokens": 2}},
    "extra": ["more"],
}

_INTRODUCTION = """\
It records each agent's result so that a run can be resumed, and keeps the claims that let only \
one resume go ahead.

A claim is kept for each scope and source run. Here `h` and `x` are two runs that want to resume it.

```mermaid
stateDiagram-v2
    state "held by h" as held
    state "held by x" as taken
    [*] --> free
    free --> held: h claims, and is granted
    held --> held: h is granted again, x is refused, and a release by x is ignored
    held --> free: h releases
    held --> expired: its lifetime passes
    expired --> held: h claims
    expired --> taken: x claims, and gets a lifetime of its own
    taken --> taken: a late release by h is ignored
    taken --> free: x releases
```"""

JOURNAL = define_contract(
    "journal",
    reference_store=InMemoryWorkflowJournalStore,
    introduction=Introduction("The workflow journal store", _INTRODUCTION),
    clauses=collect_clauses(entries, claims),
    commands=[
        Command(
            "load",
            entry_model.judge_load,
            _roll_run,
            _RUN,
            weight=3,
            table="entries",
            rivals=[load()],
        ),
        Command(
            "append",
            entry_model.judge_append,
            _roll_append,
            _RUN | {"entry": entries.ENTRY},
            writes=True,
            weight=3,
            table="entries",
            rivals=[append("1:x", taskId="t1", result="new"), append("0:x", taskId="t2")],
            self_race_steps=[append("0:y", taskId="t3", result="longer")],
            atomic=entries.CONCURRENT.id,
        ),
        Command(
            "locator", entry_model.judge_locator, _roll_run, _RUN, optional=True, weight=1
        ),
        Command(
            claims.CLAIM,
            claim_model.judge_claim,
            _roll_claim,
            keywords=_CLAIM,
            writes=True,
            optional=True,
            weight=5,
            table="claims",
            rivals=[claim("x"), claim("h")],
            self_race_steps=[claim("y"), claim("x")],
            atomic=claims.ATOMIC.id,
        ),
        Command(
            claims.RELEASE,
            claim_model.judge_release,
            _roll_claim,
            keywords=_CLAIM,
            writes=True,
            optional=True,
            weight=3,
            table="claims",
            rivals=[release("h"), release("y")],
            self_race_steps=[release("h")],
            atomic=claims.RELEASE_ATOMIC.id,
        ),
    ],
    tour=[
        append("0:a"), load("b"), load("a", "t"), load("b", "t"),
        append("0:b", "b", "t", taskId="t2"), load(), load("b"), load("a", "t"), load("b", "t"),
        append("0:b"), append("1:a"), load(), step("locator", run_id="a", scope="s"),
        claim("a"), claim("b"), claim("b", "b", "t"), claim("b", "b"), claim("b", "a", "t"),
        release("b"), release("b", "b"), claim("z"), claim("z", "b", "t"), claim("a"),
        release("a"), claim("b"), release("a"), claim("a"), claim("a", "a", "t"),
        release("b", "a", "t"), claim("a", "b", "t"), load(), load("b", "t"),
    ],
    showcase=[append("0:a", **_FULL), load(), append("0:a", taskId="t2", **_FULL), load()],
    nones=[append("0:h", result=None, structuredOutput=None, errorCode=None), load()],
    initial=Table(),
    audit=_build_audit_steps,
    starts={"entries": [[], [append("0:h")]], "claims": [[], [claim("h")]]},
    may_overlap=_may_overlap,
    bulk=_build_bulk_program,
    claims=ClaimSpec(
        claims.CLAIM, lambda source, holder: claim(holder, source), _is_granted, _build_timelines,
        claims.RELEASE,
    ),
    branch_fields=["granted"],
    requirements={"claims": claims.CLAIM, "ttl": Need.TTL},
)  # fmt: skip
