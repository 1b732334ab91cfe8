"""Stores of every kind with one fault each, named `<kind>_<fault>`.

Each keeps a log of its writes, and answers a call by applying the log to a new reference store.
The replay files hold line numbers of this file, so add code only at its end.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import threading
import time

from pytest_sema import reference

INTERFACES = {
    "journal": ("WorkflowJournal", "load append resume_claim release_resume_claim"),
    "runs": ("WorkflowRun", "put get update list_by_scope reap"),
    "checkpoints": ("Checkpoint", "put get resolve expire list_by_scope"),
    "agents": ("BackgroundAgent", "put get update delete_if list_by_scope reap"),
    "tool_results": ("ToolResult", "put get"),
}
READ_METHODS = ("load", "get", "list_by_scope")
PROCESS_LOCK = threading.Lock()


class MemoryLog:
    def __init__(self, clock, claim_ttl_ms):
        self.clock, self.ttl_ms = clock, claim_ttl_ms
        self.text, self.lock = "", threading.Lock()

    def acquire_lock(self):
        return self.lock

    def read_log(self):
        return self.text

    def write_log(self, text, line):
        self.text = text + line

    def call(self, method, args, kwargs):
        with self.acquire_lock():
            text = self.read_log()
            line = json.dumps([self.clock(), method, args, kwargs]) + "\n"
            result = apply_log(self.reference_class, self.ttl_ms, text + line)
            if method not in READ_METHODS:
                self.write_log(text, line)
            return result


def apply_log(reference_class, ttl_ms, text):
    now = result = None
    is_journal = hasattr(reference_class, "resume_claim")
    store = reference_class(lambda: now, ttl_ms) if is_journal else reference_class()
    for line in text.splitlines():
        now, method, args, kwargs = json.loads(line)
        result = getattr(store, method)(*args, **kwargs)
    return result


class KeepsOneWrite(MemoryLog):
    def write_log(self, text, line):
        self.text = line


class KeepsFortyWrites(MemoryLog):
    def write_log(self, text, line):
        self.text = "".join(text.splitlines(keepends=True)[-39:]) + line


class HalvesTtl(MemoryLog):
    def __init__(self, clock, claim_ttl_ms):
        super().__init__(clock, claim_ttl_ms // 2)


class HasNoLock(MemoryLog):
    def acquire_lock(self):
        return contextlib.nullcontext()


class SleepsWithNoLock(HasNoLock):
    def write_log(self, text, line):
        time.sleep(0.005)
        self.text = text + line


class AsyncLog(MemoryLog):
    async def call(self, method, args, kwargs):
        await asyncio.sleep(0)
        return super().call(method, args, kwargs)


class LosesLogOnCancel(MemoryLog):
    async def call(self, method, args, kwargs):
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            self.text = "truncated\n"
            raise
        return super().call(method, args, kwargs)


class FileLog(MemoryLog):
    def __init__(self, path, clock, claim_ttl_ms):
        super().__init__(clock, claim_ttl_ms)
        self.log_path = path / "log"

    @contextlib.contextmanager
    def acquire_lock(self):
        with self.log_path.with_name("lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield

    def read_log(self):
        return self.log_path.read_text() if self.log_path.exists() else ""

    def write_log(self, text, line):
        temporary_path = self.log_path.with_name(f"log-{os.getpid()}")
        temporary_path.write_text(text + line)
        temporary_path.replace(self.log_path)


class LocksOneProcess(FileLog):
    def acquire_lock(self):
        return PROCESS_LOCK


class TruncatesBeforeWrite(FileLog):
    def write_log(self, text, line):
        self.log_path.write_text("truncated\n")
        super().write_log(text, line)


class AppendsInPlace(FileLog):
    def write_log(self, text, line):
        with self.log_path.open("ab", buffering=0) as log_file:
            log_file.write(line.encode())


VARIANTS = {
    "correct": FileLog,
    "correct_async": AsyncLog,
    "sequential": KeepsOneWrite,
    "loop": KeepsFortyWrites,
    "ttl": HalvesTtl,
    "scheduled_race": HasNoLock,
    "free_race": SleepsWithNoLock,
    "cancel": LosesLogOnCancel,
    "process": LocksOneProcess,
    "kill": TruncatesBeforeWrite,
    "tear": AppendsInPlace,
}


def make_method(method, is_async):
    def call(self, *args, **kwargs):
        return self.call(method, args, kwargs)

    async def call_async(self, *args, **kwargs):
        return await self.call(method, args, kwargs)

    return call_async if is_async else call


for kind, (interface, methods) in INTERFACES.items():
    for variant, base in VARIANTS.items():
        is_async = base in (AsyncLog, LosesLogOnCancel)
        members = {method: make_method(method, is_async) for method in methods.split()}
        members["reference_class"] = getattr(reference, f"InMemory{interface}Store")
        globals()[f"{kind}_{variant}"] = type(f"{kind}_{variant}", (base,), members)
