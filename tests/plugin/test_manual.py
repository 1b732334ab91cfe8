"""The manual's commands and code, run as a reader would."""

import re
import shlex
import shutil
import sys

import pytest

from pytest_sema.options import MARKERS, OPTIONS
from tests.support.paths import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def save_snippet(project, name):
    """The block of the manual that starts with `# name`."""
    [code] = re.findall(
        rf"```python\n(# {name}\n.*?)```", (DOCS / "plugging-in.md").read_text(), re.S
    )
    (project.path / name).write_text(code)
    return code


@pytest.mark.parametrize(
    "starter", sorted(DOCS.glob("examples/starters/*.py")), ids=lambda p: p.stem
)
def test_a_starter_is_copied_and_passes(run, project, starter):
    shutil.copy(starter, project.path)
    result = run(*shlex.split(re.search(r'pytest (.*)"""', starter.read_text())[1]))
    assert result.ret == 0, result.text
    assert f"({starter.stem}), seed" in result.text


def test_a_server_is_plugged_in_through_fixtures(run, project, postgres_dsn):
    code = save_snippet(project, "conftest.py")
    project.makeconftest(f"{code}\n@pytest.fixture\ndef postgres_dsn(): return {postgres_dsn!r}")
    result = run("--sema", "-k", "process-examples", "-v")
    result.stdout.fnmatch_lines(["held *runs.process.atomic *"])


def test_the_users_own_test_and_the_plain_function_run(run, project):
    save_snippet(project, "test_claims.py")
    assert run("--sema-store=stores:Journal", "-m", "not sema").parseoutcomes()["passed"] == 1
    save_snippet(project, "check.py")
    assert project.run(sys.executable, "check.py").ret == 0


def test_the_failure_in_the_manual_is_what_the_demo_prints(run, project):
    for example in DOCS.glob("examples/sqlite_journal*.py"):
        shutil.copy(example, project.path)
    text = run("--sema-store=sqlite_journal_broken:BrokenJournal", "-k", "foreign-ignored").text
    for page in (ROOT / "README.md", DOCS / "failures.md"):
        shown = re.search(r"```text\n(journal\.release.*?)(\nreplay: |```)", page.read_text(), re.S)
        assert shown[1] in text


def test_every_option_and_marker_is_documented_and_no_other():
    options = (DOCS / "options.md").read_text()
    declared = {f"--sema-{name}" for name, *_ in OPTIONS}
    assert set(re.findall(r"^\| `(--sema-\w+)", options, re.M)) == declared
    assert set(re.findall(r"^\| `(sema_\w+)`", options, re.M)) == MARKERS.keys() - {"sema"}
    assert {o for page in PAGES for o in re.findall(r"--sema-\w+", page.read_text())} <= declared


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
