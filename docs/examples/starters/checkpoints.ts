// A checkpoint store to start from: pytest --sema-store=checkpoints.ts:Store

import type { Checkpoint, CheckpointStore } from "./sema.d.ts";

const isPending = (checkpoint: Checkpoint, scope: string) =>
  checkpoint.scope === scope && checkpoint.status === "pending";

export class Store implements CheckpointStore {
  #checkpoints = new Map<string, Checkpoint>();

  async put(token: string, checkpoint: Checkpoint) {
    if (this.#checkpoints.has(token)) {
      throw Object.assign(new Error(`${token} exists`), { code: "checkpoint.already_exists" });
    }
    this.#checkpoints.set(token, structuredClone(checkpoint));
  }

  async get(token: string) {
    return structuredClone(this.#checkpoints.get(token));
  }

  async resolve(token: string, scope: string, decision: Record<string, unknown>) {
    return this.#updatePending(token, scope, { status: "resolved", decision });
  }

  async expire(token: string, scope: string) {
    return this.#updatePending(token, scope, { status: "expired" });
  }

  async listByScope(scope: string) {
    return [...this.#checkpoints.values()]
      .filter((checkpoint) => isPending(checkpoint, scope))
      .map(({ token }) => ({ token }));
  }

  #updatePending(token: string, scope: string, changes: Partial<Checkpoint>) {
    const checkpoint = this.#checkpoints.get(token);
    if (!checkpoint || !isPending(checkpoint, scope)) return false;
    Object.assign(checkpoint, structuredClone(changes));
    return true;
  }
}
