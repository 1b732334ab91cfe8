import collections
import random

import attrs
import pytest

from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.contract import Violation
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.failures.description import describe_counterexample
from pytest_sema.conformance.history import Raised
from pytest_sema.conformance.literals import format_literal, format_result, format_value
from pytest_sema.conformance.machines.catalog import REFERENCE_STORES
from pytest_sema.conformance.oracle.sequential import SequentialChecker
from pytest_sema.conformance.program import Case, step
from pytest_sema.conformance.values import (
    ABSENT,
    MAX_DEPTH,
    clone_arguments,
    is_json_equal,
    is_placeholder,
    scramble,
    snapshot,
)
from pytest_sema.reference import create_workflow_run
from tests.support.malformed_values import (
    MALFORMED_ERRORS,
    MALFORMED_VALUES,
    MalformedStore,
    make_nested,
    make_raising,
    raise_error,
)


@pytest.mark.parametrize("name", MALFORMED_VALUES)
def test_a_malformed_value_can_be_copied_printed_and_scrambled(name):
    value = MALFORMED_VALUES[name]()
    copy = snapshot(value)
    assert is_json_equal(copy, snapshot(copy))
    assert format_literal(value) == format_literal(copy)
    assert len(format_value(value)) <= 160
    assert len(format_result(value)) < 10_000
    scramble([value])


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize(
    ("prefix", "names"), [("value", MALFORMED_VALUES), ("error", MALFORMED_ERRORS)]
)
def test_each_malformed_outcome_is_a_short_violation(processes, prefix, names):
    subject = load_store(Target(MalformedStore, "runs"))
    with CaseExecutor(subject) as executor:
        for index, name in enumerate(names):
            run = create_workflow_run(id=f"{prefix}{index}", scope="s")
            steps = [step("put", run_id=run["id"], run=run), step("get", run_id=run["id"])]
            counterexample = executor.run(
                Case(steps, remote=(0,) if processes else ())
            ).counterexample
            assert counterexample.failing_call.op == "get", name
            assert bool(counterexample.failing_call.raised) == (prefix == "error"), name
            failure = describe_counterexample(
                subject, counterexample, counterexample.violation.clause
            )
            assert len(failure.expected + failure.got) < 600, name
            assert "conformance/" not in failure.traceback, name
    subject.close()


def test_an_error_whose_code_raises_has_no_code():
    raised = Raised.from_exception(MALFORMED_ERRORS["code raises"]())
    assert (raised.summary, raised.code) == ("Coded", None)


def test_shared_and_large_values_are_copied_whole():
    shared = {"tokens": 1, "nested": {"tokens": 2}}
    rows = [{"id": str(index), "stats": shared} for index in range(251_000)]
    for value in (rows, [shared, shared], [[0] * 1000] * 1000, make_nested(MAX_DEPTH)):
        assert snapshot(value) == value
    assert snapshot([shared])[0] is not shared


@pytest.mark.parametrize("name", MALFORMED_VALUES)
def test_a_value_is_copied_alike_in_a_small_and_a_large_result(name):
    value = MALFORMED_VALUES[name]()
    small, large = snapshot([value]), snapshot([value, *[0] * 1000])
    assert is_placeholder(small) == is_placeholder(large)
    assert is_placeholder(small) or is_json_equal(small[0], large[0])


def test_cloned_arguments_share_no_string_or_container():
    args = {"run_id": "run \ud83d", "run": {"status": "running"}, "limit": None}
    copy = clone_arguments(args)
    assert copy == args
    assert copy["run_id"] is not args["run_id"]
    assert copy["run"]["status"] is not args["run"]["status"]


def test_a_missing_field_is_printed_as_absent():
    assert format_value(ABSENT) == "absent"


def test_sharing_does_not_hide_depth():
    levels = [[0]]
    for _ in range(MAX_DEPTH + 1):
        levels.append([levels[-1]])
    assert is_placeholder(snapshot(levels))


def test_subclasses_of_json_types_are_copied_as_their_base_types():
    record = {"items": [1, 2.5, "text"]}
    for value in (
        collections.OrderedDict(record),
        collections.defaultdict(list, record),
        *(make_raising(dict, name, record) for name in ("__getattr__", "__eq__", "__repr__")),
        {make_raising(str, "__str__", "items"): make_raising(list, "__len__", record["items"])},
        {"items": [make_raising(int, "__int__", 1), make_raising(float, "__eq__", 2.5), "text"]},
    ):
        assert is_json_equal(record, snapshot(value))


def test_scramble_respects_a_read_only_container_and_changes_its_mutable_items():
    read_only_list = type("ReadOnly", (list,), {"append": raise_error})([{}])
    record = make_raising(dict, "__setitem__", {"phases": read_only_list})
    scramble(record)
    assert record == {"phases": [{"scrambled": True}]}


def mutate_value(value, replacement, generator):
    """`value` with one part replaced, removed or repeated."""
    if not (isinstance(value, dict | list) and value) or generator.random() < 0.15:
        return replacement
    copy = value.copy()
    key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if generator.random() < 0.1:
        del copy[key]
    elif isinstance(value, list) and generator.random() < 0.1:
        copy.append(value[key])
    else:
        copy[key] = mutate_value(value[key], replacement, generator)
    return copy


ILL_TYPED_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    1.5,
    1e308,
    10**308,
    "",
    "x",
    "\u00b2:x",
    "9" * 5000 + ":x",
    [],
    [None],
    [[]],
    {},
]


@pytest.mark.parametrize("contract", BUILT_IN, ids=lambda contract: contract.kind)
def test_a_model_raises_only_violations_on_mutated_results(contract):
    generator = random.Random(0)
    replacements = [
        *ILL_TYPED_VALUES * 3,
        *(snapshot(make()) for make in MALFORMED_VALUES.values()),
    ]
    subject = load_store(Target(REFERENCE_STORES[contract.kind], contract.kind))
    with CaseExecutor(subject) as executor:
        execution = executor.run(Case(contract.tour))
    subject.close()
    calls = [call for call in execution.calls if call.op in contract.commands]
    assert {call.op for call in calls} >= {
        item.op for item in subject.filter_offered(contract.tour)
    }
    violation_count = 0
    for index, call in enumerate(calls):
        prefix = SequentialChecker(contract, execution.instance.limits)
        for earlier in calls[:index]:
            prefix.accept(earlier)
        for replacement in replacements * (6 if isinstance(call.result, dict | list) else 1):
            result = mutate_value(call.result, replacement, generator)
            checker = SequentialChecker(contract, execution.instance.limits)
            checker.states = prefix.states
            try:
                # A model may keep an accepted result in its state, and use it on a later call.
                for item in (attrs.evolve(call, result=result, raised=None), *calls[index + 1 :]):
                    checker.accept(item)
            except Violation:
                violation_count += 1
    assert violation_count > len(replacements)
