// Serves a JavaScript store over the protocol of docs/protocol.md. It knows no contract.
// Run as: node adapter.mjs FILE EXPORT REQUESTS_FD REPLIES_FD
//
// A watched call pauses only where Node itself could delay it, so every schedule is feasible:
// around an async file operation, at the end of a sleep, and before a socket write. Microtasks
// cannot be preempted, so the next call is instead started a chosen number of microtask turns
// later. A handle in a dedicated process also pauses at sync file operations and native calls,
// by blocking the whole process.

import { AsyncLocalStorage } from "node:async_hooks";
import fs from "node:fs";
import { createRequire, syncBuiltinESMExports } from "node:module";
import net from "node:net";
import { basename } from "node:path";
import timers from "node:timers/promises";
import { fileURLToPath, pathToFileURL } from "node:url";
import { inspect } from "node:util";

const [file, exportName, requestsFd, repliesFd] = process.argv.slice(2);
const { fstatSync, ftruncateSync, readSync, writeFileSync: writeFile, writeSync } = fs;
const syncWriters = { write: writeSync, writev: fs.writevSync, writeFile, appendFile: writeFile };
const DEFAULT_TURN_COUNT = 3;
const MAX_TURN_COUNT = 16;
const MAX_RESULT_DEPTH = 64;
// Objects that share their children can encode to a size that is exponential in their number.
const MAX_REPEATED_OBJECTS = 1_000_000;

function fail(reason) {
  writeSync(2, `${reason}\n`);
  process.exit(1);
}

/** Reports a bug in this file and exits, so that it is not attributed to the store. */
function failInternally(error) {
  try {
    writeLine(JSON.stringify({ internalError: String(error?.stack ?? error) }));
  } finally {
    killSelf();
  }
}

/** For code that runs inside a store's call: its exceptions never reach the store's frames. */
const guardHook = (hook) => (...args) => {
  try {
    return hook(...args);
  } catch (error) {
    // The store's own recursion can exhaust the stack in any function.
    if (error instanceof RangeError && /call stack/.test(error.message)) throw error;
    failInternally(error);
  }
};

/** `read` accesses a value from the store, whose getters and proxy traps may throw. */
function readOr(fallback, read) {
  try {
    return read();
  } catch {
    return fallback;
  }
}

const killSelf = () => process.kill(process.pid, "SIGKILL");
const getFrames = (error) =>
  readOr("", () => String(error?.stack ?? ""))
    .split("\n")
    .filter((line) => /^\s+at /.test(line) && !/\bnode:|<anonymous>\)$/.test(line))
    .filter((line) => !line.includes(import.meta.url))
    .map((line) => line.trim());
const formatSummary = (error) =>
  readOr("an error that cannot be printed", () =>
    Error.isError(error) ? `${error.name}: ${error.message}` : inspect(error),
  );
const formatError = (error) => [formatSummary(error), ...getFrames(error).slice(0, 3)].join("\n  ");

// Values

const isJsonValue = (value) =>
  typeof value === "object"
    ? value === null || Array.isArray(value) || {}.toString.call(value) === "[object Object]"
    : typeof value === "string" || typeof value === "boolean" || Number.isFinite(value);

/** Plain JSON.stringify hides a Date as text and NaN as null, and throws on a cycle. */
function encodeReply(reply) {
  const ancestors = [];
  const seen = new Set();
  let repeatCount = 0;
  const replace = guardHook((holder, value, converted) => {
    if (value === undefined && !Array.isArray(holder)) return undefined;
    if (!readOr(false, () => isJsonValue(value))) {
      return { $notJson: readOr(typeof value, () => inspect(value, { depth: 0 }).slice(0, 200)) };
    }
    if (typeof converted === "bigint") return { $notJson: "a BigInt" };
    if (typeof converted !== "object" || converted === null) return converted;
    while (ancestors.length && ancestors.at(-1) !== holder) ancestors.pop();
    if (seen.has(converted)) {
      if (ancestors.includes(converted)) return { $notJson: "a circular reference" };
      if (++repeatCount > MAX_REPEATED_OBJECTS) return { $notJson: "a repeated object" };
    }
    if (ancestors.length > MAX_RESULT_DEPTH) return { $notJson: "nested too deeply" };
    seen.add(converted);
    ancestors.push(converted);
    return converted;
  });
  return JSON.stringify(reply, function (key, converted) {
    return replace(this, this[key], converted);
  });
}

function scramble(root) {
  const values = new Set([root]);
  for (const value of values) {
    if (typeof value !== "object" || value === null) continue;
    // Reflect.set ignores frozen objects. A store may freeze values, or wrap them in a proxy.
    for (const item of readOr([], () => Object.values(value))) values.add(item);
    readOr(false, () =>
      Array.isArray(value)
        ? Reflect.set(value, value.length, { title: "scrambled" })
        : Reflect.set(value, "scrambled", true),
    );
  }
}

// Preemption points

const watches = new AsyncLocalStorage();
const resumers = new Map();
let tearAt = null;

/** Counts a point of the running call. Returns the message to send if it must stop there. */
const visitPoint = guardHook(([at, source], afterEffect, watch = watches.getStore()) => {
  if (!watch?.isEnabled) return null;
  if (tearAt !== null) killSelf();
  const nth = (watch.hitCounts[at] = (watch.hitCounts[at] ?? 0) + 1);
  const point = [at, nth, source, (performance.now() - watch.startTime) / 1000, afterEffect];
  watch.total += 1;
  if (watch.record) watch.trail.push(point);
  const isStop = ([name, n]) => (name === "*" ? n === watch.total : name === at && n === nth);
  return (watch.stops?.some(isStop) ?? true) ? { id: watch.id, paused: point } : null;
});

const getLocation = guardHook((operation) => {
  const matches = getFrames(new Error()).map((frame) => /((?:file:\/)?\/.*):(\d+):\d+/.exec(frame));
  const [, url, line] = matches.find((match) => match && !match[1].includes("/node_modules/")) ?? [];
  const source = url?.startsWith("file:") ? fileURLToPath(url) : url;
  return source ? [`${basename(source)}:${line}`, source] : [operation, ""];
});

const pause = guardHook((stop, resume) => {
  resumers.set(stop.id, [...(resumers.get(stop.id) ?? []), resume]);
  write(JSON.stringify(stop));
});

const waitForResume = (stop) => new Promise((resume) => pause(stop, resume));

const blockAt = guardHook((location, afterEffect) => {
  const stop = visitPoint(location, afterEffect);
  let blocked = stop !== null;
  if (blocked) pause(stop, () => (blocked = false));
  for (const buffer = blocked && Buffer.alloc(65536); blocked; ) {
    try {
      receive(buffer.subarray(0, readSync(+requestsFd, buffer) || killSelf()), setImmediate);
    } catch (error) {
      if (error.code !== "EAGAIN") throw error;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 0.5);
    }
  }
});

/** Leaves the file as if the process had died when this write took it to `tearAt` bytes. */
function tearWriteIfRequested(name, descriptor, ...args) {
  const fd = descriptor?.fd ?? descriptor;
  const writer = syncWriters[name.replace("Sync", "")];
  if (tearAt === null || !writer || !Number.isInteger(fd) || fd < 3) return;
  const before = fstatSync(fd).size;
  try {
    watches.run(undefined, writer, fd, ...args);
    ftruncateSync(fd, Math.max(before, Math.min(tearAt, fstatSync(fd).size)));
  } finally {
    killSelf();
  }
}

/** Replaces `owner[name]` with `around` inside watched calls. */
function intercept(owner, name, around) {
  owner[name] = new Proxy(owner[name], {
    apply(original, self, args) {
      const watch = watches.getStore();
      const run = (...others) => original.apply(self, others.length ? others : args);
      return watch?.isEnabled ? around({ name, self, args, run, watch }) : run();
    },
  });
}

function aroundSync({ name, args, run, watch }) {
  if (!watch.alone || args[0] === 1 || args[0] === 2) return run();
  const location = getLocation(name);
  blockAt(location, false);
  tearWriteIfRequested(name, ...args);
  try {
    return run();
  } finally {
    blockAt(location, true);
  }
}

async function aroundPromise({ name, self, args, run }) {
  const location = getLocation(name);
  let stop = visitPoint(location, false);
  if (stop) await waitForResume(stop);
  tearWriteIfRequested(name, self, ...args);
  try {
    return await run();
  } finally {
    if ((stop = visitPoint(location, true))) await waitForResume(stop);
  }
}

function aroundCallback({ name, args, run }) {
  const callback = args.at(-1);
  if (typeof callback !== "function" || name === "exists") return run();
  const start = () => {
    tearWriteIfRequested(name, ...args.slice(0, -1));
    return new Promise((done) => run(...args.slice(0, -1), (...results) => done(results)));
  };
  aroundPromise({ name, args, run: start }).then((results) => callback(...results), callback);
}

/** A whole-file write is an open, which may truncate the file, and then a write. */
function splitOpenAndWrite(open, flag) {
  return ({ name, args: [path, data, options], run }) => {
    if (typeof path !== "string" && !(path instanceof URL)) return run();
    const opened = open(path, options?.flag ?? flag, options?.mode ?? 0o666);
    if (name.endsWith("Sync")) {
      try {
        return run(opened, data, options);
      } finally {
        fs.closeSync(opened);
      }
    }
    return opened.then((handle) => handle[name](data, options).finally(() => handle.close()));
  };
}

function aroundTimer({ name, args: [callback, ...rest], run, watch }) {
  // Only a promise's own resolver: any other callback may have been cleared in the meantime.
  if (callback?.name !== "" || !String(callback).includes("[native code]")) return run();
  const location = getLocation(name);
  const pauseThenResolve = (value) => {
    const stop = visitPoint(location, true, watch);
    return stop ? pause(stop, () => callback(value)) : callback(value);
  };
  return run(pauseThenResolve, ...rest);
}

function aroundSocketWrite({ self, run }) {
  const stop = visitPoint(getLocation("a socket write"), true);
  if (stop) {
    self.cork();
    pause(stop, () => (tearAt === null ? self.uncork() : killSelf()));
  }
  return run();
}

const listMethods = (owner) =>
  Object.entries(Object.getOwnPropertyDescriptors(owner ?? {}))
    .filter(([name, { value }]) => typeof value === "function" && name !== "constructor")
    .map(([name]) => name);

async function installPoints() {
  const sample = await fs.promises.open(process.execPath);
  const fileHandle = Object.getPrototypeOf(sample);
  await sample.close();
  for (const name of listMethods(fs).filter((method) => `${method}Sync` in fs)) {
    intercept(fs, name, aroundCallback);
    intercept(fs, `${name}Sync`, aroundSync);
    if (name in fs.promises && name !== "glob") intercept(fs.promises, name, aroundPromise);
    if (name in fileHandle) intercept(fileHandle, name, aroundPromise);
  }
  for (const [name, flag] of [["writeFile", "w"], ["appendFile", "a"]]) {
    intercept(fs, `${name}Sync`, splitOpenAndWrite(fs.openSync, flag));
    intercept(fs.promises, name, splitOpenAndWrite(fs.promises.open, flag));
  }
  for (const name of ["setTimeout", "setImmediate"]) {
    intercept(globalThis, name, aroundTimer);
    intercept(timers, name, aroundPromise);
  }
  intercept(net.Socket.prototype, "write", aroundSocketWrite);
  syncBuiltinESMExports();

  const { dlopen } = process;
  process.dlopen = (addon, ...rest) => {
    dlopen(addon, ...rest);
    for (const { prototype } of listMethods(addon.exports).map((name) => addon.exports[name])) {
      const isWritable = (name) => Object.getOwnPropertyDescriptor(prototype, name).writable;
      for (const name of listMethods(prototype).filter(isWritable)) {
        intercept(prototype, name, (call) => aroundSync({ ...call, args: [] }));
      }
    }
  };
}

// Time

const RealDate = Date;
const realNow = Date.now;
let shift = 0;
Date.now = () => realNow() + shift;

if (globalThis.Temporal) {
  const { Now } = Temporal;
  const { instant, timeZoneId } = Now;
  const getInstant = () => instant().add({ milliseconds: shift });
  const getZoned = (zone = timeZoneId()) => getInstant().toZonedDateTimeISO(zone);
  Object.assign(Now, {
    instant: getInstant,
    zonedDateTimeISO: getZoned,
    plainDateTimeISO: (zone) => getZoned(zone).toPlainDateTime(),
    plainDateISO: (zone) => getZoned(zone).toPlainDate(),
    plainTimeISO: (zone) => getZoned(zone).toPlainTime(),
  });
}

function setTime(handle, request) {
  handle.now = request.now;
  shift = request.shift ?? 0;
  if (shift && globalThis.Date === RealDate) {
    globalThis.Date = new Proxy(RealDate, {
      construct: (date, args, as) => Reflect.construct(date, args.length ? args : [date.now()], as),
    });
  }
}

// The store

const isTypeScript = (path) => /\.[cm]?ts$/.test(path);

/** Whether `error` comes from a limit of Node's type stripping that tsx does not have. */
function needsTsx(error) {
  if (/^ERR_(UNSUPPORTED_(TYPESCRIPT|NODE_MODULES_TYPE|DIR_IMPORT)|UNKNOWN_FILE)/.test(error?.code)) {
    return true;
  }
  if (error?.code === "ERR_MODULE_NOT_FOUND" && error.url) {
    const path = fileURLToPath(error.url);
    const sources = [path.replace(/\.([cm]?)js$/, ".$1ts"), `${path}.ts`, `${path}.js`];
    return sources.some((source) => fs.existsSync(source));
  }
  // A type that is imported as a value, a decorator, or `import` in a CommonJS package.
  return error instanceof SyntaxError && error.code !== "ERR_INVALID_TYPESCRIPT_SYNTAX";
}

async function importStore() {
  const url = pathToFileURL(file);
  if (!isTypeScript(file)) return import(url);
  const require = createRequire(file);
  if (require.resolve.paths("tsx").some((directory) => fs.existsSync(`${directory}/tsx`))) {
    await import(pathToFileURL(require.resolve("tsx")));
    return import(url);
  }
  return import(url).catch((error) => {
    if (!needsTsx(error)) throw error;
    const cause = formatSummary(error).split("\n")[0];
    fail(`${cause}\nNode cannot load this TypeScript natively: run \`npm install -D tsx\` there.`);
  });
}

async function loadFactory() {
  const module = await importStore();
  const names = exportName.split(".");
  // What a CommonJS file exports may be found only under `default`.
  const exported = names[0] in module ? module : { ...module.default, ...module };
  let [owner, factory] = [undefined, exported];
  // The names that remain are those of an attribute of what the factory builds.
  while (names.length && (typeof factory !== "function" || typeof factory[names[0]] === "function")) {
    [owner, factory] = [factory, factory?.[names.shift()]];
  }
  if (typeof factory !== "function") {
    const available = Object.keys(exported).filter((name) => typeof exported[name] === "function");
    fail(`it exports no class or function ${exportName}, only: ${available.join(", ") || "nothing"}.`);
  }
  const isClass = /^class\b/.test(factory) || listMethods(factory.prototype).length > 0;
  const build = (options) => (isClass ? new factory(options) : factory.call(owner, options));
  return { isClass, build, attributePath: names };
}

function listInherited(value, listOwn) {
  const isEnd = !value || value === Object.prototype;
  return isEnd ? [] : [...listOwn(value), ...listInherited(Object.getPrototypeOf(value), listOwn)];
}

function describeMembers(backend) {
  const names = listInherited(backend, Object.getOwnPropertyNames);
  const members = names.map((name) => [name, readOr(null, () => backend[name])]);
  const objects = members.filter(([, value]) => value && typeof value === "object");
  return Object.fromEntries(
    objects.map(([name, value]) => [name, readOr([], () => listInherited(value, listMethods))]),
  );
}

function describeStore({ store, backend, generator }, attributeNames, usedArguments) {
  const methods = listInherited(store, listMethods);
  if (typeof backend?.destroy === "function") methods.push("destroy");
  const values = attributeNames.map((name) => [name, store?.[name] ?? backend?.[name]]);
  const primitives = Object.fromEntries(values.filter(([, value]) => Object(value) !== value));
  const $factory = {
    attribute: attributePath.join(".") || undefined,
    members: describeMembers(store),
    cleanup: Boolean(generator ?? getCloser(backend)),
    arguments: usedArguments,
  };
  return { methods, attributes: { ...primitives, $factory }, isClass };
}

/** A setup may return its clean-up as a function. */
const getCloser = (backend) =>
  backend?.close ??
  backend?.[Symbol.asyncDispose] ??
  backend?.[Symbol.dispose] ??
  (typeof backend === "function" ? backend : undefined);

const handles = new Map();
const operations = {
  async open(request, handle) {
    const options = { ...request.arguments, clock: () => handle.now ?? Date.now() };
    const usedArguments = [];
    const get = (_, name) => (usedArguments.push(String(name)), options[name]);
    handle.backend = await build(request.describe ? new Proxy(options, { get }) : options);
    if (/Generator\]$/.test({}.toString.call(handle.backend))) {
      handle.generator = handle.backend;
      handle.backend = (await handle.generator.next()).value;
    }
    handle.store = attributePath.reduce((outer, name) => {
      if (outer?.[name] == null) throw new TypeError(`the backend has no attribute ${name}`);
      return outer[name];
    }, handle.backend);
    return request.describe && describeStore(handle, request.describe, usedArguments);
  },
  call({ method, args, undefined: paths = [] }, { store }) {
    for (const path of paths) {
      path.slice(0, -1).reduce((outer, key) => outer[key], args)[path.at(-1)] = undefined;
    }
    return store[method](...args);
  },
  async close(request, { store, backend, generator }) {
    handles.delete(request.handle);
    try {
      if (request.destroy) await (backend.destroy ? backend : store).destroy();
    } finally {
      await (generator ? generator.next() : getCloser(backend)?.call(backend));
    }
  },
};

// Requests

function write(line) {
  if (tearAt !== null) killSelf();
  writeLine(line);
}

function writeLine(line) {
  const bytes = Buffer.from(`${line}\n`);
  for (let sent = 0; sent < bytes.length; ) sent += writeSync(+repliesFd, bytes, sent);
}

/** Returns the reply as text. */
async function executeRequest(request, watch) {
  const perform = () => operations[request.op](request, handles.get(request.handle));
  const reply = { id: request.id, trail: watch?.trail };
  const sentArguments = JSON.stringify(request.args);
  let text;
  try {
    reply.result = await (watch ? watches.run(watch, perform) : perform());
    text = encodeReply(reply);
  } catch (error) {
    const code = readOr(undefined, () => (typeof error.code === "string" ? error.code : undefined));
    const stack = getFrames(error).slice(0, 5).join("\n");
    const serialized = { message: formatSummary(error), code, stack };
    text = JSON.stringify({ ...reply, result: undefined, error: serialized });
  }
  if (watch) watch.isEnabled = false;
  if (readOr(null, () => JSON.stringify(request.args)) !== sentArguments) {
    text = `${text.slice(0, -1)},"args":${readOr(null, () => encodeReply(request.args))}}`;
  }
  if (request.scramble?.includes("arguments")) request.args.forEach((arg) => scramble(arg));
  if (request.scramble?.includes("result")) scramble(reply.result);
  return text;
}

// A call paused at a microtask turn starts when the next request arrives.
let startDeferredCall = null;

async function serve(request) {
  for (let turns = startDeferredCall?.() ?? 0; turns > 0; turns--) await null;
  if (!request.watch) return write(await executeRequest(request));

  const { id, watch: { stops, record, alone } } = request;
  const total = alone ? 0 : DEFAULT_TURN_COUNT;
  const turn = !alone && stops?.find(([at, nth]) => at === "turn" || (at === "*" && nth <= total));
  if (turn) {
    let reply;
    const start = () => {
      startDeferredCall = null;
      reply = executeRequest(request);
      return turn[1] - 1;
    };
    startDeferredCall = start;
    await waitForResume({ id, paused: ["turn", turn[1], "", 0] });
    if (!reply) start();
    return write(await reply);
  }
  const startTime = performance.now();
  const watch = { ...request.watch, id, total, startTime, isEnabled: true, hitCounts: {}, trail: [] };
  const reply = executeRequest(request, watch);
  if (record && !alone) {
    // A call that is still running after that is waiting for I/O, which has points of its own.
    let turns = 0;
    while (watch.isEnabled && turns < MAX_TURN_COUNT) await (turns += 1);
    const count = watch.isEnabled ? DEFAULT_TURN_COUNT : turns;
    const turnPoints = Array.from({ length: count }, (_, n) => ["turn", n + 1, "", 0]);
    const parsed = JSON.parse(await reply);
    return write(JSON.stringify({ ...parsed, trail: [...turnPoints, ...parsed.trail] }));
  }
  write(await reply);
}

let partialLine = "";
const lines = [];

const receive = guardHook((bytes, schedule = (work) => work()) => {
  const parts = bytes.toString("latin1").split("\n");
  parts[0] = partialLine + parts[0];
  partialLine = parts.pop();
  lines.push(...parts);
  while (lines.length) {
    const request = JSON.parse(lines.shift());
    if (request.op === "open") handles.set(request.handle, {});
    if (request.op === "open" || request.op === "clock") {
      setTime(handles.get(request.handle) ?? {}, request);
    }
    if (request.op === "resume") {
      const [resume, ...later] = resumers.get(request.id);
      later.length ? resumers.set(request.id, later) : resumers.delete(request.id);
      tearAt = request.tear ?? null;
      resume();
    } else if (request.op !== "clock") {
      schedule(() => watches.run(undefined, serve, request).catch(failInternally));
    }
  }
});

if (parseInt(process.versions.node) < 26) fail(`it needs Node 26, not ${process.version}.`);
Error.stackTraceLimit = 40;
process.on("uncaughtException", (error) => fail(`uncaught ${formatError(error)}`));
// The kit may delete a store's directory while its background work is still running.
process.on("unhandledRejection", (error) => writeSync(2, `unhandled ${formatError(error)}\n`));
await installPoints();
const { build, isClass, attributePath } = await loadFactory().catch((error) =>
  fail(`loading it threw ${formatError(error)}`),
);
new net.Socket({ fd: +requestsFd, writable: false }).on("data", receive).on("end", killSelf);
write(JSON.stringify({ hello: 1, features: ["args", "clock", "scramble", "watch"] }));
