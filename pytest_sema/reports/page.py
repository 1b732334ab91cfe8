"""The HTML report: one file with no script, whose security policy forbids every request."""

import difflib
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

lazy import jinja2

from pytest_sema.conformance.failure import Failure, TimelineEvent
from pytest_sema.conformance.failures.description import ACTOR_NAMES
from pytest_sema.conformance.failures.rendering import escape_unprintable
from pytest_sema.conformance.results.clause_verdict import ClauseVerdict
from pytest_sema.conformance.results.verdict import Verdict
from pytest_sema.reports import model

# Below this ratio one side is a sentence and the other a value, so differences are not marked.
_MIN_SIMILARITY = 0.5

# Each piece of text, and whether it differs from the other side.
type DiffSegments = list[tuple[str, bool]]


def render_page(report: model.RunReport) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"dedent": textwrap.dedent, "thousands": "{:,}".format}
    environment.globals |= {
        "model": model,
        "ACTOR_NAMES": ACTOR_NAMES,
        "split": re.split,
        "compute_diff": _compute_diff,
        "get_actor_state": _get_actor_state,
        "group_by_clause": _group_by_clause,
    }
    # The number of the first counterexample of each store and clause.
    anchors: dict[tuple[str, str], int] = {}
    for number, reported in enumerate(report.failures, 1):
        anchors.setdefault((reported.store, reported.failure.clause), number)
    template = environment.get_template("page.html.jinja")
    return escape_unprintable(template.render(report=report, anchors=anchors))


def _compute_diff(failure: Failure) -> tuple[DiffSegments, DiffSegments]:
    expected_tokens, actual_tokens = (
        re.findall(r"\w+|\s+|.", escape_unprintable(text))
        for text in (failure.expected, failure.got)
    )
    matcher = difflib.SequenceMatcher(None, expected_tokens, actual_tokens, autojunk=False)
    expected, actual = [], []
    for operation, expected_start, expected_end, actual_start, actual_end in matcher.get_opcodes():
        is_marked = operation != "equal" and matcher.ratio() >= _MIN_SIMILARITY
        expected.append(("".join(expected_tokens[expected_start:expected_end]), is_marked))
        actual.append(("".join(actual_tokens[actual_start:actual_end]), is_marked))
    return expected, actual


def _get_actor_state(events: Sequence[TimelineEvent], actor: int, index: int) -> str:
    """Return the state of `actor` just after `events[index]`. A call may have no result event."""
    past = [event.what for event in events[: index + 1] if event.actor == actor]
    future = [event.what for event in events[index + 1 :] if event.actor == actor]
    if not past or not future or future[0] == "call":
        return "idle"
    return "paused" if past[-1] == "pause" else "calling"


def _group_by_clause(verdicts: Sequence[Verdict]) -> dict[str, list[ClauseVerdict]]:
    groups: dict[str, list[ClauseVerdict]] = {}
    for clause_id, clause in (*verdict.clauses.items() for verdict in verdicts):
        groups.setdefault(clause_id, []).append(clause)
    return groups
