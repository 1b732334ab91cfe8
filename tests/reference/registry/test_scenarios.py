"""The reference passes every scripted scenario. The other files test what those leave open."""

import importlib
import pkgutil
from collections import Counter

from pytest_sema import check_runtime
from pytest_sema.conformance.machines.registry import scripts
from pytest_sema.conformance.machines.registry.scripts.context import ScriptContext
from pytest_sema.conformance.machines.registry.scripts.scenario import ScriptedScenario
from pytest_sema.reference.registry import AgentRegistry


class ReferencePort(AgentRegistry):
    """A subclass, because `check_runtime` skips a part that runs only the reference itself."""


def list_declared_scenes():
    return [
        scene
        for module in pkgutil.iter_modules(scripts.__path__, f"{scripts.__name__}.")
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, ScriptedScenario)
        for scene in value.list_scenes()
    ]


def test_every_declared_scene_runs_once_and_passes_on_the_reference(monkeypatch):
    run_counts, run_script = Counter(), ScriptContext.run_script

    def count_and_run_script(context, script, arguments):
        run_counts[repr({"name": script.__name__, **arguments})] += 1
        return run_script(context, script, arguments)

    monkeypatch.setattr(ScriptContext, "run_script", count_and_run_script)
    verdict = check_runtime(
        components={"registry": ReferencePort}, only=["durable-rows"], seed=0, profile="quick"
    )
    statuses = {
        result.status
        for clause_id, result in verdict.clauses.items()
        if clause_id.startswith("durable.")
    }
    assert (verdict.passed, statuses) == (True, {"held"}), str(verdict)
    assert run_counts == Counter(map(repr, list_declared_scenes()))
