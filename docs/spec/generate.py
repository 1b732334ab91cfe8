"""Writes the pages of the spec from the clauses and machines: `python -m docs.spec.generate`."""

import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from docs.spec import interfaces
from pytest_sema.conformance.contract import Clause, Contract, Introduction
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.contracts.interop import add_interop_clauses
from pytest_sema.conformance.explain import NO_EXAMPLE, format_example
from pytest_sema.conformance.machines.catalog import MACHINES, REFERENCE_COMPONENTS, RUNTIME_PARTS
from pytest_sema.conformance.machines.introductions import COMPONENT_INTRODUCTIONS
from pytest_sema.conformance.machines.support.base import Part
from pytest_sema.conformance.machines.support.violations import COMMON_CLAUSES

SPEC_DIRECTORY = Path(__file__).parent
DECLARATIONS_PATH = SPEC_DIRECTORY.parent / "examples/starters/sema.d.ts"
COMMAND = "python -m docs.spec.generate"

_INDEX_INTRODUCTION = """\
# The spec

Every rule that the kit checks is a clause with an id. A *stated* clause is in the declarations of
`@sema-agent/core`. A *derived* one is not, but the runtime that they describe breaks without it, or
it decides a point that they leave open. `pytest --sema-explain=ID` prints any clause.

In an example, `box` is a `pytest_sema.sandbox`, `store` is a handle from `box.open()`, and `state`
is an instance of a [machine](machines.md). `live_rev` is the row's rev at that point, and
`stale_rev` and `ahead_rev` are revs that it does not have. No results are shown, since the kit's
model judges every call. Where a clause has several examples one is shown, and a long one is
truncated. The `interop` clauses apply only with
[`--sema-peer`](../plugging-in.md#upgrades-and-other-implementations), and `peer` is a handle of the
other implementation."""

_MACHINES_INTRODUCTION = """\
# The machines' rules and invariants

Each machine inherits its parts. A rule takes its arguments as keywords, and the invariants run
after every rule. [The index](README.md) lists the clauses that they check, and
[Machines](../machines.md) shows how to run and extend one."""


def _list_topics() -> Iterator[tuple[str, Introduction, Sequence[Clause], Contract | None]]:
    for contract in map(add_interop_clauses, BUILT_IN):
        yield contract.kind, contract.introduction, list(contract.clauses.values()), contract
    for component in REFERENCE_COMPONENTS:
        clauses = [*part.clauses for part in RUNTIME_PARTS if part.components[0] == component]
        yield component, COMPONENT_INTRODUCTIONS[component], clauses, None


def _render_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |"
        for row in [headings, ["---"] * len(headings), *rows]
    )


def _render_clause(clause: Clause, contract: Contract | None) -> str:
    if not clause.rationale or not clause.implementation:
        raise ValueError(f"{clause.id} needs a rationale, and an implemented_by in the reference")
    file, qualified_name = clause.implementation
    example = "\n".join(format_example(clause, contract))
    return "\n\n".join(
        [
            f"### `{clause.id}`",
            f"{clause.statement} *({clause.standing})*",
            f"**Why it matters:** {clause.rationale}",
            f"**Implemented by:** [`{qualified_name}`](../../reference/{file})",
            f"```python\n{example}\n```" if example else NO_EXAMPLE,
        ]
    )


def _render_interface(contract: Contract) -> Iterator[str]:
    yield "## Interface"
    yield interfaces.render_signatures(contract)
    yield (
        "Each method may be `def` or `async def`. A keyword is passed only when it is set. "
        "[sema.d.ts](../examples/starters/sema.d.ts) has the TypeScript form."
    )
    yield interfaces.describe_errors(contract)
    if rows := interfaces.list_record_rows(contract):
        yield _render_table(["Record", "Required fields", "Optional fields"], rows)
        yield (
            "Records are JSON objects, and a store keeps their undeclared fields. An optional "
            "field may be absent or `None`. Times are epoch milliseconds."
        )
    yield from interfaces.list_record_descriptions(contract)


def _render_contents(clauses: Sequence[Clause]) -> str:
    links_by_group: dict[str, list[str]] = {}
    for clause in clauses:
        group, _, name = clause.id.rpartition(".")
        anchor = re.sub(r"[^\w-]", "", clause.id)
        links_by_group.setdefault(group, []).append(f"[{name}](#{anchor})")
    rows = [(f"`{group}`", ", ".join(links)) for group, links in links_by_group.items()]
    return _render_table(["Group", "Clauses"], rows)


def _get_summary(definition: object) -> str:
    """Return the first line of the docstring of `definition`."""
    return inspect.cleandoc(definition.__doc__ or "").partition("\n")[0]


def _render_part(part: type[Part]) -> Iterator[str]:
    yield f"### Part `{part.name}`"
    yield _get_summary(part)
    declarations = part.setup_state()
    rule_rows = [
        (
            f"`{rule.function.__name__}`",
            ", ".join(f"`{keyword}`" for keyword in rule.arguments),
            _get_summary(rule.function),
        )
        for rule in declarations.rules
    ]
    yield _render_table(["Rule", "Keywords", "Description"], rule_rows)
    if invariant_rows := [
        (f"`{invariant.function.__name__}`", _get_summary(invariant.function))
        for invariant in declarations.invariants
    ]:
        yield _render_table(["Invariant", "Description"], invariant_rows)


def _render_machines() -> Iterator[str]:
    for fixture_name, machine in MACHINES.items():
        yield f"## `{fixture_name}`"
        yield _get_summary(machine)
        for part in machine.__bases__:
            yield from _render_part(part)


def _render_page(*blocks: str) -> str:
    # Ruff formats the code in Markdown too, and these examples must match --sema-explain's.
    header = f"<!-- Generated by `{COMMAND}`. Do not edit. -->\n<!-- fmt:off -->"
    return "\n\n".join([header, *filter(None, blocks)]) + "\n"


def render_pages() -> dict[str, str]:
    """Return the text of each page, by file name."""
    pages, index_rows = {}, []
    for topic, introduction, clauses, contract in _list_topics():
        summary, _, details = introduction.text.partition("\n\n")
        pages[f"{topic}.md"] = _render_page(
            f"# {introduction.title}",
            summary,
            *(_render_interface(contract) if contract else ()),
            details,
            "## Clauses",
            "[The index](README.md) says how to read a clause.",
            _render_contents(clauses),
            *(_render_clause(clause, contract) for clause in clauses),
        )
        stated_count = sum(clause.standing == "stated" for clause in clauses)
        link = f"[{introduction.title}]({topic}.md)"
        name = topic if contract else f"sema_{topic}"
        index_rows.append((link, f"`{name}`", stated_count, len(clauses) - stated_count))
    pages["machines.md"] = _render_page(_MACHINES_INTRODUCTION, *_render_machines())
    pages["README.md"] = _render_page(
        _INDEX_INTRODUCTION,
        _render_table(["Page", "Store kind or fixture", "Stated", "Derived"], index_rows),
        "[The machines' rules and invariants](machines.md) lists each machine's parts.",
        "## Clauses of every runtime component",
        *(_render_clause(clause, None) for clause in COMMON_CLAUSES),
    )
    return pages


if __name__ == "__main__":
    for file_name, text in render_pages().items():
        (SPEC_DIRECTORY / file_name).write_text(text, encoding="utf-8")
    DECLARATIONS_PATH.write_text(interfaces.render_declarations(COMMAND), encoding="utf-8")
