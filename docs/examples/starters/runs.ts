// A run store to start from: pytest --sema-store=runs.ts:Store

import type { WorkflowRun, WorkflowRunStore, WorkflowRunSummary } from "./sema.d.ts";

type ListOptions = { status?: string; limit?: number; session?: string };
type ReapOptions = { maxAgeMs?: number; keep?: number };

function summarizeRun(run: WorkflowRun): WorkflowRunSummary {
  const { id, scope, status, startedAt, createdAt, endedAt } = run;
  const { name, description, originatingSessionId } = run;
  return {
    ...{ id, scope, status, startedAt, createdAt, endedAt },
    ...{ name, description, originatingSessionId },
    agentFailures: run.agentFailures || undefined,
    currentPhase: run.phases.at(-1)?.title,
    phaseCount: run.phases.length,
    agentCount: run.agents.length,
    tokens: run.stats.tokens + run.stats.nested.tokens,
  };
}

export class Store implements WorkflowRunStore {
  #runs = new Map<string, WorkflowRun & { rev: number }>();

  async put(runId: string, run: WorkflowRun) {
    if (this.#runs.has(runId)) {
      throw Object.assign(new Error(`${runId} exists`), { code: "workflow_run.already_exists" });
    }
    this.#runs.set(runId, { ...structuredClone(run), rev: 0 });
  }

  async get(runId: string) {
    return structuredClone(this.#runs.get(runId));
  }

  async update(runId: string, scope: string, run: WorkflowRun, { rev }: { rev?: number } = {}) {
    const current = this.#runs.get(runId);
    if (current?.scope !== scope || (rev !== undefined && rev !== current.rev)) return false;
    this.#runs.set(runId, { ...structuredClone(run), rev: current.rev + 1 });
    return true;
  }

  async listByScope(scope: string, { status, limit, session }: ListOptions = {}) {
    return this.#listNewestFirst(scope)
      .filter((run) => status === undefined || run.status === status)
      .filter((run) => session === undefined || run.originatingSessionId === session)
      .slice(0, limit)
      .map(summarizeRun);
  }

  async reap(scope: string, now: number, options: ReapOptions = {}) {
    const { maxAgeMs = Infinity, keep = Infinity } = options;
    const expired = this.#listNewestFirst(scope)
      .filter((run) => run.status !== "running")
      .filter((run, index) => index >= keep || (run.endedAt ?? run.createdAt) < now - maxAgeMs);
    for (const run of expired) this.#runs.delete(run.id);
    return expired.length;
  }

  #listNewestFirst(scope: string) {
    const runs = [...this.#runs.values()].filter((run) => run.scope === scope);
    return runs.sort((a, b) => b.createdAt - a.createdAt);
  }
}
