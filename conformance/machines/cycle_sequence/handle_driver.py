"""Applies each operation of the part "live-handles" to a registry and to its model."""

import functools
import itertools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.machines.cycle_sequence import handle_checks as checks
from pytest_sema.conformance.machines.cycle_sequence import handle_clauses as clauses
from pytest_sema.conformance.machines.cycle_sequence.handle_model import (
    LINEAGES,
    NOT_FOUND,
    HandleModel,
    QuiescenceWatcher,
    filter_running,
    filter_visible,
)
from pytest_sema.conformance.machines.registry.port import ClauseChecker, PortProxy
from pytest_sema.conformance.machines.registry.scripts.context import (
    get_reason,
    get_status,
    make_outcome,
)
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.reference.abort import AbortController
from pytest_sema.reference.clock import sleep
from pytest_sema.reference.registry import Access, AgentSpec, RegistryConfig

# For each option of `abort_for_owner`, the value of `session_scoped` that it excludes.
TEARDOWN_OPTIONS = {"none": None, "skip_session_scoped": True, "session_scoped_only": False}

_STALL_TIMEOUT_MS = 700
_CONFIG_WITHOUT_GC = RegistryConfig(terminal_ttl_ms=10**15)

type _AsyncOperation[**P] = Callable[
    Concatenate[HandleDriver, ClauseChecker, P], Coroutine[Any, Any, None]
]
type _Operation[**P] = Callable[Concatenate[HandleDriver, P], None]


def _run_under[**P](clause: Clause) -> Callable[[_AsyncOperation[P]], _Operation[P]]:
    """Run the method on the loop, then compare all statuses. Any mismatch violates `clause`."""

    def decorate(method: _AsyncOperation[P]) -> _Operation[P]:
        def run_operation(self: HandleDriver, /, *args: P.args, **kwargs: P.kwargs) -> None:
            async def run_and_check() -> None:
                with ClauseChecker(self.part, clause.id) as check:
                    await method(self, check, *args, **kwargs)
                    checks.check_statuses(check, self.port, self.handles)

            self.part.run_to_end(run_and_check())

        return run_operation

    return decorate


class HandleDriver:
    def __init__(self, part: RuntimePart) -> None:
        self.part, self._clock = part, part.clock
        self.handles: list[HandleModel] = []
        self.watchers: list[QuiescenceWatcher] = []

    @functools.cached_property
    def port(self) -> Any:
        id_numbers = itertools.count()
        registry = self.part.context.components["registry"](
            config=_CONFIG_WITHOUT_GC,
            clock=self._clock,
            new_id=lambda: f"id{next(id_numbers)}",
            writer_id="writer",
            on_warning=lambda warning: None,
        )
        return PortProxy(registry, "registry")

    def _add_handle(self, family: str, **fields: Any) -> None:
        agent_id, abort = f"agent-{len(self.handles)}x", AbortController()
        fields = {name: value for name, value in fields.items() if value}
        spec = AgentSpec(id=agent_id, **LINEAGES[family], **fields)
        self.port.register(spec, abort)
        self.handles.append(HandleModel(agent_id, spec, self._clock.now(), abort))

    def _ensure_handles(self) -> list[HandleModel]:
        if not self.handles:
            self._add_handle("child", session_scoped=True)
        return self.handles

    def _get_handle(self, index: int) -> HandleModel:
        handles = self._ensure_handles()
        return handles[index % len(handles)]

    @_run_under(clauses.STATUS_TRANSITIONS)
    async def register_agent(self, check: ClauseChecker, /, family: str, **fields: Any) -> None:
        self._add_handle(family, **fields)

    @_run_under(clauses.STATUS_TRANSITIONS)
    async def settle_agent(
        self, check: ClauseChecker, index: int, status: str, seq_offset: int | None
    ) -> None:
        handle = self._get_handle(index)
        if handle.status == "parked":
            return
        seq = None if seq_offset is None else handle.seq + seq_offset
        result = self.port.settle(handle.id, make_outcome(status, seq=seq), handle.cycle)
        if handle.status == "running":
            handle.status, handle.seq = status, seq or handle.seq
        actual = result, self.port.cycle_seq(handle.id)
        check.expect_one_of("settle and cycle_seq", actual, (handle.status, handle.seq))

    @_run_under(clauses.STATUS_TRANSITIONS)
    async def park_agent(self, check: ClauseChecker, index: int, stop_wins: bool) -> None:
        async def resolve_stop() -> bool:
            return stop_wins

        handle, port = self._get_handle(index), self.port
        if handle.status == "parked":
            return
        parked = bool(port.park(handle.id, "token", seq=handle.seq, resolve_stop=resolve_stop))
        check.expect_one_of(
            f"whether a {handle.status} agent parks", parked, handle.status == "running"
        )
        if parked:
            handle.status, handle.stop_wins = "parked", stop_wins
            port.bind_session(handle.id, "transcript")  # a write must not drop `resolve_stop`
            check.expect_one_of("cycle_seq", port.cycle_seq(handle.id), handle.seq + 1)

    @_run_under(clauses.STATUS_TRANSITIONS)
    async def revive_agent(self, check: ClauseChecker, index: int, access: Access) -> None:
        handle, abort = self._get_handle(index), AbortController()
        stale_cycle = self.port.get(handle.id).cycle if handle.cycle is None else handle.cycle
        result = await self.port.revive(handle.id, access, abort)
        expected = "still_running" if handle.is_live else "ok"
        expected = expected if handle.is_visible_to(access) else NOT_FOUND
        check.expect_one_of("revive", get_reason(result), expected)
        if result.ok:
            handle.cycle, handle.seq = result.cycle, handle.seq + 1
            handle.status, handle.abort = "running", abort
            handle.last_activity_time = self._clock.now()
            self.port.settle(handle.id, make_outcome("failed"), stale_cycle)
            check.expect_one_of("cycle_seq", self.port.cycle_seq(handle.id), handle.seq)

    @_run_under(clauses.STATUS_TRANSITIONS)
    async def stop_agent(self, check: ClauseChecker, index: int, access: Access) -> None:
        handle = self._get_handle(index)
        report = await self.port.stop(handle.id, access)
        is_visible = handle.is_visible_to(access)
        if is_visible and (handle.status == "running" or (handle.is_live and handle.stop_wins)):
            _expect_killed(check, [handle])
        has_status = report.details is not None and report.details.status == handle.status
        check.expect_one_of(
            f"whether stop reports {handle.status!r} to {access}", has_status, is_visible
        )

    @_run_under(clauses.STATUS_TRANSITIONS)
    async def address_agents(self, check: ClauseChecker, access: Access) -> None:
        port, unknown = self.port, "unknown"
        for method in (port.note_activity, port.mark_retained, port.unmark_retained):
            method(unknown)
        port.attach_notify(unknown, lambda message, priority: "queued")
        actual = (
            port.get(unknown),
            port.cycle_seq(unknown),
            port.settle(unknown, make_outcome("failed")),
        )
        check.expect_one_of(
            "get, cycle_seq and settle of an unknown id", actual, (None, None, None)
        )
        check.expect_one_of("whether an unknown id parks", bool(port.park(unknown, "token")), False)
        check.expect_one_of("revive", get_reason(await port.revive(unknown, access)), NOT_FOUND)
        for handle in self.handles:
            is_running = handle.status == "running"
            allowed = ["ok", "queue_full"] if is_running else ["not_running"]
            allowed = allowed if handle.is_visible_to(access) else [NOT_FOUND]
            reason = get_reason(await port.deliver(handle.id, access, "hello"))
            check.expect_one_of(f"a message to {handle.id}", reason, *allowed)
            is_claimed = port.begin_claim(handle.id)
            check.expect_one_of(
                f"begin_claim on a {handle.status} agent", is_claimed, not is_running
            )
            port.end_claim(handle.id)

    @_run_under(clauses.NAME_RESOLUTION)
    async def resolve_names(self, check: ClauseChecker, access: Access) -> None:
        checks.check_names(check, self.port, self._ensure_handles(), access)

    @_run_under(clauses.LISTINGS)
    async def list_agents(self, check: ClauseChecker, access: Access) -> None:
        await checks.check_listings(check, self.port, self._ensure_handles(), access)

    @_run_under(clauses.TEARDOWN)
    async def abort_agents(self, check: ClauseChecker, access: Access, option: str) -> None:
        targets = [
            handle
            for handle in filter_visible(self._ensure_handles(), access)
            if handle.spec.session_scoped is not TEARDOWN_OPTIONS[option]
        ]
        count = self.port.abort_for_owner(access, **{} if option == "none" else {option: True})
        # Whether a teardown includes parked agents, which spend nothing, is unspecified.
        aborted = filter_running(targets) + [
            handle
            for handle in targets
            if handle.status == "parked"
            and (handle.abort.signal.aborted or get_status(self.port, handle.id) != "parked")
        ]
        _expect_killed(check, aborted)
        check.expect_one_of("the count", count, len(aborted))
        for handle in aborted:  # an aborted run settles itself
            self.port.settle(handle.id, make_outcome("killed"), handle.cycle)

    @_run_under(clauses.TEARDOWN)
    async def reap_idle_session(self, check: ClauseChecker) -> None:
        notified: list[str] = []
        unsubscribe = self.port.on_session_reap(notified.append)
        self.port.reap_session("main", "idle")
        unsubscribe()
        self.port.reap_session("main", "unsubscribed")
        check.expect_one_of("the sessions that a subscriber was notified of", notified, ["idle"])

    @_run_under(clauses.STALL_COLLECTION)
    async def note_activity(self, check: ClauseChecker, index: int, ago_ms: int | None) -> None:
        handle, port = self._get_handle(index), self.port
        await sleep(self._clock, 100)
        activity_time, row = self._clock.now() - (ago_ms or 0), dict(port.get(handle.id).row)
        port.note_activity(handle.id, *[] if ago_ms is None else [activity_time])
        handle.last_activity_time = activity_time
        if handle.status != "running":
            check.expect_one_of(
                f"a {handle.status} row after activity", port.get(handle.id).row, row
            )

    @_run_under(clauses.STALL_COLLECTION)
    async def collect_stalled(
        self, check: ClauseChecker, index: int, past_ms: int, by_clock: bool, deferred: bool
    ) -> None:
        now = self._get_handle(index).last_activity_time + _STALL_TIMEOUT_MS + past_ms
        if by_clock:
            await sleep(self._clock, now - self._clock.now())
            now = self._clock.now()
        notifications: list[Callable[[], object]] = []
        hook = {"on_terminal": notifications.append} if deferred else {}
        count = self.port.collect_stalled(_STALL_TIMEOUT_MS, *[] if by_clock else [now], **hook)
        # An agent that was idle for exactly the timeout is stalled if the registry aborted it.
        stalled = [
            handle
            for handle in filter_running(self.handles)
            if handle.spec.session_scoped
            and now - handle.last_activity_time + handle.abort.signal.aborted > _STALL_TIMEOUT_MS
        ]
        _expect_killed(check, stalled)
        actual = count, [self.port.get(handle.id).row.get("stoppedBy") for handle in stalled]
        check.expect_one_of(
            "the count and stoppedBy", actual, (len(stalled), ["system"] * len(stalled))
        )
        for notify in notifications:
            notify()

    @_run_under(clauses.QUIESCENCE)
    async def add_watcher(self, check: ClauseChecker, owner: str, cancel: bool) -> None:
        watcher = QuiescenceWatcher(Access("main", owner))
        unsubscribe = self.port.on_quiescent(watcher.access, watcher)
        self.watchers.append(watcher)
        if cancel and filter_running(filter_visible(self.handles, watcher.access)):
            watcher.is_cancelled = True
            unsubscribe()


def _expect_killed(check: ClauseChecker, handles: list[HandleModel]) -> None:
    for handle in handles:
        if handle.status == "running":
            check.expect_one_of(
                f"whether {handle.id} is aborted", handle.abort.signal.aborted, True
            )
        handle.status = "killed"
