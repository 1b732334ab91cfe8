// Correct tool-result stores on Node's thread pool and on `node:sqlite`.

import { createHash, randomUUID } from "node:crypto";
import fs from "node:fs/promises";
import { DatabaseSync } from "node:sqlite";

export class FileResults {
  constructor({ path }) {
    this.path = path;
  }

  getFile(ref) {
    return `${this.path}/${createHash("sha256").update(JSON.stringify(ref)).digest("hex")}`;
  }

  writeFile(file, text) {
    return fs.writeFile(file, text);
  }

  async link(source, target) {
    try {
      await fs.link(source, target);
    } catch (error) {
      if (error.code !== "EEXIST") throw error;
    }
  }

  async put(ref, text) {
    const temporaryFile = `${this.path}/${randomUUID()}.tmp`;
    try {
      await this.writeFile(temporaryFile, JSON.stringify(text));
      await this.link(temporaryFile, this.getFile(ref));
    } finally {
      await fs.rm(temporaryFile, { force: true });
    }
  }

  async get(ref) {
    try {
      return JSON.parse(await fs.readFile(this.getFile(ref), "utf8"));
    } catch (error) {
      if (error.code !== "ENOENT") throw error;
    }
  }
}

export class SqliteResults {
  constructor({ path }) {
    this.db = new DatabaseSync(`${path}/results.db`, { timeout: 60_000 });
    this.db.exec("PRAGMA synchronous = OFF");
    this.db.exec("CREATE TABLE IF NOT EXISTS results (ref TEXT PRIMARY KEY, text TEXT)");
  }

  put(ref, text) {
    const statement = this.db.prepare("INSERT OR IGNORE INTO results VALUES (?, ?)");
    statement.run(JSON.stringify(ref), JSON.stringify(text));
  }

  get(ref) {
    const row = this.db.prepare("SELECT text FROM results WHERE ref = ?").get(JSON.stringify(ref));
    return row && JSON.parse(row.text);
  }

  close() {
    this.db.close();
  }
}
