"""Workflow engines that resume correctly and violate another clause."""

import asyncio

import attrs

from pytest_sema.reference import MAX_JOURNAL_RESULT_BYTES
from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.workflow import ClaimLease, ProcessGuard, Replay, WorkflowEngine
from tests.subjects.correct.engines import InlineEngine, ReportingEngine
from tests.subjects.faulty.workflow.resume import register_fault


def _make_lease_factory(lease_class):
    return lambda self, key: lease_class(self.journal, self.guard, key)


class _ReleasesAnyway(ClaimLease):
    async def release(self):
        await self._release(**self.key)


class _ReleasesTwice(ClaimLease):
    async def release(self):
        await super().release()
        await super().release()


class _QuotesTheHolder(ClaimLease):
    async def acquire(self):
        try:
            await super().acquire()
        except Exception as error:
            raise RuntimeError(self._verdict.result().get("holder")) from error


class _HidesTheHolder(ClaimLease):
    async def acquire(self):
        try:
            await super().acquire()
        except Exception:
            raise RuntimeError("the source is being resumed") from None


@register_fault("claim.released-if-granted")
class ReleasesWhatItWasRefused(WorkflowEngine):
    new_lease = _make_lease_factory(_ReleasesAnyway)


@register_fault("claim.released-if-granted")
class ReleasesTwice(WorkflowEngine):
    new_lease = _make_lease_factory(_ReleasesTwice)


@register_fault("claim.refusal-names-holder")
class PrintsTheHolderRaw(WorkflowEngine):
    new_lease = _make_lease_factory(_QuotesTheHolder)


@register_fault("claim.refusal-names-holder")
class NeverNamesTheHolder(WorkflowEngine):
    new_lease = _make_lease_factory(_HidesTheHolder)


@register_fault("journal.keyed-by-spec")
class HashesOnlyTheObjective(InlineEngine):
    def agent(self, spec):
        return super().agent(attrs.evolve(spec, extras={}))


@register_fault("journal.failed-append-fails")
class LeavesAFailedAppendToTheScript(InlineEngine):
    has_failed_append = property(lambda self: False, lambda self, value: None)


@register_fault("journal.oversize-tombstone")
class SkipsAnOversizeResult(WorkflowEngine):
    async def append(self, run_id, scope, entry):
        if len(entry["result"]["result"]) < 1_000_000:
            await super().append(run_id, scope, entry)


@register_fault("journal.stop-says-oversize")
class TakesATombstoneForAFailure(ReportingEngine):
    stopped_by = property(lambda self: "failed", lambda self, value: None)


@register_fault("journal.located")
class KeepsTheLocatorToItself(WorkflowEngine):
    async def run(self, script, options):
        return attrs.evolve(await super().run(script, options), diagnostics=())


@register_fault("run.one-per-id")
def lets_two_runs_share_an_id(runner, journal, runs, *, clock):
    return WorkflowEngine(runner, journal, runs, clock=clock, guard=ProcessGuard())


@register_fault("run.ends-for-good")
class AbandonsItsScript(InlineEngine):
    async def run(self, script, options):
        return await super().run(lambda context: asyncio.shield(script(context)), options)


@register_fault("run.needs-no-options")
class ResumesUnderTheSourcesId(WorkflowEngine):
    async def run(self, script, options):
        result = await super().run(script, options)
        return attrs.evolve(result, run_id=options.resume_from_run_id or result.run_id)


@register_fault("record.shows-progress")
class ReportsOnlyAtTheEnd(ReportingEngine):
    async def _report_progress(self):
        pass


@register_fault("record.shows-progress")
class NeverCountsAFailure(ReportingEngine):
    async def _write_row(self, row):
        self.results = [result | {"status": "completed"} for result in self.results]
        await super()._write_row(row)


@register_fault("record.best-effort")
class FailsWithItsRunStore(InlineEngine):
    async def run(self, script, options):
        result = await super().run(script, options)
        await self.writer
        return result


@register_fault("run.keeps-a-finished-journal")
class AcceptsAFinishedRunId(WorkflowEngine):
    async def require_unused_id(self, run_id, scope):
        pass


@register_fault("journal.oversize-tombstone")
class CountsCharactersNotBytes(WorkflowEngine):
    async def append(self, run_id, scope, entry):
        is_oversize = len(compact_json(entry["result"])) > MAX_JOURNAL_RESULT_BYTES
        await (super() if is_oversize else self.journal).append(run_id, scope, entry)


class _LowercasesTheScope(ClaimLease):
    def __init__(self, journal, guard, key):
        super().__init__(journal, guard, key | {"scope": key["scope"].strip().lower()})


@register_fault("claim.released-if-granted")
class NormalizesTheClaimScope(WorkflowEngine):
    def new_lease(self, key):
        return _LowercasesTheScope(self.journal, self.guard, key)


@register_fault("journal.oversize-tombstone")
class MeasuresOnlyTheResultText(WorkflowEngine):
    async def append(self, run_id, scope, entry):
        has_text = entry["result"].get("result") is not None
        await (super() if has_text else self.journal).append(run_id, scope, entry)


@register_fault("journal.replayed-verbatim")
class ReplaysOnlyTruthyResults(WorkflowEngine):
    async def load_replay(self, source_run_id, scope):
        fields = "result", "structuredOutput", "errorCode"
        entries = await self.journal.load(source_run_id, scope)
        return Replay(entry for entry in entries if any(map(entry["result"].get, fields)))
