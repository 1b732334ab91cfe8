"""The runtime parts as checks: which programs each runs, and whose code gets the credit."""

import contextlib
import itertools
import math
import random
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence

import attrs

from pytest_sema.conformance.checks.machine_diagnosis import MachineDiagnosis
from pytest_sema.conformance.checks.machine_executor import (
    Exploration,
    MachineExecutor,
    MachineRun,
    run_on_reference,
)
from pytest_sema.conformance.checks.pipeline import PlanStopped, keep_failures_on_outage
from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.settings import Settings
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import RUNTIME, Limits
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.outages import raise_recorded_outage
from pytest_sema.conformance.execution.plans import drive_plan
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.failures.languages import format_step
from pytest_sema.conformance.literals import truncate_text
from pytest_sema.conformance.machines.catalog import list_runtime_clauses
from pytest_sema.conformance.machines.runtime_config import RuntimeConfig
from pytest_sema.conformance.machines.support.base import MachineContext, bind_machine
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.machines.support.violations import COMMON_CLAUSES
from pytest_sema.conformance.program import Case, Step
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.conformance.results.recorder import ResultRecorder, halt_checks
from pytest_sema.conformance.support.signatures import get_signature

_MAX_VALUE_WIDTH = 400

type MachinePlan = Generator[Iterable[Step] | Exploration, Sequence[MachineRun]]


@attrs.frozen
class RuntimeCheck:
    """One part's examples and then random programs, or else the one program of `replay`."""

    part: type[RuntimePart]
    replay: Case | None = None
    markers: tuple[str, ...] = ("sema_runtime",)

    @property
    def name(self) -> str:
        return self.part.name

    def run(self, runtime: RuntimeConfig, /) -> CheckResult:
        part, settings = self.part, runtime.settings
        subjects = {kind: runtime.subjects[kind] for kind in part.kinds if kind in runtime.subjects}
        recorder = ResultRecorder(part.name, settings.xfail, [])
        if reason := self._find_skip_reason(runtime, subjects.values()):
            recorder.mark_skipped(reason)
            return recorder.take_result(RUNTIME, [])
        if self.replay:
            _validate_replay(part, self.replay.steps, settings)
        with runtime.open_context() as context:
            executor = MachineExecutor(bind_machine(part, context), settings.timeout)
            store_executors = [context.get_executor(kind) for kind in subjects]
            with contextlib.closing(executor), keep_failures_on_outage(recorder, store_executors):
                diagnosis = MachineDiagnosis(executor, store_executors, settings)
                _MachineRecorder(runtime, recorder, diagnosis).run_plan(self._plan(runtime))
        self._record_scope(runtime, subjects, recorder, context)
        return recorder.take_result(RUNTIME, subjects.values())

    def _find_skip_reason(
        self, runtime: RuntimeConfig, subjects: Collection[StoreUnderTest]
    ) -> UnverifiedReason | None:
        for subject in subjects:
            raise_recorded_outage(subject)
            if subject.state.halted:
                return subject.state.halted
        if violated := {*subject.state.violated for subject in subjects} - runtime.settings.xfail:
            return UnverifiedReason.blocked_by(min(violated))  # it would meet the same fault
        if not runtime.reaches(self.part):
            return UnverifiedReason("it would call none of your code")
        return None

    def _plan(self, runtime: RuntimeConfig) -> MachinePlan:
        if self.replay:
            yield self.replay.steps
            return
        for clause in self.part.clauses:
            for case in clause.build_cases(Limits()):
                yield case.steps
        if not self.part.steps:
            return
        count = math.ceil(runtime.settings.profile.machine_program_count / 2)
        seed, drawn_count = runtime.settings.seed, 0
        calls_by_rule: dict[str, list[Step]] = {}
        while drawn_count < count:
            runs = yield Exploration(seed + drawn_count, count - drawn_count)
            # After a known deviation, go on with the programs that are left.
            drawn_count = drawn_count + len(runs) if runs[-1].error else count
            for step in [*run.program for run in runs]:
                calls_by_rule.setdefault(step.op, []).append(step)
        # Hypothesis disables about half of the rules in each program, which hides what needs
        # several of them. So its calls are recombined, with every rule as likely as another.
        rng = random.Random(seed)
        for _ in range(count if calls_by_rule else 0):
            groups = rng.choices(list(calls_by_rule.values()), k=2 * self.part.steps)
            yield [rng.choice(calls) for calls in groups]

    def _record_scope(
        self,
        runtime: RuntimeConfig,
        subjects: Mapping[str, StoreUnderTest],
        recorder: ResultRecorder,
        context: MachineContext,
    ) -> None:
        """Say whose code the part ran on. One that ran none of the user's credits no clause."""
        part, ported = self.part, runtime.list_ported(self.part)
        recorder.result.example_clauses += [c.id for c in (*COMMON_CLAUSES, *part.clauses)]
        if ported or any(subject.state.call_count for subject in subjects.values()):
            recorder.credit_clauses(context.exercised)
            for clause_id, reason in context.unverified.items():
                recorder.mark_unverified(clause_id, reason)
            for clause, subject in itertools.product(part.clauses, subjects.values()):
                if unmet := subject.get_unverified_reason(clause.needs):
                    recorder.mark_unverified(clause.id, unmet)
        else:
            for clause in part.clauses:
                reason = UnverifiedReason("its machine called none of your code")
                recorder.mark_unverified(clause.id, reason)
        sources = dict.fromkeys((*part.kinds, *part.components), "reference")
        sources |= dict.fromkeys(ported, "yours")
        for kind, subject in subjects.items():
            sources[kind] = f"{subject.config.target.name} ({subject.state.call_count:,} calls)"
        description = "; ".join(f"{name}: {source}" for name, source in sources.items())
        recorder.add_note(f"{part.name} ran on {description}.")


@attrs.frozen
class _MachineRecorder:
    _runtime: RuntimeConfig
    _recorder: ResultRecorder
    _diagnosis: MachineDiagnosis

    def run_plan(self, plan: MachinePlan) -> None:
        with contextlib.suppress(PlanStopped):
            drive_plan(plan, self._run_and_record)

    def _run_and_record(self, request: Iterable[Step] | Exploration) -> Sequence[MachineRun]:
        executor = self._diagnosis.executor
        is_exploration = isinstance(request, Exploration)
        runs = executor.explore(request) if is_exploration else [executor.run_program(request)]  # type: ignore[arg-type]
        passed_count = sum(len(run.program) - bool(run.error and run.program) for run in runs)
        executor.machine.context.exercised.update({c.id: passed_count for c in COMMON_CLAUSES})
        if violation := runs[-1].violation:
            if not self._recorder.is_known(violation.clause):
                self._record_violation(runs[-1])
            if self._recorder.has_new_failure or violation.timed_out:
                raise PlanStopped
        return runs

    def _record_violation(self, run: MachineRun) -> None:
        part, runtime = self._diagnosis.executor.machine, self._runtime
        exercised = part.context.exercised
        before_shrinking = exercised.copy()
        run = self._diagnosis.diagnose(run)
        exercised.clear()
        exercised.update(before_shrinking)
        violation = run.violation
        assert violation is not None
        clause = list_runtime_clauses()[violation.clause]
        calls = [f"    {format_step(None, step, step.args, 'state')}" for step in run.program]
        header = [f"def test_it({part.machine}):", f"    state = {part.machine}()"]
        # Masked before it is clipped, or half of a secret could be left.
        failure = Failure(
            RUNTIME,
            clause.id,
            clause.standing,
            clause.statement,
            attrs.asdict(Case(run.program)),
            [*header, *calls, "    state.teardown()"],
            truncate_text(runtime.redact(violation.expected), _MAX_VALUE_WIDTH),
            truncate_text(runtime.redact(violation.got), _MAX_VALUE_WIDTH),
            traceback=runtime.redact(violation.frames),
        )
        self._recorder.record_failure(failure)
        hung_kind = violation.hang.clause.partition(".")[0] if violation.hang else ""
        if hung_kind in runtime.subjects and clause.id not in runtime.settings.xfail:
            halt_checks(runtime.subjects[hung_kind], "a call hung", clause.id)
        if any(subject.state.outage for subject in runtime.subjects.values()):
            raise PlanStopped


def _validate_replay(part: type[RuntimePart], program: Sequence[Step], settings: Settings) -> None:
    """The reference passes every program that a check makes, so one that it fails is damaged."""
    for step in program:
        try:
            if step.op not in part.list_rules():
                raise TypeError("there is no such rule")
            get_signature(getattr(part, step.op)).bind(None, **step.args)
        except TypeError as error:
            raise UnusableError(f"the replay file is damaged at {step.op!r}: {error}.") from None
    run = run_on_reference(part, program, settings)
    if run.violation:
        location = f" at {run.program[-1].op!r}" if run.program else ""
        raise UnusableError(
            f"the replay file is damaged{location}: it fails on the reference too "
            f"({truncate_text(run.violation.got, _MAX_VALUE_WIDTH)})."
        )
