"""Whether descriptors, connections and threads stay flat as calls and calling threads add up.

The tour is repeated under new names, in windows of doubling length, until one window adds nothing.
A pool or a cache stops growing, so only growth past the size of any usual one is a leak.
"""

import contextlib
import gc
import time
from collections import Counter, defaultdict

from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Clause, Violation
from pytest_sema.conformance.contracts.common import NO_UNNAMED_ERROR, RESOURCES_BOUNDED
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.instance import StoreInstance
from pytest_sema.conformance.execution.options import UNCHECKED
from pytest_sema.conformance.execution.plans import Plan
from pytest_sema.conformance.failures.diagnosis import Diagnosis
from pytest_sema.conformance.history import Call, is_backend_failure
from pytest_sema.conformance.program import Case, Step
from pytest_sema.conformance.support import resource_usage
from pytest_sema.conformance.support.resource_usage import CONNECTIONS, DESCRIPTORS, THREADS

# Above a cache of 256 files and the usual pools, and below PostgreSQL's 100 connections.
_MAX_GROWTH = {CONNECTIONS: 64, THREADS: 64, DESCRIPTORS: 288}
# The first window fills pools and caches, so the second is the first that may be flat.
_WINDOW_ROUND_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# In these windows each call is measured, to find the one that leaks and to stop a fast leak early.
_DETAILED_WINDOW_COUNT = 2
_RELEASE_POLL_COUNT, _RELEASE_POLL_S = 4, 0.25


def is_resource_clause(clause: Clause) -> bool:
    return clause.id.partition(".")[2] == RESOURCES_BOUNDED


def plan_resource_growth(context: CheckContext, clause: Clause) -> Plan:
    """The counts are those of a whole process, so no batch may run beside these calls."""
    yield from ()
    with contextlib.closing(context.executor.open_instance(Case())) as instance:
        finding = _GrowthMeter(context, clause, instance).find_leak()
    if isinstance(finding, Diagnosis):
        context.recorder.record_diagnosis(finding)
    elif finding:
        context.recorder.record_counterexample(finding)
    else:
        context.recorder.credit_clauses([clause.id])


def _build_round(subject: StoreUnderTest) -> list[Step]:
    """The tour, leaving no claim live: a store may keep a timer thread for each live one."""
    steps, claims = subject.filter_offered(subject.contract.tour), subject.contract.claims
    if claims is None:
        return steps
    if not claims.release_method or claims.release_method not in subject.capabilities.methods:
        return [step for step in steps if step.op != claims.method]
    claimed = {repr(step.args): step.args for step in steps if step.op == claims.method}
    return steps + [Step(claims.release_method, args) for args in claimed.values()]


class _GrowthMeter:
    def __init__(self, context: CheckContext, clause: Clause, instance: StoreInstance) -> None:
        self._executor, self._clause, self._instance = context.executor, clause, instance
        subject = context.subject
        capabilities, is_foreign = subject.capabilities, bool(subject.config.external_command)
        self._changes_threads = not (is_foreign or capabilities.on_loop or capabilities.confined)
        self._case = Case(_build_round(subject))
        self._call_count = 0
        self._growth_by_step: defaultdict[str, Counter[int]] = defaultdict(Counter)
        opening = self._executor.make_execution(instance, Case(), UNCHECKED)
        opening.open_handles([0])
        self._opening_hang = opening.counterexample
        leader_pids = self._executor.processes.get_pids()
        self._child_pids = resource_usage.list_group_members(leader_pids) if is_foreign else None
        self._baseline = self._measure_collected_usage()

    def find_leak(self) -> Diagnosis | Counterexample | None:
        """A `Counterexample` is a hang or a backend error, which still needs a diagnosis."""
        if self._opening_hang:
            return self._opening_hang
        peak = self._baseline
        for window, round_count in enumerate(_WINDOW_ROUND_COUNTS):
            for _ in range(round_count):
                if finding := self._run_round(is_detailed=window < _DETAILED_WINDOW_COUNT):
                    return finding
            usage = self._measure_usage()
            if not usage <= peak:
                usage = self._measure_collected_usage()
            if window and usage <= peak:
                break
            peak = peak | usage
        return None

    def _measure_usage(self) -> Counter[str]:
        if self._child_pids is None:
            return resource_usage.measure_own_usage()
        return resource_usage.measure_child_usage(self._child_pids)

    def _measure_collected_usage(self) -> Counter[str]:
        if self._child_pids is None:
            gc.collect()
        return self._measure_usage()

    def _run_round(self, *, is_detailed: bool) -> Diagnosis | Counterexample | None:
        options = UNCHECKED.with_fresh_prefix()
        execution = self._executor.make_execution(self._instance, self._case, options)
        usage = self._measure_usage() if is_detailed else Counter()
        for index, step in enumerate(self._case.steps):
            call = execution.run_step(step)
            self._call_count += 1
            if execution.counterexample:
                return execution.counterexample
            if is_backend_failure(call.raised):
                clause_id = self._executor.contract.get_clause_id(NO_UNNAMED_ERROR)
                case = Case(self._case.steps[: index + 1])
                return Counterexample(
                    case, Violation(clause_id, "no exception"), call, execution.calls
                )
            if self._changes_threads:
                self._executor.workers.close()  # the next call starts a new thread
            if not is_detailed and index < len(self._case.steps) - 1:
                continue
            previous_usage, usage = usage, self._measure_usage()
            for name in _MAX_GROWTH if is_detailed else ():
                self._growth_by_step[name][index] += usage[name] - previous_usage[name]
            if leaked_name := self._find_leaked_resource(usage):
                return self._describe_leak(leaked_name, execution.calls)
        return None

    def _find_leaked_resource(self, usage: Counter[str]) -> str | None:
        for name, max_growth in _MAX_GROWTH.items():
            if usage[name] - self._baseline[name] > max_growth and not self._is_released(name):
                return name
        return None

    def _is_released(self, name: str) -> bool:
        """Whether most of the growth is garbage, or is released in the background."""
        for _ in range(_RELEASE_POLL_COUNT):
            growth = self._measure_collected_usage()[name] - self._baseline[name]
            if growth <= _MAX_GROWTH[name] // 2:
                return True
            time.sleep(_RELEASE_POLL_S)
        return False

    def _describe_leak(self, name: str, calls: list[Call]) -> Diagnosis:
        """The program ends at the call of the last round that has added the most."""
        growth_by_step = self._growth_by_step[name]
        step_count = 1 + max(range(len(calls)), key=growth_by_step.__getitem__)
        growth = self._measure_usage()[name] - self._baseline[name]
        violation = Violation(
            self._clause.id,
            f"a bounded number of {name}",
            f"{growth} more {name} after {self._call_count:,} calls",
        )
        counterexample = Counterexample(
            Case(self._case.steps[:step_count]),
            violation,
            calls[step_count - 1],
            calls[:step_count],
        )
        remark = "The marked call added the most. To see it, repeat these calls under new ids"
        remark += ", each from a new thread." if self._changes_threads else "."
        return Diagnosis(counterexample, self._clause.id, remark)
