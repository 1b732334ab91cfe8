import { DatabaseSync } from "node:sqlite";

/** Its check and its write are two transactions, inside native code. */
export class ChecksThenReplaces {
  constructor({ path }) {
    this.db = new DatabaseSync(`${path}/texts.db`, { timeout: 60000 });
    this.db.exec("PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS texts (ref PRIMARY KEY, text)");
  }
  get(ref) {
    const row = this.db.prepare("SELECT text FROM texts WHERE ref = ?").get(ref);
    return row ? JSON.parse(row.text) : null;
  }
  put(ref, text) {
    if (this.get(ref) !== null) return;
    this.db.prepare("REPLACE INTO texts VALUES (?, ?)").run(ref, JSON.stringify(text));
  }
  close() {
    this.db.close();
  }
}
