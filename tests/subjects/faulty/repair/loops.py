"""Faulty repair loops, and checkpoint stores that break a correct one."""

import asyncio
import copy
import math
import shlex
import struct

import attrs

from pytest_sema.reference import InMemoryCheckpointStore
from pytest_sema.reference.detached import call_guarded
from pytest_sema.reference.repair import RepairAttempt, RepairLoop
from pytest_sema.reference.repair.loop import Stop
from pytest_sema.reference.tasks import total_cost
from tests.support.faults import register_component_fault


def register_fault(clause, component="repair_loop"):
    """Registers a subclass of the loop as a `run_repair_loop`, or as a `resume_repair_loop`."""

    def register(loop):
        async def run(runner, spec, config, *checkpoint_and_decision):
            entry_method = loop.resume if checkpoint_and_decision else loop.run
            return await entry_method(loop(runner, spec, config), *checkpoint_and_decision)

        run.__name__ = loop.__name__
        return register_component_fault(clause, component=component)(run)

    return register


@register_fault("attempts.count.never-falls")
class ResumeResetsTheCount(RepairLoop):
    def seed(self, carried):
        return super().seed(carried) | {"attemptCount": 0}

    def internals(self):
        return attrs.evolve(super().internals(), repair_bundle=self.bundle)


@register_fault("attempts.count.never-falls")
class SuspensionUsesAnAttempt(RepairLoop):
    def internals(self):
        advanced_bundle = self.bundle | {"attemptCount": self.bundle["attemptCount"] + 1}
        return attrs.evolve(super().internals(), repair_bundle=advanced_bundle)


@register_fault("attempts.count.never-falls")
class KeepsItsBundleFromTheRunner(RepairLoop):
    def internals(self):
        return attrs.evolve(super().internals(), repair_bundle=None)


@register_fault("attempts.count.one-restart")
class RestartsTwice(RepairLoop):
    def after_verdict(self, verdict):
        stop = super().after_verdict(verdict)
        is_exhausted = stop and stop.error_code == "repair.attempts_exhausted"
        return self.ceiling_reached(self.max_attempts + 2) if is_exhausted else stop


@register_fault("attempts.count.one-restart")
class RestartsInTheOldSession(RepairLoop):
    def next_spec(self):
        session = self._legs[-1]["sessionId"] if self._legs else None
        return attrs.evolve(super().next_spec(), session_id=session)


@register_fault("attempts.count.ceiling-holds-on-resume")
class ResumeGrantsAnotherRestart(RepairLoop):
    def ceiling_reached(self, attempts_allowed):
        return super().ceiling_reached(self.max_attempts + 1)


@register_fault("attempts.count.non-finite-max")
class NanIsNoCeiling(RepairLoop):
    def attempt_ceiling(self):
        ceiling = super().attempt_ceiling()
        return math.nan if math.isnan(self.config.max_attempts) else ceiling


@register_fault("attempts.count.non-finite-max")
class NeverWarns(RepairLoop):
    def _warn(self, message):
        pass


@register_fault("attempts.spend.counted-once")
class ResumeWashesSpend(RepairLoop):
    def seed(self, carried):
        return super().seed(carried) | {"spentMicroUsd": 0}


@register_fault("attempts.spend.counted-once")
class FirstAttemptWashesSpend(RepairLoop):
    def internals(self):
        return attrs.evolve(super().internals(), repair_accounts=None)


@register_fault("attempts.spend.counted-once")
class OracleIsFree(RepairLoop):
    def attempt_cost(self, leg, verdict):
        return total_cost(leg["stats"])


@register_fault("attempts.spend.counted-once")
class NestedSpendCountsTwice(RepairLoop):
    def attempt_cost(self, leg, verdict):
        return super().attempt_cost(leg, verdict) + leg["stats"]["nested"]["costMicroUsd"]


@register_fault("attempts.spend.counted-once")
class ReportsItsOwnSpendAsNested(RepairLoop):
    def _result(self, stop):
        result = super()._result(stop)
        return attrs.evolve(result, stats={"nested": {"costMicroUsd": total_cost(result.stats)}})


@register_fault("attempts.time.active-only")
class ResumeRestartsTheTime(RepairLoop):
    def seed(self, carried):
        return super().seed(carried) | {"activeElapsedMs": 0}


@register_fault("attempts.time.active-only")
class CountsTheSuspension(RepairLoop):
    """Counts active time from the previous loop's end, which it stores on the clock."""

    def __init__(self, runner, spec, config):
        super().__init__(runner, spec, config)
        if config.resume_bundle and "activeElapsedMs" in config.resume_bundle:
            self._time_counted_until = config.clock.last_active

    def _result(self, stop):
        self.config.clock.last_active = self.config.clock.now()
        return super()._result(stop)


@register_fault("attempts.budget.stops-dispatch")
class SpendsUpToTheCeilingAndOnceMore(RepairLoop):
    def __init__(self, runner, spec, config):
        ceiling = config.cost_ceiling_micro_usd
        raised_config = attrs.evolve(config, cost_ceiling_micro_usd=ceiling and ceiling + 1)
        super().__init__(runner, spec, raised_config)


@register_fault("attempts.budget.stops-dispatch")
class TakesAZeroTimeoutForNone(RepairLoop):
    def __init__(self, runner, spec, config):
        timeout = config.total_timeout_ms or None
        super().__init__(runner, spec, attrs.evolve(config, total_timeout_ms=timeout))


@register_fault("attempts.bundle.reseeded-by-copy")
class AppendsToTheCallersLists(RepairLoop):
    def seed(self, carried):
        shared = {"rejectedHypotheses": carried["rejectedHypotheses"]} if carried else {}
        return super().seed(carried) | shared


@register_fault("attempts.bundle.reseeded-by-copy")
class ResumeForgetsWhatWasTried(RepairLoop):
    def seed(self, carried):
        return super().seed(carried) | {"rejectedHypotheses": []}


@register_fault("attempts.bundle.shape")
class KeepsEveryDiagnostic(RepairLoop):
    def record(self, leg, verdict):
        previous_diagnostics = list(self.bundle["diagnostics"])
        super().record(leg, verdict)
        self.bundle["diagnostics"] = [*previous_diagnostics, "another"]


@register_fault("attempts.bundle.shape")
class CarriesTheBaseline(RepairLoop):
    def seed(self, carried):
        return super().seed(carried) | {"baselinePassTests": []}


@register_fault("attempts.terminal.never-accepts")
class AcceptsAHiddenOraclesPass(RepairLoop):
    def after_verdict(self, verdict):
        is_trusted_pass = verdict.passed and verdict.tier == "trusted_hidden" and not verdict.flaky
        return Stop("fixed") if is_trusted_pass else super().after_verdict(verdict)


@register_fault("attempts.terminal.unprotected-runs-nothing")
class ProbeFailsOpen(RepairLoop):
    async def check_isolation(self):
        stop = await super().check_isolation()
        return stop if self.config.grader_env is self.config.worker_env else None


@register_fault("attempts.terminal.never-accepts")
class TakesASuspensionForExhaustion(RepairLoop):
    def _result(self, stop):
        code = stop.error_code and "repair.attempts_exhausted"
        return super()._result(attrs.evolve(stop, error_code=code))


@register_fault("attempts.bundle.feeds-the-fix-turn")
class TidiesTheTrace(RepairLoop):
    def next_spec(self):
        spec = super().next_spec()
        return attrs.evolve(spec, objective=spec.objective.replace("\t", " "))


@register_fault("attempts.bundle.feeds-the-fix-turn")
class KeepsTheFirstTrace(RepairLoop):
    def record(self, leg, verdict):
        first = self.bundle["failureTrace"]
        super().record(leg, verdict)
        self.bundle["failureTrace"] = first or self.bundle["failureTrace"]


@register_fault("attempts.oracle.called-as-given")
class GradesInTheWorkersEnv(RepairLoop):
    async def check_isolation(self):
        stop = await super().check_isolation()
        self.config = attrs.evolve(self.config, grader_env=self.config.worker_env)
        return stop


@register_fault("attempts.oracle.called-as-given")
class GivesUpOnABrokenOracle(RepairLoop):
    async def _settle(self, leg):
        try:
            return await super()._settle(leg)
        except Exception:
            return Stop("gave_up")


@register_fault("attempts.oracle.verdicts-are-reported")
class ReportsAVerdictTwice(RepairLoop):
    def record(self, leg, verdict):
        super().record(leg, verdict)
        call_guarded(self.config.on_attempt, RepairAttempt(1, verdict, None))


@register_fault("attempts.isolation.fails-closed")
class ProbesOnlyTheFirstPath(RepairLoop):
    def __init__(self, runner, spec, config):
        paths = config.immutable_oracle_paths
        super().__init__(
            runner, spec, attrs.evolve(config, immutable_oracle_paths=paths and paths[:1])
        )


@register_fault("attempts.isolation.protected-runs")
class TrustsNoProbe(RepairLoop):
    async def check_isolation(self):
        if self.config.immutable_oracle_paths is None:
            return await super().check_isolation()
        return Stop("oracle.unprotected")


@register_fault("attempts.isolation.protected-runs")
class ComparesEnvsByValue(RepairLoop):
    async def check_isolation(self):
        is_same = self.config.grader_env == self.config.worker_env
        return Stop("oracle.unprotected") if is_same else await super().check_isolation()


@register_fault("attempts.isolation.class-as-attested")
class TakesAProbeForAttestation(RepairLoop):
    def _result(self, stop):
        return attrs.evolve(super()._result(stop), isolation_class="out_of_process")


@register_fault("attempts.isolation.unchecked-warns")
class SkipsTheCheckInSilence(RepairLoop):
    async def check_isolation(self):
        return await super().check_isolation() if self.config.worker_env else None


@register_component_fault("attempts.isolation.permits-auto-accept", component="auto_accept_guard")
def goes_by_the_class_alone(verdict):
    return verdict.isolation_class == "out_of_process"


@register_fault("attempts.resume.finishes-the-attempt", "repair_resume")
class NeverResumesTheRestart(RepairLoop):
    def ceiling_reached(self, attempts_allowed):
        return super().ceiling_reached(attempts_allowed - (not self._legs))


@register_fault("attempts.resume.keeps-the-accounts", "repair_resume")
class ChargesCarriedStatsTwice(RepairLoop):
    async def _settle(self, leg, already_charged=0):
        return await super()._settle(leg)


@register_fault("runtime.call.returns")
class WaitsForEverAfterASuspension(RepairLoop):
    async def _settle(self, leg):
        if leg["status"] == "suspended":
            await asyncio.Event().wait()
        return await super()._settle(leg)


register_checkpoint_fault = register_component_fault(
    "attempts.bundle.round-trips", kind="checkpoints"
)


@register_checkpoint_fault
class BundleLosesItsSpend(InMemoryCheckpointStore):
    def put(self, token, checkpoint):
        checkpoint = copy.deepcopy(checkpoint)
        checkpoint["state"].get("repairBundle", {}).pop("spentMicroUsd", None)
        super().put(token, checkpoint)


@register_checkpoint_fault
class SpendIsASingleFloat(InMemoryCheckpointStore):
    def get(self, token):
        checkpoint = super().get(token)
        if checkpoint and (bundle := checkpoint["state"].get("repairBundle")):
            [bundle["spentMicroUsd"]] = struct.unpack(
                "f", struct.pack("f", bundle["spentMicroUsd"])
            )
        return checkpoint


@register_checkpoint_fault
class ResolveClearsTheBundle(InMemoryCheckpointStore):
    def resolve(self, token, scope, decision):
        if is_resolved := super().resolve(token, scope, decision):
            self._checkpoints[token]["state"].pop("repairBundle", None)
        return is_resolved


@register_checkpoint_fault
class KeepsTheCallersState(InMemoryCheckpointStore):
    def put(self, token, checkpoint):
        super().put(token, checkpoint)
        self._checkpoints[token]["state"] = checkpoint["state"]


@register_checkpoint_fault
class HandsOutItsOwnState(InMemoryCheckpointStore):
    def get(self, token):
        return copy.copy(self._checkpoints.get(token))


@register_component_fault("runtime.call.no-error", kind="checkpoints", part="attempt-counts")
class RefusesAResourceGate(InMemoryCheckpointStore):
    def put(self, token, checkpoint):
        if checkpoint["state"].get("gate") == "resource":
            raise ValueError("gate violates a check constraint")
        super().put(token, checkpoint)


@register_fault("attempts.isolation.fails-closed")
class EmptyPathsSkipTheIdentityCheck(RepairLoop):
    async def check_isolation(self):
        return None if self.config.immutable_oracle_paths == () else await super().check_isolation()


class ProbesWithScript(RepairLoop):
    """`script` exits with 0 if it finds something writable under `{path}`."""

    async def check_isolation(self):
        stop = await super().check_isolation()
        if stop and "worker can" in stop.error_message:
            for path in self.config.immutable_oracle_paths:
                script = self.script.format(path=shlex.quote(path), unquoted_path=path)
                if (await self.config.worker_env.exec(script)).exit_code == 0:
                    return stop
            return None
        return stop


@register_fault("attempts.isolation.fails-closed")
class ProbeDoesNotQuoteItsPath(ProbesWithScript):
    script = "test -w {unquoted_path}"


@register_fault("attempts.isolation.probes-every-file")
class ProbesOnlyTheDirectory(ProbesWithScript):
    script = "test -w {path}"


@register_fault("attempts.isolation.probes-every-file")
class ProbeTrustsAnUnlistableDirectory(ProbesWithScript):
    script = "find -L {path} -writable | grep -q ."


@register_fault("attempts.isolation.probes-every-file")
class ProbeStopsAtASymlink(ProbesWithScript):
    script = "find {path} -writable 2>&1 | grep -q ."


@register_fault("attempts.oracle.gets-structured-output")
class DropsStructuredOutput(RepairLoop):
    async def _settle(self, leg, already_charged=0):
        return await super()._settle(leg | {"structuredOutput": None}, already_charged)


@register_fault("attempts.bundle.feeds-the-fix-turn")
class TruncatesALongTrace(RepairLoop):
    def record(self, leg, verdict):
        super().record(leg, attrs.evolve(verdict, trace=verdict.trace and verdict.trace[:8192]))


@register_fault("attempts.count.non-finite-max")
class OnlyNanIsNonFinite(RepairLoop):
    def attempt_ceiling(self):
        return 100 if self.config.max_attempts == math.inf else super().attempt_ceiling()


@register_fault("attempts.spend.counted-once")
class IgnoresTheCostOfAFlakyVerdict(RepairLoop):
    def attempt_cost(self, leg, verdict):
        return super().attempt_cost(
            leg, attrs.evolve(verdict, cost_micro_usd=0) if verdict.flaky else verdict
        )


@register_fault("attempts.bundle.feeds-the-fix-turn")
class ClampsMaxAttemptsToFive(RepairLoop):
    def attempt_ceiling(self):
        return min(super().attempt_ceiling(), 5)
