"""Every documented name still exists. Names may be added, so each test checks for a subset."""

import contextlib
import inspect
import pkgutil
import re

import pytest

from pytest_sema import check_store, reference, sandbox
from pytest_sema.reference.retain import RetainConfig, SubagentRetainLedger
from tests.released.introspection import get_rule_strategies, list_sampled_values
from tests.released.project import load_json, run_pytest
from tests.released.subjects import ports, stores

NAMES = load_json("names.json")

# The machines include a runtime part only if it reaches a port.
globals().update({name: value for name, value in vars(ports).items() if name.startswith("sema_")})


@contextlib.contextmanager
def add_error_note(name):
    try:
        yield
    except Exception as error:
        error.add_note(f"released name: {name}")
        raise


def assert_accepts_calls(function, released_parameters):
    """Every call that fits `released_parameters` must bind to the same parameters today."""
    signature = inspect.signature(function)
    released = inspect.signature(eval(f"lambda {released_parameters}: None")).parameters.values()
    named = [p for p in released if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    for parameters in (named, [p for p in named if p.default is p.empty]):
        for positional_kinds in (
            {inspect.Parameter.POSITIONAL_ONLY},
            {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD},
        ):
            args = [p.name for p in parameters if p.kind in positional_kinds]
            kwargs = {p.name: p.name for p in parameters if p.kind not in positional_kinds}
            bound = signature.bind(*args, **kwargs).arguments
            for parameter in parameters:
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                    assert bound.get(parameter.name) == parameter.name


def test_imports_resolve_and_accept_the_released_calls():
    for name, parameters in NAMES["imports"].items():
        with add_error_note(name):
            value = pkgutil.resolve_name(name)
            if parameters is not None:
                assert_accepts_calls(value, parameters)


def test_instances_have_the_documented_attributes():
    ledger = SubagentRetainLedger(RetainConfig())
    assert ledger.eviction_failure_count == ledger.eviction_sink_failure_count == 0
    assert ledger.last_eviction_error is None


def test_verdict_has_the_documented_members():
    clause_id = "runs.reap.keep"
    verdict = check_store(reference.InMemoryWorkflowRunStore, kind="runs", only=[clause_id])
    assert verdict.passed
    assert verdict.clauses[clause_id].status == "held"
    assert clause_id in str(verdict)


def test_sandbox_has_the_documented_members():
    claim = {"source_run_id": "a", "scope": "s"}
    with sandbox(stores.journal_correct, "journal", claim_ttl_ms=2000) as box:
        store = box.open()
        box.unjudged(lambda: store.resume_claim(new_run_id="h", **claim))
        box.close(store)
        store = box.open()
        assert not store.resume_claim(new_run_id="x", **claim)["granted"]
        box.clock.advance(3001)
        assert store.resume_claim(new_run_id="x", **claim)["granted"]


def test_options_and_ini_keys_are_registered(pytestconfig):
    assert pytestconfig.getoption("--sema") is not None
    for name in NAMES["options"]:
        pytestconfig.getoption(f"--sema-{name}")  # ValueError if unknown
        pytestconfig.getini(f"sema_{name}")


def test_markers_are_registered(pytestconfig):
    markers = {line.partition(":")[0] for line in pytestconfig.getini("markers")}
    assert set(NAMES["markers"]) <= markers


@pytest.mark.parametrize("name", NAMES["hooks"])
def test_hook_takes_config(pytestconfig, name):
    assert "config" in getattr(pytestconfig.hook, name).spec.argnames


def test_fixtures_are_registered(project):
    output = run_pytest(project, "--fixtures").stdout.str()
    assert set(NAMES["fixtures"]) <= set(re.findall(r"^\w+", output, re.MULTILINE))


def test_clause_ids_are_listed(project):
    output = run_pytest(project, "--sema-explain=all").stdout.str()
    assert set(NAMES["clauses"]) <= set(re.findall(r"[\w.-]+", output))


def test_parts_are_collected(project):
    project.path.joinpath("ports.py").rename(project.path / "conftest.py")
    options = [f"--sema-store={kind}=stores:{kind}_correct" for kind in stores.INTERFACES]
    output = run_pytest(project, *options, "--collect-only", "-q").stdout.str()
    assert set(NAMES["parts"]) <= set(re.findall(r"::([\w-]+)", output))


@pytest.fixture
def sema_store_factory(part):
    is_runs = part["store_kind"] == "runs"
    return reference.InMemoryWorkflowRunStore if is_runs else reference.InMemoryWorkflowJournalStore


@pytest.mark.parametrize("part", NAMES["parts"].values(), ids=NAMES["parts"])
def test_rules_keep_their_keywords_and_values(request, part):
    machine = request.getfixturevalue(part["machine"])
    for name, rule in part["rules"].items():
        with add_error_note(name):
            assert_accepts_calls(getattr(machine, name), rule["signature"])
            if name == "play_scene":  # The replay of durable-rows runs every scene.
                continue
            strategies = get_rule_strategies(getattr(machine, name))
            for keyword, expected_values in rule["values"].items():
                values = list_sampled_values(strategies[keyword])
                assert [value for value in expected_values if value not in values] == [], keyword


@pytest.mark.parametrize("part", [NAMES["parts"]["attempt-counts"]], ids=["attempt-counts"])
def test_machine_has_the_documented_members(part, attempt_count_machine):
    state = attempt_count_machine()
    try:
        store = state.handle("checkpoints", 1)
        assert state.run_to_end(store.get(f"{state.mark}missing")) is None
        state.advance(100)
    finally:
        state.teardown()
