"""The parts that drive the registry accept correct subjects, and exercise every clause."""

import asyncio
import contextlib
from collections import Counter
from types import SimpleNamespace

import attrs
import pytest

from pytest_sema import Target, check_runtime, reference
from pytest_sema.conformance.catalog import list_clauses
from pytest_sema.conformance.config.settings import make_settings
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.machines.claim_atomicity.durable_rows import DurableRows
from pytest_sema.conformance.machines.claim_atomicity.machine import ParkedClaims
from pytest_sema.conformance.machines.cycle_sequence.live_handles import LiveHandles
from pytest_sema.conformance.machines.cycle_sequence.machine import CycleSequences
from pytest_sema.conformance.machines.registry import operations
from pytest_sema.conformance.machines.registry.cluster import HEARTBEAT_MS, Checker
from pytest_sema.conformance.machines.registry.hooks import Event, on
from pytest_sema.conformance.machines.runtime_config import RuntimeConfig
from pytest_sema.conformance.machines.support.base import bind_machine
from pytest_sema.conformance.machines.support.violations import InvariantViolation
from pytest_sema.reference.clock import sleep
from pytest_sema.reference.registry import AgentRegistry, WriteLane
from tests.support.servers import get_server_options

PARTS = [ParkedClaims, CycleSequences]
PORT_PARTS = [DurableRows, LiveHandles]
KINDS = {"agents": "BackgroundAgent", "checkpoints": "Checkpoint", "tool_results": "ToolResult"}

parametrize_parts = pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)


def assert_every_clause_held(verdict, part):
    statuses = {clause.id: verdict.clauses[clause.id].status for clause in part.clauses}
    assert not verdict.failures, str(verdict)
    assert set(statuses.values()) == {"held"}, statuses


@contextlib.contextmanager
def start_machine(part):
    with RuntimeConfig({}, {}, make_settings(list_clauses(BUILT_IN))).open_context() as context:
        state = bind_machine(part, context)()
        try:
            yield state
        finally:
            state.teardown()


@parametrize_parts
@pytest.mark.parametrize("backend", ["InMemory", "Sqlite", "Postgres"])
def test_the_reference_passes_with_every_clause_held(part, backend, request):
    classes = {kind: getattr(reference, f"{backend}{KINDS[kind]}Store") for kind in part.kinds}
    stores = {
        kind: Target(store, options=get_server_options(store, request.getfixturevalue))
        for kind, store in classes.items()
    }
    profile = "default" if backend == "InMemory" else "quick"
    assert_every_clause_held(check_runtime(stores, only=[part.name], seed=0, profile=profile), part)


class WritesAfterATimer(AgentRegistry):
    class lane_type(WriteLane):
        async def _flush(self):
            await sleep(self._host.gateway.clock, 2)
            await super()._flush()


class RaisesWithoutRetry(AgentRegistry):
    def __init__(self, *, config, **arguments):
        super().__init__(config=attrs.evolve(config, store_attempts=1), **arguments)

    def _counting_errors(self, tally, agent_id):
        return contextlib.nullcontext()


class UsesOtherStampsAndRefs(AgentRegistry):
    def _open_cycle(self, handle, abort):
        handle.cycle += 99
        return super()._open_cycle(handle, abort)

    def _make_spill_ref(self, row):
        return f"{row['handle']}-{row['seq']}"


class TakesTheOtherReadings(AgentRegistry):
    """It chooses differently from the reference wherever the declarations allow two readings."""

    def _is_current(self, handle, cycle):
        return cycle in (None, handle.cycle)

    def _is_resumed_elsewhere(self, row):
        return False

    def abort_for_owner(self, access, *, skip_session_scoped=False, session_scoped_only=False):
        exempt_value = skip_session_scoped or (False if session_scoped_only else None)
        killed_count = 0
        for handle in self._table.visible(access, "running"):
            is_exempt = bool(handle.row.get("sessionScoped")) is exempt_value
            if handle.status == "running" and not is_exempt:
                self._tear_down(handle)
                killed_count += 1
        return killed_count


@pytest.mark.parametrize("part", [*PARTS, *PORT_PARTS], ids=lambda part: part.name)
@pytest.mark.parametrize(
    "port", [WritesAfterATimer, RaisesWithoutRetry, UsesOtherStampsAndRefs, TakesTheOtherReadings]
)
def test_a_port_may_vary_unspecified_behaviour(part, port):
    verdict = check_runtime(
        components={"registry": port}, only=[part.name], seed=0, profile="quick"
    )
    assert_every_clause_held(verdict, part)


class LacksOptionalMembers(AgentRegistry):
    @property
    def active_delegation_handles(self):
        raise AttributeError("active_delegation_handles")

    def resolve_name(self, name, access):
        return super().resolve_name(name, access)

    async def spill_clipped(self, *args):
        raise NotImplementedError

    async def reconcile_parked(self, *args, **options):
        return SimpleNamespace(failed=(await super().reconcile_parked(*args, **options)).failed)


def test_a_missing_member_is_named_and_its_clause_is_not_verified():
    parts = [part.name for part in PORT_PARTS]
    verdict = check_runtime(
        components={"registry": LacksOptionalMembers}, only=parts, seed=0, profile="quick"
    )
    assert verdict.passed, str(verdict)
    reasons = {
        name: clause.unverified_reason.reason
        for name, clause in verdict.clauses.items()
        if clause.unverified_reason
    }
    expected_reasons = {
        "handles.active.running-in-the-tree": "no registry.active_delegation_handles",
        "handles.names.follow-the-ladder": "'prefer_running'",
        "durable.poll.clips-and-spills": "no registry.spill_clipped",
        "durable.reconcile.follows-the-table": "no registry.reconcile_parked().rolled_back",
    }
    assert reasons.keys() == expected_reasons.keys()
    assert all(text in reasons[name] for name, text in expected_reasons.items()), reasons


@pytest.mark.parametrize("error", [AttributeError, TypeError])
def test_an_error_inside_a_ports_method_is_not_a_missing_member(error):
    class RaisesInMethod(AgentRegistry):
        def active_delegation_handles(self, scope, root_session_id):
            raise error("a bug")

    verdict = check_runtime(components={"registry": RaisesInMethod}, only=["live-handles"], seed=0)
    assert [failure.clause for failure in verdict.failures] == ["runtime.call.no-error"]


def test_an_unknown_scene_is_refused_by_name():
    with start_machine(DurableRows) as state, pytest.raises(ValueError, match="'flood'"):
        state.play_scene(scene={"name": "lose_the_row", "row": "flood"})


class ReturnsFloatsAndNulls(reference.InMemoryBackgroundAgentStore):
    def get(self, handle, scope):
        return (row := super().get(handle, scope)) and self._convert_row(row)

    def list_by_scope(self, scope):
        return [self._convert_row(row) for row in super().list_by_scope(scope)]

    def _convert_row(self, row):
        absent = dict.fromkeys(("endedAt", "checkpointToken", "parkClaimId", "stoppedBy", "error"))
        fields = {
            name: float(value) if type(value) is int else value for name, value in row.items()
        }
        return {**absent, **fields, "rev": fields["rev"] or None}


@parametrize_parts
def test_a_store_may_vary_unspecified_behaviour(part):
    stores = {"agents": ReturnsFloatsAndNulls}
    assert_every_clause_held(check_runtime(stores, only=[part.name], seed=0, profile="quick"), part)


@pytest.mark.parametrize(
    ("part", "clause"),
    [pytest.param(part, clause, id=clause.id) for part in PARTS for clause in part.clauses],
)
def test_each_example_exercises_its_own_clause(part, clause):
    with start_machine(part) as state:
        for step in clause.example:
            getattr(state, step.op)(**step.args)
        assert state.context.exercised[clause.id]


@pytest.mark.parametrize(
    ("fault", "seq", "restart_count"),
    [
        ("none", 2, 0),
        ("outage before write", 1, 0),
        ("outage after write", 2, 0),
        ("delay before write", 1, 0),
        ("death before write", 1, 1),
        ("death after write", 2, 1),
    ],
)
def test_a_fault_is_injected_before_or_after_the_commit(fault, seq, restart_count):
    with start_machine(ParkedClaims) as state:
        state.finish_agent()
        before = Counter(state.cluster.replicas)
        state.wake_agent(trouble=fault)
        assert [row["seq"] for row in state.cluster.model.rows.values()] == [seq]
        assert (before - Counter(state.cluster.replicas)).total() == restart_count


def test_a_call_that_never_returns_is_a_violation():
    class NeverReconciles(AgentRegistry):
        async def reconcile_parked(self, *args, **options):
            await asyncio.Event().wait()

    verdict = check_runtime(
        components={"registry": NeverReconciles}, only=["parked-claims"], seed=0
    )
    assert [failure.clause for failure in verdict.failures] == ["runtime.call.returns"]


def test_an_unknown_fault_is_refused_by_name():
    with start_machine(ParkedClaims) as state, pytest.raises(ValueError, match="'flood'"):
        state.spawn_agent(trouble="flood")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ROW_CHANGED",), "event must be an Event, not 'ROW_CHANGED'"),
        ((Event.RETURN,), "needs an operation's function"),
        ((Event.RETURN, "wake"), "needs an operation's function as action, not 'wake'"),
        ((Event.ROW_CHANGE, operations.wake_agent), "takes no action"),
    ],
)
def test_a_hook_that_could_never_run_is_refused(arguments, message):
    with pytest.raises(TypeError, match=message):
        on(*arguments)


def test_a_check_without_a_hook_is_refused():
    with pytest.raises(TypeError, match=r"Unsubscribed\.check_row would never run"):

        class Unsubscribed(Checker):
            def check_row(self, agent, change): ...


def test_an_invariant_reports_a_write_that_a_timer_made():
    class RejectsChanges(Checker):
        @on(Event.ROW_CHANGE)
        def check_change(self, agent, change):
            is_heartbeat = change.changed_fields == {"updatedAt"}
            self.expect(ParkedClaims.store_clause, not is_heartbeat, "no heartbeat", str(change))

    with start_machine(ParkedClaims) as state:
        state.checker_types = (RejectsChanges,)
        state.spawn_agent()
        state.advance(HEARTBEAT_MS)
        with pytest.raises(InvariantViolation, match="no heartbeat"):
            state.run_invariants()
