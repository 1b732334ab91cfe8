"""Correct workflow engines that share no logic with the reference."""

import asyncio
import contextlib
import json
import uuid
import weakref
import zlib
from types import SimpleNamespace

import attrs

from pytest_sema.reference import create_workflow_run, journal_oversize_tombstone
from pytest_sema.reference.abort import AbortSignal

_ACTIVE = set()
_LOCAL_CLAIMS = weakref.WeakKeyDictionary()


class InlineEngine:
    """It raises every failure, and writes a run's row once, some seconds after the run."""

    def __init__(self, runner, journal, runs, *, clock):
        self.runner, self.journal, self.runs, self.clock = runner, journal, runs, clock
        self.recorded, self.calls, self.stopped_by, self.has_failed_append = [], 0, None, False

    async def run(self, script, options):
        self.options, status = options, "failed"
        if {options.run_id, options.resume_from_run_id} & _ACTIVE:
            raise RuntimeError("the run or its source is active")
        if await self.journal.load(options.run_id, options.scope):
            raise RuntimeError("the run has a journal")
        async with self._hold_claim():
            _ACTIVE.add(options.run_id)
            stop_listening = options.signal.add_listener(asyncio.current_task().cancel)
            try:
                async with asyncio.timeout(options.total_timeout_ms / 1000):
                    value = await script(self)
                if self.has_failed_append:
                    raise RuntimeError("an append failed")
                status = "completed"
            finally:
                _ACTIVE.discard(options.run_id)
                stop_listening()
                self.writer = asyncio.create_task(self._record_run(status))
        return SimpleNamespace(status=status, value=value)

    def agent(self, spec):
        identity = json.dumps(spec.to_record(), sort_keys=True)
        key = f"{self.calls}:{zlib.crc32(identity.encode())}"
        self.calls += 1
        entry = self.recorded.pop(0) if self.recorded else None
        if not entry or entry["callKey"] != key or entry["result"]["status"] != "completed":
            self.stopped_by = self.stopped_by or (entry and entry["result"].get("errorCode"))
            self.recorded, entry = [], None
        return self._run_call(key, spec, entry)

    def parallel(self, specs):
        return asyncio.gather(*map(self.agent, specs))

    async def _run_call(self, key, spec, entry):
        result = entry["result"] if entry else await self.runner.run_task(spec)
        await self._append(await asyncio.to_thread(dict, callKey=key, result=result))
        return result

    async def _append(self, entry):
        try:
            await self.journal.append(self.options.run_id, self.options.scope, entry)
        except Exception:
            self.has_failed_append = True
            raise

    @contextlib.asynccontextmanager
    async def _hold_claim(self):
        source, scope = self.options.resume_from_run_id, self.options.scope
        async with contextlib.AsyncExitStack() as exit_stack:
            if source and hasattr(self.journal, "resume_claim"):
                key = {"source_run_id": source, "new_run_id": self.options.run_id, "scope": scope}
                if not (verdict := await self.journal.resume_claim(**key))["granted"]:
                    raise RuntimeError(f"the claim is held by {verdict.get('holder')!r}")
                exit_stack.push_async_callback(self._release, key)
            elif source:
                local_claims = _LOCAL_CLAIMS.setdefault(self.journal, set())
                if (source, scope) in local_claims:
                    raise RuntimeError("the claim is held here")
                local_claims.add((source, scope))
                exit_stack.callback(local_claims.remove, (source, scope))
            self.recorded = await self.journal.load(source, scope) if source else []
            yield

    async def _release(self, key):
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.journal.release_resume_claim(**key), 30)

    async def _record_run(self, status):
        await asyncio.sleep(5)
        now, run_id = self.clock.now(), self.options.run_id
        run = {"id": run_id, "scope": self.options.scope, "status": status}
        times = {"createdAt": now, "startedAt": now, "endedAt": now}
        empty_fields = {"phases": [], "agents": [], "stats": {"tokens": 0, "nested": {"tokens": 0}}}
        await self.runs.put(run_id, run | times | empty_fields)


class ReportingEngine(InlineEngine):
    """It has the optional members too, and rewrites its row every 30 seconds, without a rev."""

    async def run(self, script, options):
        options = attrs.evolve(
            options,
            run_id=options.run_id or uuid.uuid4().hex,
            total_timeout_ms=options.total_timeout_ms or 10**9,
            signal=options.signal or AbortSignal(),
        )
        self.row = create_workflow_run(id=options.run_id, scope=options.scope, status="running")
        self.row |= {"name": options.name, "description": options.description, "endedAt": None}
        self.row |= {"originatingSessionId": options.originating_session_id}
        self.row |= {"createdAt": self.clock.now(), "startedAt": self.clock.now()}
        self.row |= {"phases": [], "agents": [], "stats": {"tokens": 0, "nested": {"tokens": 0}}}
        self.results, self.is_stored = [], False

        async def run_with_reporter(context):
            reporter = asyncio.create_task(self._report_progress())
            try:
                return await script(context)
            finally:
                reporter.cancel()
                self.row["endedAt"] = self.clock.now()

        result = await super().run(run_with_reporter, options)
        locator = getattr(self.journal, "locator", None)
        result.diagnostics = f"See {locator and await locator(options.run_id, options.scope)}."
        result.run_id, result.replay_stop = options.run_id, self.stopped_by
        return result

    def phase(self, title):
        self.row["phases"].append({"title": title})

    async def _append(self, entry):
        self.results.append(result := entry["result"])
        if (size := len(json.dumps(result))) > 1_000_000:
            entry = entry | {"result": journal_oversize_tombstone(result, size)}
        await super()._append(entry)

    async def _report_progress(self):
        while True:
            await asyncio.sleep(30)
            await self._write_row(self.row | {"endedAt": None})

    async def _record_run(self, status):
        stats = [result["stats"] for result in self.results]
        nested = {"tokens": sum(usage.get("nested", {}).get("tokens", 0) for usage in stats)}
        totals = {"tokens": sum(usage["tokens"] for usage in stats), "nested": nested}
        await self._write_row(self.row | {"status": status, "stats": totals})

    async def _write_row(self, row):
        statuses = [result["status"] for result in self.results]
        row["agents"] = [{"status": status} for status in statuses]
        row["agentFailures"] = statuses.count("failed")
        with contextlib.suppress(Exception):
            if self.is_stored:
                await self.runs.update(row["id"], row["scope"], row)
            else:
                await self.runs.put(row["id"], row)
                self.is_stored = True
