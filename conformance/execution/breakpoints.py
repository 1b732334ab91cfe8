"""Running a failed case again up to its failing call, and leaving its handles open."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import attrs

from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import ExecutionOptions
from pytest_sema.conformance.execution.prefixes import NamePrefix
from pytest_sema.conformance.execution.scheduler import Scheduler
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.program import OPEN, Case, ScheduleEntry, Step
from pytest_sema.conformance.values import Record

# The caller adds the prefix, so that a call's `step` is the object that is in the case.
_OPTIONS = ExecutionOptions(verbatim_names=True)


@attrs.frozen
class Breakpoint:
    """`execution` has stopped at `step`. If the schedule applies to that call, `resume` ends it."""

    execution: Execution
    step: Step
    args: Record
    resume: Callable[[], Call] | None = None


class _StoppingScheduler(Scheduler):
    _remaining_entries: Sequence[ScheduleEntry] = ()

    def run_until_turn(self, schedule: Sequence[ScheduleEntry], actor: int, turn: int) -> None:
        """Stop when `actor` has had `turn` turns and is due for another."""
        self._schedule = schedule
        entries = [entry for entry in schedule if not entry.is_fault]
        scheduled = {entry.actor for entry in entries}
        last_turns = sorted(range(len(self._actors)), key=lambda index: index in scheduled)
        entries += map(ScheduleEntry, last_turns)
        while entries and not (entries[0].actor == actor and (turn := turn - 1) < 0):
            self._run_entry(entries.pop(0))
        self._remaining_entries = entries

    def finish_actor(self, actor: int) -> None:
        """Continue the schedule until `actor` is done. It may need a paused actor's lock."""
        for entry in self._remaining_entries:
            if not self._actors[actor].done:
                self._run_entry(entry)
        if not self._actors[actor].done:
            self.finish_actors()

    def finish_actors(self) -> None:
        for actor in self._actors:
            actor.done |= actor.future is None
        self._resume_all()
        self._join_actors()


@contextlib.contextmanager
def stop_at_failing_call(
    executor: CaseExecutor, case: Case, run_count: int, before_rerun: Callable[[], None]
) -> Iterator[Breakpoint]:
    """Stop after the case if no schedule forces its failure, or none of `run_count` runs fails.

    `before_rerun` is called before a run that has no concurrent calls.
    """
    is_unscheduled = bool(case.actors) and case.schedule is None
    for remaining_count in reversed(range(run_count if is_unscheduled else 1)):
        with executor.start_execution(_add_prefix(executor, case), _OPTIONS) as execution:
            counterexample = execution.run().counterexample
            if counterexample and not (is_unscheduled and counterexample.is_concurrent):
                break
            if counterexample or not remaining_count:
                call = counterexample.failing_call if counterexample else execution.calls[-1]
                yield Breakpoint(execution, call.step, call.args)
                return
    assert counterexample is not None
    if not counterexample.is_concurrent:
        before_rerun()
    with contextlib.ExitStack() as cleanup:
        yield _run_to_failing_call(executor, case, execution.case, counterexample, cleanup)


def _add_prefix(executor: CaseExecutor, case: Case) -> Case:
    if executor.subject.capabilities.private:
        return case
    prefix = NamePrefix()
    return case.map(lambda step: executor.contract.rename_step(step, prefix.add_to_name))


def _run_to_failing_call(
    executor: CaseExecutor,
    case: Case,
    failed_case: Case,
    counterexample: Counterexample,
    cleanup: contextlib.ExitStack,
) -> Breakpoint:
    """`failed_case` is `case` as it ran in `counterexample`, with another prefix."""
    execution = cleanup.enter_context(
        executor.start_execution(_add_prefix(executor, case), _OPTIONS)
    )
    case, call, contract = execution.case, counterexample.failing_call, executor.contract
    steps = dict(zip(map(id, failed_case.list_steps()), case.list_steps(), strict=True))
    step = steps.get(id(call.step), call.step)  # an implicit open is not in the case
    earlier_calls = counterexample.calls[: counterexample.calls.index(call)]
    earlier = [steps.get(id(other.step)) for other in earlier_calls]
    round_index = sum(other is step for other in earlier) if step.rounds else 0
    performed = {id(other) for other in earlier if other is not step}
    partial_loop = [step.with_rounds(round_index)] if round_index else []
    before = [other for other in case.steps if id(other) in performed]
    after = [other for other in case.after if id(other) in performed]
    if counterexample.is_concurrent and call.actor is None:
        execution.case = attrs.evolve(case, after=[*after, *partial_loop])
    else:
        execution.case = attrs.evolve(case, steps=[*before, *partial_loop], actors=(), after=())
    execution.run()

    def resolve_step(step: Step) -> tuple[Step, Record]:
        return step, contract.resolve(execution.checker.states[0], step)

    args = [*step.list_round_arguments()][round_index] if step.rounds else resolve_step(step)[1]
    if call.actor is None:
        return Breakpoint(execution, step, args)

    actor, schedule = call.actor, case.schedule or ()
    call_index = [*map(id, case.actors[actor])].index(id(step))
    is_scheduled = any((entry.actor, entry.call) == (actor, call_index) for entry in schedule)
    was_blocked = any(
        other.start_time < pause.end_time < other.end_time
        for other in (*earlier_calls, call)
        for pause in counterexample.pauses
        if other.actor == actor != pause.actor
    )
    is_held = is_scheduled or was_blocked or step.op not in contract.commands
    actors = [[*map(resolve_step, steps)] for steps in case.actors]
    del actors[actor][call_index + is_held :]
    execution.open_handles(
        {other.step.handle for other in counterexample.calls if other.actor is not None}
        - {other.handle for other in case.list_steps() if other.op == OPEN}
    )
    scheduler = _StoppingScheduler(execution.caller, actors, _OPTIONS.blocked_timeout)
    cleanup.callback(scheduler.finish_actors)
    pause_count = sum(
        pause.then == "pause" and pause.actor == actor and pause.call <= call_index
        for pause in counterexample.pauses
    )
    scheduler.run_until_turn(schedule, actor, pause_count)

    def resume_call() -> Call:
        scheduler.finish_actor(actor)
        return next(other for other in reversed(execution.calls) if other.actor == actor)

    if not is_held:
        scheduler.finish_actor(actor)  # the actor's earlier calls
    return Breakpoint(execution, step, args, resume_call if is_held else None)
