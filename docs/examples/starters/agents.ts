// A background-agent store to start from: pytest --sema-store=agents.ts:Store

import type { AgentRecord, BackgroundAgentStore } from "./sema.d.ts";

type ReapOptions = { maxAgeMs?: number; keep?: number; staleRunningMaxAgeMs?: number };

const makeKey = (scope: string, handle: string) => JSON.stringify([scope, handle]);

export class Store implements BackgroundAgentStore {
  #rows = new Map<string, AgentRecord & { rev: number }>();

  async put(record: AgentRecord) {
    const key = makeKey(record.scope, record.handle);
    if (this.#rows.has(key)) {
      throw Object.assign(new Error(`${key} exists`), { code: "background_agent.already_exists" });
    }
    this.#rows.set(key, { ...structuredClone(record), rev: 0 });
  }

  async get(handle: string, scope: string) {
    return structuredClone(this.#rows.get(makeKey(scope, handle)));
  }

  async update(handle: string, scope: string, record: AgentRecord, { rev }: { rev: number }) {
    const key = makeKey(scope, handle);
    if (this.#rows.get(key)?.rev !== rev) return false;
    this.#rows.set(key, { ...structuredClone(record), rev: rev + 1 });
    return true;
  }

  async deleteIf(handle: string, scope: string, { rev }: { rev: number }) {
    const key = makeKey(scope, handle);
    return this.#rows.get(key)?.rev === rev && this.#rows.delete(key);
  }

  async listByScope(scope: string) {
    return structuredClone(this.#listNewestFirst(scope));
  }

  async reap(scope: string, now: number, options: ReapOptions = {}) {
    const { maxAgeMs = Infinity, keep = Infinity, staleRunningMaxAgeMs = Infinity } = options;
    const rows = this.#listNewestFirst(scope);
    const expired = rows
      .filter((row) => row.status !== "running" && row.status !== "parked")
      .filter((row, index) => index >= keep || (row.endedAt ?? row.createdAt) < now - maxAgeMs);
    for (const row of expired) this.#rows.delete(makeKey(scope, row.handle));
    for (const row of rows) {
      if (row.status === "running" && row.updatedAt < now - staleRunningMaxAgeMs) {
        Object.assign(row, { status: "failed", stoppedBy: "system", error: "It timed out." });
        Object.assign(row, { endedAt: now, updatedAt: now, rev: row.rev + 1 });
      }
    }
    return expired.length;
  }

  #listNewestFirst(scope: string) {
    const rows = [...this.#rows.values()].filter((row) => row.scope === scope);
    return rows.sort((a, b) => b.createdAt - a.createdAt);
  }
}
