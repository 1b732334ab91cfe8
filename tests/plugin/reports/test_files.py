"""When the files are written or refused, and what the document says of the run."""

import re

import pytest

from tests.plugin.reports.conftest import ALL_FORMATS, DOCS, SCHEMA

CORRECT_STORE = "--sema-store=tool_results=reported:Results"
FAULTY_STORE = "--sema-store=tool_results=reported:Overwrites"
WRITE_ONCE = "tool_results.put.write-once"
JSON = "--sema-report=out.json"


def index_clauses(store):
    return {clause["id"]: clause for clause in store["clauses"]}


def test_the_document_has_each_verdict_and_counterexample(failed_project):
    document = failed_project.read_document()
    assert (document["result"], document["seed"], document["profile"]) == ("failed", 7, "default")
    journal, overwrites, _ = document["stores"]
    assert index_clauses(overwrites)[WRITE_ONCE]["status"] == "violated"
    held = index_clauses(overwrites)["tool_results.get.unknown-none"]
    assert (held["status"], held["exercised"] > 0) == ("held", True)
    unrun = index_clauses(journal)["journal.volume.many-rows"]
    assert (unrun["status"], unrun["exercised"]) == ("not verified", 0)
    assert unrun["gap"]["reason"]
    (race,) = journal["counterexamples"]
    assert {event["actor"] for event in race["race"]} == {"A", "B"}
    assert f"replay: {race['replay']}\n" in failed_project.read("terminal.txt")


def test_the_reference_is_run_for_each_kind(failed_project):
    references = failed_project.read_document()["references"]
    assert [reference["kind"] for reference in references] == ["journal", "tool_results"]
    assert index_clauses(references[1])[WRITE_ONCE]["status"] == "held"
    assert index_clauses(references[1])["tool_results.crash.rows-whole"]["status"] == "not verified"


def test_a_broken_reference_shows_in_its_column(project):
    (project.path / "conftest.py").write_text(
        "import reported\n"
        "from pytest_sema.conformance.machines.catalog import REFERENCE_STORES\n"
        "REFERENCE_STORES['tool_results'] = reported.Overwrites\n"
    )
    assert project.run(CORRECT_STORE, "-kwrite-once", *ALL_FORMATS).returncode == 0
    document = project.read_document()
    assert document["result"] == "passed"
    assert index_clauses(document["references"][0])[WRITE_ONCE]["status"] == "violated"


def test_report_includes_the_reference_runtime_for_a_port(project):
    (project.path / "conftest.py").write_text(
        "import pytest\n"
        "from pytest_sema.reference.retain import SubagentRetainLedger\n"
        "@pytest.fixture\n"
        "def sema_retain_ledger(): return type('Port', (SubagentRetainLedger,), {})\n"
    )
    result = project.run("--sema", "-kretain-ledger", *ALL_FORMATS)
    assert result.returncode == 0, result.stdout
    (reference,) = project.read_document()["references"]
    assert index_clauses(reference)["ledger.ttl.timer-expires"]["status"] == "held"


def test_the_docs_and_the_schema_name_exactly_the_fields_that_are_written(failed_project):
    def keys(value):
        if isinstance(value, dict):
            return set(value).union(*map(keys, value.values()))
        return set().union(*map(keys, value)) if isinstance(value, list) else set()

    def list_properties(schema, omitted=()):
        definitions = [d for name, d in schema.get("$defs", {}).items() if name not in omitted]
        properties = schema.get("properties", {})
        return set(properties).union(*map(list_properties, [*properties.values(), *definitions]))

    # This run measures neither costs nor coverage.
    assert keys(failed_project.read_document()) == list_properties(SCHEMA, ["cost", "coverage"])
    assert list_properties(SCHEMA) <= set(
        re.findall("`([^`\n]+)`", (DOCS / "reports.md").read_text())
    )


def test_xdist_gives_the_same_verdicts(project, failed_project):
    args = [FAULTY_STORE, "-kwrite-once or unknown-none", JSON, "-pxdist", "-n2"]
    assert project.run(*args).returncode == 1
    document = project.read_document()
    (distributed,), serial = document["stores"], failed_project.read_document()["stores"][1]
    assert distributed["counts"] == serial["counts"]
    assert distributed["counterexamples"] == serial["counterexamples"]
    assert document["references"] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out.txt", "has no known format: end its name in .json, .md, .html"),
        ("directory.html", "cannot be written"),
        ("old.json/out.md", "cannot be written"),
    ],
)
def test_a_bad_report_is_refused_before_the_run(project, name, message):
    (project.path / "directory.html").mkdir()
    (project.path / "old.json").write_text("earlier")
    result = project.run(
        CORRECT_STORE, *(f"--sema-report={path}" for path in ("old.json", "new.md", name))
    )
    assert result.returncode == 4
    assert f"the report {name!r} {message}" in result.stdout
    assert "test session starts" not in result.stdout
    assert project.read("old.json") == "earlier"
    assert not (project.path / "new.md").exists()


def test_write_error_fails_the_run_and_other_reports_are_written(project):
    (project.path / "conftest.py").write_text(
        "import os\ndef pytest_collection_finish(): os.mkdir('out.md')\n"
    )
    result = project.run(CORRECT_STORE, "-kwrite-once", "--sema-report=out.md", JSON)
    assert result.returncode == 4
    assert "out.md' cannot be written" in result.stdout
    assert project.read_document()["result"] == "passed"


def test_the_ini_file_names_reports_and_your_own_failure_is_not_the_stores(project):
    (project.path / "pytest.ini").write_text('[pytest]\nsema_report = "new directory/out.JSON"\n')
    (project.path / "test_own.py").write_text("def test_own(): assert False\n")
    result = project.run(FAULTY_STORE, f"--sema-xfail={WRITE_ONCE}", "-kwrite-once or test_own")
    assert result.returncode == 1
    document = project.read_document("new directory/out.JSON")
    assert document["result"] == "passed"
    assert document["stores"][0]["counterexamples"][0]["status"] == "known deviation"


@pytest.mark.parametrize(
    ("option", "message"),
    [(f"--sema-xfail={WRITE_ONCE}", "no longer occurs"), ("--sema-require=shared", "is required")],
)
def test_a_run_can_fail_with_no_violation(project, option, message):
    assert (
        project.run(CORRECT_STORE, "-kwrite-once or shared.visible", option, JSON).returncode == 1
    )
    document = project.read_document()
    assert document["result"] == "failed"
    assert message in document["problems"][0]


@pytest.mark.parametrize(
    ("statement", "status", "message"),
    [
        ("signal.raise_signal(signal.SIGINT)", 2, "stopped early"),
        ("raise OSError('no server')", 1, "ended in an error"),
    ],
)
def test_aborted_run_is_reported_as_incomplete(project, statement, status, message):
    (project.path / "conftest.py").write_text(
        "import pytest, signal\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "@pytest.fixture(autouse=True)\n"
        "def server(request):\n"
        f"    if 'write-once' in request.node.name: {statement}\n"
    )
    result = project.run(CORRECT_STORE, "-kput.stored or write-once", *ALL_FORMATS)
    assert result.returncode == status, result.stdout
    document = project.read_document()
    assert document["result"] == "incomplete"
    assert message in document["problems"][0]
    assert index_clauses(document["stores"][0])["tool_results.put.stored"]["status"] == "held"
    assert "Incomplete" in project.read("out.md")
    assert "Incomplete" in project.read("out.html")


def test_construction_error_overwrites_an_earlier_report(project):
    (project.path / "down.py").write_text("def store(): raise ConnectionError('refused')\n")
    (project.path / "out.json").write_text('{"result": "passed"}')
    assert project.run("--sema-store=tool_results=down:store", *ALL_FORMATS).returncode == 4
    document = project.read_document()
    assert (document["result"], document["stores"]) == ("incomplete", [])
    assert "refused" in document["problems"][0]
