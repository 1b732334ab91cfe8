// Preloaded for --sema-cov, as `node --import=coverage.mjs?directory=DIRECTORY`. Before the process
// exits, it saves `{file: [[line, 0 or 1]]}` there, for the lines inside the store's functions.

import fs from "node:fs";
import { Session } from "node:inspector";
import { findSourceMap } from "node:module";
import { fileURLToPath } from "node:url";
import { isMainThread } from "node:worker_threads";

const { renameSync, writeFileSync } = fs;
const TOP_LEVEL = -1;
// A token that shows whether its line ran. Comments and strings are matched only to skip them.
const TOKEN = /\/\/.*|\/\*[^]*?\*\/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|`(?:\\.|[^`\\])*`|([\w$]+)/g;

const session = new Session();

/** A session on the current thread replies synchronously. */
function sendCommand(method, parameters) {
  let reply;
  session.post(method, parameters, (error, result) => (reply = { error, result }));
  if (reply.error) throw reply.error;
  return reply.result;
}

const toPath = (url) => (url.startsWith("file:") ? fileURLToPath(url) : url);
const isStoreFile = (path) =>
  path.startsWith("/") && !path.includes("/node_modules/") && !path.startsWith(import.meta.dirname);

/** Yields the file, line and status of each token. Under tsx, a source map gives the line. */
function* listTokens({ scriptId, url, functions }) {
  const source = sendCommand("Debugger.getScriptSource", { scriptId }).scriptSource;
  const sourceMap = findSourceMap(url);
  const statuses = new Int8Array(source.length).fill(TOP_LEVEL);
  // V8 lists a range before those that are nested in it, and the script's own function first.
  for (const { startOffset, endOffset, count } of functions.slice(1).flatMap((f) => f.ranges)) {
    statuses.fill(Math.min(count, 1), startOffset, endOffset);
  }
  let [line, lineStart] = [0, 0];
  let lineEnd = source.indexOf("\n");
  for (const { 1: word, index } of source.matchAll(TOKEN)) {
    while (lineEnd >= 0 && lineEnd < index) {
      [line, lineStart, lineEnd] = [line + 1, lineEnd + 1, source.indexOf("\n", lineEnd + 1)];
    }
    if (!word || statuses[index] === TOP_LEVEL) continue;
    const { originalSource = sourceMap ? "" : url, originalLine = line } =
      sourceMap?.findEntry(line, index - lineStart) ?? {};
    yield [toPath(originalSource), originalLine + 1, statuses[index]];
  }
}

function saveCoverage() {
  const { result: scripts } = sendCommand("Profiler.takePreciseCoverage");
  sendCommand("Debugger.enable");
  const statusesByFile = new Map();
  for (const script of scripts.filter(({ url }) => isStoreFile(toPath(url)))) {
    for (const [file, line, status] of listTokens(script)) {
      // The first token of a line decides its status.
      if (isStoreFile(file)) statusesByFile.getOrInsert(file, new Map()).getOrInsert(line, status);
    }
  }
  const entries = statusesByFile.entries().map(([file, statuses]) => [file, [...statuses]]);
  const path = `${new URL(import.meta.url).searchParams.get("directory")}/${process.pid}`;
  writeFileSync(path, JSON.stringify(Object.fromEntries(entries)));
  renameSync(path, `${path}.json`);
}

if (isMainThread) {
  session.connect();
  sendCommand("Profiler.enable");
  sendCommand("Profiler.startPreciseCoverage", { callCount: true, detailed: true });
  // The adapter exits by SIGKILL, which runs no exit handler.
  const { kill } = process;
  process.kill = (pid, signal) => {
    try {
      if (pid === process.pid && signal === "SIGKILL") saveCoverage();
    } finally {
      return kill.call(process, pid, signal);
    }
  };
}
