// Correct stores that ignore an argument, or that are correct only by how Node schedules tasks.

import fs from "node:fs";
import { setImmediate } from "node:timers/promises";

import { Journal, Runs, ToolResults } from "../baseline/memory.mjs";

export const ignoresTheClock = (options) => new Journal({ ...options, clock: undefined });
export const ignoresTheLifetime = (options) => new Journal({ ...options, claimTtlMs: 90_000 });
export const ignoresTheCap = (options) => new Journal({ ...options, maxResultBytes: Infinity });
export const ignoresEverything = () => new Journal();
export const hasItsOwnClock = (options) =>
  new Journal({ ...options, clock: () => performance.now() });

export function statesItsOwnLimits({ clock }) {
  const limits = { claimTtlMs: 45_000, maxResultBytes: 2_000_000 };
  return Object.assign(new Journal({ clock, ...limits }), limits);
}

/** Each call resumes in its own macrotask, so no call interleaves with its microtasks. */
export class AwaitsWithinOneMacrotask extends Journal {
  async resumeClaim(claim) {
    await setImmediate();
    const holder = await this.getOtherHolder(claim);
    return holder === undefined ? this.grant(claim) : { granted: false, holder };
  }
}

export class QueuesItsClaims extends Journal {
  #tail = Promise.resolve();

  #enqueue(operation) {
    return (this.#tail = this.#tail.then(operation));
  }

  resumeClaim(claim) {
    return this.#enqueue(async () => {
      const holder = this.getOtherHolder(claim);
      await new Promise((resolve) => setTimeout(resolve));
      return holder === undefined ? this.grant(claim) : { granted: false, holder };
    });
  }

  releaseResumeClaim(claim) {
    return this.#enqueue(() => super.releaseResumeClaim(claim));
  }
}

export class WritesToStdout extends ToolResults {
  get(ref) {
    console.log({ id: 1, result: ref });
    fs.writeSync(1, "no newline");
    return super.get(ref);
  }
}

function deepFreeze(value) {
  if (value instanceof Object) Object.values(Object.freeze(value)).forEach(deepFreeze);
  return value;
}

export class ReturnsFrozenRows extends Runs {
  async get(id) {
    return deepFreeze(this.rows.get(id));
  }
}

/** Writes part of a buffer at a position, as a torn write must too. For one process at a time. */
export class WritesAtAPosition {
  constructor({ path }) {
    this.fd = fs.openSync(`${path}/log`, fs.constants.O_CREAT | fs.constants.O_RDWR);
  }

  #readCompleteLines() {
    const bytes = Buffer.alloc(fs.fstatSync(this.fd).size);
    fs.readSync(this.fd, bytes, { position: 0 });
    return bytes.subarray(0, bytes.lastIndexOf("\n") + 1);
  }

  put(ref, text) {
    const line = Buffer.from(`??${JSON.stringify([ref, text])}\n`);
    fs.writeSync(this.fd, line, 2, line.length - 2, this.#readCompleteLines().length);
  }

  get(ref) {
    const lines = this.#readCompleteLines().toString().split("\n").slice(0, -1);
    return lines.map((line) => JSON.parse(line)).find(([key]) => key === ref)?.[1];
  }

  close() {
    fs.closeSync(this.fd);
  }
}

const byNamespace = new Map();

export function sharedWithinTheProcess({ namespace }) {
  if (!byNamespace.has(namespace)) byNamespace.set(namespace, new ToolResults());
  return byNamespace.get(namespace);
}
