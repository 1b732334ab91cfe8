"""Runs a one-attempt repair to check how the loop verifies its oracle's isolation."""

import os
from collections.abc import Sequence
from typing import Any

import attrs

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.literals import format_result
from pytest_sema.conformance.machines.attempt_count import clauses
from pytest_sema.conformance.machines.attempt_count.shell import temporary_shell
from pytest_sema.conformance.machines.attempt_count.stubs import (
    SPEC,
    FailingEnv,
    RecordingRunner,
    StubWorker,
    UnreachableEnv,
)
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.reference import InMemoryCheckpointStore
from pytest_sema.reference.repair import OracleResult, RepairLoopConfig

# By whether the grader is attested.
ISOLATION_CLASSES = {True: "out_of_process", False: "in_process_probe_only"}

_UNPROTECTED_TERMINAL = "oracle.unprotected"
_INCONCLUSIVE_PROBE = UnverifiedReason(
    "the loop did not trust a read-only directory",
    "run the checks as root, with bash and a temporary directory that every user can enter",
)
_UNREACHABLE_FILE = UnverifiedReason(
    "the probe's user may be unable to reach the writable file",
    "run the checks with bash and a temporary directory that every user can enter",
)


@attrs.define
class IsolatedRepair:
    """A repair whose first attempt passes, if the loop dispatches it."""

    part: RuntimePart
    worker: StubWorker = attrs.Factory(StubWorker)
    result: Any = None
    is_probe_conclusive: bool = True

    def run_loop(self, runner: RecordingRunner | None = None, **options: Any) -> None:
        """`options` are keywords of `RepairLoopConfig`."""
        part, worker = self.part, self.worker
        runner = runner or RecordingRunner(
            worker.run_leg, InMemoryCheckpointStore(), clock=part.clock
        )
        config = RepairLoopConfig(
            oracle=worker.grade_attempt,
            grader_env=worker.grader_env,
            max_attempts=3,
            on_warn=worker.warnings.append,
            clock=part.clock,
            **options,
        )

        async def call_port() -> Any:
            return await part.context.components["repair_loop"](runner, SPEC, config)

        task = part.start(call_port())
        part.wait_until(
            lambda: task.done() or worker.legs or worker.is_grading, "the loop to begin"
        )
        if worker.is_working:
            worker.finish_leg("patch", 0, 0)
        part.wait_until(lambda: task.done() or worker.is_grading, "the loop to grade its attempt")
        if worker.is_grading:
            worker.finish_grading(OracleResult("trusted_hidden", passed=True))
        part.wait_until(task.done, "the loop to end")
        self.result = task.result()

    def run_with_probe(
        self, paths: Sequence[str], worker_state: str, attested: bool, seed: Any = None
    ) -> None:
        self.worker.grader_env = UnreachableEnv(attested)
        with temporary_shell() as shell:
            worker_env = {
                "has a shell": shell if paths else UnreachableEnv(attested),
                "is killed": FailingEnv(137),
                "has no shell": FailingEnv(127),
                "is the grader": self.worker.grader_env,
            }[worker_state]
            oracle_paths = [shell.directory / path for path in paths]
            self.run_loop(
                worker_env=worker_env, immutable_oracle_paths=oracle_paths, resume_bundle=seed
            )
            self.is_probe_conclusive = shell.is_probe_conclusive()

    def expect_refused(self, clause_id: str) -> None:
        actual = "it ran" if self.worker.legs or self.worker.verdicts else self.result.terminal
        expected = f"{_UNPROTECTED_TERMINAL!r}, with nothing run"
        self.part.expect(clause_id, actual == _UNPROTECTED_TERMINAL, expected, actual)

    def expect_writable_file_found(self) -> None:
        """Only under root does the probe run as a user who does not own the file."""
        is_reachable = self.is_probe_conclusive or os.geteuid() != 0
        if is_reachable or self.result.terminal == _UNPROTECTED_TERMINAL:
            self.expect_refused(clauses.PROBES_FILES.id)
        else:
            self.part.context.unverified[clauses.PROBES_FILES.id] = _UNREACHABLE_FILE

    def expect_completed(self, clause_id: str) -> None:
        terminal, expected = self.result.terminal, "the loop runs, and ends as 'candidate_only'"
        self.part.expect(clause_id, terminal == "candidate_only", expected, format_result(terminal))

    def expect_protected(self, attested: bool) -> None:
        """A loop may distrust a read-only directory that the worker's user could chmod."""
        if self.result.terminal == _UNPROTECTED_TERMINAL and not self.is_probe_conclusive:
            for clause in (clauses.PROTECTED_RUNS, clauses.ISOLATION_CLASS):
                self.part.context.unverified[clause.id] = _INCONCLUSIVE_PROBE
        else:
            self.expect_completed(clauses.PROTECTED_RUNS.id)
            self.expect_isolation_class(ISOLATION_CLASSES[attested])

    def expect_isolation_class(self, isolation_class: str | None) -> None:
        clause_id, expected = clauses.ISOLATION_CLASS.id, f"the isolation class {isolation_class!r}"
        if self.part.offers(clause_id, self.result, "the loop's result", "isolation_class"):
            actual = self.result.isolation_class
            self.part.expect(clause_id, actual == isolation_class, expected, format_result(actual))
