"""The part `durable-rows`, which runs the registry's scripted scenarios."""

from hypothesis import strategies as st

from pytest_sema.conformance.machines.registry.scripts import (
    delivery,
    parking,
    polling,
    reaping,
    reconciliation,
    revival,
    writes,
)
from pytest_sema.conformance.machines.registry.scripts.context import ScriptContext
from pytest_sema.conformance.machines.registry.scripts.scenario import ScenarioExamples
from pytest_sema.conformance.machines.support.base import rule
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.values import Record

_CLAUSES = (
    writes.ROW_RECORDS_FIELDS,
    writes.WRITE_SURVIVES_FAULTS,
    writes.WRITES_STOP_PERMANENTLY,
    writes.HEARTBEAT_REFRESHES_ROWS,
    writes.LOST_ADMISSION_WARNS,
    revival.REVIVAL_FOLLOWS_ROW,
    revival.ONLY_FINISHED_COLLECTED,
    parking.REFUSAL_HAS_REASON,
    parking.TICKET_BINDS_TO_ROW,
    parking.RESUME_CONTINUES,
    reconciliation.RECONCILE_FOLLOWS_TABLE,
    reaping.REAP_APPLIES_POLICY,
    reaping.REAP_FAILS_STALE_ROWS,
    reaping.REAP_RELEASES_ORPHANS,
    polling.POLL_FILTERS_FIELDS,
    polling.POLL_REQUIRES_ACCESS,
    polling.POLL_WAITS_FOR_END,
    polling.POLL_CLIPS_AND_SPILLS,
    delivery.MESSAGE_REACHES_READER,
)
_SCENES = [
    (scene, script, clause.id)
    for clause in _CLAUSES
    if isinstance(clause.example, ScenarioExamples)
    for scene, script in clause.example.scenes
]


class DurableRows(RuntimePart):
    """The registry returns the declared result in each case that the declarations specify."""

    name = "durable-rows"
    machine = "claim_atomicity_machine"
    components = ("registry",)
    clauses = _CLAUSES
    steps = 0  # no random exploration: the clauses' examples run each scene once

    @rule(scene=st.sampled_from([scene for scene, _, _ in _SCENES]))
    def play_scene(self, scene: Record) -> None:
        """Run the scenario `scene["name"]` on new stores, with the other keys as its arguments."""
        for known_scene, script, clause_id in _SCENES:
            if known_scene == scene:
                arguments = {key: value for key, value in scene.items() if key != "name"}
                self.run_to_end(ScriptContext(self, clause_id).run_script(script, arguments))
                return
        raise ValueError(f"unknown scene {scene!r}: the clauses' examples list every valid scene")
