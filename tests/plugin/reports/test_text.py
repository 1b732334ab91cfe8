"""Text from a store stays text outside the browser too."""

import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from pytest_sema.reports.document import render_json
from pytest_sema.reports.markdown import render_markdown
from tests.plugin.reports.stores import ESCAPES, MARKUP


def parse_markdown(markdown):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    return [token for block in blocks for token in (block, *(block.children or ()))]


@pytest.mark.parametrize("file", ["out.md", "out.html", "junit.xml", "terminal.txt"])
def test_unprintable_characters_are_escaped(failed_project, file):
    text = failed_project.read(file)
    assert [escape for escape in ESCAPES if escape not in text] == []
    assert text.replace("\n", "").isprintable()


def test_json_contains_no_surrogate_or_control_character(failed_project, hostile_report):
    for document in (failed_project.read_document(), json.loads(render_json(hostile_report))):
        assert json.dumps(document, ensure_ascii=False).isprintable()
    assert MARKUP in failed_project.read_document()["stores"][2]["counterexamples"][0]["got"]


def test_junit_xml_is_well_formed_and_holds_the_text(failed_project):
    failures = ElementTree.fromstring(failed_project.read("junit.xml")).iter("failure")
    assert any(MARKUP in failure.text for failure in failures)


def test_markdown_gains_no_structure_from_hostile_text(hostile_report):
    tokens = parse_markdown(render_markdown(hostile_report))
    kinds = [token.type for token in tokens]
    assert not {"image", "link_open", "em_open"} & set(kinds)
    assert {token.content.strip() for token in tokens if token.type.startswith("html")} == {
        "<details><summary>Every clause</summary>",
        "</details>",
        "<sub>",
        "</sub>",
    }
    assert (kinds.count("heading_open"), kinds.count("fence")) == (3, 8)
    cells = [tokens[index + 1].content for index, kind in enumerate(kinds) if kind == "td_open"]
    assert cells[2::5] == ["✗ violated", "○ not verified"]
    assert all(MARKUP in token.content for token in tokens if token.info in ("python", "diff"))


def test_markdown_shows_the_race_and_the_diff(failed_project):
    fences = [
        token for token in parse_markdown(failed_project.read("out.md")) if token.type == "fence"
    ]
    assert any("paused at reported.py:" in fence.content for fence in fences)
    diffs = [fence.content.splitlines() for fence in fences if fence.info == "diff"]
    assert [(diff[0][:11], diff[1][:6]) for diff in diffs] == [("- expected:", "+ got:")] * 3
