"""A journal that implements the protocol of docs/protocol.md, with none of its optional features.

pytest '--sema-store=journal=exec:python3 docs/examples/exec_journal.py'
"""

import json
import sqlite3
import sys
import time

# The write of user_version fails if SQLite fell back to opening the file read-only.
SCHEMA = """
BEGIN IMMEDIATE;
PRAGMA user_version = 1;
CREATE TABLE IF NOT EXISTS entries (run, scope, n, entry, UNIQUE (run, scope, n));
CREATE TABLE IF NOT EXISTS claims (run, scope, holder, until, UNIQUE (run, scope));
COMMIT;
"""


class Journal:
    def __init__(self, arguments):
        self.ttl_ms = arguments["claimTtlMs"]
        self.db = sqlite3.connect(f"{arguments['path']}/db", timeout=60, isolation_level=None)
        try:
            self.db.executescript(SCHEMA)
        except sqlite3.Error:
            self.db.close()  # An open transaction would block every other handle.
            raise

    def call(self, method, args, now):
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            return self.dispatch(self.db.execute, method, args, now)

    def dispatch(self, sql, method, args, now):
        match method, args:
            case "load", [run, scope]:
                rows = sql("SELECT entry FROM entries WHERE (run, scope) = (?, ?) ORDER BY n", args)
                return [json.loads(entry) for (entry,) in rows]
            case "append", [run, scope, entry]:
                row = run, scope, int(entry["callKey"].split(":")[0]), json.dumps(entry)
                sql("REPLACE INTO entries VALUES (?, ?, ?, ?)", row)
            case "resumeClaim", [{"sourceRunId": run, "scope": scope, "newRunId": new}]:
                query = "SELECT holder FROM claims WHERE (run, scope) = (?, ?) AND until > ?"
                (holder,) = sql(query, (run, scope, now)).fetchone() or (new,)
                if holder != new:
                    return {"granted": False, "holder": holder}
                sql("REPLACE INTO claims VALUES (?, ?, ?, ?)", (run, scope, new, now + self.ttl_ms))
                return {"granted": True}
            case "releaseResumeClaim", [{"sourceRunId": run, "scope": scope, "newRunId": new}]:
                sql("DELETE FROM claims WHERE (run, scope, holder) = (?, ?, ?)", (run, scope, new))
        return None


def serve(handles, request):
    if request["op"] == "open":
        handles[request["handle"]] = Journal(request["arguments"])
        return None
    if request["op"] == "close":
        return handles.pop(request["handle"]).db.close()
    now = request.get("now", time.time() * 1000)
    return handles[request["handle"]].call(request["method"], request["args"], now)


def main():
    handles = {}
    print(json.dumps({"hello": 1}), flush=True)
    for request in map(json.loads, sys.stdin):
        try:
            reply = {"result": serve(handles, request)}
        except Exception as error:
            reply = {"error": {"message": repr(error)}}
        print(json.dumps({"id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    main()
