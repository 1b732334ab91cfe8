"""The clauses of the part "workflow-resume": an engine, its journal and its run store together.

`stubs` describes the letters of a `script`. `source` indexes the runs in order of admission.
"""

from functools import partial

from pytest_sema.conformance.contracts.journal.claims import CLAIM, RELEASE
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.conformance.program import step
from pytest_sema.reference.workflow import (
    ClaimLease,
    ProcessGuard,
    Replay,
    WorkflowContext,
    WorkflowEngine,
)
from pytest_sema.reference.workflow.progress import Progress

_RUN_ENDINGS = (
    "completes",
    "script raises",
    "is cancelled",
    "is aborted",
    "times out",
    "append fails",
)
ENDINGS = (*_RUN_ENDINGS, "release fails", "release hangs")

_start = partial(step, "start_workflow")
_resume = partial(step, "resume_workflow")
_end = partial(step, "end_workflow")
_resume_remotely = partial(step, "another_process_resumes")

UNCHANGED_REPLAYED = runtime_clause(
    "workflow.replay.unchanged-runs-nothing",
    "stated",
    "A resume of an unchanged script gets every recorded result, and runs no agent.",
    [_start(script="aba"), _resume(), _start(script="ab" * 6, parallel=True),
     _resume(source=2)],
    rationale="Not paying for finished work again, and not repeating its side effects, is the "
    "purpose of a resume.",
    implemented_by=Replay.take,
)  # fmt: skip
EXACT_PREFIX = runtime_clause(
    "workflow.replay.exact-prefix",
    "stated",
    "A resume replays up to the first call that is changed, new, failed or not journaled, and "
    "runs every call from there.",
    [_start(script="aaa"), _resume(script="aba"), _resume(script="aaab"), _resume(script="baa"),
     _start(script="axa"), _resume(source=4), _start(script="aza"), _resume(source=6)],
    rationale="A later call may look unchanged and yet depend on what an earlier one did when it "
    "was run again.",
    implemented_by=Replay,
)  # fmt: skip
REPLAY_JOURNALED = runtime_clause(
    "workflow.replay.journaled-again",
    "stated",
    "What a resume replays goes into its own journal, so that it can be resumed in turn.",
    [_start(script="ab"), _resume(script="aba"), _resume(source=1)],
    rationale="A resume can fail too, and the next one reads only the journal of the run that it "
    "names.",
    implemented_by=WorkflowContext.agent,
)
SCOPE_ISOLATED = runtime_clause(
    "workflow.replay.own-scope-only",
    "stated",
    "A resume from another scope replays nothing, and does not block a resume in the run's own "
    "scope.",
    [_start(), _resume(other_scope=True, waits=True), _resume()],
    rationale="Naming another tenant's run must neither reveal its results nor block its resume.",
    implemented_by=WorkflowEngine.load_replay,
)
NEVER_FORKS = runtime_clause(
    "workflow.resume.never-forks",
    "stated",
    "While a run or a resume of it is in progress, no engine in that process executes another "
    "resume of it, even on a journal without claims.",
    [_start(waits=True), _resume(), _end(), _resume(waits=True), _resume(), _resume(engine=0),
     _start(without_claims=True), _resume(source=2, waits=True), _resume(source=2, engine=0),
     _resume(source=2)],
    rationale="Claims are optional in a journal, and a double click must not run the remaining "
    "agents twice.",
    implemented_by=ProcessGuard.enter,
)  # fmt: skip
CLAIM_STORED = runtime_clause(
    "workflow.resume.claims-in-the-store",
    "stated",
    "A resume holds its claim in the journal, and executes nothing while another process does.",
    [_start(), _resume(waits=True), _resume_remotely(), _start(), _resume_remotely(source=2),
     _resume(source=2)],
    needs=(CLAIM,),
    rationale="The journal is the only thing that two replicas share, so only a claim there makes "
    "them mutually exclusive.",
    implemented_by=ClaimLease.acquire,
)  # fmt: skip
CLAIM_RELEASED = runtime_clause(
    "workflow.resume.frees-claim",
    "stated",
    "However a resume ends, its source can be resumed again immediately.",
    [_start(), *(*(_resume(waits=True), _end(how=how)) for how in _RUN_ENDINGS),
     _resume(load_fails=True), _resume(), _start(without_claims=True),
     _resume(source=8, waits=True), _end(how="is cancelled"), _resume(source=8)],
    rationale="A resume that fails, times out or is cancelled is the one most likely to be "
    "retried.",
    implemented_by=ClaimLease.release,
)  # fmt: skip
TRUE_OUTCOME = runtime_clause(
    "workflow.run.true-outcome",
    "derived",
    "A run completes with its script's value, unless it was stopped or a result could not be "
    "journaled.",
    [*(_start(waits=True), _end(how=how)) for how in _RUN_ENDINGS],
    rationale="A run that reports success with a missing journal entry would repeat work when it "
    "is resumed.",
    implemented_by=WorkflowEngine.run,
)
RELEASE_BOUNDED = runtime_clause(
    "workflow.resume.release-is-bounded",
    "stated",
    "A release that fails or never returns leaves the run's outcome unchanged.",
    [_start(), _resume(waits=True), _end(how="release fails"), _resume(waits=True),
     _end(how="release hangs")],
    needs=(CLAIM, RELEASE),
    rationale="The claim will expire anyway, so a failed release is no reason to withhold or fail "
    "finished work.",
    implemented_by=WorkflowEngine.run,
)  # fmt: skip
OUTCOME_RECORDED = runtime_clause(
    "workflow.run.recorded",
    "derived",
    "A run that has ended is in a healthy run store, with its outcome.",
    [_start(waits=True), _end(), _start(waits=True), _end(how="script raises")],
    rationale="A run whose last write is skipped is listed as running forever, and no sweep "
    "removes it.",
    implemented_by=Progress.finish,
)

CLAUSES = (
    UNCHANGED_REPLAYED,
    EXACT_PREFIX,
    REPLAY_JOURNALED,
    SCOPE_ISOLATED,
    NEVER_FORKS,
    CLAIM_STORED,
    CLAIM_RELEASED,
    TRUE_OUTCOME,
    RELEASE_BOUNDED,
    OUTCOME_RECORDED,
)
