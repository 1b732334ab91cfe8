"""The clauses and programs of journal entries, which `append` records and `load` returns."""

import itertools

from pytest_sema.conformance.contract import Clause, Limits, Need
from pytest_sema.conformance.contracts.shared_examples import Programs
from pytest_sema.conformance.contracts.sized_texts import CHARACTER_CLASSES, make_sized_text
from pytest_sema.conformance.program import Step, step
from pytest_sema.conformance.shapes import FIXED, NUMBERED_ID, PAYLOAD, TEXT, Shape
from pytest_sema.conformance.values import Json
from pytest_sema.reference import JOURNAL_OVERSIZE_ERROR_CODE
from pytest_sema.reference.files.journal import FileWorkflowJournalStore
from pytest_sema.reference.journal import InMemoryWorkflowJournalStore, oversize_journal_result
from pytest_sema.strategies.records import MAX_ORDINAL

TASK_RESULT: dict[str, Shape] = {
    "taskId": FIXED,
    "sessionId": FIXED,
    "status": FIXED,
    "result?": TEXT,
    "structuredOutput?": PAYLOAD,
    "errorCode?": TEXT,
    "stats": {"tokens": FIXED, "nested?": {"tokens": FIXED}},
}
ENTRY: Shape = {"callKey": NUMBERED_ID, "result": TASK_RESULT}


def append(key: str, run_id: str = "a", scope: str = "s", **fields: Json) -> Step:
    result = {"taskId": "t", "sessionId": "session", "status": "completed", "stats": {"tokens": 1}}
    entry = {"callKey": key, "result": result | fields}
    return step("append", run_id=run_id, scope=scope, entry=entry)


def load(run_id: str = "a", scope: str = "s") -> Step:
    return step("load", run_id=run_id, scope=scope)


def _build_sized_append(
    limits: Limits, cap_fraction: float, character: str = "x", field: str = "result"
) -> Step:
    """Build an append whose encoded result is `cap_fraction` of `max_result_bytes`."""
    assert limits.max_result_bytes is not None
    text_bytes = int(limits.max_result_bytes * cap_fraction) - 96 - len(field)
    return append("1:big", **{field: make_sized_text(character, text_bytes)})


# Each class of character in one field, and each field with ASCII.
_SIZED_CONTENTS = [
    *zip(CHARACTER_CLASSES, itertools.cycle(("result", "extra", "result", "structuredOutput"))),
    ("x", "structuredOutput"),
    ("x", "extra"),
]


def _build_oversize_programs(limits: Limits) -> Programs:
    for character, field in _SIZED_CONTENTS:
        yield [
            append("0:h"),
            _build_sized_append(limits, 1.1, character, field),
            append("2:h"),
            load(),
        ]
    yield [_build_sized_append(limits, 1.1), load(), append("1:h"), load()]
    text = _build_sized_append(limits, 0.6).args["entry"]["result"]["result"]
    yield [append("1:big", status="failed", result=text, structuredOutput=[text]), load()]


def _build_under_cap_programs(limits: Limits) -> Programs:
    yield [
        append("0:h", result="x" * limits.payload_bytes),
        _build_sized_append(limits, 0.9),
        load(),
    ]
    for character, field in _SIZED_CONTENTS[1:]:  # as a new entry, then over a small one
        sized_append = _build_sized_append(limits, 0.9, character, field)
        yield [sized_append, load(), append("1:h"), sized_append, load()]


def _build_keeps_earlier_programs(limits: Limits) -> Programs:
    for character, field in _SIZED_CONTENTS:
        yield [append("1:h"), _build_sized_append(limits, 1.1, character, field), load()]


_CAP = {"max_result_bytes": 40_000}
_OUT_OF_ORDER = (10, 2, MAX_ORDINAL, MAX_ORDINAL - 1, 0, 1_000_000, 999_999, 70_000)

RECORDED = Clause(
    "journal.append.recorded",
    "stated",
    "An appended entry is loaded as it was written, and disturbs no other.",
    [append("0:h"), load(), append("1:h", status="failed"), append("0:h", "b"), load(),
     append("2:h", taskId="Task-" * 12, sessionId="Session_" * 8), load(),
     append("3:h", status="failed", errorCode=JOURNAL_OVERSIZE_ERROR_CODE), load()],
    rationale="A lost entry makes a resume rerun that agent and every later one, repeating their "
    "costs and side effects.",
    implemented_by=InMemoryWorkflowJournalStore.append,
)  # fmt: skip
OVERWRITES = Clause(
    "journal.append.overwrites",
    "stated",
    "A second append at an ordinal replaces the first, whatever its hash.",
    [append("0:h", result="old"), append("0:h", taskId="t2"), load(), append("0:g", taskId="t3"),
     append("0:g", taskId="t3"), load(), append("1:h"), append("0:h", taskId="t2"), load(),
     append("0:h", status="failed"), load()],
    rationale="With two entries at one ordinal, a resume could replay the superseded result.",
    implemented_by=InMemoryWorkflowJournalStore.append,
)  # fmt: skip
CROSS_SCOPE_APPEND = Clause(
    "journal.append.other-scope",
    "stated",
    "Appending to another scope's run never lets the appender load that scope's entries.",
    [append("0:h"), append("1:g"), append("2:h", scope="t"), load(scope="t"),
     append("0:x", scope="t"), load(scope="t"), load(scope="u")],
    rationale="Otherwise anyone who guesses a run id could read its journal by appending one entry "
    "to it.",
    implemented_by=InMemoryWorkflowJournalStore.append,
)  # fmt: skip
CONCURRENT = Clause(
    "journal.append.concurrent",
    "derived",
    "Overlapping appends to one run through one handle are all recorded.",
    needs=(Need.ONE_HANDLE_OVERLAP,),
    marker="sema_race",
    rationale="Parallel agents finish concurrently, and replay stops at the first missing entry.",
    implemented_by=InMemoryWorkflowJournalStore.append,
)
UNKNOWN_EMPTY = Clause(
    "journal.load.unknown-empty",
    "stated",
    "A run with no entries loads as [].",
    [load()],
    rationale="A run that crashed before its first agent finished has no entries, and must still "
    "be resumable.",
    implemented_by=InMemoryWorkflowJournalStore.load,
)
SCOPE_ISOLATED = Clause(
    "journal.load.scope-isolated",
    "stated",
    "A run loads as [] in any scope but its own.",
    [append("0:h"), load(), load(scope="t")],
    rationale="Entries contain agents' full outputs, and a run id alone must not expose them to "
    "another tenant.",
    implemented_by=InMemoryWorkflowJournalStore.load,
)
ASCENDING = Clause(
    "journal.load.ascending",
    "stated",
    "Entries load in ascending order of ordinal, whatever the order of the appends.",
    [*(append(f"{ordinal}:h") for ordinal in _OUT_OF_ORDER), load()],
    rationale="Agents finish out of order, and replay follows the script's numeric order, in which "
    "10 comes after 9.",
    implemented_by=InMemoryWorkflowJournalStore.load,
)
SKIPPED = Clause(
    "journal.oversize.skipped",
    "stated",
    "A result over the size cap, in UTF-8 bytes, is skipped with no error and no tombstone.",
    _build_oversize_programs,
    needs=(Need.SIZE_CAP,),
    depends_on_payload=True,
    settings=_CAP,
    rationale="A failed append fails the whole run, whereas a skipped result only causes that "
    "agent to run again.",
    implemented_by=oversize_journal_result,
)
KEEPS_EARLIER = Clause(
    "journal.oversize.keeps-earlier",
    "derived",
    "Skipping an oversize result keeps the earlier entry at its ordinal.",
    _build_keeps_earlier_programs,
    needs=(Need.SIZE_CAP,),
    depends_on_payload=True,
    settings=_CAP,
    rationale="A skipped write must not delete a result that could still be replayed.",
    implemented_by=InMemoryWorkflowJournalStore.append,
)
UNDER_CAP = Clause(
    "journal.oversize.under-cap-kept",
    "stated",
    "A result under the size cap, in UTF-8 bytes, is recorded.",
    _build_under_cap_programs,
    needs=(Need.SIZE_CAP,),
    depends_on_payload=True,
    settings=_CAP,
    rationale="The engine assumes that a result under the cap is journaled, so dropping one reruns "
    "the agent with no diagnostic.",
    implemented_by=oversize_journal_result,
)
LOCATOR_TYPE = Clause(
    "journal.locator.type",
    "stated",
    "A locator is a string or None, for any run.",
    [step("locator", run_id="a", scope="s"), append("0:h"), step("locator", run_id="a", scope="s")],
    needs=("locator",),
    rationale="The locator is printed in a run's diagnostics, to tell an operator where the "
    "journal is.",
    implemented_by=FileWorkflowJournalStore.locator,
)
