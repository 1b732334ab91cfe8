"""Correct ports pass, and the clauses that need a missing optional member are unverified."""

import contextlib
import functools

import pytest

from pytest_sema.conformance.machines.attempt_count.shell import temporary_shell
from pytest_sema.conformance.machines.catalog import REFERENCE_COMPONENTS, RUNTIME_PARTS
from pytest_sema.reference.repair import RepairLoop
from pytest_sema.reference.repair.loop import Stop
from tests.conformance.machines.test_machines import check_quickly, list_unheld_clauses
from tests.subjects.correct.engines import ReportingEngine
from tests.support.catalog import CORRECT_COMPONENTS

WITHOUT_STORES = [
    part for part in RUNTIME_PARTS if not part.kinds and part.components[0] != "registry"
]
OVERSIZE_REASON = "the engine gave the journal a result of over 1 MiB whole"
EXPECTED_UNVERIFIED = {
    "repair_loop": {
        "attempts.oracle.verdicts-are-reported": "the loop never calls on_attempt",
        "attempts.isolation.class-as-attested": "the loop's result has no isolation_class",
    },
    "workflow_engine": {
        "workflow.journal.oversize-tombstone": OVERSIZE_REASON,
        "workflow.journal.stop-says-oversize": "the engine's result has no replay_stop",
        "workflow.journal.located": "the engine's result has no diagnostics",
        "workflow.run.needs-no-options": "the engine's result has no run_id",
        "workflow.record.shows-progress": "the script's context has no phase",
    },
}


def get_unverified_reasons(name, port):
    parts = [part.name for part in RUNTIME_PARTS if part.components[0] == name]
    verdict = check_quickly(components={name: port}, only=parts)
    return {
        clause: verdict.clauses[clause].unverified_reason.reason
        for clause in list_unheld_clauses(verdict)
    }


@pytest.mark.parametrize("part", WITHOUT_STORES, ids=lambda part: part.name)
def test_every_clause_holds_for_the_reference(part):
    components = {name: functools.partial(REFERENCE_COMPONENTS[name]) for name in part.components}
    assert list_unheld_clauses(check_quickly(components=components, only=[part.name])) == set()


@pytest.mark.parametrize("name", CORRECT_COMPONENTS)
def test_alternative_port_passes_the_clauses_that_it_supports(name):
    assert get_unverified_reasons(name, CORRECT_COMPONENTS[name]) == EXPECTED_UNVERIFIED.get(
        name, {}
    )


def test_another_engine_with_every_member_leaves_nothing_unverified():
    assert get_unverified_reasons("workflow_engine", ReportingEngine) == {}


class DistrustfulLoop(RepairLoop):
    """It probes with a tool of its own, and then trusts no path."""

    tool = "true"

    async def check_isolation(self):
        if not self.config.immutable_oracle_paths:
            return await super().check_isolation()
        with contextlib.suppress(OSError):
            await self.config.worker_env.exec(self.tool)
        return Stop("oracle.unprotected")


def test_a_loop_whose_probe_cannot_run_here_is_not_failed(monkeypatch):
    monkeypatch.setattr(DistrustfulLoop, "tool", "./no-such-tool")
    unverified = get_unverified_reasons("repair_loop", lambda *args: DistrustfulLoop(*args).run())
    assert set(unverified.values()) == {"the loop did not trust a read-only directory"}


def test_a_loop_is_failed_for_its_distrust_only_where_the_worker_is_another_user():
    with temporary_shell() as shell:
        is_certain = shell.is_probe_conclusive()
    components = {"repair_loop": lambda *args: DistrustfulLoop(*args).run()}
    verdict = check_quickly(components=components, only=["repair-isolation"])
    status = verdict.clauses["attempts.isolation.protected-runs"].status
    assert status == ("violated" if is_certain else "not verified")
