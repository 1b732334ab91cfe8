"""Converting a counterexample to a `Failure`: its calls as a program, its race as a timeline."""

import itertools
import linecache
import os
from collections.abc import Iterator, Sequence

import attrs

from pytest_sema.conformance.config.own_code import get_installed_package
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contracts.interop import PEER_HANDLES
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.failure import Failure, TimelineEvent
from pytest_sema.conformance.failures.languages import select_language
from pytest_sema.conformance.handles.foreign import TIMED_LOCATION
from pytest_sema.conformance.history import Call, Pause
from pytest_sema.conformance.literals import format_literal, truncate_text
from pytest_sema.conformance.program import ADVANCE, CLOSE, FAULTS, IO_IDLE, OPEN, Step
from pytest_sema.conformance.support.redaction import redact_identifier

ACTOR_NAMES = "ABCDEFGHIJKLMNOP"
_ACTION_LABELS = {
    "pause": "paused",
    "cancel": "cancelled",
    "kill": "killed",
    "tear": "killed in the middle of the write",
    "ENOSPC": "ENOSPC injected",
    "EMFILE": "EMFILE injected",
    "EIO": "EIO injected",
    "short-write": "short write injected",
    "disconnect": "connection closed",
    "restart": "the server restarts",
}
# Eliding a call of a shrunk program loses the failure, so only an unshrunk one should exceed this.
_MAX_CALLS = 100
_MICROTASK = "turn"


def describe_counterexample(
    subject: StoreUnderTest, counterexample: Counterexample, clause_id: str, remark: str = ""
) -> Failure:
    return _FailureBuilder(subject, counterexample).build_failure(clause_id, remark)


class _FailureBuilder:
    def __init__(self, subject: StoreUnderTest, counterexample: Counterexample) -> None:
        self._contract, self._counterexample = subject.contract, counterexample
        self._language = select_language(subject, counterexample.case)
        self._redactor = subject.config.make_redactor()
        self._generated_text = f"{counterexample.case!r} {counterexample.violation.expected}"
        self._handles = {call.step.handle for call in counterexample.calls if call.op != ADVANCE}
        self._open_handles: set[int] = set()
        self._race_assignments: list[str] = []

    def build_failure(self, clause_id: str, remark: str) -> Failure:
        counterexample, language = self._counterexample, self._language
        calls, violation = counterexample.calls, counterexample.violation
        clause, raised = self._contract.clauses[clause_id], counterexample.failing_call.raised
        indexes = [index for index, call in enumerate(calls) if call.actor is not None]
        before, after = (calls[: indexes[0]], calls[indexes[-1] + 1 :]) if indexes else (calls, [])
        race_calls = [calls[index] for index in indexes]
        body = self._format_calls(before) + [*self._format_open(call) for call in race_calls]
        events = sorted(self._list_events(race_calls), key=lambda event: event.at)
        body += self._race_assignments
        epilogue = self._format_calls(after)
        stores = sorted(set(map(self._get_store_name, self._handles)))
        header = language.format_header(counterexample, body + epilogue, stores)
        if violation.got and not raised:
            actual = self._format_text(violation.got, 400)
        else:
            actual = self._format_outcome(counterexample.failing_call, 400)
        return Failure(
            self._contract.kind,
            clause.id,
            clause.standing,
            clause.statement,
            attrs.asdict(counterexample.case),
            # Statements contain only generated values, and redaction would change the program.
            program=header + [language.indent + line for line in body or language.empty_body],
            expected=self._format_text(violation.expected, 400),
            got=actual,
            race=events,
            aftermath=[language.indent + line for line in epilogue],
            why=language.translate_literals(self._explain_rejected_orders()),
            traceback=self._redact(counterexample.stack or (raised.traceback if raised else "")),
            remark=f"{redact_identifier(remark)} {self._suggest_open_fix()}".strip(),
        )

    def _suggest_open_fix(self) -> str:
        """A backend that cannot be opened twice often needs a declaration, not a code change."""
        case, call = self._counterexample.case, self._counterexample.failing_call
        is_contended = len(self._handles) > 1 and (case.remote or case.actors)
        has_interruption = any(entry.then != "pause" for entry in case.schedule or ())
        if call.op != OPEN or not call.raised or not is_contended or has_interruption:
            return ""
        if call.actor is not None:
            return "If production runs this as a one-time migration, move it to --sema-setup."
        return 'If only one process can open this backend, set the attribute shared = "process".'

    def _redact(self, text: str) -> str:
        return self._redactor(text, self._generated_text)

    def _format_text(self, text: str, width: int) -> str:
        # Redacted before truncation, which could otherwise leave part of a secret.
        return truncate_text(self._language.translate_literals(self._redact(text)), width)

    def _format_outcome(self, call: Call, width: int) -> str:
        if call.raised:
            code = self._redact(f" (code {call.raised.code!r})") if call.raised.code else ""
            return f"raised {truncate_text(self._redact(call.raised.summary), width)}{code}"
        return (
            "outcome unknown"
            if call.blind and not call.faulted
            else self._format_text(format_literal(call.result), width)
        )

    def _get_store_name(self, handle: int) -> str:
        if handle in PEER_HANDLES:
            return "peer"
        return f"store{handle + 1}" if len(self._handles) > 1 else "store"

    def _format_open(self, call: Call) -> list[str]:
        """The statement that opens the handle of `call`, unless an earlier statement did.

        The history lacks it when an earlier case on the same instance opened the handle.
        """
        handle = call.step.handle
        if call.op == ADVANCE:
            return []
        is_missing = handle not in self._open_handles and call.op != OPEN
        if call.op == CLOSE or (call.op == OPEN and (call.raised or call.blind)):
            self._open_handles.discard(handle)
        else:
            self._open_handles.add(handle)
        return [self._format_call(Call(Step(OPEN, {}, handle), {}), {})] if is_missing else []

    def _format_assignment(self, variable: str, call: Call, name: str) -> str:
        value = self._language.format_argument(call.step, name, call.args[name])
        return self._language.assignment_template.format(variable, value)

    def _format_call(self, call: Call, variables: dict[str, str]) -> str:
        step = call.step
        args = step.args if step.rounds and call.actor is None else call.args
        return self._language.format_call(step, args, self._get_store_name(step.handle), variables)

    def _format_calls(self, calls: Sequence[Call]) -> list[str]:
        # The rounds of one step are printed as one loop.
        groups = itertools.groupby(calls, lambda call: id(call.step if call.step.rounds else call))
        loops = [list(group) for _, group in groups]
        lines = []
        if (omitted_count := len(loops) - _MAX_CALLS) > 0:
            note = f"{omitted_count} earlier calls, in the replay file"
            lines.append(self._language.elision_template.format(note))
        for loop in loops[-_MAX_CALLS:]:
            lines += [*self._format_open(loop[-1]), *self._format_statement(loop[-1], len(loop))]
        return lines

    def _format_statement(self, call: Call, round_count: int) -> Iterator[str]:
        step, language = call.step, self._language
        is_failing = call is self._counterexample.failing_call
        scrambled_names = _list_record_arguments(call) if step.scramble_arguments else []
        yield from (self._format_assignment(name, call, name) for name in scrambled_names)
        code = self._format_call(call, {name: name for name in scrambled_names})
        if step.ignore_result:
            code = language.unchecked_template.format(code)
        if step.scramble_result:
            code = f"scramble({code})"
        if call.raised and not is_failing:
            code = language.try_template.format(code)
        if step.rounds:
            code = language.loop_template.format(round_count, code)
        if is_failing:
            code = language.comment_template.format(code, "<- wrong")
        elif call.raised or call.result is not None:
            # A line break would end the comment.
            outcome = " ".join(self._format_outcome(call, 60).splitlines())
            code = language.comment_template.format(code, outcome)
        yield code
        yield from (f"scramble({name})" for name in scrambled_names)

    def _list_events(self, race_calls: Sequence[Call]) -> Iterator[TimelineEvent]:
        """Record arguments become variables in `_race_assignments`, to keep the table narrow."""
        origin = min((call.start_time for call in race_calls), default=0)
        for call in race_calls:
            assert call.actor is not None
            variables = {}
            for name in _list_record_arguments(call):
                variables[name] = f"{name}{len(self._race_assignments) + 1}"
                self._race_assignments.append(self._format_assignment(variables[name], call, name))
            code = self._format_call(call, variables)
            yield TimelineEvent(call.actor, "call", code, call.start_time - origin)
            has_outcome = (call.args and call.op != ADVANCE) or call.raised
            is_interrupted = call.blind and not call.faulted
            if has_outcome and not is_interrupted and call.end_time < float("inf"):
                outcome = f"-> {self._format_outcome(call, 120)}"
                yield TimelineEvent(call.actor, "result", outcome, call.end_time - origin)
        for pause in self._counterexample.pauses:
            text = self._describe_pause(pause)
            what = "fault" if pause.then in FAULTS else pause.then
            yield TimelineEvent(pause.actor, what, text, pause.start_time - origin)
            if pause.then == "pause" and pause.point.at != _MICROTASK:
                yield TimelineEvent(pause.actor, "resume", "resumed", pause.end_time - origin)

    def _describe_pause(self, pause: Pause) -> str:
        point, action = pause.point, _ACTION_LABELS[pause.then]
        if point.at == TIMED_LOCATION:
            return f"{action} {point.elapsed * 1000:.2f} ms into the call"
        if point.at == _MICROTASK:
            return f"continues; the next call starts {point.nth - 1} microtasks after this one"
        if not point.at:
            return action
        if point.at == IO_IDLE:
            return self._redact(f"{point.io_call} are closed")
        location, line = point.at, point.at.rpartition(":")[2]
        if package := get_installed_package(point.file):
            location = f"{location} ({package})"
        if point.io_call:
            line = str(point.line)
            location = self._redact(point.io_call)
            location += f", {os.path.basename(point.file)}:{line}" if point.file else ""
        source = linecache.getline(point.file, int(line)).strip() if line.isdecimal() else ""
        preposition = "before" if point.io_call and pause.then in ("pause", "kill") else "at"
        source = truncate_text(self._redact(source), 90)
        return f"{action} {preposition} {location}\n  {source}".rstrip()

    def _name_call(self, call: Call) -> str:
        owner = "the later" if call.actor is None else f"{ACTOR_NAMES[call.actor]}'s"
        return f"{owner} {self._language.format_method(call.op.removeprefix('@'))}"

    def _explain_rejected_orders(self) -> str:
        counterexample, failing_call = self._counterexample, self._counterexample.failing_call
        if not counterexample.rejected_prefixes:
            return ""
        crashes = counterexample.case.crashes
        lead = "No outcome of the interrupted call" if crashes else "No order of the calls"
        if counterexample.has_fault:
            lead = "No outcome of the faulted call"
            if failing_call.raised and failing_call.faulted:
                return "A failed I/O call must not end the store's process."
            if failing_call.raised and failing_call.raised.traceback:
                name = self._name_call(failing_call)
                return f"The fault was over, but {name} still raised until the timeout."
        if failing_call.raised and failing_call.raised.traceback:
            return f"{lead} explains this: {self._name_call(failing_call)} may never raise that."
        reasons: dict[str, str] = {}
        for prefix in counterexample.rejected_prefixes:
            calls = (*prefix.order, prefix.call)
            first = next((c for c in calls if c.actor is not None and c.op != ADVANCE), None)
            expected = truncate_text(self._redact(prefix.violation.expected), 90)
            reason = f"{self._name_call(prefix.call)} should give {expected}"
            condition = f"with {self._name_call(first)} first, " if first else ""
            reasons.setdefault(reason, condition + reason)
        details = list(reasons.values())[:3] if len(reasons) > 1 else [f"in each, {reason}"]
        return f"{lead} explains the results: {'; '.join(details)}."


def _list_record_arguments(call: Call) -> list[str]:
    return [name for name, value in call.args.items() if isinstance(value, dict)]
