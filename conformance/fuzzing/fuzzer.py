"""The fuzzing loop: run inputs, keep those that are new, and continue past failures."""

import random
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import attrs

from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.options import ExecutionOptions
from pytest_sema.conformance.execution.outages import open_executor
from pytest_sema.conformance.execution.plans import run_case
from pytest_sema.conformance.failures.attribution import attribute_clause
from pytest_sema.conformance.failures.diagnosis import diagnose, rule_out_outage
from pytest_sema.conformance.fuzzing.corpus import MAX_INPUTS, Input
from pytest_sema.conformance.fuzzing.feedback import describe_model_states, monitor_branches
from pytest_sema.conformance.fuzzing.targets import FuzzTarget, list_fuzz_targets, mutate_input
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.program import ADVANCE, OPEN, Case
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.conformance.results.recorder import StoreRecorder

CHECK_NAME = "fuzz"
_TIME_SLICE_S = 0.2
_REPORT_INTERVAL_S = 1.0
# Counterexamples that look alike may differ once shrunk, so the first few are shrunk, and then
# ever fewer.
_SHRINKS_PER_SYMPTOM = 2


@attrs.frozen
class Progress:
    """What happened since the last one."""

    result: CheckResult
    inputs: list[Input] = attrs.Factory(list)
    features: list[str] = attrs.Factory(list)


def fuzz_store(
    subject: StoreUnderTest,
    markers: Collection[str],
    seconds: float,
    seed: int,
    corpus: Sequence[Input],
) -> Iterator[Progress]:
    deadline = time.monotonic() + seconds
    with (
        open_executor(subject) as executor,
        monitor_branches(subject.capabilities.own_code) as branches,
    ):
        context = CheckContext(executor, recorder := StoreRecorder(CHECK_NAME, executor))
        fuzzer = _Fuzzer(context, seed, corpus, branches)
        targets = [] if subject.state.halted else list(list_fuzz_targets(context, markers))
        if not targets:
            reason = "none of the selected checks can be fuzzed on it"
            recorder.mark_skipped(subject.state.halted or UnverifiedReason(reason, "select others"))
        spent_s, report_time = {target.name: 0.0 for target in targets}, time.monotonic()
        while targets and not subject.state.halted and (now := time.monotonic()) < deadline:
            target = min(targets, key=lambda target: spent_s[target.name] / target.share)
            fuzzer.run_target(target, min(deadline, now + _TIME_SLICE_S))
            spent_s[target.name] += time.monotonic() - now
            if recorder.result.failures or time.monotonic() - report_time > _REPORT_INTERVAL_S:
                yield fuzzer.take_progress()
                report_time = time.monotonic()
        yield fuzzer.take_progress()


class _Fuzzer:
    def __init__(
        self, context: CheckContext, seed: int, corpus: Sequence[Input], new_branches: list[str]
    ) -> None:
        self._executor, self._recorder = context.executor, context.recorder
        self._rng = random.Random(seed)
        self._saved_inputs = list(corpus)
        self._rng.shuffle(self._saved_inputs)
        self._inputs_by_target: dict[str, list[bytes]] = {}
        self._seen_features: set[str] = set()
        self._new_inputs: list[Input] = []
        self._new_features: list[str] = []
        self._symptom_counts = Counter[object]()
        self._new_branches = new_branches
        self._failing_methods: list[str] = []
        # Freeing it only after the next is decoded offsets those allocations, so that an input does
        # not reach the garbage collector's threshold.
        self._last_case: Case | None = None

    def take_progress(self) -> Progress:
        result = self._recorder.take_store_result()
        progress = Progress(result, self._new_inputs, self._new_features)
        self._new_inputs, self._new_features = [], []
        return progress

    def run_target(self, target: FuzzTarget, deadline: float) -> None:
        state = self._executor.subject.state
        while time.monotonic() < deadline and not (self._recorder.result.failures or state.halted):
            self._run_input(target)

    def _choose_input(self, target: FuzzTarget) -> tuple[bytes, bool]:
        """An input, and whether it is from the saved corpus."""
        rng, pool = self._rng, self._inputs_by_target.setdefault(target.name, [])
        saved = next((saved for saved in self._saved_inputs if saved[0] == target.name), None)
        if saved and rng.random() < 0.5:
            self._saved_inputs.remove(saved)
            return saved[1][: target.size].ljust(target.size, b"\0"), True
        if not pool or rng.random() < 0.4:
            return rng.randbytes(target.size), False
        return mutate_input(rng, rng.choice(pool), rng.choice(pool)), False

    def _run_input(self, target: FuzzTarget) -> None:
        executor, (data, was_saved) = self._executor, self._choose_input(target)
        case = self._last_case = target.decode(data)
        if self._failing_methods and not case.actors and self._rng.random() < 0.5:
            # A program ends at its first violation, so omit a method that is known to cause one.
            omitted = self._rng.choice(self._failing_methods)
            case = attrs.evolve(case, steps=[step for step in case.steps if step.op != omitted])
        can_reuse = bool(case.actors) and not (
            case.has_schedule_action("tear") or any(step.op == OPEN for step in case.list_steps())
        )
        options = ExecutionOptions(
            reuse_instance=can_reuse,
            blocked_timeout=target.blocked_timeout,
        )
        execution = run_case(executor, case, options)
        features = {self._new_branches.pop() for _ in range(len(self._new_branches))}
        self._recorder.credit_execution(execution)
        if new_features := (features | describe_model_states(execution)) - self._seen_features:
            self._seen_features |= new_features
            self._new_features += new_features
            if not was_saved:
                self._new_inputs.append((target.name, data))
            pool = self._inputs_by_target[target.name]
            pool[:] = [*pool[-MAX_INPUTS:], data]
        if execution.counterexample:
            self._report(execution.counterexample)

    def _report(self, counterexample: Counterexample) -> None:
        clause_id = attribute_clause(self._executor.contract, counterexample)
        failing_call = counterexample.failing_call
        symptom = (clause_id, _describe_symptom(failing_call), tuple(failing_call.args))
        count = self._symptom_counts[symptom] + 1
        if count > _SHRINKS_PER_SYMPTOM and count.bit_count() > 1:
            self._symptom_counts[symptom] = count
            rule_out_outage(self._executor, counterexample)
            return
        diagnosis = diagnose(self._executor, counterexample)
        calls, failing_call = diagnosis.counterexample.calls, diagnosis.counterexample.failing_call
        others = sorted({call.op for call in calls if call.args} - {failing_call.op})
        names = ["time passing" if name == ADVANCE else name for name in others]
        cause = _describe_symptom(failing_call) + (f", with {', '.join(names)}" if names else "")
        if diagnosis.is_conclusive:  # only one that is reported stands for later ones
            self._symptom_counts[symptom] = count
            if not self._recorder.is_known(diagnosis.clause_id, cause):
                self._failing_methods += [failing_call.op, *others]
        self._recorder.record_diagnosis(diagnosis, cause)


def _describe_symptom(call: Call) -> str:
    error = call.raised and call.raised.summary.partition(":")[0]
    return f"{call.op} raises {error}" if error else f"{call.op} answers wrongly"
