import ast
import re
from collections import defaultdict

import attrs
import pytest

from docs.examples.counter_contract import COUNTER, Counters
from docs.spec import generate
from pytest_sema.conformance.catalog import list_clauses
from pytest_sema.conformance.contracts import BUILT_IN, common
from pytest_sema.conformance.contracts.interop import add_interop_clauses
from pytest_sema.conformance.explain import explain_topic
from pytest_sema.conformance.machines.catalog import MACHINES

CLAUSES = list_clauses(list(map(add_interop_clauses, BUILT_IN)))


def read_pages():
    paths = generate.SPEC_DIRECTORY.glob("*.md")
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def read_clause_sections():
    splits = (re.split(r"^### `(.+)`$", text, flags=re.M)[1:] for text in read_pages().values())
    return [*zip(parts[::2], parts[1::2], strict=True) for parts in splits]


def list_definitions(body, prefix=""):
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + node.name
        if isinstance(node, ast.ClassDef):
            yield from list_definitions(node.body, f"{node.name}.")


def strip_whitespace(text):
    return re.sub(r"\s", "", text)


def test_committed_pages_match_the_generator():
    expected, actual = generate.render_pages(), read_pages()
    outdated = [name for name in expected | actual if expected.get(name) != actual.get(name)]
    assert not outdated, f"run `{generate.COMMAND}`"


def test_each_clause_is_in_the_spec_once():
    assert sorted(clause_id for clause_id, _ in read_clause_sections()) == sorted(CLAUSES)


@pytest.mark.parametrize("missing", [{"rationale": ""}, {"implemented_by": None}])
def test_generator_rejects_an_incomplete_clause(monkeypatch, missing):
    contract = BUILT_IN[0]
    clause = next(iter(contract.clauses.values()))
    monkeypatch.setitem(contract.clauses, clause.id, attrs.evolve(clause, **missing))
    with pytest.raises(ValueError, match=f"{clause.id} needs a rationale"):
        generate.render_pages()


def test_each_rationale_is_one_sentence_and_belongs_to_one_clause_name():
    names_by_rationale = defaultdict(set)
    for clause_id, section in read_clause_sections():
        rationale = re.search(r"Why it matters:\*\* (.+)", section)[1]
        names_by_rationale[rationale].add(clause_id.partition(".")[2])
    assert [text for text in names_by_rationale if not text.endswith(".") or ". " in text] == []
    assert [names for names in names_by_rationale.values() if len(names) > 1] == []


def test_each_clause_links_to_an_existing_definition():
    pattern = re.compile(r"Implemented by:\*\* \[`(.+)`\]\((.+)\)")
    links = {pattern.search(section).groups() for _, section in read_clause_sections()}
    definitions = {
        file: set(list_definitions(ast.parse((generate.SPEC_DIRECTORY / file).read_bytes()).body))
        for file in {file for _, file in links}
    }
    assert [(name, file) for name, file in links if name not in definitions[file]] == []


@pytest.mark.parametrize(
    ("clause_id", "file", "qualified_name"),
    [
        ("journal.call.result-type", "journal.py", "InMemoryWorkflowJournalStore.load"),
        ("journal.alias.arguments", "journal.py", "InMemoryWorkflowJournalStore.append"),
        ("runs.alias.arguments", "runs.py", "InMemoryWorkflowRunStore.put"),
        ("agents.namespace.sweep-isolated", "agents.py", "InMemoryBackgroundAgentStore.reap"),
        ("runs.shared.reopen", "sql/database.py", "SqlStore.close"),
    ],
)
def test_shared_clause_links_to_the_reference_of_its_kind(clause_id, file, qualified_name):
    assert CLAUSES[clause_id].implementation == (file, qualified_name)


def test_implementation_outside_the_reference_has_no_location():
    clause = COUNTER.clauses[COUNTER.get_clause_id(common.RESULT_TYPE)]
    assert clause.implemented_by is Counters.read
    assert clause.implementation is None


def test_links_within_the_spec_resolve():
    pages = read_pages()
    assert "](machines.md)" in pages["README.md"]
    for text in pages.values():
        assert set(re.findall(r"\]\((\w+\.md)\)", text)) <= pages.keys()
        headings = {name.replace(".", "") for name in re.findall(r"^### `(.+)`$", text, re.M)}
        assert set(re.findall(r"\]\(#(.+?)\)", text)) <= headings


@pytest.mark.parametrize("fixture_name", MACHINES)
def test_machines_page_lists_every_rule_and_invariant(fixture_name):
    section = read_pages()["machines.md"].partition(f"## `{fixture_name}`")[2].partition("\n## ")[0]
    declarations = MACHINES[fixture_name].setup_state()
    expected = {item.function.__name__ for item in (*declarations.rules, *declarations.invariants)}
    assert set(re.findall(r"^\| `(\w+)` \|", section, re.M)) == expected


def test_explain_shows_the_text_of_the_spec():
    for clause_id, section in read_clause_sections():
        output = strip_whitespace(explain_topic(clause_id, BUILT_IN))
        statement, rationale, link, example = section.strip().split("\n\n", 3)
        assert strip_whitespace(statement.rpartition(" *(")[0]) in output
        assert strip_whitespace(rationale.replace("**", "")) in output
        assert re.search("`(.+)`", link)[1] in output
        assert strip_whitespace(example.removeprefix("```python").removesuffix("```")) in output


@pytest.mark.parametrize("page", ["journal.md", "repair_loop.md", "registry.md"])
def test_page_has_a_state_diagram(page):
    assert "```mermaid\nstateDiagram-v2\n" in read_pages()[page]


def test_symbolic_rev_is_shown_as_a_variable():
    assert "expect_rev=stale_rev" in explain_topic("runs.update.stale-rev", BUILT_IN)


def test_explain_handles_a_third_party_contract():
    for clause_id, clause in COUNTER.clauses.items():
        output = explain_topic(clause_id, [COUNTER])
        assert output.startswith(f"{clause_id} ({clause.standing})\n")
        assert "Its example:" in output
        assert clause.rationale or "Why it matters" not in output
