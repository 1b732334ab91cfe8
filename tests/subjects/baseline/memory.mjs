// A correct in-memory store of each kind. The faulty JavaScript stores extend these.

const copy = structuredClone;
const makeKey = (...parts) => JSON.stringify(parts);
const compareNewestFirst = (a, b) => b.createdAt - a.createdAt;
const makeConflictError = (kind) =>
  Object.assign(new Error("exists"), { code: `${kind}.already_exists` });

export class Journal {
  runs = new Map();
  claims = new Map();

  constructor({ clock = Date.now, claimTtlMs = 3_600_000, maxResultBytes = 2 ** 20 } = {}) {
    this.limits = { clock, claimTtlMs, maxResultBytes };
  }

  getEntries(runId, scope) {
    const key = makeKey(runId, scope);
    if (!this.runs.has(key)) this.runs.set(key, new Map());
    return this.runs.get(key);
  }

  getSize(result) {
    return Buffer.byteLength(JSON.stringify(result));
  }

  async load(runId, scope) {
    return [...this.getEntries(runId, scope)].sort(([a], [b]) => a - b).map(([, e]) => copy(e));
  }

  async append(runId, scope, entry) {
    if (this.getSize(entry.result) > this.limits.maxResultBytes) return;
    this.getEntries(runId, scope).set(parseInt(entry.callKey), copy(entry));
  }

  locator() {
    return undefined;
  }

  getOtherHolder({ sourceRunId, newRunId, scope }) {
    const { holder, until } = this.claims.get(makeKey(sourceRunId, scope)) ?? {};
    return holder !== newRunId && until > this.limits.clock() ? holder : undefined;
  }

  grant({ sourceRunId, newRunId, scope }) {
    const until = this.limits.clock() + this.limits.claimTtlMs;
    this.claims.set(makeKey(sourceRunId, scope), { holder: newRunId, until });
    return { granted: true };
  }

  async resumeClaim(claim) {
    const holder = this.getOtherHolder(claim);
    return holder === undefined ? this.grant(claim) : { granted: false, holder };
  }

  async releaseResumeClaim({ sourceRunId, newRunId, scope }) {
    const key = makeKey(sourceRunId, scope);
    if (this.claims.get(key)?.holder === newRunId) this.claims.delete(key);
  }
}

function summarize(run) {
  const { id, scope, status, name, description, originatingSessionId } = run;
  return {
    ...{ id, scope, status, name, description, originatingSessionId },
    agentFailures: run.agentFailures || undefined,
    currentPhase: run.phases.at(-1)?.title,
    phaseCount: run.phases.length,
    agentCount: run.agents.length,
    tokens: run.stats.tokens + run.stats.nested.tokens,
    startedAt: run.startedAt,
    endedAt: run.endedAt,
    createdAt: run.createdAt,
  };
}

function selectReapable(terminal, now, { maxAgeMs = Infinity, keep = Infinity } = {}) {
  const isOld = ({ createdAt, endedAt = createdAt }) => endedAt < now - maxAgeMs;
  return terminal.sort(compareNewestFirst).filter((row, rank) => rank >= keep || isOld(row));
}

export class Runs {
  rows = new Map();

  selectScope(scope) {
    return [...this.rows.values()].filter((run) => run.scope === scope);
  }

  async put(id, run) {
    if (this.rows.has(id)) throw makeConflictError("workflow_run");
    this.rows.set(id, copy(run));
  }

  async get(id) {
    return copy(this.rows.get(id)) ?? null;
  }

  async update(id, scope, run, expect) {
    const current = this.rows.get(id);
    const rev = current?.rev ?? 0;
    if (current?.scope !== scope || (expect && expect.rev !== rev)) return false;
    this.rows.set(id, { ...copy(run), rev: rev + 1 });
    return true;
  }

  async listByScope(scope, { status, limit, session } = {}) {
    return this.selectScope(scope)
      .filter((run) => status === undefined || run.status === status)
      .filter((run) => session === undefined || run.originatingSessionId === session)
      .sort(compareNewestFirst)
      .slice(0, limit)
      .map(summarize);
  }

  async reap(scope, now, policy) {
    const terminal = this.selectScope(scope).filter((run) => run.status !== "running");
    return selectReapable(terminal, now, policy).filter((run) => this.rows.delete(run.id)).length;
  }
}

export class Checkpoints {
  #rows = new Map();

  #settle(token, scope, change) {
    const row = this.#rows.get(token);
    const isPending = row?.scope === scope && row.status === "pending";
    if (isPending) Object.assign(row, copy(change));
    return isPending;
  }

  async put(token, checkpoint) {
    if (this.#rows.has(token)) throw makeConflictError("checkpoint");
    this.#rows.set(token, copy(checkpoint));
  }

  get = async (token) => copy(this.#rows.get(token));
  expire = async (token, scope) => this.#settle(token, scope, { status: "expired" });
  resolve = async (token, scope, decision) =>
    this.#settle(token, scope, { status: "resolved", decision });
  listByScope = async (scope) =>
    copy([...this.#rows.values()].filter((row) => row.scope === scope && row.status === "pending"));
}

export async function agents() {
  const rows = new Map();
  const selectScope = (scope) => [...rows.values()].filter((row) => row.scope === scope);
  const hasRev = (handle, scope, rev) => rows.get(makeKey(handle, scope))?.rev === rev;
  const write = (row, rev) => rows.set(makeKey(row.handle, row.scope), { ...copy(row), rev });
  return {
    async put(record) {
      const key = makeKey(record.handle, record.scope);
      if (rows.has(key)) throw makeConflictError("background_agent");
      write(record, 0);
    },
    get: async (handle, scope) => copy(rows.get(makeKey(handle, scope))),
    update: async (handle, scope, record, { rev }) =>
      hasRev(handle, scope, rev) && Boolean(write(record, rev + 1)),
    deleteIf: async (handle, scope, { rev }) =>
      hasRev(handle, scope, rev) && rows.delete(makeKey(handle, scope)),
    listByScope: async (scope) => copy(selectScope(scope).sort(compareNewestFirst)),
    async reap(scope, now, policy = {}) {
      const isTerminal = (row) => !["running", "parked"].includes(row.status);
      const terminal = selectScope(scope).filter(isTerminal);
      const reapable = selectReapable(terminal, now, policy);
      for (const row of reapable) rows.delete(makeKey(row.handle, scope));
      const failed = { status: "failed", stoppedBy: "system", error: "no heartbeat" };
      for (const row of selectScope(scope)) {
        if (row.status === "running" && row.updatedAt < now - policy.staleRunningMaxAgeMs) {
          write({ ...row, ...failed, endedAt: now, updatedAt: now }, row.rev + 1);
        }
      }
      return reapable.length;
    },
  };
}

export class ToolResults {
  texts = new Map();

  put(ref, text) {
    if (!this.texts.has(ref)) this.texts.set(ref, text);
  }

  get(ref) {
    return this.texts.get(ref);
  }
}
