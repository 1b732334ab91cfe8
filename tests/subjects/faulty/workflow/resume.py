"""Faulty workflow engines, and stores that break a correct one."""

import asyncio

import attrs

from pytest_sema.reference import InMemoryWorkflowJournalStore, InMemoryWorkflowRunStore
from pytest_sema.reference.workflow import ClaimLease, ProcessGuard, Replay, WorkflowEngine
from tests.support.faults import register_component_fault


def register_fault(clause):
    return register_component_fault(f"workflow.{clause}", component="workflow_engine")


def register_journal_fault(clause):
    return register_component_fault(f"workflow.{clause}", kind="journal")


@register_fault("resume.never-forks")
def guards_only_its_own_runs(runner, journal, runs, *, clock):
    return WorkflowEngine(runner, journal, runs, clock=clock, guard=ProcessGuard())


@register_fault("resume.never-forks")
class HasNoFallbackForClaims(WorkflowEngine):
    def new_lease(self, key):
        return ClaimLease(self.journal, ProcessGuard(), key)


@register_fault("resume.claims-in-the-store")
class ClaimsOnlyInItsProcess(WorkflowEngine):
    def new_lease(self, key):
        return ClaimLease(None, self.guard, key)


@register_fault("resume.frees-claim")
class KeepsTheClaimWhenCancelled(WorkflowEngine):
    async def run(self, script, options):
        caller = asyncio.current_task()

        class Lease(ClaimLease):
            async def release(self):
                if not caller.cancelling():
                    await super().release()

        self.new_lease = lambda key: Lease(self.journal, self.guard, key)
        return await super().run(script, options)


@register_fault("resume.frees-claim")
class KeepsTheClaimWhenTheLoadFails(WorkflowEngine):
    def new_lease(self, key):
        self.lease = super().new_lease(key)
        return self.lease

    async def load_replay(self, source_run_id, scope):
        release, self.lease._release = self.lease._release, None
        replay = await super().load_replay(source_run_id, scope)
        self.lease._release = release
        return replay


@register_fault("resume.release-is-bounded")
def waits_a_week_for_the_release(runner, journal, runs, *, clock):
    return WorkflowEngine(runner, journal, runs, clock=clock, release_timeout_ms=604_800_000)


@register_fault("replay.unchanged-runs-nothing")
class NeverReplays(WorkflowEngine):
    async def load_replay(self, source_run_id, scope):
        await super().load_replay(source_run_id, scope)
        return Replay([])


def _make_replay_loader(replay_class):
    async def load_replay(self, source_run_id, scope):
        return replay_class(await self.journal.load(source_run_id, scope))

    return load_replay


class _ContinuesAfterAMiss(Replay):
    def take(self, call_key):
        self.stop = None
        return super().take(call_key)


class _AcceptsFailures(Replay):
    def get_stop_reason(self, call_key, entry):
        reason = super().get_stop_reason(call_key, entry)
        return None if reason == "failed" else reason


@register_fault("replay.exact-prefix")
class ReplaysPastAChange(WorkflowEngine):
    load_replay = _make_replay_loader(_ContinuesAfterAMiss)


@register_fault("replay.exact-prefix")
class ReplaysAFailure(WorkflowEngine):
    load_replay = _make_replay_loader(_AcceptsFailures)


@register_fault("replay.journaled-again")
class JournalsOnlyWhatItRan(WorkflowEngine):
    async def append(self, run_id, scope, entry):
        if entry["result"]["taskId"].startswith(f"{run_id}-"):
            await super().append(run_id, scope, entry)


@register_fault("run.true-outcome")
class SwallowsAFailedAppend(WorkflowEngine):
    async def append(self, run_id, scope, entry):
        await asyncio.gather(super().append(run_id, scope, entry), return_exceptions=True)


@register_fault("run.true-outcome")
class IgnoresTheTimeout(WorkflowEngine):
    async def run(self, script, options):
        return await super().run(script, attrs.evolve(options, total_timeout_ms=None))


@register_journal_fault("replay.own-scope-only")
class LoadIgnoresTheScope(InMemoryWorkflowJournalStore):
    def load(self, run_id, scope):
        owner = next(
            (journal_scope for journal_scope, run in self._journals if run == run_id), scope
        )
        return super().load(run_id, owner)


@register_journal_fault("replay.own-scope-only")
class ClaimIgnoresTheScope(InMemoryWorkflowJournalStore):
    def resume_claim(self, *, scope, **key):
        return super().resume_claim(scope="", **key)

    def release_resume_claim(self, *, scope, **key):
        super().release_resume_claim(scope="", **key)


@register_journal_fault("resume.never-forks")
class GrantsEveryClaim(InMemoryWorkflowJournalStore):
    def resume_claim(self, **key):
        return {"granted": True}


@register_journal_fault("resume.frees-claim")
class ReleaseDoesNothing(InMemoryWorkflowJournalStore):
    def release_resume_claim(self, **key):
        pass


@register_journal_fault("replay.unchanged-runs-nothing")
class LosesTheResultText(InMemoryWorkflowJournalStore):
    def append(self, run_id, scope, entry):
        super().append(run_id, scope, entry | {"result": entry["result"] | {"result": None}})


@register_component_fault("workflow.run.recorded", kind="runs")
class UpdateKeepsTheStatus(InMemoryWorkflowRunStore):
    def update(self, run_id, scope, run, **expected):
        status = (self.get(run_id) or run)["status"]
        return super().update(run_id, scope, run | {"status": status}, **expected)


@register_component_fault("runtime.call.no-error", kind="runs", part="workflow-resume")
class RefusesARunWithAgents(InMemoryWorkflowRunStore):
    """The engine suppresses this error, so only the machine reports it."""

    def update(self, run_id, scope, run, **expected):
        if run["agents"]:
            raise TypeError("cannot bind a list")
        return super().update(run_id, scope, run, **expected)
