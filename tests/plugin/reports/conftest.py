import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import jsonschema
import pytest

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.settings import make_settings
from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.failure import Failure, TimelineEvent
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.conformance.results.verdict import Verdict
from pytest_sema.reports.model import RunReport
from tests.plugin.reports.stores import HOSTILE
from tests.support.paths import ROOT

DOCS = ROOT / "docs"
SCHEMA = json.loads((DOCS / "report.schema.json").read_text())
ALL_FORMATS = [f"--sema-report=out.{extension}" for extension in ("json", "md", "html")]


@attrs.frozen
class Project:
    path: Path

    @classmethod
    def create(cls, path):
        shutil.copy(Path(__file__).with_name("stores.py"), path / "reported.py")
        return cls(path)

    def run(self, *args):
        return subprocess.run(
            [sys.executable, "-mpytest", "-psema", "--sema-profile=quick", "--sema-seed=7", *args],
            cwd=self.path,
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "300"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=300,
        )

    def read(self, name):
        return (self.path / name).read_text(encoding="utf-8")

    def read_document(self, name="out.json"):
        document = json.loads(self.read(name))
        jsonschema.validate(document, SCHEMA)
        return document


@pytest.fixture
def project(tmp_path):
    return Project.create(tmp_path)


@pytest.fixture(scope="session")
def failed_project(tmp_path_factory):
    """A project after a run in which a race, a wrong value and a hostile error were found."""
    project = Project.create(tmp_path_factory.mktemp("failed"))
    result = project.run(
        "--sema-store=reported:ReleasesInTwoSteps",
        "--sema-store=tool_results=reported:Overwrites",
        "--sema-store=tool_results=reported:Hostile",
        "-krelease.atomic or holder-regranted or write-once or unknown-none",
        "--sema-require=none",
        # The quick profile gives a race example 0.15 s, in which a loaded machine finds no race.
        "--sema-profile=default",
        "--junitxml=junit.xml",
        *ALL_FORMATS,
    )
    assert result.returncode == 1, result.stdout
    (project.path / "terminal.txt").write_text(result.stdout, encoding="utf-8")
    return project


@pytest.fixture
def hostile_report():
    """Hostile text in every field that text from outside the kit can reach."""
    text = f"{HOSTILE}\n```\n# {HOSTILE}\n\n</details>"
    broken, unverified = (Clause(f"{name} {text}", "stated", text) for name in "ab")
    race = [TimelineEvent(0, what, text, 0.1) for what in ("call", "pause", "resume", "result")]
    failure = Failure(
        text, broken.id, "stated", text, {}, [text], text, f"not {text}", race, [text], *[text] * 4
    )
    verdict = Verdict(text, text, {broken.id: broken, unverified.id: unverified})
    verdict.add_result(
        CheckResult(
            failures=[failure],
            unverified={unverified.id: UnverifiedReason(text, text)},
            notes=[text],
        )
    )
    commands = {(text, broken.id, text): text}
    return RunReport(make_settings(()), [verdict], [text], [text], commands, [verdict])
