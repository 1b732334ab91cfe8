"""Rendering a failure as terminal text."""

import textwrap

from pytest_sema.conformance.failure import Failure, TimelineEvent
from pytest_sema.conformance.failures.description import ACTOR_NAMES


def escape_unprintable(text: str) -> str:
    """Escape control characters and lone surrogates, which a store's output may contain."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def render_failure(failure: Failure, width: int = 100, replay_command: str = "") -> str:
    def wrap_text(text: str, indent: str = "") -> list[str]:
        return textwrap.wrap(
            text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )

    lines = [
        f"{failure.clause} ({failure.standing}){failure.cause and ': '}{failure.cause}",
        *wrap_text(failure.statement),
        "",
    ]
    lines += failure.program
    if failure.race:
        lines += ["", *render_race_table(failure.race, width), ""]
    lines += [*failure.aftermath, ""] if failure.aftermath or not failure.race else []
    lines += wrap_text(f"expected: {failure.expected}", " " * 10)
    lines += wrap_text(f"got:      {failure.got}", " " * 10)
    lines += textwrap.indent(failure.traceback, "  ").splitlines()
    lines += wrap_text(failure.why) + wrap_text(failure.remark)
    lines += ["", f"replay: {replay_command}"] if replay_command else []
    return escape_unprintable("\n".join(lines))


def render_race_table(events: list[TimelineEvent], width: int) -> list[str]:
    actors = sorted({event.actor for event in events})
    column_width = max(20, (width - 4) // len(actors) - 3)

    def format_row(cells: dict[int, str]) -> str:
        return ("    " + " | ".join(cells.get(a, "").ljust(column_width) for a in actors)).rstrip()

    lines = [format_row({actor: ACTOR_NAMES[actor] for actor in actors})]
    lines.append("    " + "-+-".join("-" * column_width for _ in actors))
    for event in events:
        text = escape_unprintable(event.text)
        if event.what == "call" and len(text) > column_width:
            text = text.replace("(", "(\n    ", 1)
        for part in text.splitlines():
            wrapped = textwrap.wrap(
                part, column_width, subsequent_indent="    ", break_on_hyphens=False
            )
            lines += [format_row({event.actor: line}) for line in wrapped]
    return lines
