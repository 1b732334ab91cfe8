"""Running Hypothesis as a generator. The kit does its own shrinking."""

import sys
from collections.abc import Callable
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.errors import HypothesisException
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test
from hypothesis.strategies import SearchStrategy


class StopGeneration(KeyboardInterrupt):
    """Ends an exploration. Hypothesis takes any other exception for an outcome of the example."""


def _make_settings(count: int, step_count: int = 1) -> hypothesis.settings:
    # All are explicit, since Hypothesis changes its defaults if the variable CI is set.
    return hypothesis.settings(
        max_examples=count,
        stateful_step_count=step_count,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
        backend="hypothesis",
    )


def draw_examples[T](seed: int, count: int, strategy: SearchStrategy[T]) -> list[T]:
    examples = []

    @hypothesis.seed(seed)
    @_make_settings(count)
    @hypothesis.given(strategy)
    def collect_example(example: T) -> None:
        examples.append(example)

    collect_example()
    return examples


def explore_machine(
    seed: int,
    count: int,
    make_machine: Callable[[], RuleBasedStateMachine],
    step_count: int,
) -> None:
    """The first exception from a rule ends the exploration, and propagates unchanged."""

    @hypothesis.seed(seed)
    def start_example() -> RuleBasedStateMachine:
        machine = make_machine()
        teardown = machine.teardown

        def teardown_and_stop_on_error() -> None:
            # Hypothesis tears down in a `finally`, so this is the rule's exception.
            error = sys.exception()
            try:
                teardown()
            except Exception as teardown_error:
                error = error or teardown_error
            if isinstance(error, Exception) and not isinstance(error, HypothesisException):
                raise StopGeneration(error)

        machine.teardown = teardown_and_stop_on_error  # type: ignore[method-assign]
        return machine

    factory: Any = start_example
    try:
        run_state_machine_as_test(factory, settings=_make_settings(count, step_count))
    except StopGeneration as stop:
        raise stop.args[0] from None
