import contextlib
import functools
import json
import math
import sys
import time

import jsonschema
import psycopg
import pytest

from pytest_sema import Target
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.checks import costs
from pytest_sema.conformance.checks.costs import measure_costs
from pytest_sema.reference import InMemoryToolResultStore
from pytest_sema.reference.runs import query_workflow_runs
from tests.subjects.baseline.redis import WatchRuns
from tests.support.paths import ROOT


def test_a_scan_of_all_rows_shows_as_growth(monkeypatch):
    now = 0

    class Scanning:
        """Advances a fake timer: by 1 for `put`, and by the row count for `get`."""

        def __init__(self):
            self.texts = {}

        def put(self, ref, text):
            nonlocal now
            now += 1
            self.texts.setdefault(ref, text)

        def get(self, ref):
            nonlocal now
            now += len(self.texts)
            return self.texts.get(ref)

    subject = load_store(Target(Scanning, "tool_results"), timeout=1e9)
    call_count = subject.state.call_count
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    get, put = measure_costs(subject)
    assert (put.method, put.seconds, put.growth) == ("put", 1, 1)
    assert 5 < get.growth <= 10
    assert subject.state.call_count == call_count


def test_a_store_that_raises_has_no_costs_and_no_failure():
    class Raising(InMemoryToolResultStore):
        def put(self, ref, text):
            if "row7" in ref:
                raise RuntimeError(ref)
            super().put(ref, text)

    subject = load_store(Target(Raising, "tool_results"))
    assert measure_costs(subject) == []
    assert subject.state.failures == []


def test_reports_and_verbose_output_have_costs_and_case_counts(run, project):
    reports = [f"--sema-report=out.{extension}" for extension in ("json", "md", "html")]
    result = run("--sema-store=stores:Journal", "-k", "sequence or claim.atomic", "-v", *reports)
    assert result.ret == 0, result.text
    result.stdout.fnmatch_lines(["method *I/O calls*20 -> 200 rows", "resume_claim *x"])
    document = json.loads((project.path / "out.json").read_text())
    jsonschema.validate(document, json.loads((ROOT / "docs/report.schema.json").read_text()))
    store = document["stores"][0]
    methods = [cost["method"] for cost in store["costs"]]
    assert methods == ["append", "load", "release_resume_claim", "resume_claim"]
    [clause] = [clause for clause in store["clauses"] if clause["id"] == "journal.claim.atomic"]
    assert clause["completedCases"] == clause["plannedCases"] > 0
    for name in ("out.md", "out.html"):
        text = (project.path / name).read_text()
        assert "ms per call" in text
        assert f"{clause['plannedCases']} of {clause['plannedCases']}" in text


class ChunkedFiles:
    """`get` of a stored text makes one `read` call for each byte."""

    def __init__(self, path):
        self.path = path

    def put(self, ref, text):
        with (
            contextlib.suppress(FileExistsError),
            open(self.path / ref.encode().hex(), "xb") as file,
        ):
            file.write(text.encode())

    def get(self, ref):
        with (
            contextlib.suppress(FileNotFoundError),
            open(self.path / ref.encode().hex(), "rb", buffering=0) as file,
        ):
            return b"".join(iter(lambda: file.read(1), b"")).decode()


@pytest.mark.skipif(sys.platform != "linux", reason="counting I/O calls needs seccomp")
def test_a_read_in_a_loop_shows_as_a_wide_range_of_io_calls():
    get, put = measure_costs(load_store(Target(ChunkedFiles, "tool_results"), profile="quick"))
    assert put.io_calls == (1, 2)
    assert get.io_calls[0] == 1
    assert get.io_calls[1] > len("first")


class RunsWithReadPerRow(WatchRuns):
    def list_by_scope(self, scope, **filters):
        rows = [self.get(json.loads(field)) for field in self.redis.hkeys(self.key)]
        return query_workflow_runs(rows, scope, **filters)


@pytest.mark.skipif(sys.platform != "linux", reason="counting I/O calls needs seccomp")
def test_a_read_per_row_shows_as_round_trips_to_redis(redis_url, monkeypatch):
    monkeypatch.setattr(costs, "_QUICK_ROW_COUNTS", (1, 10))
    subject = load_store(Target(RunsWithReadPerRow, options={"url": redis_url}), profile="quick")
    io_calls = {cost.method: cost.io_calls for cost in measure_costs(subject)}
    assert io_calls["get"] == io_calls["put"] == (1, 1)
    assert io_calls["list_by_scope"][1] > 10


class UnindexedTexts:
    """Connects on its first call. `scanned_row_count` sums the rows that PostgreSQL read."""

    scanned_row_count = 0

    def __init__(self, dsn, namespace):
        self.dsn, self.table = dsn, namespace

    @functools.cached_property
    def connection(self):
        connection = psycopg.connect(self.dsn, autocommit=True, prepare_threshold=None)
        connection.execute(f"CREATE TABLE IF NOT EXISTS {self.table} (ref text, body text)")
        return connection

    def put(self, ref, text):
        self.connection.execute(f"INSERT INTO {self.table} VALUES (%s, %s)", (ref, text))

    def get(self, ref):
        query = f"SELECT (array_agg(body) FILTER (WHERE ref = %s))[1], count(*) FROM {self.table}"
        text, row_count = self.connection.execute(query, (ref,)).fetchone()
        UnindexedTexts.scanned_row_count += row_count
        return text

    def destroy(self):
        self.connection.execute(f"DROP TABLE {self.table}")

    def close(self):
        self.connection.close()


@pytest.mark.skipif(sys.platform != "linux", reason="counting I/O calls needs seccomp")
def test_a_missing_index_shows_as_growth_on_postgres(postgres_dsn, monkeypatch):
    subject = load_store(Target(UnindexedTexts, "tool_results", {"dsn": postgres_dsn}))
    monkeypatch.setattr(costs, "_ROW_COUNTS", (10, 100, 1000))
    monkeypatch.setattr(costs, "_FILL_TIMEOUT_S", math.inf)
    # The timer counts scanned rows, so the result does not depend on the machine's load.
    monkeypatch.setattr(time, "perf_counter", lambda: UnindexedTexts.scanned_row_count / 1e6)
    get, put = measure_costs(subject)
    assert (get.row_count, put.growth) == (100, 1)
    assert get.growth > 5
    assert get.io_calls == put.io_calls == (1, 1)


@pytest.mark.parametrize(("timeout", "row_count"), [(math.inf, 1000), (1e-9, 10)])
def test_a_slow_store_is_measured_with_fewer_rows(monkeypatch, timeout, row_count):
    monkeypatch.setattr(costs, "_FILL_TIMEOUT_S", timeout)
    get, _ = measure_costs(load_store(Target(InMemoryToolResultStore, "tool_results")))
    assert get.row_count == row_count
