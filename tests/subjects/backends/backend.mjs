import { appendFileSync, existsSync, mkdirSync, rmSync } from "node:fs";

import { Journal, Runs } from "../baseline/memory.mjs";
import { FileRuns } from "../../../docs/examples/file_stores.ts";

export class MemoryBackend {
  constructor(options) {
    this.journal = new Journal(options);
    this.runs = new Runs(options);
    this.settings = {};
  }
}

export function connect({ directory, namespace }) {
  const path = `${directory}/${namespace}`;
  if (!existsSync(path)) throw new Error(`${namespace} is not migrated`);
  return { runs: new FileRuns({ path }) };
}

export async function* migrate({ directory, namespace }) {
  mkdirSync(`${directory}/${namespace}`);
  appendFileSync(`${directory}/events.log`, `setup ${namespace}\n`);
  yield;
  appendFileSync(`${directory}/events.log`, `cleanup ${namespace}\n`);
  rmSync(`${directory}/${namespace}`, { recursive: true });
}

export function migrateFixed({ directory }) {
  mkdirSync(`${directory}/fixed`);
  appendFileSync(`${directory}/events.log`, "setup fixed\n");
  return () => appendFileSync(`${directory}/events.log`, "cleanup fixed\n");
}
