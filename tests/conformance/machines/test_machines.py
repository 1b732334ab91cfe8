import asyncio
import functools
import re
import time
from pathlib import Path

import attrs
import cattrs
import hypothesis
import pytest
from hypothesis.stateful import rule, run_state_machine_as_test

from pytest_sema import Target, UnusableError, check_runtime, reference
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.catalog import list_clauses
from pytest_sema.conformance.checks.runtime import RuntimeCheck
from pytest_sema.conformance.config.settings import make_settings
from pytest_sema.conformance.contract import Limits
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.machines.catalog import (
    MACHINES,
    REFERENCE_STORES,
    RUNTIME_PARTS,
    STORE_PARTS,
)
from pytest_sema.conformance.machines.runtime_config import RuntimeConfig
from pytest_sema.conformance.machines.support.base import bind_machine
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.machines.support.store_part import StorePart
from pytest_sema.conformance.program import Case, step
from pytest_sema.reference.retain import SubagentRetainLedger
from tests.subjects.faulty.ledger import ledgers
from tests.subjects.faulty.repair import loops
from tests.subjects.faulty.workflow import resume
from tests.support.catalog import CORRECT_COMPONENTS
from tests.support.paths import ROOT

PARTS = {part.name: part for part in RUNTIME_PARTS}
STORE_BACKED_PARTS = ["workflow-resume", "attempt-counts"]
CLASSES = {
    "journal": "WorkflowJournalStore",
    "runs": "WorkflowRunStore",
    "checkpoints": "CheckpointStore",
}
check_quickly = functools.partial(check_runtime, profile="quick", seed=0)


def get_reference_stores(prefix):
    return {kind: getattr(reference, prefix + name) for kind, name in CLASSES.items()}


def make_runtime(components=None, **stores):
    subjects = {kind: load_store(Target(store, kind)) for kind, store in stores.items()}
    return RuntimeConfig(
        subjects, components or {}, make_settings(list_clauses(BUILT_IN), profile="quick", seed=0)
    )


def list_unheld_clauses(verdict):
    assert verdict.passed, str(verdict)
    assert verdict.clauses
    return {name for name, each in verdict.clauses.items() if each.status != "held"}


def made_async(store_class):
    def method(name):
        async def call(self, *args, **kwargs):
            await asyncio.sleep(0)
            return getattr(store_class, name)(self.inner, *args, **kwargs)

        return call

    names = [name for name, value in vars(store_class).items() if callable(value)]
    methods = {name: method(name) for name in names if not name.startswith("_")}
    return type(
        "Async", (), methods | {"inner": functools.cached_property(lambda _: store_class())}
    )


@pytest.mark.parametrize("prefix", ["InMemory", "Sqlite"])
def test_every_clause_holds_over_the_reference_stores(prefix):
    assert (
        list_unheld_clauses(check_quickly(get_reference_stores(prefix), only=STORE_BACKED_PARTS))
        == set()
    )


def test_every_clause_holds_over_postgres_and_the_dsn_stays_private(postgres_dsn):
    options = {"dsn": postgres_dsn}
    stores = {
        kind: Target(store, options=options)
        for kind, store in get_reference_stores("Postgres").items()
    }
    verdict = check_quickly(stores, only=STORE_BACKED_PARTS)
    assert list_unheld_clauses(verdict) == set()
    assert postgres_dsn not in str(verdict)


def test_every_clause_holds_over_async_stores():
    stores = {kind: made_async(store) for kind, store in get_reference_stores("InMemory").items()}
    assert list_unheld_clauses(check_quickly(stores, only=STORE_BACKED_PARTS)) == set()


def test_every_clause_holds_over_data_that_outlives_its_handles():
    shared = {kind: store() for kind, store in get_reference_stores("InMemory").items()}
    stores = {kind: functools.partial(shared.get, kind) for kind in shared}
    assert (
        list_unheld_clauses(check_quickly(stores, only=STORE_BACKED_PARTS, disposable=True))
        == set()
    )


class WithoutClaims:
    def __init__(self):
        self.inner = reference.InMemoryWorkflowJournalStore()
        self.load, self.append = self.inner.load, self.inner.append


class WithoutRelease(WithoutClaims):
    def resume_claim(self, **key):
        return self.inner.resume_claim(**key)


def small_cap():
    return reference.InMemoryWorkflowJournalStore(max_result_bytes=4096)


def brief_claims():
    return reference.InMemoryWorkflowJournalStore(lambda: time.monotonic_ns() // 10**6, 1)


def test_a_journal_without_claims_passes_and_is_not_credited_with_them():
    verdict = check_quickly({"journal": WithoutClaims})
    unverified = {"workflow.resume.claims-in-the-store", "workflow.resume.release-is-bounded"}
    assert list_unheld_clauses(verdict) == unverified
    assert {verdict.clauses[name].unverified_reason.reason for name in unverified} == {
        "the store has no resume_claim"
    }


@pytest.mark.parametrize("journal", [WithoutRelease, small_cap])
def test_a_journal_is_not_failed_for_its_own_limits(journal):
    assert "workflow.resume.never-forks" not in list_unheld_clauses(
        check_quickly({"journal": journal})
    )


def test_a_claim_that_may_have_expired_is_not_relied_on():
    subject = load_store(Target(reference.InMemoryWorkflowJournalStore, "journal"))
    subject.update_capabilities(claim_limits=attrs.evolve(subject.get_limits(), holds_ms=0))
    subject.config = attrs.evolve(subject.config, factory=brief_claims, parameters=frozendict())
    result = RuntimeCheck(PARTS[STORE_BACKED_PARTS[0]]).run(
        attrs.evolve(make_runtime(), subjects={"journal": subject})
    )
    assert (result.failures, result.exercised["workflow.resume.claims-in-the-store"]) == ([], 0)


def test_a_part_that_would_call_none_of_the_users_code_is_not_run():
    journal = {"journal": REFERENCE_STORES["journal"]}
    result = RuntimeCheck(PARTS["attempt-counts"]).run(make_runtime(**journal))
    assert result.skipped
    assert not result.exercised
    assert not any(
        name.startswith(("attempts.", "ledger.")) for name in check_quickly(journal).clauses
    )
    with pytest.raises(UnusableError, match="no machine that was asked for calls"):
        check_quickly(journal, only=["retain-ledger"])


def test_a_program_that_never_called_the_users_store_earns_it_nothing():
    on_store = make_runtime(checkpoints=REFERENCE_STORES["checkpoints"])
    result = RuntimeCheck(PARTS["attempt-counts"], Case([step("attempt_is_graded")])).run(on_store)
    assert not result.exercised
    assert {reason.reason for reason in result.unverified.values()} == {
        "its machine called none of your code"
    }


def test_the_report_says_whose_code_ran():
    [note] = check_quickly({"runs": REFERENCE_STORES["runs"]}).total.notes
    assert re.fullmatch(
        r"workflow-resume ran on journal: reference; runs: \S+:InMemoryWorkflowRunStore "
        r"\([\d,]+ calls\); workflow_engine: reference\.",
        note,
    )


@pytest.mark.parametrize("part", RUNTIME_PARTS, ids=lambda part: part.name)
def test_each_example_exercises_its_own_clause(part):
    with make_runtime().open_context() as context:
        machine = bind_machine(part, context)
        for clause in part.clauses:
            context.exercised.clear()
            for case in clause.build_cases(Limits()):
                state = machine()
                for call in case.steps:
                    getattr(state, call.op)(**call.args)
                state.teardown()
            assert context.exercised[clause.id], clause.id


def test_a_random_failure_is_shrunk_printed_and_replayed(monkeypatch):
    part = PARTS["retain-ledger"]
    monkeypatch.setattr(part, "clauses", [attrs.evolve(c, example=()) for c in part.clauses])
    broken = make_runtime({"retain_ledger": ledgers.AbandonReleases})
    untimed = attrs.evolve(broken.settings.profile, machine_program_count=30)
    broken = attrs.evolve(broken, settings=attrs.evolve(broken.settings, profile=untimed))
    [failure] = RuntimeCheck(part).run(broken).failures
    case = cattrs.structure(failure.case, Case)
    assert len(case.steps) == 2
    assert RuntimeCheck(part, case).run(broken).failures == [failure]
    assert (
        RuntimeCheck(part, case)
        .run(make_runtime({"retain_ledger": CORRECT_COMPONENTS["retain_ledger"]}))
        .failures
        == []
    )

    printed = {}
    exec("\n".join(failure.program), printed)
    with broken.open_context() as context:
        state = bind_machine(part, context)()
        with pytest.raises(AssertionError, match=failure.clause):
            printed["test_it"](lambda: state)
        state.teardown()


@pytest.mark.parametrize(
    "damaged",
    [
        step("teardown"),
        step("spawn_child", colour="red"),
        step("spawn_child", ttl_ms=-1),
        step("ledger_is_left_alone", ms="soon"),
    ],
)
def test_a_damaged_replay_is_a_usage_error(damaged):
    with pytest.raises(UnusableError, match=f"the replay file is damaged at {damaged.op!r}"):
        RuntimeCheck(PARTS["retain-ledger"], Case([damaged])).run(make_runtime(CORRECT_COMPONENTS))


def test_the_search_goes_on_past_a_known_deviation():
    class Both(ledgers.AbandonReleases, ledgers.SettleResetsTheResumeCount):
        pass

    known = "ledger.removal.abandon-never-releases"
    verdict = check_quickly(
        components={"retain_ledger": Both}, only=["retain-ledger"], xfail=[known]
    )
    assert verdict.clauses[known].status == "known deviation"
    assert [failure.clause for failure in verdict.failures] == ["ledger.cycle.resume-cap"]


def list_traceback_files(failure):
    return {Path(name).name for name in re.findall(r'File "(.*?)"', failure.traceback)}


@pytest.mark.parametrize(
    ("kind", "store"),
    [
        ("checkpoints", loops.RefusesAResourceGate),
        ("runs", resume.RefusesARunWithAgents),
    ],
)
def test_a_stores_error_is_reported_with_its_frames_alone(kind, store):
    [failure] = check_quickly({kind: store}, only=STORE_BACKED_PARTS).failures
    assert failure.got.startswith("the store raised")
    assert list_traceback_files(failure) == {store.__module__.rpartition(".")[2] + ".py"}


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError, SystemExit])
def test_a_components_error_is_reported_with_its_frames_alone(error):
    class Raises(SubagentRetainLedger):
        def _tombstone(self, key):
            raise error

    [failure] = check_quickly(components={"retain_ledger": Raises}, only=["retain-ledger"]).failures
    assert failure.clause == "runtime.call.no-error"
    assert error.__name__ in failure.got
    assert list_traceback_files(failure) == {"test_machines.py"}


@pytest.mark.parametrize("name", CORRECT_COMPONENTS)
def test_a_component_that_returns_nonsense_is_a_failure(name):
    verdict = check_quickly(components={name: lambda *args, **kwargs: None})
    assert [failure.clause for failure in verdict.failures] == ["runtime.call.no-error"]


def test_a_component_that_blocks_is_reported_where_it_stands():
    components = {"retain_ledger": ledgers.Spins}
    [failure] = check_quickly(components=components, only=["retain-ledger"], timeout=2).failures
    assert failure.clause == "runtime.call.returns"
    assert failure.case["steps"][-1]["op"] == "abandon_child"
    assert list_traceback_files(failure) == {"ledgers.py"}


def test_a_component_that_never_yields_to_the_machine_is_reported():
    async def busy(runner, spec, config):
        while True:
            await asyncio.sleep(0)

    [failure] = check_quickly(components={"repair_loop": busy}).failures
    assert (failure.clause, len(failure.case["steps"])) == ("runtime.call.returns", 1)


def test_a_store_that_hangs_is_reported_though_the_runtime_would_swallow_it():
    class Hangs(reference.InMemoryWorkflowRunStore):
        def put(self, run_id, run):
            while run["agents"] and "callKey" in run["agents"][0]:
                time.sleep(0.01)
            super().put(run_id, run)

    [failure] = check_quickly({"runs": Hangs}, timeout=2).failures
    assert failure.clause == "runtime.call.returns"
    assert "the store's put" in failure.expected
    assert list_traceback_files(failure) == {"test_machines.py"}


def test_a_store_that_hung_under_one_part_is_not_given_to_the_next():
    class Hangs(reference.InMemoryCheckpointStore):
        def put(self, token, checkpoint):
            while "gate" in checkpoint["state"]:
                time.sleep(0.01)
            super().put(token, checkpoint)

    verdict = check_quickly({"checkpoints": Hangs}, timeout=2)
    assert [failure.clause for failure in verdict.failures] == ["runtime.call.returns"]
    assert [note.split()[0] for note in verdict.notes] == ["parked-claims"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"components": {"ledger": dict}}, "there is no component 'ledger'"),
        ({"components": {"retain_ledger": 3}}, "called like SubagentRetainLedger"),
        (
            {"components": CORRECT_COMPONENTS, "only": ["retain-ledger", "ttl"]},
            "no part or machine 'ttl'",
        ),
    ],
)
def test_a_misuse_names_its_cause(arguments, message):
    with pytest.raises(UnusableError, match=message):
        check_quickly(**arguments)


def test_asyncios_own_timers_fire_on_time_among_the_clocks():
    state = PARTS["retain-ledger"]()
    start_time, woken = state.clock.now(), []

    async def nap():
        for _ in range(3):
            await asyncio.sleep(0.002)
            woken.append(state.clock.now() - start_time)

    state.clock.call_later(1000, lambda: None)
    state.start(nap())
    state.advance(6)
    state.teardown()
    assert woken == [2, 4, 6]


def test_the_manuals_examples_run(pytester):
    manual = (ROOT / "docs" / "machines.md").read_text(encoding="utf-8")
    pytester.makepyfile(test_manual="\n".join(re.findall(r"```python\n(.*?)```", manual, re.S)))
    store = "--sema-store=pytest_sema.reference:InMemoryCheckpointStore"
    result = pytester.runpytest_subprocess("-p", "no:asyncio", store, "-k", "test_manual.py")
    result.assert_outcomes(passed=3)


def list_parts(machine):
    return [part for part in (*STORE_PARTS, *RUNTIME_PARTS) if part.machine == machine]


@pytest.mark.parametrize("machine", MACHINES)
def test_the_parts_of_a_machine_run_as_one(machine):
    settings = hypothesis.settings(
        max_examples=6,
        stateful_step_count=25,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    with make_runtime().open_context() as context:
        run_state_machine_as_test(
            bind_machine(MACHINES[machine], context, list_parts(machine)), settings=settings
        )
    assert context.exercised.keys() & {
        clause.id for part in list_parts(machine) for clause in vars(part).get("clauses", ())
    }


@pytest.mark.parametrize("machine", MACHINES)
def test_every_machine_has_the_documented_helpers(machine):
    with make_runtime(tool_results=REFERENCE_STORES["tool_results"]).open_context() as context:
        state = bind_machine(MACHINES[machine], context)()
        store, start_time = state.handle("tool_results", 0), state.clock.now()
        state.run_to_end(store.put(f"{state.mark}ref", "text"))
        state.advance(5)
        assert state.run_to_end(store.get(f"{state.mark}ref")) == "text"
        assert state.clock.now() == start_time + 5
        state.teardown()


def test_invariants_follow_a_plain_hypothesis_rule():
    with make_runtime().open_context() as context:

        class Tampering(bind_machine(MACHINES["ttl_eviction_machine"], context)):
            disabled_rules = frozenset(MACHINES["ttl_eviction_machine"].list_rules())

            @rule()
            def evict_without_telling_the_model(self):
                self.spawn_child(settles=True)
                self.call_in_loop(lambda: self.ledger.abandon("a"))

        settings = hypothesis.settings(
            Tampering.TestCase.settings, max_examples=2, stateful_step_count=1, derandomize=True
        )
        with pytest.raises(AssertionError, match=r"ledger\."):
            run_state_machine_as_test(Tampering, settings=settings)


def test_rules_of_a_part_that_reaches_no_user_code_are_not_drawn():
    programs = []
    with make_runtime().open_context() as context:

        class Recording(
            bind_machine(MACHINES["attempt_count_machine"], context, [PARTS["retry-attempts"]])
        ):
            def teardown(self):
                programs.append(self.program)
                super().teardown()

        settings = hypothesis.settings(
            Recording.TestCase.settings, max_examples=5, derandomize=True
        )
        run_state_machine_as_test(Recording, settings=settings)
    drawn = {call.op for program in programs for call in program}
    assert drawn
    assert drawn <= set(PARTS["retry-attempts"].list_rules())


@pytest.mark.parametrize("machine", MACHINES)
def test_the_parts_of_a_machine_hide_none_of_each_others_members(machine):
    declared = {*dir(RuntimePart), *dir(StorePart), "name", "machine"}
    owners = {}
    for base in {base for part in list_parts(machine) for base in part.__mro__}:
        for name in vars(base).keys() - declared:
            if not name.startswith("__"):
                owners.setdefault(name, []).append(base)
    assert {name: bases for name, bases in owners.items() if len(bases) > 1} == {}


def test_a_foreign_release_is_not_attributed_to_a_later_call_in_another_scope():
    class ReleasesAnyClaim(reference.InMemoryWorkflowJournalStore):
        def release_resume_claim(self, *, source_run_id, new_run_id, scope):
            key = {"source_run_id": source_run_id, "scope": scope}
            holder = self.resume_claim(**key, new_run_id=new_run_id).get("holder", new_run_id)
            super().release_resume_claim(**key, new_run_id=holder)

    with make_runtime(journal=ReleasesAnyClaim).open_context() as context:
        state = bind_machine(MACHINES["ttl_eviction_machine"], context)()
        state.claim(source="a", run="h", scope="s", replica=0)
        state.release(source="a", run="x", scope="s", replica=0)
        state.claim(source="a", run="x", scope="t", replica=0)
        with pytest.raises(AssertionError, match=r"journal\.release\.foreign-ignored"):
            state.claim(source="a", run="y", scope="s", replica=0)
        state.teardown()
