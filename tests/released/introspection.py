"""The only module here that uses undocumented interfaces, of pytest-sema or of Hypothesis."""

import contextlib

from hypothesis.strategies._internal.lazy import unwrap_strategies

from pytest_sema import Target
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.checks.pipeline import CheckContext
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.fuzzing.targets import MARKERS, list_fuzz_targets
from pytest_sema.conformance.results.recorder import StoreRecorder


def get_rule_strategies(method):
    """The strategy of each keyword, or None if `method` is not a Hypothesis rule."""
    rule = getattr(method, "hypothesis_stateful_rule", None)
    return None if rule is None else rule.arguments


def list_sampled_values(strategy):
    """The constants in `strategy` that are, or may contain, strings."""
    strategy = unwrap_strategies(strategy)
    members = vars(strategy)
    children = [
        *members.get("original_strategies", ()),
        *(members[name] for name in ("element_strategy", "mapped_strategy") if name in members),
    ]
    values = [
        value for value in members.get("elements", ()) if isinstance(value, str | list | dict)
    ]
    return values + [value for child in children for value in list_sampled_values(child)]


def count_decoded_steps(factory, inputs):
    """Decode `inputs`, which maps fuzz target names to bytes. Unknown targets are left out."""
    with (
        contextlib.closing(load_store(Target(factory))) as store,
        CaseExecutor(store) as executor,
    ):
        return {
            target.name: len(target.decode(inputs[target.name]).list_steps())
            for target in list_fuzz_targets(
                CheckContext(executor, StoreRecorder("fuzz", executor)), MARKERS
            )
            if target.name in inputs
        }
