"""One I/O call of the store fails, and both that handle and another are then checked."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from pytest_sema.conformance.checks.fault_scenarios import list_fault_scenarios
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Clause, Contract
from pytest_sema.conformance.contracts import faults
from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.options import REUSING, ExecutionOptions
from pytest_sema.conformance.execution.plans import Batch, Plan
from pytest_sema.conformance.failures.attribution import list_fault_clauses
from pytest_sema.conformance.history import Call, PreemptionPoint
from pytest_sema.conformance.oracle.faults import is_refusal
from pytest_sema.conformance.program import IO_PREFIX, OPEN, Case, Fault, ScheduleEntry, Step
from pytest_sema.conformance.supervision.seccomp import ARCHITECTURE
from pytest_sema.conformance.values import Json

# The ways in which each operation is failed. No other operation is.
FAULTS_BY_OPERATION: dict[str, tuple[Fault, ...]] = {
    "write": ("ENOSPC", "short-write"),
    "create": ("ENOSPC", "EMFILE"),
    **dict.fromkeys(("rename", "link", "truncate", "mkdir"), ("ENOSPC",)),
    "open": ("EMFILE",),
    **dict.fromkeys(("read", "readdir", "fsync"), ("EIO",)),
    **dict.fromkeys(("idle", "send", "receive"), ("disconnect",)),
}
_LARGE_CASE_LENGTH = 2**14
# Only these differ between a small payload and a large one.
_DATA_POINTS = {IO_PREFIX + operation for operation in ("read", "write", "send", "receive")}
_LOCK_POINT = f"{IO_PREFIX}lock"
_FAULTS_ON_DESCRIPTORS = ("short-write", "disconnect")
_NO_IO = UnverifiedReason(
    "the kit saw no I/O on its files or connections",
    "if it has any, keep its files under `path`, and connect in its factory",
    faults.FAULTS_NEED,
)

type Schedule = tuple[ScheduleEntry, ...]


def plan_fault_example(context: CheckContext, clause: Clause) -> Plan:
    subject, recorder = context.subject, context.recorder
    scenarios = list_example_faults(subject, clause)
    if faults.RESTART_NEED in clause.needs:
        for case in scenarios:  # one at a time, since a restart affects every case in flight
            yield Batch(
                [case.with_schedule(ScheduleEntry(0, then="restart"))], planned_for=[clause.id]
            )
        return
    for group in (scenarios[:1], scenarios[1:]):
        reason = yield from _plan_scenarios(context, group)
        if not reason and clause.id.endswith(faults.OPEN):
            # With a lazy pool, all of the scenario's I/O is in the write that follows the open.
            reason = None if recorder.result.planned[clause.id] else _NO_IO
        if reason is not _NO_IO:  # a cache may answer the first scenario's read
            break
    if reason is _NO_IO and clause.id.endswith((faults.READ, faults.OPEN)):
        reason = UnverifiedReason("those calls do no I/O that the kit can fail")
    if reason:
        recorder.mark_skipped(reason)
        recorder.mark_unverified(clause.id, reason)


def plan_faults(context: CheckContext) -> Plan:
    if reason := (yield from _plan_scenarios(context, list_fault_scenarios(context.subject))):
        context.recorder.mark_skipped(reason)


def plan_fault_replay(context: CheckContext, case: Case) -> Plan[UnverifiedReason | None]:
    """Every fault in the calls of `case`, since a fix may have moved its I/O calls."""
    if case.has_schedule_action("restart"):
        return None
    return (yield from _plan_scenarios(context, [attrs.evolve(case, schedule=None)]))


def list_example_faults(subject: StoreUnderTest, clause: Clause) -> list[Case]:
    """The scenarios that test `clause`. A restart gets one for each table."""
    contract, name = subject.contract, clause.id.partition(".")[2]
    scenarios = list_fault_scenarios(subject)
    if name == faults.RESTART:
        by_table = {
            contract.commands[step.op].table: case
            for case in reversed(scenarios)
            if case.steps and contract.is_write(step := case.actors[0][0])
        }
        # Handle 0 retries first, since handle 1 may restore a script that both of them need.
        cases = reversed(by_table.values())
        return [attrs.evolve(case, after=[*case.actors[0], *case.after]) for case in cases]
    relevant = [case for case in scenarios if name in _list_clause_names(contract, case, 0)]
    return sorted(relevant, key=lambda case: not case.steps)


def find_supervision_limit(context: CheckContext) -> tuple[UnverifiedReason | None, bool]:
    """Why some faults cannot be injected, if so, and whether any can."""
    supervisor = context.executor.processes.connect_peer(0).supervisor
    if supervisor is None:
        reason = "its command is set-user-ID" if ARCHITECTURE else "fault injection needs seccomp"
        fix = "run it directly, on x86-64 or AArch64 Linux"
        return UnverifiedReason(reason, fix, faults.FAULTS_NEED), False
    if cause := supervisor.unavailable_reason or supervisor.limited_reason:
        fix = "run on Linux 5.7 or later, and give a container the SYS_PTRACE capability"
        return UnverifiedReason(cause, fix, faults.FAULTS_NEED), not supervisor.unavailable_reason
    return None, True


def _list_clause_names(contract: Contract, case: Case, call_index: int) -> list[str]:
    step = case.actors[0][call_index]
    return list_fault_clauses(contract, [Call(step, step.args, faulted=True)], [])


def _get_options(subject: StoreUnderTest, case: Case) -> ExecutionOptions:
    """Files that earlier cases left would change a call's I/O."""
    is_open = case.actors[0][0].op == OPEN
    return ExecutionOptions(reuse_instance=not is_open and "path" not in subject.parameters)


def _plan_scenarios(
    context: CheckContext, scenarios: Sequence[Case]
) -> Plan[UnverifiedReason | None]:
    """Returns the reason, if not every fault could be injected."""
    subject, contract = context.subject, context.contract
    limit, can_inject = find_supervision_limit(context)
    if not can_inject:
        return limit
    dry_runs = yield [
        Batch([case], _get_options(subject, case), driver=_trace_actor) for case in scenarios
    ]
    batches, signatures, is_incomplete = [], set(), False
    expects_refusal: list[bool] = []
    page_points: dict[object, set[object]] = {}
    for case, dry_run in zip(scenarios, dry_runs, strict=True):
        is_large = len(repr(case)) > _LARGE_CASE_LENGTH
        for index, call in enumerate(_list_traced_calls(dry_run)):
            if (signature := (is_large, _make_signature(contract, dry_run, call))) in signatures:
                continue
            signatures.add(signature)
            points = [point for point in call.points if not is_large or point.at in _DATA_POINTS]
            options = _get_options(subject, case)
            if not all(point.after_effect for point in call.points):
                # A database engine turns the failure of any page's I/O into the same few errors.
                refused = is_refusal(contract, call)
                key = (call.op, refused, is_large, not case.steps and case.actors[0][0].op == OPEN)
                points = _select_page_points(points, page_points.setdefault(key, set()))
                options = REUSING if case.steps and case.actors[0][0].op != OPEN else options
            schedules = list(_generate_schedules(points, index, context.profile.loop_rounds))
            cases = [
                case.with_schedule(*schedule)
                for schedule in schedules
                if not limit or schedule[0].then not in _FAULTS_ON_DESCRIPTORS
            ]
            is_incomplete |= len(cases) < len(schedules)
            expects_refusal += [is_refusal(contract, call)] * len(cases)
            clause_ids = map(contract.get_clause_id, _list_clause_names(contract, case, index))
            batches.append(Batch(cases, options, list(clause_ids)))
    if not any(batch.cases for batch in batches):
        return limit if is_incomplete else _NO_IO
    pairs = zip((yield batches), expects_refusal, strict=True)
    _note_refusals(context, [execution for execution, is_expected in pairs if not is_expected])
    return limit if is_incomplete else None


def _list_surrounding_reads(dry_run: Execution) -> list[Step]:
    """What a dry run reads before and after a write. Another handle leaves the caches alone."""
    subject, [first, *others] = dry_run.instance.subject, dry_run.case.actors[0]
    reads = subject.list_reads(first) if subject.contract.is_write(first) and not others else []
    return [read.with_handle(1) for read in reads]


def _trace_actor(execution: Execution) -> None:
    [steps], reads = execution.case.actors, _list_surrounding_reads(execution)
    execution.open_handles([] if steps[0].op == OPEN else {0, *(read.handle for read in reads)})
    execution.run_steps([*execution.case.steps, *reads])
    for step in steps:
        if not execution.has_stopped:
            execution.trace_step(step)
    execution.run_steps(reads)


def _list_traced_calls(dry_run: Execution) -> list[Call]:
    [steps] = dry_run.case.actors
    calls = [] if dry_run.has_stopped else dry_run.calls
    return calls[: len(calls) - len(_list_surrounding_reads(dry_run))][-len(steps) :]


def _make_signature(contract: Contract, dry_run: Execution, call: Call) -> object:
    """Calls that do the same I/O, with the same sort of result and effect, are equivalent."""
    index = dry_run.calls.index(call)
    reads_after = dry_run.calls[index + 1 :] if _list_surrounding_reads(dry_run) else []
    reads_before = dry_run.calls[index - len(reads_after) : index]
    replaces_data = any(
        row not in _list_rows(after.result)
        for before, after in zip(reads_before, reads_after, strict=True)
        for row in _list_rows(before.result)
    )
    # No read shows the effect of a call such as a release, so its arguments stand for it.
    is_opaque = contract.is_write(call.step) and not reads_after
    effect = repr((call.step, dry_run.case.steps[-1:])) if is_opaque else replaces_data
    locations = tuple(point.at for point in call.points)
    return call.op, locations, is_refusal(contract, call), bool(call.result), effect


def _list_rows(result: Json) -> list[Json]:
    return result if isinstance(result, list) else [] if result is None else [result]


def _select_page_points(
    points: Sequence[PreemptionPoint], seen: set[object]
) -> list[PreemptionPoint]:
    """Of the calls under a record lock, each transaction's first of each sort, unless `seen`."""
    selected, transaction_index = [], 0
    for point in points:
        transaction_index += point.after_effect and point.at == _LOCK_POINT
        if point.after_effect or (transaction_index, point.io_call) not in seen:
            selected.append(point)
            seen.add((transaction_index, point.io_call))
    return selected


def _generate_schedules(
    points: Sequence[PreemptionPoint], call_index: int, loop_rounds: int
) -> Iterator[Schedule]:
    """An operation that a call repeats is failed the first `loop_rounds` times, and the last."""
    last_visits, visit_counts = {point.at: point.nth for point in points}, Counter[str]()
    for point in points:
        visit_counts[point.at] += 1
        if visit_counts[point.at] > loop_rounds and point.nth < last_visits[point.at]:
            continue
        make_entry = functools.partial(ScheduleEntry, 0, point.at, call=call_index)
        for fault in FAULTS_BY_OPERATION.get(point.at.removeprefix(IO_PREFIX), ()):
            entry = make_entry(point.nth, then=fault)
            yield (entry,)
            if fault == "short-write":  # on a full disk, writing the rest then fails
                yield entry, attrs.evolve(entry, nth=point.nth + 1, then="ENOSPC")


def _note_refusals(context: CheckContext, executions: Sequence[Execution]) -> None:
    """The calls of `executions` are not refused unless a fault is injected."""
    methods = {
        context.subject.config.translate_name(call.op)
        for execution in executions
        for call in execution.calls
        if call.faulted and is_refusal(context.contract, call)
    }
    if methods:
        context.recorder.add_note(
            f"After an injected fault, {', '.join(sorted(methods))} gave a refusal or a low count "
            "in place of an error, which is permitted."
        )
