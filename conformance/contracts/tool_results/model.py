"""The model of a ToolResultStore."""

from pytest_sema.conformance.contract import Limits, Ruling, Violation
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.contracts.table import Table
from pytest_sema.conformance.contracts.tool_results import clauses
from pytest_sema.conformance.history import Call
from pytest_sema.conformance.literals import format_value

RESULT_TYPE = f"tool_results.{common.RESULT_TYPE}"

# Each ref's text, and the clause that an incorrect read of it violates.
type Texts = Table[str, tuple[str, str]]


def judge_put(texts: Texts, call: Call, limits: Limits) -> Ruling:
    ref, text = call.args["ref"], call.args["text"]
    stored = texts.get(ref)
    if stored is None:
        exercised = [clauses.EMPTY_TEXT.id] if call.blind and not text else []
        return Ruling(
            [texts.put(ref, (text, clauses.STORED.id if text else clauses.EMPTY_TEXT.id))],
            exercised,
        )
    if text and stored[0] and text != stored[0]:
        texts = texts.put(ref, (stored[0], clauses.WRITE_ONCE.id))
    elif text != stored[0]:
        texts = texts.put(ref, (stored[0], clauses.EMPTY_TEXT.id))
    return Ruling([texts], [clauses.REPEAT_IS_NO_ERROR.id])


def judge_get(texts: Texts, call: Call, limits: Limits) -> Ruling:
    text, clause = texts.get(call.args["ref"]) or (None, clauses.UNKNOWN_NONE.id)
    if call.blind:
        return Ruling([texts], [] if text else [clause])
    if call.result is not None and type(call.result) is not str:
        raise Violation(RESULT_TYPE, "a str or None")
    if call.result != text:
        raise Violation(clause, format_value(text))
    return Ruling([texts], [clause])
