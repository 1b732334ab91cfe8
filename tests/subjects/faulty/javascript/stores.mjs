// Stores with faults that are typical of JavaScript.
// __init__.py gives the clause that rejects each store.

import { createHash } from "node:crypto";
import fs from "node:fs";
import { readFile, rename, writeFile } from "node:fs/promises";

import { Journal, Runs, ToolResults } from "../../baseline/memory.mjs";

export class SortsOrdinalsAsText extends Journal {
  async load(runId, scope) {
    const entries = this.getEntries(runId, scope);
    return [...entries.keys()].sort().map((ordinal) => structuredClone(entries.get(ordinal)));
  }
}

export class MeasuresInCodeUnits extends Journal {
  getSize(result) {
    return JSON.stringify(result).length;
  }
}

export class AwaitsBetweenCheckAndSet extends Journal {
  async resumeClaim(claim) {
    const holder = await this.getOtherHolder(claim);
    return holder === undefined ? this.grant(claim) : { granted: false, holder };
  }
}

export const takesTheLifetimeForSeconds = (options) =>
  new Journal({ ...options, claimTtlMs: options.claimTtlMs * 1000 });

export const claimsNeverExpire = (options) => new Journal({ ...options, claimTtlMs: Infinity });

export class SpreadsForACopy extends Runs {
  async put(id, run) {
    await super.put(id, run);
    this.rows.set(id, { ...run });
  }
}

export class ReturnsItsOwnRow extends Runs {
  async get(id) {
    return this.rows.get(id) ?? null;
  }
}

export class TakesLimitZeroForNone extends Runs {
  listByScope(scope, opts) {
    return super.listByScope(scope, { ...opts, limit: opts?.limit || undefined });
  }
}

export class ForgetsToAwaitPut extends Runs {
  async put(id, run) {
    super.put(id, run);
  }
}

export class ThrowsWithoutACode extends Runs {
  async put(id, run) {
    if (this.rows.has(id)) throw new Error("workflow_run.already_exists");
    return super.put(id, run);
  }
}

export class RevivesDates extends Runs {
  async listByScope(scope, opts) {
    const summaries = await super.listByScope(scope, opts);
    return summaries.map((summary) => ({ ...summary, createdAt: new Date(summary.createdAt) }));
  }
}

export class TakesAKeyForAValue extends Runs {
  async listByScope(scope, opts) {
    const getName = ({ id }) => ("name" in this.rows.get(id) ? this.rows.get(id).name.trim() : "");
    return (await super.listByScope(scope, opts)).filter((summary) => getName(summary) !== null);
  }
}

export class SleepsInsideASweep extends Runs {
  async reap(scope, now, policy) {
    const before = Object.assign(new Runs(), { rows: new Map(this.rows) });
    const ids = [...this.rows.keys()];
    await before.reap(scope, now, policy);
    await new Promise((resolve) => setTimeout(resolve));
    return ids.filter((id) => !before.rows.has(id) && this.rows.delete(id)).length;
  }
}

export class ObjectAsAMap extends ToolResults {
  texts = {};

  put(ref, text) {
    if (!(ref in this.texts)) this.texts[ref] = text;
  }

  get(ref) {
    return this.texts[ref];
  }
}

export class TakesEmptyTextForNone extends ToolResults {
  get(ref) {
    return super.get(ref) || null;
  }
}

export class GoesThroughABuffer extends ToolResults {
  put(ref, text) {
    super.put(ref, Buffer.from(text).toString());
  }
}

export class NeverSettles extends ToolResults {
  get() {
    console.error("waiting for the pool");
    return new Promise(() => {});
  }
}

class OnFiles {
  constructor({ path }) {
    this.getPath = (ref) => `${path}/${createHash("sha1").update(ref).digest("hex")}`;
  }

  get(ref) {
    const file = this.getPath(ref);
    return fs.existsSync(file) ? JSON.parse(fs.readFileSync(file, "utf8")) : null;
  }
}

/** Atomic in one process, since nothing in it is async. */
export class ExistsSyncThenRenames extends OnFiles {
  put(ref, text) {
    const file = this.getPath(ref);
    if (fs.existsSync(file)) return;
    fs.writeFileSync(`${file}.${process.pid}`, JSON.stringify(text));
    fs.renameSync(`${file}.${process.pid}`, file);
  }
}

export class WritesInPlace extends OnFiles {
  async put(ref, text) {
    await writeFile(this.getPath(ref), JSON.stringify(text), { flag: "wx" }).catch(() => {});
  }
}

export class ReadsModifiesAndWritesOneFile extends OnFiles {
  async #readAll() {
    return new Map(JSON.parse(await readFile(this.getPath(""), "utf8").catch(() => "[]")));
  }

  async put(ref, text) {
    const temporaryPath = this.getPath(`${Math.random()}`);
    await writeFile(temporaryPath, JSON.stringify([[ref, text], ...(await this.#readAll())]));
    await rename(temporaryPath, this.getPath(""));
  }

  async get(ref) {
    return (await this.#readAll()).get(ref);
  }
}

/** Only a torn write exposes this fault. */
export class AppendsToALog extends OnFiles {
  put(ref, text) {
    fs.appendFileSync(this.getPath(""), `${JSON.stringify([ref, text])}\n`);
  }

  get(ref) {
    const log = fs.existsSync(this.getPath("")) ? fs.readFileSync(this.getPath(""), "utf8") : "";
    const rows = log.split("\n").filter(Boolean).map((line) => JSON.parse(line));
    return rows.find(([key]) => key === ref)?.[1];
  }
}

export const defaultsToSeconds = (options) => new Journal({ claimTtlMs: 3600, ...options });

export class ForgetsToCloseAFile extends ToolResults {
  get(ref) {
    fs.openSync(process.execPath);
    return super.get(ref);
  }
}

export class AssignsTheRevToItsArgument extends Runs {
  put(id, run) {
    return super.put(id, Object.assign(run, { rev: 0 }));
  }
}

export class DecodesEachChunk extends ToolResults {
  put(ref, text) {
    const bytes = Buffer.from(text);
    const starts = Array.from({ length: Math.ceil(bytes.length / 65536) }, (_, n) => n * 65536);
    return super.put(ref, starts.map((at) => bytes.toString("utf8", at, at + 65536)).join(""));
  }
}
