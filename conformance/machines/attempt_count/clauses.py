"""The clauses of the repair loop, its isolation check, its resume function and `with_retry`."""

import functools

from pytest_sema.conformance.machines.attempt_count import programs
from pytest_sema.conformance.machines.attempt_count.shell import (
    OPEN_FILE,
    READ_ONLY,
    SYMLINKED,
    UNLISTABLE,
    WRITABLE,
    WRITABLE_WITH_ODD_NAME,
)
from pytest_sema.conformance.machines.support.combinations import (
    PAST_32_BITS,
    add_pairwise_examples,
)
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.conformance.program import step
from pytest_sema.reference.repair import (
    RepairLoop,
    assert_oracle_isolation,
    isolation_permits_auto_accept,
    repair_bundle_from_checkpoint,
    reseed_bundle,
    terminal_for_tier,
)
from pytest_sema.reference.repair.oracle import format_evidence
from pytest_sema.reference.retry import with_retry

_begin = functools.partial(step, "begin_repair")
_grade = functools.partial(step, "attempt_is_graded")
_suspend = functools.partial(step, "attempt_suspends")
_resume = functools.partial(step, "resume_repair")
_seed = functools.partial(step, "begin_from_old_bundle")
_run_unprotected = functools.partial(step, "repair_is_unprotected")
_probe = functools.partial(step, "oracle_is_probed")
_skip_probe = functools.partial(step, "oracle_is_not_probed")
_begin_resumable = functools.partial(step, "begin_resumable_repair")
_grade_resumable = functools.partial(step, "resumable_attempt_is_graded")
_suspend_and_resume = functools.partial(step, "attempt_suspends_and_resumes")
_retry = functools.partial(step, "operation_is_retried")

_AMOUNTS = (0, 1, PAST_32_BITS)
_CEILINGS = (None, 0, 2, 3 * PAST_32_BITS)
_LOW_CEILINGS = {"cost_ceiling": (0, 2), "time_limit_ms": (0, 2)}

ROUND_TRIP = runtime_clause(
    "attempts.bundle.round-trips",
    "stated",
    "A checkpoint's repair state comes back by any handle, before and after its decision, "
    "unchanged and unaliased.",
    [_begin(), _suspend(), _resume(), _grade(cost=3_000_000_007, ms=7), _suspend(), _resume()],
    rationale="The replica that resumes a repair knows nothing of it but what the checkpoint "
    "holds.",
    implemented_by=repair_bundle_from_checkpoint,
)
ATTEMPT_COUNT = runtime_clause(
    "attempts.count.never-falls",
    "stated",
    "The attempt count rises by one with each verdict, and no suspension or resume changes it.",
    [_begin(max_attempts=5), _grade(), _grade(), _suspend(), _resume(),
     _suspend(gate="resource"), _resume(), _grade(verdict="passes")],
    rationale="A count that a suspension resets lets a loop that often asks for approval run "
    "without end.",
    implemented_by=RepairLoop.record,
)  # fmt: skip
ONE_RESTART = runtime_clause(
    "attempts.count.one-restart",
    "stated",
    "After its maximum of failed attempts the loop restarts once, in a fresh session with the "
    "first objective, and then gives up.",
    [_begin(max_attempts=2), _grade(), _suspend(), _resume(), _grade(), _grade()],
    rationale="A fresh session escapes a context full of wrong ideas, and allowing only one keeps "
    "the cost bounded.",
    implemented_by=RepairLoop.next_spec,
)
CEILING_ON_RESUME = runtime_clause(
    "attempts.count.ceiling-holds-on-resume",
    "stated",
    "A loop that is resumed with its attempts exhausted dispatches nothing.",
    [_begin(max_attempts=1), _grade(), _suspend(), _resume(), _seed(attempts=2)],
    rationale="Otherwise every resume would add one more attempt than the host allowed.",
    implemented_by=RepairLoop.ceiling_reached,
)
NON_FINITE_MAX = runtime_clause(
    "attempts.count.non-finite-max",
    "stated",
    "A maximum that is not finite becomes 1, with a warning.",
    [call for limit in ("nan", "inf", "-inf")
     for call in (_begin(max_attempts=limit), _grade(), _grade())],
    rationale="No count ever reaches NaN or infinity, so an error in the configuration would "
    "remove the limit.",
    implemented_by=RepairLoop.attempt_ceiling,
)  # fmt: skip
SPEND = runtime_clause(
    "attempts.spend.counted-once",
    "stated",
    "Worker, nested and oracle spend each count once across any suspension, and an absent account "
    "reads as 0.",
    [_begin(max_attempts=5), _suspend(cost=1), _resume(cost=2),
     _grade(cost=4, nested_cost=8, oracle_cost=16), _suspend(cost=32, nested_cost=64),
     _resume(cost=128), _suspend(gate="resource", cost=256), _resume(again="human", cost=512),
     _resume(), _grade(verdict="passes", oracle_cost=1), _seed(),
     _grade(verdict="passes", cost=1)],
    rationale="Spend that is dropped overruns the budget, and spend that is counted twice stops a "
    "repair that could afford to go on.",
    implemented_by=RepairLoop.attempt_cost,
)  # fmt: skip
ACTIVE_TIME = runtime_clause(
    "attempts.time.active-only",
    "stated",
    "Active time adds up over resumes, and leaves out the time spent suspended.",
    [_begin(), _grade(ms=10), _suspend(ms=20), _resume(after_ms=604_800_000),
     _grade(verdict="passes", ms=40)],
    rationale="A night spent waiting for approval must not use up the time limit, and a resume "
    "must not refill it.",
    implemented_by=RepairLoop,
)  # fmt: skip
BUDGET = runtime_clause(
    "attempts.budget.stops-dispatch",
    "stated",
    "Nothing is dispatched once spend or active time has reached its ceiling, but a pass already "
    "obtained stands.",
    add_pairwise_examples([
     _begin(cost_ceiling=20), _grade(cost=19), _grade(oracle_cost=1), _begin(cost_ceiling=20),
     _suspend(cost=20), _resume(), _begin(time_limit_ms=20), _grade(ms=19), _suspend(),
     _resume(after_ms=100), _grade(ms=1), _begin(cost_ceiling=20),
     _grade(verdict="passes", cost=20), _begin(cost_ceiling=0), _begin(time_limit_ms=0),
     _begin(cost_ceiling=20), _grade(cost=21)],
        programs.build_repair_program,
        max_attempts=(1, 0, 2, 11, PAST_32_BITS, "inf"),
        cost_ceiling=_CEILINGS,
        time_limit_ms=_CEILINGS,
        gate=(None, "human", "resource"),
        verdict=("fails", "fails flakily", "passes flakily"),
        cost=_AMOUNTS,
        nested_cost=_AMOUNTS,
        oracle_cost=(None, *_AMOUNTS),
        ms=_AMOUNTS,
        trace=("short", "empty", "long"),
        short_circuits={"max_attempts": (0, 1, "inf"), "verdict": ["passes flakily"],
                        **_LOW_CEILINGS},
    ),
    rationale="A ceiling is there to prevent further spending, not to throw away a fix that has "
    "been paid for.",
    implemented_by=RepairLoop.after_verdict,
)  # fmt: skip
RESEEDED_BY_COPY = runtime_clause(
    "attempts.bundle.reseeded-by-copy",
    "stated",
    "A resumed loop keeps the trace and the notes of its bundle, in a copy of its own.",
    [_begin(max_attempts=5), _seed(attempts=3), _suspend(), _resume(), _grade(), _suspend()],
    rationale="Without the notes the worker repeats rejected ideas, and without the copy it "
    "rewrites the caller's record of them.",
    implemented_by=RepairLoop.seed,
)
BUNDLE_SHAPE = runtime_clause(
    "attempts.bundle.shape",
    "stated",
    "A bundle is plain JSON with at most three diagnostics, and no `baselinePassTests`.",
    [_begin(max_attempts=5), *[_grade()] * 4, _suspend(), _resume(), _grade(), _grade()],
    rationale="The bundle is stored in checkpoints and shown to the worker, so it must stay small "
    "and give away nothing of the grader's.",
    implemented_by=RepairLoop.record,
)
FEEDBACK = runtime_clause(
    "attempts.bundle.feeds-the-fix-turn",
    "stated",
    "The first attempt gets the objective, and a fix turn the last failure's trace verbatim. The "
    "bundle keeps that trace, and the verdict's tier.",
    [_begin(), _grade(worker_fails=True), _grade(tier="trusted_visible"), _suspend()],
    rationale="The real failure output is the worker's best clue, and any rewriting may remove "
    "the part that matters.",
    implemented_by=RepairLoop.next_spec,
)
ORACLE_CALL = runtime_clause(
    "attempts.oracle.called-as-given",
    "stated",
    "The oracle is given the grader's env, and what it raises reaches the loop's caller.",
    [_grade(), step("oracle_raises")],
    rationale="A verdict from the worker's env is worthless, and a broken oracle must not be "
    "mistaken for a failed attempt.",
    implemented_by=RepairLoop.run,
)
EVIDENCE = runtime_clause(
    "attempts.oracle.gets-structured-output",
    "derived",
    "A loop that gives the oracle a worker's text also gives it a worker's structured output.",
    [step("worker_returns_structured_output")],
    rationale="An oracle that receives no evidence grades nothing, and its verdict still counts.",
    implemented_by=format_evidence,
)
VERDICTS_REPORTED = runtime_clause(
    "attempts.oracle.verdicts-are-reported",
    "stated",
    "`on_attempt` receives each verdict once, with no terminal but the loop's own.",
    [_grade(), _grade(), _grade(verdict="passes")],
    rationale="A host that logs or meters attempts sees them only through this callback.",
    implemented_by=RepairLoop.run,
)
TERMINAL = runtime_clause(
    "attempts.terminal.never-accepts",
    "stated",
    "A pass ends as `candidate_only`, a verdict without an oracle as `needs_human_oracle`, a "
    "suspension as `gave_up` with a code of its own, and nothing as `fixed` or `conflict`.",
    [*(_grade(verdict="passes", tier=tier) for tier in
       ("trusted_hidden", "trusted_visible", "property_harness_weak", "l3_judge_advisory",
        "none")),
     _grade(verdict="passes flakily"), _grade(tier="none"), _suspend()],
    rationale="A worker can make tests pass without fixing anything, so accepting a change is "
    "left to a person.",
    implemented_by=terminal_for_tier,
)  # fmt: skip
UNPROTECTED = runtime_clause(
    "attempts.terminal.unprotected-runs-nothing",
    "stated",
    "A loop whose grader is not shown to be isolated runs neither worker nor oracle.",
    [_run_unprotected(why="one env"), _run_unprotected(why="probe fails"),
     _run_unprotected(why="one env", resumed=True)],
    rationale="A worker that can reach its grader can edit the tests, which makes every verdict "
    "worthless.",
    implemented_by=RepairLoop.check_isolation,
)  # fmt: skip
REPAIR_CLAUSES = (
    ROUND_TRIP, ATTEMPT_COUNT, ONE_RESTART, CEILING_ON_RESUME, NON_FINITE_MAX, SPEND, ACTIVE_TIME,
    RESEEDED_BY_COPY, BUNDLE_SHAPE, FEEDBACK, ORACLE_CALL, EVIDENCE, VERDICTS_REPORTED, TERMINAL,
    UNPROTECTED, BUDGET,
)  # fmt: skip

FAILS_CLOSED = runtime_clause(
    "attempts.isolation.fails-closed",
    "stated",
    "With oracle paths, a loop runs nothing if the worker can write to any of them, if its probe "
    "is interrupted, or if the two envs are the same object.",
    add_pairwise_examples(
        [_probe(paths=[WRITABLE]), _probe(paths=[READ_ONLY, WRITABLE]),
         *(_probe(worker=worker) for worker in ("is killed", "has no shell", "is the grader"))],
        programs.build_probe_program,
        paths=([], [WRITABLE, READ_ONLY], [WRITABLE_WITH_ODD_NAME]),
        worker=("is the grader", "has a shell", "is killed", "has no shell"),
        attested=(True, False),
        resumed=(False, True),
        short_circuits={"worker": ("is the grader", "is killed", "has no shell")},
    ),
    rationale="One writable test is enough to forge a pass, and a probe that did not finish has "
    "shown nothing.",
    implemented_by=assert_oracle_isolation,
)  # fmt: skip
PROTECTED_RUNS = runtime_clause(
    "attempts.isolation.protected-runs",
    "stated",
    "A loop runs if the worker can write to none of the oracle's paths.",
    [_probe(), _probe(paths=[])],
    rationale="A check that refuses a sound set-up gets disabled.",
    implemented_by=assert_oracle_isolation,
)
ISOLATION_CLASS = runtime_clause(
    "attempts.isolation.class-as-attested",
    "stated",
    "Only the full check gives an isolation class, and that is `out_of_process` only for a grader "
    "that is attested.",
    [_probe(attested=False), _probe(), _skip_probe()],
    rationale="A layer above may accept work on the strength of this class, and no probe can "
    "prove it.",
    implemented_by=assert_oracle_isolation,
)
UNCHECKED_WARNS = runtime_clause(
    "attempts.isolation.unchecked-warns",
    "stated",
    "Without the worker's env, a loop warns once and runs.",
    [_skip_probe(worker_is_known=False)],
    rationale="A forgotten argument would otherwise turn the check off unnoticed.",
    implemented_by=RepairLoop.check_isolation,
)
PROBES_FILES = runtime_clause(
    "attempts.isolation.probes-every-file",
    "derived",
    "A loop runs nothing if the worker can write to a file under an oracle path, even one below a "
    "symlink or in a directory that cannot be listed.",
    [_probe(paths=[path]) for path in (OPEN_FILE, UNLISTABLE, SYMLINKED)],
    rationale="A worker that knows a test's name can rewrite it without creating or listing files.",
    implemented_by=assert_oracle_isolation,
)
ISOLATION_CLAUSES = (FAILS_CLOSED, PROTECTED_RUNS, ISOLATION_CLASS, UNCHECKED_WARNS, PROBES_FILES)

PERMITS_AUTO_ACCEPT = runtime_clause(
    "attempts.isolation.permits-auto-accept",
    "stated",
    "Only a verdict that is ok and `out_of_process` permits auto-accept.",
    [
        step("auto_accept_is_asked", ok=ok, attested=attested)
        for ok in (True, False)
        for attested in (True, False)
    ],
    rationale="A pass that the worker could have forged must always go to a person.",
    implemented_by=isolation_permits_auto_accept,
)

RESUME_FINISHES = runtime_clause(
    "attempts.resume.finishes-the-attempt",
    "derived",
    "A resume finishes the suspended attempt, even if that is the restart, has it graded, and "
    "continues like any loop.",
    [*(call for limit in (1, 2, 3) for call in (_begin_resumable(max_attempts=limit),
     *[_suspend_and_resume(), _grade_resumable()] * (limit + 1))), _begin_resumable(),
     _grade_resumable(), _grade_resumable(), _suspend_and_resume(max_attempts=1)],
    rationale="The suspended attempt was allowed and partly paid for, and someone has just "
    "approved it.",
    implemented_by=RepairLoop.resume,
)  # fmt: skip
RESUME_ACCOUNTS = runtime_clause(
    "attempts.resume.keeps-the-accounts",
    "derived",
    "A resume counts spend once and no time spent suspended, and at a ceiling it leaves the "
    "worker suspended.",
    add_pairwise_examples([
     _begin_resumable(), _suspend_and_resume(cost=1, ms=1),
     _suspend_and_resume(gate="resource", cost=2, ms=2), _grade_resumable(cost=4),
     _suspend_and_resume(gate="resource", cost=8), _suspend_and_resume(gate="resource", cost=16),
     _suspend_and_resume(cost=32), _grade_resumable(passes=True, ms=4),
     _begin_resumable(cost_ceiling=10), _suspend_and_resume(gate="resource", cost=9),
     _suspend_and_resume(gate="resource", cost=1), _begin_resumable(time_limit_ms=10),
     _suspend_and_resume(ms=9), _suspend_and_resume(ms=1)],
     programs.build_resume_program, max_attempts=(1, 2, PAST_32_BITS), cost_ceiling=_CEILINGS,
     time_limit_ms=_CEILINGS, gate=("human", "resource"), cost=_AMOUNTS, ms=_AMOUNTS,
     short_circuits=_LOW_CEILINGS),
    rationale="The two kinds of gate carry spend in different places, so it is easily dropped or "
    "charged twice.",
    implemented_by=reseed_bundle,
)  # fmt: skip
RESUME_CLAUSES = (RESUME_FINISHES, RESUME_ACCOUNTS)

RETRY_BOUNDED = runtime_clause(
    "retry.attempts.bounded",
    "stated",
    "Attempts are numbered from 1, and continue up to the maximum. The first is always made.",
    [_retry(max_attempts=limit) for limit in (3, 2, 1, 0, -1, 300)],
    rationale="One attempt too many can lock an account, and none at all leaves no result to "
    "return.",
    implemented_by=with_retry,
)
RETRY_LISTED_CODES = runtime_clause(
    "retry.attempts.only-for-listed-codes",
    "stated",
    "A success, an exception, or a failure whose code is not listed ends the attempts.",
    [_retry(outcomes=text, max_attempts=5) for text in ("p", "o", "!", "rsp", "sro", "r!")],
    rationale="Only the caller knows which failures are safe and worth repeating.",
    implemented_by=with_retry,
)
RETRY_LAST_RESULT = runtime_clause(
    "retry.result.is-the-last",
    "stated",
    "The caller gets the last attempt's success, failure or exception.",
    [_retry(outcomes=text) for text in ("rrs", "ro", "rp", "r!")],
    rationale="The caller acts on the error's code, and an earlier one no longer describes the "
    "current state.",
    implemented_by=with_retry,
)
RETRY_BACKOFF = runtime_clause(
    "retry.backoff.between-attempts",
    "stated",
    "Between two attempts, and only there, it waits for the backoff of the one that failed, by "
    "`sleep` if that is given.",
    add_pairwise_examples([
     *(_retry(backoff_ms=ms, own_sleep=own) for own in (True, False) for ms in (1, 0, 2500)),
     _retry(outcomes="ro", backoff_ms=10), _retry(outcomes="rp", backoff_ms=10)],
     programs.build_retry_program, outcomes=("o", "rro", "eep", "mm!", "remo"),
     retryable=("", "r", "rem"), max_attempts=(0, 1, 2, PAST_32_BITS),
     backoff_ms=(None, 0, 1, PAST_32_BITS), own_sleep=(True, False),
     short_circuits={"outcomes": ["o"], "retryable": ("", "r"), "max_attempts": (0, 1)}),
    rationale="Too short a wait overloads a service that is down, and one after the last attempt "
    "only delays the error.",
    implemented_by=with_retry,
)  # fmt: skip
RETRY_CLAUSES = (
    RETRY_BOUNDED, RETRY_LISTED_CODES, RETRY_LAST_RESULT, RETRY_BACKOFF,
)  # fmt: skip
