"""The scenarios of the part "workflow-runs". Each runs one engine on new stub stores."""

import itertools
import math
import re
from typing import Any

import attrs

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.literals import format_result
from pytest_sema.conformance.machines.claim_atomicity import run_clauses as clauses
from pytest_sema.conformance.machines.claim_atomicity.resume_model import contains_fields
from pytest_sema.conformance.machines.claim_atomicity.stubs import (
    FAILING,
    MAX_BACKGROUND_DELAY_MS,
    NESTED_TOKENS,
    OVERSIZE,
    OWN_TOKENS,
    PHASE,
    Fault,
    FaultyStore,
    RecordingJournal,
    StubRun,
)
from pytest_sema.conformance.machines.support.fault_injection import InjectedError
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.values import Record, clone
from pytest_sema.reference import (
    JOURNAL_OVERSIZE_ERROR_CODE,
    InMemoryWorkflowRunStore,
    summarize_workflow_run,
)
from pytest_sema.reference.workflow import WorkflowOptions

_SCOPE = "watched"
_LABELS = {"name": "nightly", "description": "Tidy up.", "originatingSessionId": "session-0"}
_TIMEOUT_MS = 86_400_000
_CAP_TOO_HIGH = UnverifiedReason(
    "the engine gave the journal a result of over 1 MiB whole", "cap results at 1 MiB or less"
)
# An in-process guard outlives a machine, so no run id is reused.
_run_numbers = itertools.count()

type _Ranges = dict[str, tuple[int, int]]  # the minimum and maximum of each numeric field


def check_claim_protocol(
    part: RuntimePart, answer: str, holder: str | None, aborted_first: bool
) -> None:
    clause_id, response = clauses.CLAIM_PROTOCOL.id, part.loop.create_future()
    journal, run, source = RecordingJournal(response), _create_run("a"), _create_run("")
    run.launch(part, journal, _create_run_store(), _build_options(run, source))
    own_load = ("load", run.id)  # shows whether the id is unused, so it is allowed at any time
    is_waiting = all(call == own_load for call in journal.log) and not run.has_started
    part.expect(clause_id, is_waiting, "it waits for its claim", journal.log)
    if aborted_first:
        part.call_in_loop(run.abort.abort)
    if answer == "raises":
        response.set_exception(InjectedError("injected error in the store's resume_claim"))
        response.exception()  # marks it as retrieved
    else:
        holder_field = {"holder": holder} if holder else {}
        response.set_result({"granted": answer == "granted", **holder_field})
    status, error = _wait_for_outcome(part, run)
    part.advance(MAX_BACKGROUND_DELAY_MS)

    events = [call[0] for call in journal.log if call != own_load]
    if answer == "granted" and not aborted_first:
        _require_completed(run)
    if answer != "granted":
        has_stopped = status == "failed" and set(events) <= {"refusal"} and not run.produced
        part.expect(clause_id, has_stopped, "it fails, and calls nothing more", (status, events))
    elif "grant" in events or not aborted_first:  # an aborted run may cancel its request
        key = {"source_run_id": source.id, "new_run_id": run.id, "scope": _SCOPE}
        actual = [(event, details) for event, details in journal.log if event != "load"]
        expected = [("grant", key), ("release", key)]
        part.expect(clause_id, actual == expected, str(expected), actual)
    if answer == "refused" and holder and not aborted_first:
        _check_refusal_message(part, holder, str(error))


def _check_refusal_message(part: RuntimePart, holder: str, message: str) -> None:
    name, control_suffix = re.split(r"(?=[\x00-\x1f])|$", holder, maxsplit=1)
    is_unescaped = control_suffix and (holder in message or {*"\x00\x1b"} & {*message})
    is_valid, expected = name in message and not is_unescaped, f"an error that names {name}"
    part.expect(clauses.REFUSAL_NAMES_HOLDER.id, is_valid, expected, ascii(message))


def check_call_keys(part: RuntimePart, changed: bool) -> None:
    journal, source, resume = RecordingJournal(), _create_run("aaa"), _create_run("aaa")
    source.spec_extras = {"model": "m", "tools": {"read": True, "write": False}}
    resume.spec_extras = {"tools": {"write": changed, "read": True}, "model": "m"}
    _complete_run(part, source, journal)
    keys = [entry["callKey"] for entry in journal.appended]
    ordinals = [int(match[1]) for key in keys if (match := re.match(r"([0-9]+):.", key))]
    expected = "keys that start with consecutive ordinals"
    part.expect(clauses.CALL_KEY.id, ordinals in ([0, 1, 2], [1, 2, 3]), expected, keys)
    _complete_run(part, resume, journal, source)
    count, expected_count = len(resume.produced), 3 if changed else 0
    expected = f"{expected_count} agents run again"
    part.expect(clauses.CALL_KEY.id, count == expected_count, expected, f"{count} did")


def check_failed_append(part: RuntimePart) -> None:
    run, faults = _create_run("aa", ignores_errors=True), {"append": Fault.ERROR_BEFORE_COMMIT}
    _start_run(part, run, FaultyStore(RecordingJournal(), faults, first_call_only=True))
    status, _ = _wait_for_outcome(part, run)
    part.expect(clauses.FAILED_APPEND_FAILS.id, status == "failed", "the run fails", status)


def check_replay_stop(part: RuntimePart, letter: str) -> None:
    clause_id, is_oversize = clauses.OVERSIZE_REPORTED.id, letter == OVERSIZE
    journal, source = RecordingJournal(), _create_run(letter)
    _complete_run(part, source, journal)
    stops_replay = not is_oversize or _check_tombstone(part, source, journal)
    result = _complete_run(part, _create_run(letter), journal, source)
    if part.offers(clause_id, result, "the engine's result", "replay_stop") and stops_replay:
        actual = format_result(result.replay_stop)
        expected = f"a replay_stop {'with' if is_oversize else 'without'} the word 'oversize'"
        part.expect(clause_id, ("oversize" in actual.lower()) == is_oversize, expected, actual)


def _check_tombstone(part: RuntimePart, run: StubRun, journal: RecordingJournal) -> bool:
    """Return False if the engine's size cap is too high for it to write a tombstone."""
    clause_id = clauses.OVERSIZE_TOMBSTONE.id
    [produced], results = run.produced, [entry["result"] for entry in journal.appended]
    [payload_field] = produced.keys() & {"result", "structuredOutput"}
    is_intact = run.received[0].get(payload_field) == produced[payload_field]
    part.expect(clause_id, is_intact, "the script gets the full result", "it does not")
    if [result.get("status") for result in results] == ["completed"]:
        for unverified_id in (clause_id, clauses.OVERSIZE_REPORTED.id):
            part.context.unverified[unverified_id] = _CAP_TOO_HIGH
        return False
    expected = {key: produced[key] for key in ("taskId", "sessionId", "stats")}
    expected |= {"status": "failed", "errorCode": JOURNAL_OVERSIZE_ERROR_CODE}
    actual = {key: result.get(key) for result in results for key in expected}
    part.expect(clause_id, actual == expected, f"an entry with {expected}", actual)
    has_payload = results[-1].get(payload_field) == produced[payload_field]
    part.expect(clause_id, not has_payload, "an entry without the payload", "it has the payload")
    return True


def check_oversize_output(part: RuntimePart, field: str, character: str) -> None:
    """An engine whose cap is below an ASCII result must also cap one of the same size in bytes."""
    journal, ascii_run = RecordingJournal(), _create_run(OVERSIZE)
    _complete_run(part, ascii_run, journal)
    if not _check_tombstone(part, ascii_run, journal):
        return
    text = character * math.ceil(ascii_run.oversize_bytes / len(character.encode()))
    journal = RecordingJournal()
    run = _create_run("a", output={field: text if field == "result" else {"items": [text]}})
    _complete_run(part, run, journal)
    expected = (
        f"a tombstone for a {field} of {len(text):,} times {character!a}, as for 1 MiB of 'z'"
    )
    has_tombstone = _check_tombstone(part, run, journal)
    part.expect(clauses.OVERSIZE_TOMBSTONE.id, has_tombstone, expected, "the whole result")


def check_verbatim_replay(part: RuntimePart, output: Record, **options: Any) -> None:
    """`options` are fields of `WorkflowOptions`, for both a run and its resume."""
    journal, clause_id = RecordingJournal(), clauses.REPLAYED_VERBATIM.id
    source, resume = (_create_run("a.a", output=output) for _ in range(2))
    for run, run_source in ((source, None), (resume, source)):
        run_options = attrs.evolve(_build_options(run, run_source), **clone(options))
        run.launch(part, journal, _create_run_store(), run_options)
        _wait_for_pause_or_end(part, run)
        part.advance(MAX_BACKGROUND_DELAY_MS)  # a timeout that has overflowed fires here
        if run.is_paused:
            run.unpause()
        status, error = _wait_for_outcome(part, run)
        part.expect(clause_id, status == "completed", "the run completes", error)
    key = {"source_run_id": source.id, "new_run_id": resume.id, "scope": run_options.scope}
    actual = [(event, details) for event, details in journal.log if event != "load"]
    expected = [("grant", key), ("release", key)]
    part.expect(clauses.CLAIM_PROTOCOL.id, actual == expected, ascii(expected), actual)
    count = len(resume.produced)
    part.expect(clause_id, not count, "both calls are replayed", f"{count} agents ran")
    for run in (source, resume):
        entries = part.run_to_end(journal.load(run.id, run_options.scope))
        for results in (run.received, [entry["result"] for entry in entries]):
            is_verbatim = len(results) == 2 and all(
                map(contains_fields, results, source.produced, strict=True)
            )
            description = f"the script and the journal get two results with {output!a}"
            part.expect(clause_id, is_verbatim, description, results)


def check_finished_run_id(part: RuntimePart, resumes: bool) -> None:
    journal, runs, first = RecordingJournal(), _create_run_store(), _create_run("ab")
    _start_run(part, first, journal, runs)
    _require_completed(first)
    part.advance(MAX_BACKGROUND_DELAY_MS)
    entries = part.run_to_end(journal.load(first.id, _SCOPE))
    duplicate = StubRun(clone(first.id), "c")
    _start_run(part, duplicate, journal, runs, _create_run("") if resumes else None)
    _wait_for_outcome(part, duplicate)
    is_unchanged = part.run_to_end(journal.load(first.id, _SCOPE)) == entries
    expected = "the finished run's journal is unchanged"
    part.expect(clauses.FINISHED_RUN_ID.id, is_unchanged, expected, "it has the second run's entry")


def check_duplicate_run_id(part: RuntimePart) -> None:
    clause_id, journal, first = clauses.UNIQUE_RUN_ID.id, RecordingJournal(), _create_run(".a")
    _start_run(part, first, journal)
    for _ in range(2):  # the first refusal must not free the id
        duplicate = StubRun(clone(first.id), "a")
        _start_run(part, duplicate, journal)
        status, _ = _wait_for_outcome(part, duplicate)
        is_refused = status == "failed" and not duplicate.has_started
        part.expect(clause_id, is_refused, "the second run is refused", "its script ran")
    first.unpause()
    status, error = _wait_for_outcome(part, first)
    part.expect(clause_id, status == "completed", "the first run completes", error)


def check_orphaned_script(part: RuntimePart) -> None:
    run = _create_run("..a", ignores_errors=True)
    _start_run(part, run, RecordingJournal())
    part.call_in_loop(run.abort.abort)
    part.advance(MAX_BACKGROUND_DELAY_MS)
    is_orphaned = run.task.done()
    while run.is_paused:
        part.call_in_loop(run.unpause)
    _wait_for_outcome(part, run)
    is_contained = not (is_orphaned and run.produced)
    expected = "the run waits for its script, or else starts no agent for it"
    part.expect(clauses.NO_AGENT_AFTER_END.id, is_contained, expected, "an agent ran")


def check_default_options(part: RuntimePart) -> None:
    clause_id, journal = clauses.OPTIONS_OPTIONAL.id, RecordingJournal()
    result = _complete_run(part, _create_run(""), journal)
    if not part.offers(clause_id, result, "the engine's result", "run_id"):
        return

    def run_without_store(run: StubRun, options: WorkflowOptions) -> Any:
        run.launch(part, journal, None, options)
        _wait_for_outcome(part, run)
        return _require_completed(run).run_id

    resume = _create_run("a")
    source_id = run_without_store(_create_run("a"), WorkflowOptions())
    resume_id = run_without_store(resume, WorkflowOptions(resume_from_run_id=source_id))
    part.expect(clause_id, resume_id not in (None, source_id), "a new id for the resume", resume_id)
    expected = "the first run's id finds its journal"
    part.expect(clause_id, not resume.produced, expected, "it did not")


def check_progress(part: RuntimePart, letters: str, agent_ms: int, store_ms: int) -> None:
    journal, runs = RecordingJournal(), _create_run_store(store_ms)
    run, launch_time = _create_run(letters, agent_ms=agent_ms), part.clock.now()
    _start_run(part, run, journal, runs)
    start_range, min_end_time = (launch_time, part.clock.now()), launch_time
    while not run.task.done():
        _check_row(part, run, runs, "running", {"startedAt": start_range})
        min_end_time = part.clock.now()
        run.unpause()
        _wait_for_pause_or_end(part, run)
    status, _ = _wait_for_outcome(part, run)
    end_range = (min_end_time, part.clock.now())
    time_ranges = {"createdAt": start_range, "startedAt": start_range, "endedAt": end_range}
    _check_row(part, run, runs, status, time_ranges)
    if status == "completed":
        _check_locator(part, run, journal)


def _check_row(
    part: RuntimePart, run: StubRun, runs: FaultyStore, status: str, time_ranges: _Ranges
) -> None:
    clause_id = clauses.PROGRESS_RECORDED.id
    part.advance(MAX_BACKGROUND_DELAY_MS)
    if not part.offers(clause_id, run.context, "the script's context", "phase"):
        return
    row = runs.store.get(run.id)
    part.expect(clause_id, row, f"a row for the run, which is {status}", "none")
    summary: Record = dict(summarize_workflow_run(row))
    summary["own tokens"] = row["stats"]["tokens"]
    summary["nested tokens"] = row["stats"]["nested"]["tokens"]

    phase_count = run.completed_steps.count(PHASE)
    expected_fields = _LABELS | {"scope": _SCOPE, "status": status, "phaseCount": phase_count}
    expected_fields["currentPhase"] = f"phase {phase_count}" if phase_count else None
    if status == "running":
        expected_fields["endedAt"] = None
    for key, value in expected_fields.items():
        actual = summary.get(key)
        part.expect(clause_id, actual == value, f"{key} {value!r}", format_result(actual))
    for key, (minimum, maximum) in (time_ranges | _compute_count_ranges(run, status)).items():
        actual = summary.get(key, 0)
        expected = f"{key} {minimum}{f' to {maximum}' if maximum > minimum else ''}"
        part.expect(clause_id, minimum <= actual <= maximum, expected, actual)


def _compute_count_ranges(run: StubRun, status: str) -> _Ranges:
    """Counting an agent whose runner raised is optional, and so are tokens before the run ends."""
    failure_count = run.completed_steps.count(FAILING)
    result_count = len(run.produced) - run.runner_error_count
    min_billed_count = 0 if status == "running" else result_count
    return {
        "agentCount": (result_count, len(run.produced)),
        "agentFailures": (failure_count, failure_count + run.runner_error_count),
        "own tokens": (min_billed_count * OWN_TOKENS, result_count * OWN_TOKENS),
        "nested tokens": (min_billed_count * NESTED_TOKENS, result_count * NESTED_TOKENS),
    }


def _check_locator(part: RuntimePart, run: StubRun, journal: RecordingJournal) -> None:
    clause_id, result = clauses.LOCATOR_REPORTED.id, run.task.result()
    if part.offers(clause_id, result, "the engine's result", "diagnostics"):
        locator, actual = part.run_to_end(journal.locator(run.id, _SCOPE)), result.diagnostics
        part.expect(clause_id, locator in str(actual), f"diagnostics with {locator}", actual)


def check_run_store_fault(part: RuntimePart, trouble: str) -> None:
    method, _, fault = trouble.partition(" ")
    run, runs = _create_run("axa", agent_ms=1), _create_run_store()
    runs.faults[method] = Fault(fault)
    _start_run(part, run, RecordingJournal(), runs)
    status, error = _wait_for_outcome(part, run)
    part.advance(MAX_BACKGROUND_DELAY_MS)
    if runs.faulted_calls:
        clause_id = clauses.RECORD_BEST_EFFORT.id
        part.expect(clause_id, status == "completed", "the run completes", error)


def _create_run(letters: str, **options: Any) -> StubRun:
    return StubRun(f"watched-{next(_run_numbers)}", letters, **options)


def _create_run_store(latency_ms: int = 0) -> FaultyStore:
    return FaultyStore(InMemoryWorkflowRunStore(), latency_ms=latency_ms)


def _build_options(run: StubRun, source: StubRun | None) -> WorkflowOptions:
    return WorkflowOptions(
        scope=clone(_SCOPE),
        run_id=run.id,
        resume_from_run_id=source.id if source else None,
        name=_LABELS["name"],
        description=_LABELS["description"],
        originating_session_id=_LABELS["originatingSessionId"],
        total_timeout_ms=_TIMEOUT_MS,
        signal=run.abort.signal,
    )


def _start_run(
    part: RuntimePart,
    run: StubRun,
    journal: Any,
    runs: FaultyStore | None = None,
    source: StubRun | None = None,
) -> None:
    run.launch(part, journal, runs or _create_run_store(), _build_options(run, source))
    _wait_for_pause_or_end(part, run)


def _complete_run(
    part: RuntimePart, run: StubRun, journal: RecordingJournal, source: StubRun | None = None
) -> Any:
    _start_run(part, run, journal, source=source)
    return _require_completed(run)


def _wait_for_pause_or_end(part: RuntimePart, run: StubRun) -> None:
    part.wait_until(lambda: run.task.done() or run.is_paused, "the run to pause or to end")


def _wait_for_outcome(part: RuntimePart, run: StubRun) -> tuple[str, object]:
    """Return the run's status and error. An engine may return the error or raise it."""
    task = run.task
    part.wait_until(task.done, "the run to end")
    if error := "a cancellation" if task.cancelled() else task.exception():
        return "failed", error
    return task.result().status, getattr(task.result(), "error", None)


def _require_completed(run: StubRun) -> Any:
    """Return the engine's result, or raise its error."""
    if (result := run.task.result()).status != "completed":
        raise result.error
    return result
