import pkgutil
import re

import pytest

from pytest_sema.reference import WorkflowRunStoreError
from pytest_sema.reference.retain import SubagentRetainLedger
from tests.support.paths import ROOT

DOCS = ROOT / "docs"
PAGE = (DOCS / "parity.md").read_text(encoding="utf-8")
DECLARED_NAMES = 125

# Their constructors set attributes that the class does not have.
INSTANCES = {
    SubagentRetainLedger: SubagentRetainLedger(),
    WorkflowRunStoreError: WorkflowRunStoreError("workflow_run.already_exists", "taken"),
}


@pytest.mark.parametrize("path", sorted(set(re.findall(r"`(pytest_sema\.[\w.]+)`", PAGE))))
def test_each_counterpart_can_be_imported(path):
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    assert hasattr(INSTANCES.get(owner, owner), name)


def test_each_declared_name_has_one_row():
    names = re.findall(r"^\| `([\w.]+)` \| `pytest_sema\.[\w.]+` \|$", PAGE, re.M)
    assert len(names) == len(set(names)) == DECLARED_NAMES


@pytest.mark.parametrize(("page", "anchor"), re.findall(r"\]\(([\w-]+\.md)#([\w-]+)\)", PAGE))
def test_each_link_leads_to_a_heading(page, anchor):
    headings = re.findall(r"^#+ (.+)$", (DOCS / page).read_text(encoding="utf-8"), re.M)
    assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
