"""Correct run stores that vary the unspecified behaviour, and do not import the kit."""

import asyncio
import contextlib
import itertools
import json
import re
import sqlite3
import threading

_OPTIONAL = ("name", "description", "originatingSessionId", "endedAt")


class DuplicateError(KeyError):
    code = "workflow_run.already_exists"


def _summarize_run(run):
    """With None for whatever is absent."""
    return {
        **{key: run[key] for key in ("id", "scope", "status", "createdAt", "startedAt")},
        **{key: run.get(key) for key in _OPTIONAL},
        "agentFailures": run.get("agentFailures") or None,
        "currentPhase": run["phases"][-1]["title"] if run["phases"] else None,
        "phaseCount": len(run["phases"]),
        "agentCount": len(run["agents"]),
        "tokens": run["stats"]["tokens"] + run["stats"]["nested"]["tokens"],
    }


class Minimal:
    """No rev until the first update, and no None anywhere. Of a tie, the first put is newest."""

    def __init__(self):
        self._texts, self._lock = {}, threading.RLock()

    def _decode_run(self, text):
        run = json.loads(text)
        return {k: v for k, v in run.items() if v is not None or k not in _OPTIONAL}

    def _make_initial_rev(self):
        return {}

    def _make_next_rev(self, rev):
        return rev + 1

    def _sort_newest_first(self, runs):
        return sorted(runs, key=lambda run: -run["createdAt"])

    def _format_summary(self, run):
        return {key: value for key, value in _summarize_run(run).items() if value is not None}

    def _list_runs(self, scope):
        with self._lock:
            return self._sort_newest_first(
                self._decode_run(t) for s, t in self._texts.values() if s == scope
            )

    def put(self, run_id, run):
        with self._lock:
            if run_id in self._texts:
                raise DuplicateError(run_id)
            self._texts[run_id] = (run["scope"], json.dumps(run | self._make_initial_rev()))

    def get(self, run_id):
        with self._lock:
            return self._decode_run(self._texts[run_id][1]) if run_id in self._texts else None

    def update(self, run_id, scope, run, *, expect_rev=None):
        with self._lock:
            owner, text = self._texts.get(run_id, (None, "{}"))
            rev = json.loads(text).get("rev", 0)
            if owner != scope or (expect_rev is not None and expect_rev != rev):
                return False
            self._texts[run_id] = (scope, json.dumps(run | {"rev": self._make_next_rev(rev)}))
            return True

    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        filters = {"status": status, "originatingSessionId": session}
        runs = (
            run
            for run in self._list_runs(scope)
            if all(value is None or run.get(key) == value for key, value in filters.items())
        )
        return [self._format_summary(run) for run in itertools.islice(runs, limit)]

    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        with self._lock:
            initial_count = len(self._texts)
            for rank, run in enumerate(
                r for r in self._list_runs(scope) if r["status"] != "running"
            ):
                end_time = run["createdAt"] if run.get("endedAt") is None else run["endedAt"]
                is_expired = max_age_ms is not None and now - end_time > max_age_ms
                if is_expired or (keep is not None and rank >= keep):
                    del self._texts[run["id"]]
            return initial_count - len(self._texts)


class Doubles(Minimal):
    """Every number is a float, keys are sorted and absent fields are None. Revs start large and
    step by seven. A tie is ordered the other way each time."""

    def __init__(self):
        super().__init__()
        self._sort_counter = itertools.count()

    def _decode_run(self, text):
        run = json.loads(text, parse_int=float, object_pairs_hook=lambda pairs: dict(sorted(pairs)))
        return dict.fromkeys([*_OPTIONAL, "agentFailures"]) | run

    def _make_initial_rev(self):
        return {"rev": 1_700_000_000_000}

    def _make_next_rev(self, rev):
        return rev + 7

    def _sort_newest_first(self, runs):
        return super()._sort_newest_first(list(runs)[:: (-1) ** next(self._sort_counter)])

    def _format_summary(self, run):
        return _summarize_run(run)

    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        return float(super().reap(scope, now, max_age_ms=max_age_ms, keep=keep))


_NAMESPACES = {}


class OneProcess(Minimal):
    """Handles share data within a process. Revs come from one counter, and unusual ids raise."""

    shared = "process"

    def __init__(self, namespace):
        self._namespace = namespace
        initial_state = ({}, threading.RLock(), itertools.count(1))
        self._texts, self._lock, self._revs = _NAMESPACES.setdefault(namespace, initial_state)

    def destroy(self):
        del _NAMESPACES[self._namespace]

    def _make_initial_rev(self):
        return {"rev": next(self._revs)}

    def _make_next_rev(self, rev):
        return next(self._revs)

    def put(self, run_id, run):
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", run_id):
            raise ValueError("not an id")
        super().put(run_id, run)

    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        if session == "":
            raise ValueError("not an id")
        return super().list_by_scope(scope, status=status, limit=limit, session=session)


class _Mixed(Minimal):
    """Writes are async and reads are not."""

    async def put(self, run_id, run):
        await asyncio.sleep(0)
        super().put(run_id, run)

    async def update(self, run_id, scope, run, *, expect_rev=None):
        is_updated = super().update(run_id, scope, run, expect_rev=expect_rev)
        await asyncio.sleep(0)
        return is_updated


async def open_mixed():
    yield _Mixed()


class _AsyncSqlite:
    """Revs start at 1. Of a tie, `limit` keeps the least id and `keep` the greatest."""

    def __init__(self, db):
        self._db = db

    async def put(self, run_id, run):
        await asyncio.sleep(0)
        try:
            self._db.execute("INSERT INTO run VALUES (?, 1, ?, ?, ?, ?, ?, ?)", self._make_row(run))
        except sqlite3.IntegrityError:
            raise DuplicateError(run_id) from None

    def _make_row(self, run):
        columns = ("id", "scope", "status", "originatingSessionId", "createdAt", "endedAt")
        return [*map(run.get, columns), json.dumps(run)]

    async def get(self, run_id):
        rows = self._db.execute("SELECT body, rev FROM run WHERE id = ?", [run_id]).fetchall()
        return next((json.loads(body) | {"rev": rev} for body, rev in rows), None)

    async def update(self, run_id, scope, run, *, expect_rev=None):
        cursor = self._db.execute(
            """UPDATE run SET rev = rev + 1, (status, session, created, ended, body) = (?,?,?,?,?)
            WHERE id = ? AND scope = ? AND rev = ifnull(?, rev)""",
            [*self._make_row(run)[2:], run_id, scope, expect_rev],
        )
        return cursor.rowcount == 1

    async def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        rows = self._db.execute(
            """SELECT body FROM run WHERE scope = :scope AND status = ifnull(:status, status)
            AND (:session IS NULL OR session = :session)
            ORDER BY created DESC, id LIMIT ifnull(:limit, -1)""",
            {"scope": scope, "status": status, "session": session, "limit": limit},
        )
        return [_summarize_run(json.loads(body)) for (body,) in rows.fetchall()]

    async def reap(self, scope, now, *, max_age_ms=None, keep=None):
        return self._db.execute(
            """DELETE FROM run WHERE id IN (SELECT id FROM (
                SELECT id, ifnull(ended, created) AS at,
                    row_number() OVER (ORDER BY created DESC, id DESC) AS position
                FROM run WHERE scope = :scope AND status != 'running'
            ) WHERE at < :now - :age OR position > :keep)""",
            {"scope": scope, "now": now, "age": max_age_ms, "keep": keep},
        ).rowcount


@contextlib.asynccontextmanager
async def open_async_sqlite(path):
    with contextlib.closing(
        sqlite3.connect(path / "runs.db", timeout=30, isolation_level=None)
    ) as db:
        db.execute("PRAGMA synchronous = OFF")
        db.execute(
            """CREATE TABLE IF NOT EXISTS run (id TEXT PRIMARY KEY, rev INT, scope TEXT,
            status TEXT, session TEXT, created INT, ended INT, body TEXT)"""
        )
        yield _AsyncSqlite(db)
