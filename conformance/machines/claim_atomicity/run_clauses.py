"""The clauses of the part "workflow-runs": what an engine must do on any stores.

`stubs` describes the letters of a `script`.
"""

from functools import partial

from pytest_sema.conformance.machines.support.combinations import (
    MULTI_BYTE,
    PAST_32_BITS,
    add_pairwise_examples,
)
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.conformance.program import step
from pytest_sema.reference.workflow import (
    ClaimLease,
    ProcessGuard,
    Replay,
    WorkflowContext,
    WorkflowEngine,
    workflow_agent_call_key,
)
from pytest_sema.reference.workflow.progress import Progress

RUN_STORE_FAULTS = (
    "put raises",
    "put raises too late",
    "get raises",
    "update raises",
    "update loses",
)

_claim = partial(step, "claim_is_answered")
_watch = partial(step, "run_is_watched")

CLAIM_PROTOCOL = runtime_clause(
    "workflow.claim.released-if-granted",
    "stated",
    "A resume loads its source only once its claim is granted, and releases the claim exactly "
    "once if it was granted, and otherwise never.",
    [_claim(answer=answer, aborted_first=aborted)
     for aborted in (False, True) for answer in ("granted", "refused", "raises")],
    rationale="A claim that is kept blocks every resume until it expires, and a journal that is "
    "read before the grant may still be growing.",
    implemented_by=ClaimLease.release,
)  # fmt: skip
REFUSAL_NAMES_HOLDER = runtime_clause(
    "workflow.claim.refusal-names-holder",
    "stated",
    "The error of a refused resume names the holder, without the store's control characters.",
    [_claim(answer="refused", holder=holder) for holder in ("run-7", "run-7\n\x1b[2J")],
    rationale="An operator has to find the run that is still active, and the store's text ends up "
    "in logs and prompts.",
    implemented_by=ClaimLease.acquire,
)
CALL_KEY = runtime_clause(
    "workflow.journal.keyed-by-spec",
    "stated",
    "A call's key is its ordinal and a hash of its spec, whatever the order of its fields.",
    [step("spec_is_rewritten"), step("spec_is_rewritten", changed=True)],
    rationale="A key that misses part of the spec replays a stale answer, and one that depends on "
    "field order pays for finished work again.",
    implemented_by=workflow_agent_call_key,
)
FAILED_APPEND_FAILS = runtime_clause(
    "workflow.journal.failed-append-fails",
    "derived",
    "A failed append fails the run, even if the script catches the error.",
    [step("script_ignores_a_failed_append")],
    rationale="A script that continues past a missing journal entry does work that a resume would "
    "do again.",
    implemented_by=WorkflowEngine.run,
)
OVERSIZE_TOMBSTONE = runtime_clause(
    "workflow.journal.oversize-tombstone",
    "stated",
    "The script gets an oversize result, and the journal a failed entry with its ids and stats "
    "but not its payload.",
    add_pairwise_examples(
        [step("replay_is_stopped_by", agent="z")],
        lambda **options: [step("output_is_oversize", **options)],
        field=("result", "structuredOutput"),
        character=("é", "🙂"),
    ),
    rationale="A store skips an oversize result silently, so without a tombstone its session and "
    "its spend are missing from the journal.",
    implemented_by=WorkflowEngine.append,
)
OVERSIZE_REPORTED = runtime_clause(
    "workflow.journal.stop-says-oversize",
    "stated",
    "A resume reports that an oversize result stopped its replay, if and only if one did.",
    [step("replay_is_stopped_by", agent=agent) for agent in "zx"],
    rationale="Otherwise a call that succeeded is run again on every resume, and nobody can tell "
    "why.",
    implemented_by=Replay,
)
LOCATOR_REPORTED = runtime_clause(
    "workflow.journal.located",
    "stated",
    "A run's diagnostics give the journal's locator for that run.",
    [_watch()],
    rationale="An operator who debugs a run has no other way to learn where the store keeps its "
    "journal.",
    implemented_by=WorkflowEngine.run,
)
UNIQUE_RUN_ID = runtime_clause(
    "workflow.run.one-per-id",
    "stated",
    "A run is refused the id of one that is in progress, and does not affect that one.",
    [step("run_id_is_reused")],
    rationale="Two runs with one id would overwrite each other's journal entries.",
    implemented_by=ProcessGuard.enter,
)
FINISHED_RUN_ID = runtime_clause(
    "workflow.run.keeps-a-finished-journal",
    "derived",
    "A run that is given the id of a finished one does not write to that one's journal.",
    [step("finished_run_id_is_reused", resumes=resumes) for resumes in (False, True)],
    rationale="The two journals would merge, and a resume would replay results of both runs.",
    implemented_by=WorkflowEngine.require_unused_id,
)
REPLAYED_VERBATIM = runtime_clause(
    "workflow.journal.replayed-verbatim",
    "stated",
    "A completed result is journaled and replayed unchanged, even an empty one, whatever the "
    "run's options.",
    add_pairwise_examples(
        [step("result_is_replayed")],
        lambda **options: [step("result_is_replayed", **options)],
        output=(
            {},
            {"result": ""},
            {"result": MULTI_BYTE},
            {"structuredOutput": []},
            {"result": "text", "structuredOutput": {MULTI_BYTE: [0, False, PAST_32_BITS]}},
        ),
        scope=("s", MULTI_BYTE),
        name=(None, "", MULTI_BYTE),
        timeout_ms=(86_400_000, PAST_32_BITS),
    ),
    rationale="An agent that only had side effects returns nothing, and must not run twice.",
    implemented_by=Replay.take,
)
NO_AGENT_AFTER_END = runtime_clause(
    "workflow.run.ends-for-good",
    "derived",
    "Once a run has ended, its script can start no agent.",
    [step("script_outlives_its_run")],
    rationale="An ended run has released its claim, so an agent that it starts may run "
    "concurrently with the next resume's.",
    implemented_by=WorkflowContext.close,
)
OPTIONS_OPTIONAL = runtime_clause(
    "workflow.run.needs-no-options",
    "stated",
    "A run needs no run store, timeout or signal, and is given a fresh id if it has none.",
    [step("run_has_no_options")],
    rationale="The run store is opt-in, and a resume under its source's id would overwrite the "
    "journal that it reads.",
    implemented_by=WorkflowEngine.run,
)
PROGRESS_RECORDED = runtime_clause(
    "workflow.record.shows-progress",
    "stated",
    "A run's row shows its name, phases, agents, failures, tokens and times, while it runs and "
    "afterwards.",
    [_watch(script=".Pa.xPx."), _watch(script="aP!"), _watch(script="a" * 20 + ".P.x.P."),
     *(_watch(script="a" * 12 + "P.aP.", agent_ms=ms, store_ms=10) for ms in (0, 3, 30))],
    rationale="The row is all that a list of runs shows, and people decide from it what to wait "
    "for and what to stop.",
    implemented_by=Progress,
)  # fmt: skip
RECORD_BEST_EFFORT = runtime_clause(
    "workflow.record.best-effort",
    "stated",
    "A run store that raises, or that refuses every update, does not change a run's outcome.",
    [step("run_store_is_broken", trouble=fault) for fault in RUN_STORE_FAULTS],
    rationale="The run store is only for monitoring, so its outage must not cost a run its work.",
    implemented_by=Progress,
)

CLAUSES = (
    CLAIM_PROTOCOL,
    REFUSAL_NAMES_HOLDER,
    CALL_KEY,
    FAILED_APPEND_FAILS,
    OVERSIZE_TOMBSTONE,
    OVERSIZE_REPORTED,
    LOCATOR_REPORTED,
    UNIQUE_RUN_ID,
    NO_AGENT_AFTER_END,
    OPTIONS_OPTIONAL,
    PROGRESS_RECORDED,
    RECORD_BEST_EFFORT,
    FINISHED_RUN_ID,
    REPLAYED_VERBATIM,
)
