"""Reducing a failing case to the smallest one that still fails.

Hypothesis's shrinker needs thousands of calls, which is too slow on a real database. This one
transforms the program itself: it deletes steps, removes features, then simplifies arguments.
"""

import itertools
import time
from collections.abc import Iterable, Sequence

import attrs

from pytest_sema.conformance.config.own_code import get_installed_package
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Violation
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.dry_run import record_dry_run
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import DEFAULT_BLOCKED_TIMEOUT_S, ExecutionOptions
from pytest_sema.conformance.execution.outages import (
    check_backend,
    could_be_outage,
    find_backend_error,
)
from pytest_sema.conformance.execution.plans import Batch, Plan, run_batch, search_plan
from pytest_sema.conformance.execution.schedules import search_schedules
from pytest_sema.conformance.failures import candidates
from pytest_sema.conformance.failures.attribution import attribute_clause
from pytest_sema.conformance.failures.deletion import delete_steps
from pytest_sema.conformance.failures.features import FEATURES, Feature
from pytest_sema.conformance.history import PreemptionPoint
from pytest_sema.conformance.program import ADVANCE, Case, Step, remove_waits

FREE_RUN_COUNT = 300
_MIN_HANG_TIMEOUT_S = 1.0
_ATTRIBUTION_TIMEOUT_S = 10
# Bisection of `rounds` stops within 1/50 of the minimum, since each candidate is a long program.
_ROUNDS_PRECISION = 50
_SHORT_CASE_STEPS = 6


def reproduce_case(
    subject: StoreUnderTest, case: Case, *, run_count: int, timeout: float | None = None
) -> Plan[Counterexample | None]:
    """Run `case` on fresh data: up to `run_count` times if it is an unscheduled race, else once."""
    repeats = case.actors and case.schedule is None and not subject.waits_in_real_time(case)
    deadline = time.monotonic() + run_count / 30
    for _ in range(run_count if repeats else 1):
        [execution] = yield Batch([case], ExecutionOptions(timeout=timeout))
        if execution.counterexample or time.monotonic() > deadline:
            break
    return execution.counterexample


class Shrinker:
    """`best` is the smallest counterexample so far. It passes without any `required_features`."""

    def __init__(self, executor: CaseExecutor, counterexample: Counterexample) -> None:
        self.best = counterexample
        self.required_features: list[Feature] = []
        self.reproduced = False
        self._executor, self._contract = executor, executor.contract
        self._subject = executor.subject
        self._deadline = time.monotonic() + self._subject.settings.profile.shrink_seconds
        self._rejected_cases: set[str] = set()

    def shrink(self) -> None:
        if self._subject.waits_in_real_time(self.best.case) and not self.best.is_hang:
            self._shrink_in_real_time()
            return
        if self.best.is_concurrent:
            self._make_race_deterministic()
        elif not self.best.is_hang and not self._halve_rounds():
            self._run_candidate(self.best.case)
        if not (self.reproduced or self.best.is_hang):
            return
        self._move_pause_out_of_library()
        previous_case = None
        while previous_case != self.best.case and time.monotonic() < self._deadline:
            previous_case = self.best.case
            while any(map(self._try_case, candidates.list_simpler_races(self.best.case))):
                self._serialize_actors()
            self._reschedule_races(candidates.list_races_with_fewer_calls(self.best.case))
            self._minimize_rounds()
            self._delete_steps("after")
            self._delete_steps("steps")
            self._reschedule_races(
                candidates.list_races_without_a_read(self._contract, self.best.case)
            )
            self._remove_features()
            self._find_earlier_violation()
            self._simplify_steps()
            self._substitute_arguments()
        if not self.best.is_hang:  # attribution needs `required_features`, even after the deadline
            self._deadline = max(self._deadline, time.monotonic() + _ATTRIBUTION_TIMEOUT_S)
        self._remove_features()
        self._restore_result_checks()

    def _shrink_in_real_time(self) -> None:
        """Each candidate sleeps for seconds, so candidates run in batches that share the wait."""
        options = ExecutionOptions(blocked_timeout=DEFAULT_BLOCKED_TIMEOUT_S / 4)
        while time.monotonic() < self._deadline:
            case = self.best.case
            steps, after = remove_waits(case.steps), remove_waits(case.after)
            if self._try_case(attrs.evolve(case, steps=steps, after=after)):
                self.shrink()
                return
            cases = [case.serialize_actors()] if case.actors and not case.crashes else []
            if len(case.list_steps()) > _SHORT_CASE_STEPS:
                cases += candidates.list_single_deletions(case)
            # A TTL violation is decided by the timestamps of its calls, so it needs no rerun.
            self.reproduced |= not find_backend_error(self.best.calls)
            executions = list(run_batch(self._executor, Batch(cases, options)))
            counterexamples = [
                counterexample
                for execution in executions
                if (counterexample := self._discard_outage(execution.counterexample))
            ]
            if not counterexamples:
                return
            self.best = min(
                counterexamples, key=lambda c: (c.is_concurrent, len(c.case.list_steps()))
            )
            self.reproduced = True

    def _try_case(self, case: Case, *, same_method: bool = False) -> bool:
        if case == self.best.case or time.monotonic() > self._deadline:
            return False
        return self._run_candidate(case, same_method=same_method)

    def _run_candidate(self, case: Case, *, same_method: bool = False) -> bool:
        """Make `case` the best if it fails, under any clause: one bug often violates several.

        With `same_method`, another clause is accepted only if the same method fails.
        """
        if (key := repr(case)) in self._rejected_cases:
            return False
        best, timeout = self.best, None
        if best.has_timed_out:
            durations = (call.duration for call in best.calls if call is not best.failing_call)
            timeout = max(_MIN_HANG_TIMEOUT_S, 20 * max(durations, default=0))
            timeout = min(timeout, self._subject.settings.timeout)
        plan = reproduce_case(self._subject, case, run_count=FREE_RUN_COUNT // 3, timeout=timeout)
        result = search_plan(self._executor, plan)
        if result and not self._discard_outage(result):
            return False
        if (
            not result
            or result.is_hang != best.is_hang
            or self._is_other_fault_clause(result)
            or (same_method and self._is_other_bug(result))
        ):
            self._rejected_cases.add(key)
            return False
        self.best, self.reproduced = result, True
        return True

    def _discard_outage(self, result: Counterexample | None) -> Counterexample | None:
        """`None` if the backend caused `result`. Raises `BackendError` if it is still down."""
        if result is None:
            return None
        if could_be_outage(result):
            check_backend(self._executor, result.calls)
        is_outage = find_backend_error(result.calls) and not find_backend_error(self.best.calls)
        return None if is_outage else result

    def _is_other_fault_clause(self, result: Counterexample) -> bool:
        """The calls that follow a fault decide its clause, so those must not be deleted."""
        if not (result.has_fault and self.best.has_fault and self.reproduced):
            return False
        return attribute_clause(self._contract, result) != attribute_clause(
            self._contract, self.best
        )

    def _is_other_bug(self, result: Counterexample) -> bool:
        clause_id = result.violation.clause
        if clause_id == self.best.violation.clause or result.is_concurrent:
            return False
        is_other_method = result.failing_call.op != self.best.failing_call.op
        return is_other_method or clause_id in self._subject.settings.xfail

    def _make_race_deterministic(self) -> None:
        """Prefer a sequential case, then a scheduled one: both fail on every run."""
        case = self.best.case
        if self._serialize_actors() or (case.schedule is not None and self._run_candidate(case)):
            return
        if not (self.best.is_hang or case.crashes or case.has_faults):
            timeout = self._subject.settings.profile.shrink_seconds / 4
            plan = search_schedules(self._subject, case, 1, timeout)
            if result := self._discard_outage(search_plan(self._executor, plan).counterexample):
                self.best, self.reproduced = result, True
                return
        if case.schedule is None:
            self._run_candidate(case)

    def _move_pause_out_of_library(self) -> None:
        """Prefer a line of the store's own package to one of a library that it calls."""
        case, pauses = self.best.case, self.best.pauses
        if len(pauses) != 1 or pauses[0].then != "pause" or self.best.is_hang or case.remote:
            return
        if (library := get_installed_package(pauses[0].point.file)) is None:
            return
        packages: dict[str, str | None] = {}

        def record_package(_: object, point: PreemptionPoint) -> None:
            packages[point.at] = get_installed_package(point.file)

        plan = record_dry_run(self._subject, case, on_point=record_package)
        stops = search_plan(self._executor, plan).list_stops(pauses[0].actor)
        # A call's first point is in the store's method.
        if (own_package := next(iter(packages.values()), library)) != library:
            own_stops = (stop for stop in stops if packages.get(stop.at, library) == own_package)
            any(self._try_case(case.with_schedule(stop)) for stop in own_stops)

    def _reschedule_races(self, races: Iterable[Case]) -> None:
        """A call may be needed only because the schedule counts on it, so search for another."""
        case, timeout = self.best.case, self._subject.settings.profile.shrink_seconds / 8
        only_pauses = {entry.then for entry in case.schedule or ()} == {"pause"}
        if not only_pauses or self.best.is_hang or self._subject.waits_in_real_time(case):
            return
        for race in races:
            if (key := f"schedules of {race!r}") in self._rejected_cases:
                continue
            if time.monotonic() > self._deadline:
                return
            self._rejected_cases.add(key)
            plan = search_schedules(self._subject, race, 1, timeout, reduce=True)
            search = search_plan(self._executor, plan)
            if (result := self._discard_outage(search.counterexample)) and not result.is_hang:
                self.best = result
                return

    def _serialize_actors(self) -> bool:
        case = self.best.case
        orders = itertools.islice(itertools.permutations(range(len(case.actors))), 6)
        return bool(case.actors) and any(map(self._try_case, map(case.serialize_actors, orders)))

    def _delete_steps(self, field: str) -> None:
        def try_steps(steps: Sequence[Step]) -> bool:
            case = attrs.evolve(self.best.case, **{field: steps})  # type: ignore[arg-type]
            return self._try_case(case, same_method=True)

        steps, list_names = getattr(self.best.case, field), self._contract.list_names
        if len(steps) > 8:  # first keep only the steps on the same key as the last one
            key = set(list_names(steps[-1])[:1])
            try_steps([step for step in steps if step.op == ADVANCE or key & set(list_names(step))])
        delete_steps(lambda: getattr(self.best.case, field), try_steps)

    def _remove_features(self) -> None:
        if time.monotonic() > self._deadline:
            return
        self.required_features = []
        for feature in FEATURES:
            case = feature.remove(self._contract, self.best.case)
            if case == self.best.case or self._try_case(case):
                continue
            if repr(case) in self._rejected_cases:  # it ran, and was not skipped at the deadline
                self.required_features.append(feature)

    def _find_earlier_violation(self) -> None:
        """Read the data back after each write: the first incorrect write causes later failures."""
        best, case = self.best, self.best.case
        is_slow = best.is_hang or len(case.steps) > 20 or self._subject.waits_in_real_time(case)
        if case.actors or is_slow:
            return
        for audited_case in candidates.list_audited_prefixes(self._contract, case):
            result = self._discard_outage(self._executor.run(audited_case).counterexample)
            if not result or result.violation.clause == best.violation.clause:
                continue
            if repr(result.case) not in self._rejected_cases:
                self._rejected_cases.add(repr(case))  # or step deletion could return to it
                self.best = result
                return

    def _substitute_arguments(self) -> None:
        """A step that cannot be deleted alone may be deletable once another step is changed."""
        best = self.best
        if best.case.actors or best.is_hang or len(best.case.steps) > _SHORT_CASE_STEPS:
            return
        for steps in candidates.list_substitutions(self._contract, best.case.steps):
            if self._try_case(attrs.evolve(best.case, steps=steps)):
                if self.best.violation.clause == best.violation.clause:
                    return
                self.best = best

    def _restore_result_checks(self) -> None:
        """Keep the clause that the read after a sweep identified, but fail at the sweep's count."""
        case, clause_id = self.best.case, self.best.violation.clause
        if any(step.ignore_result for step in case.steps) and not (
            case.actors or self.best.is_hang
        ):
            case = case.map(lambda step: attrs.evolve(step, ignore_result=False))
            if result := self._discard_outage(self._executor.run(case).counterexample):
                violation = Violation(clause_id, result.violation.expected, result.violation.got)
                self.best = attrs.evolve(result, violation=violation)

    def _halve_rounds(self) -> bool:
        return self._try_case(
            self.best.case.map(lambda step: step.with_rounds((step.rounds + 1) // 2))
        )

    def _minimize_rounds(self) -> None:
        while self._halve_rounds():
            pass
        for index in range(len(self.best.case.steps)):
            passing_rounds = 0
            while index < len(self.best.case.steps):
                step = self.best.case.steps[index]
                if step.rounds <= passing_rounds + 1 + passing_rounds // _ROUNDS_PRECISION:
                    break
                rounds = (passing_rounds + step.rounds) // 2
                if not self._try_case(self.best.case.replace_step(step, step.with_rounds(rounds))):
                    passing_rounds = rounds

    def _simplify_steps(self) -> None:
        index = 0
        while index < len(steps := self.best.case.list_steps()):
            case, step = self.best.case, steps[index]
            if not any(
                self._try_case(case.replace_step(step, replacement), same_method=True)
                for replacement in candidates.list_simpler_steps(self._contract, case, step)
            ):
                index += 1
