"""Journal and run stores that are correct for sequential calls only."""

import contextlib
import copy
import json
import sqlite3

from pytest_sema.reference import summarize_workflow_run
from pytest_sema.reference.files.directory import hash_ids
from tests.subjects.baseline.common import (
    AlreadyExistsError,
    JsonDirectory,
    RecordTimes,
    get_ordinal,
    sort_entries,
)


def get_json_size(result):
    text = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode(errors="surrogatepass"))


class Journal:
    thread_safe = False

    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        self.clock, self.ttl_ms, self.size_limit = clock, claim_ttl_ms, max_result_bytes
        self.runs, self.claims = {}, {}

    def make_run_key(self, run_id, scope):
        return run_id, scope

    def make_claim_key(self, source_run_id, scope):
        return source_run_id, scope

    def copy_in(self, entry):
        return copy.deepcopy(entry)

    def copy_out(self, entry):
        return copy.deepcopy(entry)

    def is_oversize(self, entry):
        return get_json_size(entry["result"]) > self.size_limit

    def get_entries(self, run_id, scope):
        return self.runs.setdefault(self.make_run_key(run_id, scope), {})

    def load(self, run_id, scope):
        return [
            self.copy_out(entry) for _, entry in sorted(self.get_entries(run_id, scope).items())
        ]

    def append(self, run_id, scope, entry):
        if not self.is_oversize(entry):
            self.write_entry(self.get_entries(run_id, scope), self.copy_in(entry))

    def write_entry(self, entries, entry):
        entries[get_ordinal(entry)] = entry

    def is_expired(self, granted_at):
        return self.clock() - granted_at >= self.ttl_ms

    def get_holder(self, key):
        holder, granted_at = self.claims.get(key, (None, 0))
        return None if holder is None or self.is_expired(granted_at) else holder

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        key = self.make_claim_key(source_run_id, scope)
        if self.get_holder(key) in (None, new_run_id):
            return self.grant_claim(key, new_run_id)
        return self.refuse_claim(key, new_run_id)

    def grant_claim(self, key, caller):
        self.claims[key] = (caller, self.clock())
        return {"granted": True}

    def refuse_claim(self, key, caller):
        return {"granted": False, "holder": self.claims[key][0]}

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        self.release_claim(self.make_claim_key(source_run_id, scope), new_run_id)

    def release_claim(self, key, caller):
        if self.get_holder(key) == caller:
            del self.claims[key]


class Runs(RecordTimes):
    thread_safe = False

    def __init__(self):
        self.rows = {}

    def copy_in(self, run):
        return copy.deepcopy(run)

    def put(self, run_id, run):
        if run_id in self.rows:
            raise AlreadyExistsError("workflow_run")
        self.rows[run_id] = self.copy_in(run) | {"rev": 0}

    def get(self, run_id):
        return copy.deepcopy(self.rows.get(run_id))

    def can_update(self, current, scope, expect_rev):
        return current["scope"] == scope and expect_rev in (None, current["rev"])

    def build_next_row(self, current, run):
        return run | {"rev": current["rev"] + 1}

    def update(self, run_id, scope, run, *, expect_rev=None):
        current = self.rows.get(run_id)
        if current is None or not self.can_update(current, scope, expect_rev):
            return False
        self.rows[run_id] = self.build_next_row(current, self.copy_in(run))
        return True

    def select_scope(self, scope):
        return [run for run in self.rows.values() if run["scope"] == scope]

    def matches_filters(self, run, status, session):
        return status in (None, run["status"]) and session in (
            None,
            run.get("originatingSessionId"),
        )

    def summarize_run(self, run):
        return summarize_workflow_run(run)

    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        runs = [
            run for run in self.select_scope(scope) if self.matches_filters(run, status, session)
        ]
        return [self.summarize_run(run) for run in self.sort_newest_first(runs)[:limit]]

    def select_finished(self, scope):
        return self.sort_newest_first(
            run for run in self.select_scope(scope) if run["status"] != "running"
        )

    def select_expired(self, runs, now, max_age_ms):
        return [run for run in runs if self.get_end_time(run) < now - max_age_ms]

    def select_surplus(self, runs, keep):
        return runs[keep:]

    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        runs = self.select_finished(scope)
        expired_runs = [] if max_age_ms is None else self.select_expired(runs, now, max_age_ms)
        return self.delete_runs(
            expired_runs + ([] if keep is None else self.select_surplus(runs, keep))
        )

    def delete_runs(self, runs):
        return sum(self.rows.pop(run["id"], None) is not None for run in runs)


class FileRuns(Runs):
    shared = False

    def __init__(self, path):
        self.rows = JsonDirectory(path)


class FileJournal:
    """One JSON Lines file for each run. It does not support claims."""

    thread_safe = False
    shared = False

    def __init__(self, path):
        self.path = path

    def get_path(self, run_id, scope):
        return self.path / hash_ids((run_id, scope))

    def encode(self, entry):
        return json.dumps(entry)

    def split_lines(self, text):
        return text.split("\n")[:-1]

    def append(self, run_id, scope, entry):
        with self.get_path(run_id, scope).open(
            "a", encoding="utf-8", errors="surrogatepass"
        ) as file:
            file.write(self.encode(entry) + "\n")

    def load(self, run_id, scope):
        file = self.get_path(run_id, scope)
        text = file.read_text("utf-8", "surrogatepass") if file.exists() else ""
        return sort_entries(map(json.loads, self.split_lines(text)))


class Sqlite:
    thread_safe = False
    schema = ""
    name_type = "TEXT"
    number_type = "INTEGER"
    lock_timeout_s = 10

    def connect(self, path):
        self.db = sqlite3.connect(
            path / "store.db", timeout=self.lock_timeout_s, isolation_level=None
        )
        self.db.execute("PRAGMA synchronous = OFF")
        self.db.execute("PRAGMA journal_mode = TRUNCATE")
        self.db.executescript(self.schema.format(name=self.name_type, number=self.number_type))

    def close(self):
        self.db.close()

    @contextlib.contextmanager
    def open_transaction(self):
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield

    def execute_update(self, statement, *values):
        return self.db.execute(statement, values).rowcount

    def select_column(self, query, *values):
        return [value for (value,) in self.db.execute(query, values)]

    def encode(self, record):
        return json.dumps(record)


class SqliteJournal(Sqlite):
    schema = """
        CREATE TABLE IF NOT EXISTS entries
            (run {name}, scope {name}, ordinal {number}, body TEXT, UNIQUE (run, scope, ordinal));
        CREATE TABLE IF NOT EXISTS claims
            (source {name}, scope {name}, holder {name}, until INTEGER, UNIQUE (source, scope));
    """
    insert = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)"
    select = "SELECT body FROM entries WHERE run = ? AND scope = ? ORDER BY ordinal"

    def __init__(self, path, clock, claim_ttl_ms):
        self.clock, self.ttl_ms = clock, claim_ttl_ms
        self.connect(path)

    def append(self, run_id, scope, entry):
        self.execute_update(self.insert, run_id, scope, get_ordinal(entry), self.encode(entry))

    def load(self, run_id, scope):
        return [json.loads(body) for body in self.select_column(self.select, run_id, scope)]

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        with self.open_transaction():
            self.execute_update("DELETE FROM claims WHERE until <= ?", self.clock())
            row = (source_run_id, scope, new_run_id, self.clock() + self.ttl_ms)
            inserted = self.execute_update("INSERT OR IGNORE INTO claims VALUES (?, ?, ?, ?)", *row)
            return {"granted": bool(inserted) or self.is_holder(*row[:3])}

    def is_holder(self, *claim):
        query = "SELECT 1 FROM claims WHERE source = ? AND scope = ? AND holder = ?"
        return bool(self.select_column(query, *claim))

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        statement = "DELETE FROM claims WHERE source = ? AND scope = ? AND holder = ?"
        self.execute_update(statement, source_run_id, scope, new_run_id)


class SqliteRuns(Sqlite, Runs):
    schema = """
        CREATE TABLE IF NOT EXISTS runs
            (id {name} PRIMARY KEY, scope {name}, created {number}, rev INTEGER, body TEXT);
    """
    select = "SELECT body FROM runs WHERE scope = ? ORDER BY created DESC"

    def __init__(self, path):
        self.connect(path)

    def put(self, run_id, run):
        row = (run_id, run["scope"], run["createdAt"], self.encode(run))
        if not self.execute_update("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, 0, ?)", *row):
            raise AlreadyExistsError("workflow_run")

    def get(self, run_id):
        rows = self.db.execute("SELECT body, rev FROM runs WHERE id = ?", [run_id]).fetchall()
        return json.loads(rows[0][0]) | {"rev": rows[0][1]} if rows else None

    def update(self, run_id, scope, run, *, expect_rev=None):
        statement = """UPDATE runs SET created = ?, body = ?, rev = rev + 1
                       WHERE id = ? AND scope = ? AND rev = coalesce(?, rev)"""
        values = (run["createdAt"], self.encode(run), run_id, scope, expect_rev)
        return bool(self.execute_update(statement, *values))

    def select_scope(self, scope):
        return [json.loads(body) for body in self.select_column(self.select, scope)]

    def sort_newest_first(self, runs):
        return list(runs)

    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        with self.open_transaction():
            return super().reap(scope, now, max_age_ms=max_age_ms, keep=keep)

    def delete_runs(self, runs):
        return sum(self.execute_update("DELETE FROM runs WHERE id = ?", run["id"]) for run in runs)
