// A journal store to start from: pytest --sema-store=journal.ts:Store

import type { StoreOptions, WorkflowJournalEntry, WorkflowJournalStore } from "./sema.d.ts";

type ClaimRequest = { sourceRunId: string; newRunId: string; scope: string };

const makeKey = (scope: string, runId: string) => JSON.stringify([scope, runId]);

export class Store implements WorkflowJournalStore {
  #options: StoreOptions;
  #entries = new Map<string, Map<number, WorkflowJournalEntry>>(); // by run, then by ordinal
  #claims = new Map<string, { holder: string; expiresAt: number }>();

  constructor(options: StoreOptions) {
    this.#options = options;
  }

  async load(runId: string, scope: string) {
    const entries = [...(this.#entries.get(makeKey(scope, runId)) ?? [])];
    return entries.sort(([a], [b]) => a - b).map(([, entry]) => structuredClone(entry));
  }

  async append(runId: string, scope: string, entry: WorkflowJournalEntry) {
    const size = new TextEncoder().encode(JSON.stringify(entry.result)).length;
    if (size > this.#options.maxResultBytes) return;
    const entries = this.#entries.getOrInsert(makeKey(scope, runId), new Map());
    entries.set(parseInt(entry.callKey), structuredClone(entry));
  }

  async resumeClaim({ sourceRunId, newRunId, scope }: ClaimRequest) {
    const key = makeKey(scope, sourceRunId);
    const claim = this.#claims.get(key);
    const now = this.#options.clock();
    if (claim && claim.holder !== newRunId && now < claim.expiresAt) {
      return { granted: false, holder: claim.holder };
    }
    this.#claims.set(key, { holder: newRunId, expiresAt: now + this.#options.claimTtlMs });
    return { granted: true };
  }

  async releaseResumeClaim({ sourceRunId, newRunId, scope }: ClaimRequest) {
    const key = makeKey(scope, sourceRunId);
    if (this.#claims.get(key)?.holder === newRunId) this.#claims.delete(key);
  }
}
