"""Saying how much control the kit had over a store in another language."""

from collections import Counter

from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.handles.foreign import TIMED_LOCATION
from pytest_sema.conformance.program import IO_PREFIX

_ACTION_NOUNS = {"pause": "pauses", "kill": "kills", "tear": "kills"}


def add_control_note(context: CheckContext, title: str, *actions: str) -> None:
    """`actions` are the ways of stopping a call that the note counts."""
    if not context.subject.config.external_command:
        return
    counts = Counter[str]()
    for (action, location), count in context.subject.state.stop_counts.items():
        if action not in actions:
            continue
        if location.startswith(IO_PREFIX):
            description = f"{_ACTION_NOUNS[action]} at system calls"
        elif action == "tear":
            description = "kills in a file write, which was cut short unless native code made it"
        elif location == TIMED_LOCATION:
            description = f"{_ACTION_NOUNS[action]} at timed moments, which can miss a narrow gap"
        else:
            description = f"{_ACTION_NOUNS[action]} at file, socket and native calls"
        counts[description] += count
    summary = "; ".join(f"{count:,} {description}" for description, count in counts.most_common())
    context.recorder.add_note(f"{title}: {summary or 'no call could be stopped'}.")
