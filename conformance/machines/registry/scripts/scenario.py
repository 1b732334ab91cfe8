"""Parametrized scenarios, and the clause examples that run them."""

import itertools
from collections.abc import Callable, Coroutine
from typing import Any

import attrs

from pytest_sema.conformance.machines.support.combinations import combine_pairwise
from pytest_sema.conformance.program import Step, step
from pytest_sema.conformance.values import Record

type Script = Callable[..., Coroutine[Any, Any, None]]


@attrs.frozen
class ScriptedScenario:
    """`script` takes a `ScriptContext`, and the keywords of one of `combinations`."""

    script: Script
    combinations: list[Record]

    def list_scenes(self) -> list[Record]:
        """Return the `scene` argument of `play_scene` for each combination of parameter values."""
        return [{"name": self.script.__name__, **arguments} for arguments in self.combinations]


def scenario(**parameters: list[Any]) -> Callable[[Script], ScriptedScenario]:
    """Declare a scenario. As in `pytest.mark.parametrize`, each keyword lists its values."""
    products = itertools.product(*parameters.values())
    combinations = [dict(zip(parameters, values, strict=True)) for values in products]
    return lambda script: ScriptedScenario(script, combinations)


def pairwise_scenario(**parameters: list[Any]) -> Callable[[Script], ScriptedScenario]:
    """Like `scenario`, with every pair of values in place of every combination.

    Replay files store whole combinations, so add a scenario instead of changing `parameters`.
    """
    return lambda script: ScriptedScenario(script, combine_pairwise(**parameters))


class ScenarioExamples:
    """A clause's example: a program of one `play_scene` step for each scene of `scenarios`."""

    def __init__(self, *scenarios: ScriptedScenario) -> None:
        self.scenes = [(scene, item.script) for item in scenarios for scene in item.list_scenes()]

    def __call__(self, _limits: object) -> list[list[Step]]:
        return [[step("play_scene", scene=scene)] for scene, _ in self.scenes]
