import json

import jsonschema
import pytest

from tests.support.paths import ROOT

SHARED_FILE = """
class Base:
    def __init__(self): self.texts = {}
    def put(self, ref, text): self.texts.setdefault(ref, text)

class First(Base):
    def get(self, ref):
        return self.texts.get(ref)

class Second(Base):
    def get(self, ref):
        if ref is None:
            raise ValueError(ref)
        return self.texts.get(ref)
"""
TYPESCRIPT = """\
interface Unused { text: string }
export class Store { texts = new Map();
  async put(ref: string, text: string) { this.texts.getOrInsert(ref, text); }
  async get(ref: string) {
    // A comment is not a statement.
    if (ref === "no such ref") {
      throw new Error(ref);
    }
    return this.texts.get(ref);
  }
  compact() {
    return "// unused";
  }
}
"""
ONE_CHECK = ("--sema-cov", "-kunknown-none", "--sema-report=out.json")


def read_coverage(project):
    document = json.loads((project.path / "out.json").read_text())
    jsonschema.validate(document, json.loads((ROOT / "docs/report.schema.json").read_text()))
    return document["coverage"]


def test_a_file_of_two_stores_is_reported_once_in_every_format(run, project):
    project.makepyfile(shared=SHARED_FILE)
    stores = [f"--sema-store=tool_results=shared:{name}" for name in ("First", "Second")]
    result = run(*stores, *ONE_CHECK, "--sema-report=out.md", "--sema-report=out.html")
    assert result.ret == 0, result.text
    [coverage] = read_coverage(project)
    assert coverage["file"] == "shared.py"
    assert 12 in coverage["missedLines"]
    assert {7, 11}.isdisjoint(coverage["missedLines"])
    for text in [result.text, *(path.read_text() for path in project.path.glob("out.[mh]*"))]:
        assert text.count("lines reached") == 1


@pytest.mark.parametrize("loader", ["node", "tsx"])
def test_missed_lines_of_a_typescript_store_are_reported(run, project, request, loader):
    request.getfixturevalue(loader)
    if loader == "tsx":
        (project.path / "node_modules").symlink_to(ROOT / "node_modules")
    (project.path / "store.ts").write_text(TYPESCRIPT)
    result = run("--sema-store=tool_results=store.ts:Store", *ONE_CHECK)
    assert result.ret == 0, result.text
    [coverage] = read_coverage(project)
    assert (coverage["file"], coverage["missedBranches"]) == ("store.ts", None)
    assert [line for line in coverage["missedLines"] if line != 3] == [7, 11, 12]
