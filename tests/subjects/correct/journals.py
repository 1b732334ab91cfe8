"""Correct journals that vary the unspecified behaviour, and do not import the kit."""

import asyncio
import contextlib
import json
import os
import re
import sqlite3
import threading
import time


def _get_ordinal(entry):
    return int(entry["callKey"].split(":")[0])


def _get_json_size(result):
    text = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode("utf-8", "surrogatepass"))


class Bare:
    """No optional method, no cap and no lock. Numbers come back as floats, and keys sorted."""

    thread_safe = False

    def __init__(self):
        self._texts = {}

    def append(self, run_id, scope, entry):
        self._texts[scope, run_id, _get_ordinal(entry)] = json.dumps(entry, sort_keys=True)

    def load(self, run_id, scope):
        keys = sorted(key for key in self._texts if key[:2] == (scope, run_id))
        return [json.loads(self._texts[key], parse_int=float) for key in keys]


class Strict:
    """Raises on unusual ids and on another scope's run. Claims end a second early, are never
    renewed and name no holder. Absent fields come back as None."""

    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        self._clock, self._ttl_ms, self._size_limit = clock, claim_ttl_ms - 1000, max_result_bytes
        self._runs, self._claims = {}, {}
        self._lock = threading.Lock()

    def _validate_and_get_lock(self, scope, *ids):
        if not all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", run_id) for run_id in ids):
            raise ValueError("not an id")
        if not scope.isprintable() or len(scope.encode()) > 64:
            raise ValueError("not a scope")
        return self._lock

    def append(self, run_id, scope, entry):
        with self._validate_and_get_lock(scope, run_id, entry["callKey"].split(":", 1)[1]):
            owner, texts = self._runs.setdefault(run_id, (scope, {}))
            if owner != scope:
                raise PermissionError("the run is another scope's")
            if _get_json_size(entry["result"]) < self._size_limit:
                result = dict.fromkeys(["result", "structuredOutput", "errorCode"])
                texts[_get_ordinal(entry)] = json.dumps(
                    entry | {"result": result | entry["result"]}
                )

    def load(self, run_id, scope):
        with self._validate_and_get_lock(scope, run_id):
            owner, texts = self._runs.get(run_id, (scope, {}))
            return [json.loads(texts[n]) for n in sorted(texts) if owner == scope]

    def locator(self, run_id, scope):
        return None

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        with self._validate_and_get_lock(scope, source_run_id, new_run_id):
            key, now = (scope, source_run_id), self._clock()
            if key not in self._claims or self._claims[key][1] <= now:
                self._claims[key] = (new_run_id, now + self._ttl_ms)
            return {"granted": self._claims[key][0] == new_run_id}

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        with self._validate_and_get_lock(scope, source_run_id, new_run_id):
            if self._claims.get((scope, source_run_id), [None])[0] == new_run_id:
                del self._claims[scope, source_run_id]


class _Lenient:
    """Async, but for `locator`. Another scope's append joins the run. Claims have no release,
    are renewed, name the holder on a grant too, and last until the end of their slack."""

    claim_ttl_ms = 90_000
    claim_ttl_slack_ms = 30_000
    max_result_bytes = 4096

    def __init__(self, clock):
        self._clock, self._owners, self._logs, self._claims = clock, {}, {}, {}

    async def append(self, run_id, scope, entry):
        await asyncio.sleep(0)
        if _get_json_size(entry["result"]) <= self.max_result_bytes:
            self._owners.setdefault(run_id, scope)
            self._logs.setdefault(run_id, []).append(json.dumps(entry))

    async def load(self, run_id, scope):
        log = self._logs[run_id] if self._owners.get(run_id) == scope else []
        latest = {_get_ordinal(entry): entry for entry in map(json.loads, log)}
        await asyncio.sleep(0)
        return sorted(latest.values(), key=_get_ordinal)

    def locator(self, run_id, scope):
        return f"/journals/{run_id}"

    async def resume_claim(self, *, source_run_id, new_run_id, scope):
        holder, granted_at = self._claims.get((source_run_id, scope), (new_run_id, 0))
        is_expired = self._clock() - granted_at > self.claim_ttl_ms + self.claim_ttl_slack_ms
        if holder != new_run_id and not is_expired:
            return {"granted": False, "holder": holder}
        self._claims[source_run_id, scope] = (new_run_id, self._clock())
        return {"granted": True, "holder": new_run_id}


async def open_lenient(clock):
    await asyncio.sleep(0)
    return _Lenient(clock)


class PlainSqlite:
    """One default connection, tied to its thread. It reads the process clock in whole seconds,
    and states no lifetime."""

    def __init__(self, path):
        self._db = sqlite3.connect(path / "journal.db", timeout=30)
        self._db.executescript(
            """PRAGMA synchronous = OFF;
            BEGIN IMMEDIATE;
            CREATE TABLE IF NOT EXISTS entry (run TEXT, n INT, body TEXT, PRIMARY KEY (run, n));
            CREATE TABLE IF NOT EXISTS claim (run TEXT PRIMARY KEY, holder TEXT, until INT);
            COMMIT;"""
        )

    def close(self):
        self._db.close()

    def append(self, run_id, scope, entry):
        row = (json.dumps([run_id, scope]), _get_ordinal(entry), json.dumps(entry))
        with self._db:
            self._db.execute("REPLACE INTO entry VALUES (?, ?, ?)", row)

    def load(self, run_id, scope):
        query = "SELECT body FROM entry WHERE run = ? ORDER BY n"
        rows = self._db.execute(query, [json.dumps([run_id, scope])]).fetchall()
        return [json.loads(body) for (body,) in rows]

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        run, now = json.dumps([source_run_id, scope]), int(time.time())
        with self._db:
            self._db.execute("DELETE FROM claim WHERE run = ? AND until < ?", (run, now))
            row = (run, new_run_id, now + 900)
            self._db.execute("INSERT OR IGNORE INTO claim VALUES (?, ?, ?)", row)
            [(holder,)] = self._db.execute("SELECT holder FROM claim WHERE run = ?", [run])
        return {"granted": holder == new_run_id, "holder": holder}

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        row = (json.dumps([source_run_id, scope]), new_run_id)
        with self._db:
            self._db.execute("DELETE FROM claim WHERE run = ? AND holder = ?", row)


class _Monotonic(Bare):
    """Claims expire by `time.monotonic`, so the kit must wait in real time."""

    def __init__(self, ttl_s):
        super().__init__()
        self._ttl_s, self._claims = ttl_s, {}

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        holder, until = self._claims.get((source_run_id, scope), (new_run_id, 0))
        if holder != new_run_id and time.monotonic() < until:
            return {"granted": False, "holder": None}
        self._claims[source_run_id, scope] = (new_run_id, time.monotonic() + self._ttl_s)
        return {"granted": True}


def open_real_time(claim_ttl_ms):
    yield _Monotonic(claim_ttl_ms / 1000)


def open_unreachable_ttl():
    return _Monotonic(3600)


class _FilePerEntry:
    """Takes a `path` but declares `shared = False`. Names over the file name limit raise."""

    shared = False

    def __init__(self, path):
        self._path, self._lock = path, threading.Lock()

    def _get_directory(self, run_id, scope):
        return self._path / scope.encode().hex() / run_id.encode().hex()

    def append(self, run_id, scope, entry):
        directory = self._get_directory(run_id, scope)
        with self._lock:
            os.makedirs(directory, exist_ok=True)
            (directory / f"{_get_ordinal(entry):010}").write_text(json.dumps(entry))

    def load(self, run_id, scope):
        with self._lock:
            files = sorted(self._get_directory(run_id, scope).glob("*"))
            return [json.loads(file.read_text()) for file in files]


@contextlib.contextmanager
def open_file_per_entry(path):
    yield _FilePerEntry(path)
