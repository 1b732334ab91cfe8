import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from pytest_sema.reference import (
    DamagedDataError,
    PostgresWorkflowRunStore,
    SqliteWorkflowRunStore,
    UnknownFormatError,
    create_workflow_run,
)
from tests.reference.records import make_claim, make_entry, run_concurrently

FORMAT_1 = Path(__file__).with_name("format_1.sql").read_text(encoding="utf-8")


@pytest.fixture(params=["Sqlite", "Postgres"])
def backend(request):
    return request.param


@pytest.fixture
def run_script(request, backend, tmp_path, namespace):
    def run_script(script):
        if backend == "Sqlite":
            with closing(sqlite3.connect(tmp_path / "sema.sqlite3")) as connection:
                connection.executescript(script)
        else:
            with psycopg.connect(request.getfixturevalue("postgres_dsn")) as connection:
                connection.execute(script.replace("sema_", f"{namespace}_"))

    return run_script


def test_data_of_format_1_opens(open_store, backend, run_script):
    run_script(FORMAT_1)
    journal = open_store(backend, "WorkflowJournal")
    assert journal.load("r", "s") == [{"callKey": "3:h", "result": {"result": "é\x00"}}]
    assert journal.resume_claim(**make_claim("B")) == {"granted": False, "holder": "A"}
    runs = open_store(backend, "WorkflowRun")
    assert runs.get("r") == {"id": "r", "scope": "s", "rev": 2}
    assert runs.list_by_scope("s", status="failed", session="x") == [{"id": "r", "tokens": 7}]
    decided = {"token": "t", "status": "resolved", "decision": {"ok": True}}
    assert open_store(backend, "Checkpoint").get("t") == decided
    assert open_store(backend, "BackgroundAgent").get("h", "s") == {"handle": "h", "rev": 2}
    assert open_store(backend, "ToolResult").get("ref") == "text"


def test_an_unknown_format_is_refused(open_store, backend, run_script):
    run_script(FORMAT_1 + "UPDATE sema_runs_format SET version = 2;")
    with pytest.raises(UnknownFormatError, match=r"runs store in .* format 2, .* only format 1"):
        open_store(backend, "WorkflowRun")
    assert open_store(backend, "ToolResult").get("ref") == "text"


def test_damaged_row_raises_in_its_own_scope_only(open_store, backend, run_script):
    runs, results = open_store(backend, "WorkflowRun"), open_store(backend, "ToolResult")
    for scope in "ab":
        runs.put(scope, create_workflow_run(id=scope, scope=scope))
    results.put("ref", "text")
    run_script(
        "UPDATE sema_runs SET summary = '{' WHERE scope = 'a';"
        "UPDATE sema_tool_results SET output = 'null';"
    )
    with pytest.raises(DamagedDataError, match=r"tool_results row of 'ref' in .* is damaged"):
        results.get("ref")
    with pytest.raises(DamagedDataError, match=r"runs row of 'a' in .* is damaged"):
        runs.list_by_scope("a")
    assert len(runs.list_by_scope("b")) == 1


def test_closed_store_does_not_reconnect(open_store, backend):
    store = open_store(backend, "WorkflowRun")
    store.close()
    with pytest.raises(ValueError, match="is closed"):
        store.get("r")


@pytest.mark.parametrize(("options", "level"), [({}, 3), ({"sync": False}, 0)])
def test_sqlite_syncs_by_default(open_store, options, level):
    for kind in "WorkflowJournal", "WorkflowRun":
        assert open_store("Sqlite", kind, **options)._db.execute("PRAGMA synchronous") == [(level,)]


@pytest.mark.parametrize("size", [0, 1, 100, 4096, 5000, -4096, -1])
def test_truncated_sqlite_file_raises_and_is_not_modified(tmp_path, size):
    with closing(SqliteWorkflowRunStore(tmp_path)) as store:
        store.put("r", create_workflow_run(id="r"))
    file = tmp_path / "sema.sqlite3"
    file.write_bytes(content := file.read_bytes()[:size])
    with pytest.raises((DamagedDataError, sqlite3.DatabaseError)) as raised:
        SqliteWorkflowRunStore(tmp_path)
    assert str(raised.value).startswith(f"{file} is damaged: ")
    assert file.read_bytes() == content


def test_sqlite_opens_the_empty_file_of_an_interrupted_first_open(open_store, tmp_path):
    (tmp_path / "sema.sqlite3").touch()
    assert open_store("Sqlite", "WorkflowRun").get("r") is None


@pytest.mark.parametrize(
    ("version", "mode"),
    [
        *(((3, *rest), "delete") for rest in [(35, 0), (44, 5), (45, 0), (50, 6), (51, 2)]),
        *(((3, *rest), "wal") for rest in [(44, 6), (50, 7), (51, 3)]),
    ],
)
def test_sqlite_with_the_wal_reset_bug_avoids_wal(open_store, monkeypatch, tmp_path, version, mode):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    open_store("Sqlite", "ToolResult").put("ref", "text")
    store = open_store("Sqlite", "ToolResult")
    assert store.get("ref") == "text"
    assert store._db.execute("PRAGMA journal_mode") == [(mode,)]
    assert (tmp_path / "sema.created").exists()


def test_sqlite_without_returning_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(RuntimeError, match=r"3\.35 or later, not 3\.34\.1"):
        SqliteWorkflowRunStore(tmp_path)


def test_sqlite_reads_the_clock_while_it_holds_the_write_lock(open_store, tmp_path):
    refusals = []

    def clock():
        with closing(sqlite3.connect(tmp_path / "sema.sqlite3", timeout=0)) as competitor:
            try:
                competitor.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                refusals.append(error.sqlite_errorname)
        return 0

    open_store("Sqlite", "WorkflowJournal", clock=clock).resume_claim(**make_claim("A"))
    assert refusals == ["SQLITE_BUSY"]


def test_sqlite_handles_switch_to_wal_concurrently(tmp_path):
    for attempt in range(25):
        directory = tmp_path / str(attempt)
        for store in run_concurrently(SqliteWorkflowRunStore, [directory] * 4):
            store.close()
        with closing(sqlite3.connect(directory / "sema.sqlite3")) as connection:
            assert connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


def test_sqlite_refuses_a_file_that_is_not_a_database(tmp_path):
    (tmp_path / "sema.sqlite3").write_text("a letter to a friend, " * 20)
    with pytest.raises(sqlite3.DatabaseError, match="not a database"):
        SqliteWorkflowRunStore(tmp_path)


def test_postgres_expires_a_claim_by_its_own_clock(open_store):
    store = open_store("Postgres", "WorkflowJournal", claim_ttl_ms=20)
    store.resume_claim(**make_claim("A"))
    time.sleep(0.05)
    assert store.resume_claim(**make_claim("B")) == {"granted": True}


def terminate_session(store, dsn):
    [(pid,)] = store._db.execute("SELECT pg_backend_pid()")
    with psycopg.connect(dsn) as connection:
        connection.execute("SELECT pg_terminate_backend(%s, 60000)", [pid])


def test_postgres_reconnects_after_a_lost_connection(open_store, postgres_dsn):
    store = open_store("Postgres", "WorkflowJournal")
    store.resume_claim(**make_claim("A"))
    terminate_session(store, postgres_dsn)
    with pytest.raises(psycopg.OperationalError):
        store.resume_claim(**make_claim("B"))
    assert store.resume_claim(**make_claim("B")) == {"granted": False, "holder": "A"}


def test_postgres_failed_rollback_does_not_replace_the_error(open_store, postgres_dsn):
    store = open_store("Postgres", "ToolResult")

    def fail_in_transaction():
        with store._db.transaction():
            store.put("ref", "text")
            terminate_session(store, postgres_dsn)
            raise KeyError("the first error")

    with pytest.raises(KeyError, match="the first error"):
        fail_in_transaction()
    assert store.get("ref") is None


@pytest.mark.parametrize("statement", ["UPDATE {} SET expires_at = 0", "DELETE FROM {}"])
def test_postgres_claim_ttl_starts_after_the_row_lock_wait(
    open_store, postgres_dsn, namespace, statement
):
    table = f"{namespace}_journal_claims"
    store = open_store("Postgres", "WorkflowJournal", claim_ttl_ms=1000)
    store.resume_claim(**make_claim("A"))
    with ThreadPoolExecutor(1) as pool, psycopg.connect(postgres_dsn) as blocker:
        blocker.execute(statement.format(table))
        verdict = pool.submit(store.resume_claim, **make_claim("B"))
        waiters = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        while not (verdict.done() or blocker.execute(waiters).fetchall()):
            time.sleep(0.005)
        time.sleep(0.01)
        [(unlocked_at,)] = blocker.execute("SELECT extract(epoch FROM clock_timestamp()) * 1000")
        blocker.commit()
        assert verdict.result() == {"granted": True}
        [(expires_at,)] = blocker.execute(f"SELECT expires_at FROM {table}")
    assert expires_at >= int(unlocked_at) + 1000


def test_postgres_role_without_create_opens_existing_tables(open_store, postgres_dsn, namespace):
    open_store("Postgres", "WorkflowRun")
    with psycopg.connect(postgres_dsn) as connection:
        connection.execute(
            f"""CREATE ROLE {namespace} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC;
            GRANT SELECT ON {namespace}_runs_format TO {namespace};
            GRANT SELECT, INSERT, UPDATE, DELETE ON {namespace}_runs TO {namespace}"""
        )
    dsn = psycopg.conninfo.make_conninfo(postgres_dsn, user=namespace)
    with closing(PostgresWorkflowRunStore(dsn, namespace)) as store:
        store.put("r", create_workflow_run(id="r", scope="s"))
        assert store.reap("s", 0, keep=0) == 1


def test_postgres_destroy_drops_its_own_kind_only(open_store):
    journal, runs = open_store("Postgres", "WorkflowJournal"), open_store("Postgres", "WorkflowRun")
    journal.append("r", "s", make_entry("0:a"))
    runs.put("r", create_workflow_run(id="r"))
    journal.destroy()
    assert open_store("Postgres", "WorkflowJournal").load("r", "s") == []
    assert runs.get("r")["id"] == "r"


@pytest.mark.parametrize("name", ["", "Upper", "1st", "a; --", "a\n", "x" * 41])
def test_postgres_refuses_a_namespace_that_is_not_an_identifier(postgres_dsn, name):
    with pytest.raises(ValueError, match="cannot prefix a table"):
        PostgresWorkflowRunStore(postgres_dsn, name)


def test_a_missing_psycopg_names_the_extra(postgres_dsn, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ImportError, match=r"pytest-sema\[postgres\]"):
        PostgresWorkflowRunStore(postgres_dsn, "sema")


def test_importing_the_reference_does_not_import_psycopg():
    code = "import sys, pytest_sema.reference; print('psycopg' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
