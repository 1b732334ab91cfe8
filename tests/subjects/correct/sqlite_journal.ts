// A journal on node:sqlite, with the tables and locking of docs/examples/sqlite_journal.py.

import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";

interface Options {
  path: string;
  clock: () => number;
  claimTtlMs?: number;
  maxResultBytes: number;
}
interface ClaimArgs {
  sourceRunId: string;
  newRunId: string;
  scope: string;
}

const encodeJson = (value: unknown) => Buffer.from(JSON.stringify(value));

export class SqliteJournal {
  #options: Options;
  #db: DatabaseSync;

  constructor(options: Options) {
    this.#options = options;
    this.#db = new DatabaseSync(join(options.path, "journal.db"), { timeout: 60_000 });
    this.#db.exec(`
      PRAGMA synchronous = off;
      BEGIN IMMEDIATE;
      CREATE TABLE IF NOT EXISTS entries (scope TEXT, run_id TEXT, ordinal INTEGER, entry BLOB,
        PRIMARY KEY (scope, run_id, ordinal));
      CREATE TABLE IF NOT EXISTS claims (scope TEXT, source_run_id TEXT, holder TEXT,
        expires_at INTEGER, PRIMARY KEY (scope, source_run_id));
      COMMIT`);
  }

  load(runId: string, scope: string) {
    return this.#db
      .prepare("SELECT entry FROM entries WHERE scope = ? AND run_id = ? ORDER BY ordinal")
      .all(scope, runId)
      .map(({ entry }) => JSON.parse(Buffer.from(entry as Uint8Array).toString()));
  }

  append(runId: string, scope: string, entry: { callKey: string; result: unknown }) {
    if (encodeJson(entry.result).length > this.#options.maxResultBytes) return;
    this.#db
      .prepare("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)")
      .run(scope, runId, parseInt(entry.callKey), encodeJson(entry));
  }

  resumeClaim({ sourceRunId, newRunId, scope }: ClaimArgs) {
    const now = this.#options.clock();
    const { changes } = this.#db
      .prepare(`
        INSERT INTO claims VALUES (?, ?, ?, ?)
        ON CONFLICT DO UPDATE SET holder = excluded.holder, expires_at = excluded.expires_at
        WHERE holder = excluded.holder OR expires_at <= ?`)
      .run(scope, sourceRunId, newRunId, now + (this.#options.claimTtlMs ?? 3_600_000), now);
    return { granted: changes > 0 };
  }

  releaseResumeClaim({ sourceRunId, newRunId, scope }: ClaimArgs) {
    this.#db
      .prepare("DELETE FROM claims WHERE scope = ? AND source_run_id = ? AND holder = ?")
      .run(scope, sourceRunId, newRunId);
  }

  close() {
    this.#db.close();
  }
}
