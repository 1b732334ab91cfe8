"""What the four machines are built on.

A machine is a class that inherits its parts. Each part is a state machine in its own right, with
the store kinds and components that it drives; only the parts that reach the user's code are run.
Rules take plain JSON and work in any state, so a list of rule calls is a program that can be
shrunk, printed and replayed. A precondition only keeps Hypothesis from drawing a useless call.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, cast

import attrs
import hypothesis
from hypothesis import stateful
from hypothesis.strategies import SearchStrategy

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.program import Step


@attrs.frozen
class MachineContext:
    """What a machine runs on, and what it observed.

    `get_executor(kind)` drives the user's store of that kind, or else the reference's.
    """

    get_executor: Callable[[str], CaseExecutor]
    components: Mapping[str, Any] = attrs.Factory(dict)
    exercised: Counter[str] = attrs.Factory(Counter)
    unverified: dict[str, UnverifiedReason] = attrs.Factory(dict)


class Part(stateful.RuleBasedStateMachine):
    name: ClassVar[str]
    machine: ClassVar[str]  # the fixture that it belongs to
    kinds: ClassVar[tuple[str, ...]] = ()
    components: ClassVar[tuple[str, ...]] = ()
    context: ClassVar[MachineContext]
    disabled_rules: ClassVar[frozenset[str]] = frozenset()

    def __init__(self) -> None:
        super().__init__()
        self.program: list[Step] = []
        self.cleanup = contextlib.ExitStack()

    @classmethod
    def list_rules(cls) -> list[str]:
        return [declared.function.__name__ for declared in cls.setup_state().rules]

    def run_invariants(self) -> None:
        __tracebackhide__ = True
        for declared in self.invariants:
            if all(precondition(self) for precondition in declared.preconditions):
                declared.function(self)

    def teardown(self) -> None:
        self.cleanup.close()


def rule[Rule: Callable[..., None]](**arguments: SearchStrategy[Any]) -> Callable[[Rule], Rule]:
    """Hypothesis's `rule`. Each call is recorded, and a direct call also runs the invariants."""

    def decorate(method: Rule) -> Rule:
        @functools.wraps(method)
        def record_call(self: Part, **given: Any) -> None:
            __tracebackhide__ = True
            self.program.append(Step(method.__name__, given))
            method(self, **given)

        declare: Any = stateful.rule
        is_enabled = stateful.precondition(lambda self: method.__name__ not in self.disabled_rules)

        # Hypothesis calls `record_call` itself, and then runs the invariants.
        @functools.wraps(is_enabled(declare(**arguments)(record_call)))
        def call_directly(self: Part, **given: Any) -> None:
            __tracebackhide__ = True
            record_call(self, **given)
            self.run_invariants()

        return cast(Rule, call_directly)

    return decorate


def bind_machine[P: Part](
    machine: type[P], context: MachineContext, parts: Collection[type[Part]] | None = None
) -> type[P]:
    """A subclass of `machine` that runs on `context`, and draws only the rules of `parts`."""
    enabled = {name for part in parts or [machine] for name in part.list_rules()}
    members = {"context": context, "disabled_rules": frozenset(machine.list_rules()) - enabled}
    bound = cast(type[P], type(machine.__name__, (machine,), members))
    # A store's speed is not under test.
    bound.TestCase.settings = hypothesis.settings(
        deadline=None, suppress_health_check=list(hypothesis.HealthCheck), database=None
    )
    return bound
