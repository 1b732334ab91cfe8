"""Runs and resumes workflows on two engines, each with its own store handles.

Both engines are in this process, where an in-process guard could substitute for claims. So the
driver also requests claims from the journal directly, as another process would.
"""

import itertools
import math
import time
from typing import Any

from pytest_sema.conformance.contract import Limits
from pytest_sema.conformance.contracts.journal.claims import CLAIM, RELEASE
from pytest_sema.conformance.literals import format_result
from pytest_sema.conformance.machines.claim_atomicity import resume_clauses as clauses
from pytest_sema.conformance.machines.claim_atomicity.resume_model import ClaimKey, ClaimModel
from pytest_sema.conformance.machines.claim_atomicity.stubs import (
    MAX_BACKGROUND_DELAY_MS,
    Fault,
    FaultyStore,
    ResumableRun,
)
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.reference.workflow import WorkflowOptions

_TIMEOUT_MS = 600_000
_MAX_TESTED_CAP_BYTES = 2 * 2**20
# Only the response is lost, so that no claim has to expire.
_JOURNAL_FAULTS = {
    "append fails": {"append": Fault.ERROR_AFTER_COMMIT},
    "release fails": {RELEASE: Fault.ERROR_AFTER_COMMIT},
    "release hangs": {RELEASE: Fault.HANG_AFTER_COMMIT},
}
# An in-process guard outlives a driver, so no two drivers use the same run ids.
_driver_numbers = itertools.count()


class ResumeDriver:
    """The `unchecked_*` lists are queues that the machine's invariants consume."""

    def __init__(self, part: RuntimePart) -> None:
        self._part = part
        self.active_runs: list[ResumableRun] = []
        self.unchecked_replays: list[ResumableRun] = []
        self.unchecked_conflicts: list[tuple[ResumableRun, str]] = []  # with a clause id
        self.unchecked_records: list[tuple[ResumableRun, str]] = []  # with the expected status
        self._admitted_runs: list[ResumableRun] = []
        self._claims = ClaimModel(lambda: self._get_journal_limits().holds_ms)
        self._journal_faults: dict[str, Fault] = {}
        self._journals: dict[tuple[int, bool], FaultyStore] = {}
        # The ids are not in sorted order, so a guard cannot rely on comparing them.
        number = next(_driver_numbers)
        self._run_ids = (f"w{number}-{'bca'[index % 3]}{index}" for index in itertools.count())

    def get_run(self, index: int) -> ResumableRun:
        """The admitted run at `index`, modulo their count. Starts one if there is none."""
        if not self._admitted_runs:
            self.start_run("aba", parallel=False, waits=False, without_claims=False)
            self.check_records()
        return self._admitted_runs[index % len(self._admitted_runs)]

    def start_run(self, letters: str, parallel: bool, waits: bool, without_claims: bool) -> None:
        without_claims = without_claims or not self._journal_has(CLAIM)
        run = self._create_run(letters, parallel, waits, without_claims, self._list_scopes()[0])
        self._launch(run, engine=0)
        self._expect_admitted(run, clauses.TRUE_OUTCOME.id, "a new run starts")

    def create_resume(
        self, source: ResumableRun, letters: str | None, waits: bool, other_scope: bool
    ) -> ResumableRun:
        scope = next(name for name in self._list_scopes() if (name != source.scope) == other_scope)
        letters = source.letters if letters is None else letters
        run = self._create_run(letters, source.parallel, waits, source.without_claims, scope)
        run.source = source
        return run

    def launch_resume(self, run: ResumableRun, engine: int, load_fails: bool) -> None:
        assert run.source is not None
        key, request_time = ClaimKey(run.source, run.scope), time.monotonic()
        if load_fails:
            self._journal_faults[f"load {run.source.id}"] = Fault.ERROR_AFTER_COMMIT
        self._launch(run, engine)
        self._journal_faults.clear()

        is_source_active = run.source in self.active_runs
        if is_source_active or self._claims.is_certainly_held(key):
            is_local = is_source_active or self._is_resumed_locally(key)
            clause = clauses.NEVER_FORKS if is_local else clauses.CLAIM_STORED
            self.unchecked_conflicts.append((run, clause.id))
        elif key in self._claims.requested_at:  # it may have expired, so either outcome is valid
            if run.has_started:
                self._expect_admitted(run, clauses.CLAIM_RELEASED.id, "the resume starts")
        elif load_fails:
            self.expect_refused(run, clauses.TRUE_OUTCOME.id, "its journal cannot be loaded")
            self._claims.requested_at[key] = request_time
            self._release_claim(run)
        else:
            self._claims.requested_at[key] = request_time
            expected = "the resume starts, since no other is in progress"
            self._expect_admitted(run, self._claims.select_admission_clause(key), expected)

    def end_run(self, run: ResumableRun, ending: str) -> None:
        match ending:
            case "is cancelled":
                run.task.cancel()
            case "is aborted":
                self._part.call_in_loop(run.abort.abort)
            case "times out":
                self._part.advance(run.deadline - self._part.clock.now())
            case _:
                run.script_raises = ending == "script raises"
                self._journal_faults |= _JOURNAL_FAULTS.get(ending, {})
                run.unblocked.set()
        self.expect_ended(run, ending)
        self._journal_faults.clear()

    def toggle_remote_claim(self, source: ResumableRun) -> None:
        """As another process, request the claim on `source`, or release it if already held."""
        key, journal = ClaimKey(source, source.scope), self._part.handle("journal", 1)
        if self._is_resumed_locally(key):
            granted = self._call_as_remote(journal.resume_claim, key)["granted"]
            if self._claims.is_certainly_held(key):
                expected = "the journal refuses another process the claim of a resume in progress"
                self._part.expect(clauses.CLAIM_STORED.id, not granted, expected, "it is granted")
        elif key not in self._claims.requested_at:
            self._claims.requested_at[key] = time.monotonic()
            if not self._call_as_remote(journal.resume_claim, key)["granted"]:
                actual = "another process is refused it"
                self._part.expect(clauses.CLAIM_RELEASED.id, False, "the claim is free", actual)
        elif self._journal_has(RELEASE):
            self._call_as_remote(journal.release_resume_claim, key)
            self._claims.release(key, by_engine=False)

    def find_overdue_run(self) -> ResumableRun | None:
        now = self._part.clock.now()
        return next((run for run in self.active_runs if run.deadline <= now), None)

    def expect_refused(self, run: ResumableRun, clause_id: str, reason: str) -> None:
        """An engine may refuse by raising, or by returning a failed result."""
        expected = f"the resume is refused, since {reason}"
        self._part.expect(clause_id, not run.has_started, expected, "its script ran")
        has_failed = run.task.exception() or run.task.result().status == "failed"
        self._part.expect(clause_id, has_failed, expected, "no error")

    def expect_ended(self, run: ResumableRun, ending: str) -> None:
        self.active_runs.remove(run)
        task, has_release_fault = run.task, ending.startswith("release")
        calls_release = run.source and not run.without_claims and self._journal_has(RELEASE)
        is_release_tested = has_release_fault and calls_release
        clause = clauses.RELEASE_BOUNDED if is_release_tested else clauses.TRUE_OUTCOME
        self._part.wait_until(task.done, f"the run to end when it {ending}", clause.id)

        completes = ending == "completes" or has_release_fault
        expected = f"completed with {run.letters!r}" if completes else "failed"
        if error := task.cancelled() or task.exception():  # an engine may raise a run's failure
            actual = f"raised {error!r}" if completes else "failed"
        elif (result := task.result()).status == "completed":
            actual = f"completed with {format_result(result.value)}"
        else:
            actual = f"failed with {format_result(result.error)}" if completes else result.status
        self._part.expect(clause.id, actual == expected, expected, actual)
        self._release_claim(run)
        self.unchecked_records.append((run, "completed" if completes else "failed"))

    def check_records(self) -> None:
        while self.unchecked_records:
            run, status = self.unchecked_records.pop(0)
            if (actual := self._read_status(run)) != status:
                self._part.advance(MAX_BACKGROUND_DELAY_MS)
                actual = self._read_status(run)
            expected, clause_id = f"a row with status {status!r}", clauses.OUTCOME_RECORDED.id
            self._part.expect(clause_id, actual == status, expected, format_result(actual))

    def _expect_admitted(self, run: ResumableRun, clause_id: str, expected: str) -> None:
        task = run.task
        if task.done() and (run.has_started or clause_id == clauses.TRUE_OUTCOME.id):
            task.result()  # an exception here is not a refusal, so it propagates
        actual = "" if run.has_started else task.exception() or task.result().error
        self._part.expect(clause_id, run.has_started, expected, actual)
        self._admitted_runs.append(run)
        self.active_runs.append(run)
        self.unchecked_replays.append(run)
        if task.done():
            self.expect_ended(run, "completes")

    def _create_run(
        self, letters: str, parallel: bool, waits: bool, without_claims: bool, scope: str
    ) -> ResumableRun:
        cap = self._get_journal_limits().max_result_bytes or math.inf
        return ResumableRun(
            id=self._part.mark + next(self._run_ids),
            letters=letters,
            scope=scope,
            parallel=parallel,
            waits=waits,
            without_claims=without_claims,
            deadline=self._part.clock.now() + _TIMEOUT_MS,
            oversize_bytes=math.ceil(cap * 1.1) if cap <= _MAX_TESTED_CAP_BYTES else 0,
        )

    def _launch(self, run: ResumableRun, engine: int) -> None:
        # A guard may be keyed by the journal's identity, so without claims the engines share one.
        replica = 0 if run.without_claims else engine
        journal = FaultyStore(
            self._part.handle("journal", replica),
            self._journal_faults,
            hidden_methods=(CLAIM, RELEASE) if run.without_claims else (),
        )
        journal = self._journals.setdefault((replica, run.without_claims), journal)
        options = WorkflowOptions(
            scope=run.scope,
            run_id=run.id,
            resume_from_run_id=run.source.id if run.source else None,
            total_timeout_ms=_TIMEOUT_MS,
            signal=run.abort.signal,
        )
        run.launch(self._part, journal, self._part.handle("runs", engine), options)
        expected = "the run to end or to reach its last agent"
        self._part.wait_until(lambda: run.task.done() or run.is_blocked, expected)

    def _release_claim(self, run: ResumableRun) -> None:
        # On a journal that has claims but no release, a claim is held until it expires.
        if run.source and (run.without_claims or self._journal_has(RELEASE)):
            self._claims.release(ClaimKey(run.source, run.scope), by_engine=True)

    def _is_resumed_locally(self, key: ClaimKey) -> bool:
        return any((run.source, run.scope) == key for run in self.active_runs)

    def _call_as_remote(self, method: Any, key: ClaimKey) -> Any:
        run_id = f"{self._part.mark}remote"
        call = method(source_run_id=key.source.id, new_run_id=run_id, scope=key.scope)
        return self._part.run_to_end(call)

    def _read_status(self, run: ResumableRun) -> Any:
        row = self._part.run_to_end(self._part.handle("runs", 1).get(run.id))
        return (row or {}).get("status")

    def _list_scopes(self) -> tuple[str, str]:
        return f"{self._part.mark}workflows", f"{self._part.mark}other-workflows"

    def _get_journal_limits(self) -> Limits:
        return self._part.context.get_executor("journal").subject.get_limits()

    def _journal_has(self, method: str) -> bool:
        return hasattr(self._part.handle("journal"), method)
