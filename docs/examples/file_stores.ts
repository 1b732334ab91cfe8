// A workflow journal and a run store on plain files, safe across processes and crashes.
//
//   pytest --sema-store=docs/examples/file_stores.ts:FileJournal \
//          --sema-store=docs/examples/file_stores.ts:FileRuns

import { createHash, randomUUID } from "node:crypto";
import { link, mkdir, open, readdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";

interface Options {
  path: string;
  clock?: () => number;
  claimTtlMs?: number;
  maxResultBytes?: number;
}
interface JournalEntry {
  callKey: string;
  result: unknown;
}
interface ResumeClaimArgs {
  sourceRunId: string;
  newRunId: string;
  scope: string;
}
interface ListOptions {
  status?: WorkflowRun["status"];
  limit?: number;
  session?: string;
}
interface WorkflowRun {
  id: string;
  scope: string;
  status: "running" | "completed" | "failed";
  createdAt: number;
  startedAt: number;
  endedAt?: number;
  rev?: number;
  name?: string;
  description?: string;
  originatingSessionId?: string;
  agentFailures?: number;
  phases: { title: string }[];
  agents: unknown[];
  stats: { tokens: number; nested: { tokens: number } };
}

const hashKey = (...key: string[]) =>
  createHash("sha256").update(JSON.stringify(key)).digest("hex");
const getErrorCode = (error: unknown) => (error as NodeJS.ErrnoException).code;

async function read<T>(file: string): Promise<T> {
  const text = await readFile(file, "utf8");
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw new Error(`${file} is damaged`, { cause });
  }
}

/** Only ENOENT means absence. Other programs' files, such as `.DS_Store`, are skipped. */
async function listNames(directory: string): Promise<string[]> {
  try {
    return (await readdir(directory)).filter((name) => !name.startsWith("."));
  } catch (error) {
    if (getErrorCode(error) === "ENOENT") return [];
    throw error;
  }
}

async function listNumbers(directory: string): Promise<number[]> {
  const numbers = (await listNames(directory)).filter((name) => /^\d+$/.test(name)).map(Number);
  return numbers.sort((a, b) => a - b);
}

async function syncDirectory(directory: string): Promise<void> {
  await using handle = await open(directory);
  await handle.sync();
}

/** Syncs a temporary file and then gives it its name, so a crash cannot expose a partial value. */
async function write(file: string, value: unknown, publish: typeof rename): Promise<void> {
  const directory = dirname(file);
  if (await mkdir(directory, { recursive: true })) {
    await syncDirectory(join(directory, ".."));
    await syncDirectory(join(directory, "../.."));
  }
  const temporaryFile = join(directory, `tmp-${randomUUID()}`);
  try {
    await writeFile(temporaryFile, JSON.stringify(value), { flush: true });
    await publish(temporaryFile, file);
  } finally {
    await rm(temporaryFile, { force: true });
  }
  await syncDirectory(directory);
}

/**
 * A value kept as numbered versions, where null is none. `link` fails if its target exists, so of
 * all who read one version only one can write the next. Old versions are never pruned.
 */
interface Cell<T> {
  directory: string;
  version: number;
  value: T | null;
}

async function readCell<T>(directory: string): Promise<Cell<T>> {
  const version = (await listNumbers(directory)).at(-1) ?? 0;
  const value = version ? await read<T>(join(directory, `${version}`)) : null;
  return { directory, version, value };
}

async function swap<T>({ directory, version }: Cell<T>, value: T | null): Promise<boolean> {
  try {
    await write(join(directory, `${version + 1}`), value, link);
    return true;
  } catch (error) {
    if (getErrorCode(error) === "EEXIST") return false;
    throw error;
  }
}

export class FileJournal {
  readonly #options: Required<Options>;

  constructor(options: Options) {
    this.#options = { clock: Date.now, claimTtlMs: 3_600_000, maxResultBytes: 2 ** 20, ...options };
  }

  locator(runId: string, scope: string): string {
    return join(this.#options.path, "entries", hashKey(scope, runId));
  }

  async load(runId: string, scope: string): Promise<JournalEntry[]> {
    const directory = this.locator(runId, scope);
    const entries: JournalEntry[] = [];
    for (const ordinal of await listNumbers(directory)) {
      entries.push(await read(join(directory, `${ordinal}`)));
    }
    return entries;
  }

  async append(runId: string, scope: string, entry: JournalEntry): Promise<void> {
    if (Buffer.byteLength(JSON.stringify(entry.result)) > this.#options.maxResultBytes) return;
    await write(join(this.locator(runId, scope), `${parseInt(entry.callKey)}`), entry, rename);
  }

  #readClaim({ sourceRunId, scope }: ResumeClaimArgs) {
    const directory = join(this.#options.path, "claims", hashKey(scope, sourceRunId));
    return readCell<{ holder: string; until: number }>(directory);
  }

  async resumeClaim(args: ResumeClaimArgs): Promise<{ granted: boolean; holder?: string }> {
    const { clock, claimTtlMs } = this.#options;
    for (;;) {
      const cell = await this.#readClaim(args);
      if (cell.value && cell.value.holder !== args.newRunId && cell.value.until > clock()) {
        return { granted: false, holder: cell.value.holder };
      }
      if (await swap(cell, { holder: args.newRunId, until: clock() + claimTtlMs })) {
        return { granted: true };
      }
    }
  }

  async releaseResumeClaim(args: ResumeClaimArgs): Promise<void> {
    for (;;) {
      const cell = await this.#readClaim(args);
      if (cell.value?.holder !== args.newRunId || (await swap(cell, null))) return;
    }
  }
}

function summarize(run: WorkflowRun) {
  const { phases, agents, stats } = run;
  const { id, scope, status, name, description, originatingSessionId } = run;
  return {
    ...{ id, scope, status, name, description, originatingSessionId },
    ...{ createdAt: run.createdAt, startedAt: run.startedAt, endedAt: run.endedAt },
    ...(run.agentFailures ? { agentFailures: run.agentFailures } : {}),
    currentPhase: phases.at(-1)?.title,
    phaseCount: phases.length,
    agentCount: agents.length,
    tokens: stats.tokens + stats.nested.tokens,
  };
}

export class FileRuns {
  readonly #directory: string;

  constructor({ path }: Options) {
    this.#directory = join(path, "runs");
  }

  #cell(id: string) {
    return readCell<WorkflowRun>(join(this.#directory, hashKey(id)));
  }

  async #listNewestFirst(scope: string) {
    const cells = [];
    for (const name of await listNames(this.#directory)) {
      const { value, ...cell } = await readCell<WorkflowRun>(join(this.#directory, name));
      if (value?.scope === scope) cells.push({ ...cell, value });
    }
    return cells.sort((a, b) => b.value.createdAt - a.value.createdAt);
  }

  async put(id: string, run: WorkflowRun): Promise<void> {
    const cell = await this.#cell(id);
    if (cell.value || !(await swap(cell, run))) {
      throw Object.assign(new Error(`run ${id} exists`), { code: "workflow_run.already_exists" });
    }
  }

  async get(id: string): Promise<WorkflowRun | null> {
    return (await this.#cell(id)).value;
  }

  async update(id: string, scope: string, run: WorkflowRun, expect?: { rev: number }) {
    for (;;) {
      const cell = await this.#cell(id);
      const rev = cell.value?.rev ?? 0;
      if (cell.value?.scope !== scope || (expect && expect.rev !== rev)) return false;
      if (await swap(cell, { ...run, rev: rev + 1 })) return true;
    }
  }

  async listByScope(scope: string, opts: ListOptions = {}) {
    return (await this.#listNewestFirst(scope))
      .map((cell) => cell.value)
      .filter((run) => opts.status === undefined || run.status === opts.status)
      .filter((run) => opts.session === undefined || run.originatingSessionId === opts.session)
      .slice(0, opts.limit)
      .map(summarize);
  }

  async reap(scope: string, now: number, opts: { maxAgeMs?: number; keep?: number } = {}) {
    const { maxAgeMs = Infinity, keep = Infinity } = opts;
    const cells = await this.#listNewestFirst(scope);
    const terminal = cells.filter((cell) => cell.value.status !== "running");
    let deleted = 0;
    for (const [rank, cell] of terminal.entries()) {
      const isOld = (cell.value.endedAt ?? cell.value.createdAt) < now - maxAgeMs;
      // A run that was written since it was read is not deleted.
      if ((rank >= keep || isOld) && (await swap(cell, null))) deleted += 1;
    }
    return deleted;
  }
}
