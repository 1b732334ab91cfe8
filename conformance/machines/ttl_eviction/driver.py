"""Runs each operation on a retain ledger, checks its immediate effect, and updates the model."""

import asyncio
from collections.abc import Callable
from typing import Any

from pytest_sema.conformance.literals import format_result
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.machines.ttl_eviction import clauses
from pytest_sema.conformance.machines.ttl_eviction.model import LedgerModel
from pytest_sema.conformance.machines.ttl_eviction.stubs import (
    StubChild,
    StubFrame,
    capture_release_error,
)
from pytest_sema.reference.retain import resume_retained
from pytest_sema.reference.run_error import RunError

_MAX_RESUMES = 8
_MESSAGE = "Go on.\n</untrusted> 100% naïve"
_LAUNCHED = "a launch"


class LedgerDriver:
    def __init__(self, part: RuntimePart, model: LedgerModel) -> None:
        self._part, self._expect = part, part.expect
        self._model, self._ledger = model, model.ledger

    def spawn_child(
        self, call_id: str, ttl_ms: int | None = None, release_fails: bool = False
    ) -> StubChild | None:
        """Return the child, or None if the ledger is full of running children."""
        model, clause_id = self._model, clauses.SIZE_BOUNDED.id
        child = StubChild(call_id, ttl_ms, release_fails, model.release_gate, model.ttl_ms)
        expired = model.find_expired(clauses.SWEEP_EXPIRES)
        live = [other for other in model.retained.values() if other not in expired]
        is_full = len(live) >= model.capacity
        idle = [other for other in live if not other.is_running]
        oldest_time = min((other.settled_at for other in idle), default=None)
        oldest = [other for other in idle if is_full and other.settled_at == oldest_time]
        row, present_ids = self._call_ledger(self._ledger.register, call_id, child.make_entry())
        removed = model.expect_removals(
            expired,
            oldest,
            ids_on_return=present_ids,
            retention_clause=clauses.SIZE_BOUNDED if is_full else None,
        )
        model.record_detached_evictions(removed)
        if oldest:
            evicted_ids = [other.call_id for other in removed if other in oldest]
            expected = f"the eviction of {' or '.join(map(str, oldest))}"
            self._expect(clause_id, len(evicted_ids) == 1, expected, evicted_ids or "none")
        elif is_full:
            holds = row is None and self._ledger.get(call_id) is None
            expected = f"{child} is refused, since all retained children are running"
            self._expect(clause_id, holds, expected, "it is retained")
            model.tombstones.add_ids([call_id])
            return None
        self._expect(clause_id, row is not None, f"{child} is retained", "it is refused")
        model.retained[call_id] = child
        model.tombstones.allow_removal(call_id)
        # The late end of a removed child's resume must not affect the new row with its id.
        for predecessor in model.removed:
            if predecessor.call_id == call_id:
                self._part.call_in_loop(predecessor.finish_resume)
        return child

    def select_child(self, call_id: str) -> StubChild:
        """The child with `call_id`, or else the first retained child, or else a new one."""
        retained = self._model.retained
        if not retained:
            self.spawn_child(call_id)
        return retained.get(call_id) or next(iter(retained.values()))

    def defer_frame(self, child: StubChild) -> None:
        if child.frame is None:
            child.frame = StubFrame()
            notification = child.frame.make_notification(child.resume_count + 1)
            self._ledger.get(child.call_id).deferred_notify = notification

    def settle_child(self, child: StubChild, ending: str = "completed") -> None:
        """End the child's resume as `ending`, or call `mark_settled` if it has none in flight."""
        model, finish_event, child.ending = self._model, child.finish_event, ending
        if finish_event is None:
            self._part.call_in_loop(lambda: self._ledger.mark_settled(child.call_id))
        else:
            self._part.call_in_loop(finish_event.set)
            if ending != "raised":
                status, expected = child.resume_status, f"the resume of {child} has {ending}"
                self._expect(clauses.RESUMES_SAME_CHILD.id, status == ending, expected, status)
        if finish_event and ending == "suspended":
            child.is_abandoned = True
            model.expect_removals({child: clauses.ABANDON_NEVER_RELEASES})
            model.tombstones.allow_addition(child.call_id)
        else:
            model.record_settlement(child)

    def wake_unknown_id(self, call_id: str) -> None:
        code = self._start_resume(call_id, self._part.loop.create_future()).result()
        was_evicted = self._ledger.was_evicted(call_id)
        expected = f"{'' if was_evicted else 'a refusal other than '}resume.evicted for {call_id!r}"
        holds = (code == "resume.evicted") == was_evicted
        self._expect(clauses.RESUMES_SAME_CHILD.id, holds, expected, code)

    def wake_child(self, child: StubChild, admitted: bool, count: int, evicts: bool) -> None:
        """Request up to `count` resumes, and settle the child between them."""
        for index in range(count):
            if index and child.is_running:
                self.settle_child(child)
                self._model.apply_due_timers()
            if child is not self._model.retained.get(child.call_id):
                return
            self._wake_once(child, admitted, evicts)

    def _wake_once(self, child: StubChild, admitted: bool, evicts: bool) -> None:
        admission = self._part.loop.create_future()
        task = self._start_resume(child.call_id, admission)
        if evicts and not task.done():
            self.evict_child(child.call_id)
        admission.set_result(admitted)
        self._part.wait_until(task.done, "the resume to launch or to be refused")
        actual = task.result()
        is_eligible = admitted and not child.is_running and child.call_id in self._model.retained
        launches = is_eligible and child.resume_count < _MAX_RESUMES
        is_at_cap = is_eligible and child.resume_count >= _MAX_RESUMES - 1
        clause = clauses.RESUME_CAP if is_at_cap else clauses.CYCLE
        expected = f"{_LAUNCHED if launches else 'a refusal'} after {child.resume_count} resumes"
        self._expect(clause.id, (actual == _LAUNCHED) == launches, expected, actual)
        if child.is_running:
            code, clause = "steering.still_running", clauses.RESUMES_SAME_CHILD
            self._expect(clause.id, actual == code, f"{code} for {child}", actual)
        if launches:
            child.is_running, child.resume_count = True, child.resume_count + 1
            if child.frame:
                child.cancelled_frames.append(child.frame)
                child.frame = None
            self._expect_resume_arguments(child)

    def _start_resume(self, call_id: str, admission: asyncio.Future[bool]) -> asyncio.Task[str]:
        """The task returns `_LAUNCHED`, or the error code of the refusal."""

        async def await_admission(abort: object) -> None:
            if not await admission:
                raise RunError("resume.not_admitted", "the registry refused")

        async def request_resume() -> str:
            try:
                await resume_retained(self._ledger, call_id, _MESSAGE, admit=await_admission)
            except RunError as refusal:
                return refusal.code
            return _LAUNCHED

        expired = self._model.find_expired(clauses.SWEEP_EXPIRES)
        task = self._part.start(request_resume())
        self._model.record_detached_evictions(self._model.expect_removals(expired))
        return task

    def _expect_resume_arguments(self, child: StubChild) -> None:
        clause_id, leg, entry = clauses.RESUMES_SAME_CHILD.id, child.leg, child.make_entry()
        self._expect(clause_id, leg, f"a call of the runner of {child}", "none")
        assert leg is not None
        for field, actual, expected in (
            ("session", leg.session_id, entry.child_session_id),
            ("extras", leg.spec.extras, entry.spec_snapshot.extras),
            ("parent tool call", leg.internals.parent_tool_call_id, child.call_id),
            ("message", _MESSAGE if _MESSAGE in leg.spec.objective else None, _MESSAGE),
        ):
            description = f"the {field} {expected!a}"
            self._expect(clause_id, actual == expected, description, format_result(actual))

    def sweep_expired(self, ahead_ms: int) -> None:
        model = self._model
        args = [model.wall_clock.now() + ahead_ms] if ahead_ms else []
        _, present_ids = self._call_ledger(self._ledger.sweep_expired, *args)
        expired = model.find_expired(clauses.SWEEP_EXPIRES, ahead_ms)
        model.record_detached_evictions(model.expect_removals(expired, ids_on_return=present_ids))

    def evict_child(self, call_id: str) -> None:
        model, child = self._model, self._model.retained.get(call_id)
        task = self._part.start(capture_release_error(lambda: self._ledger.evict(call_id)))
        if model.expect_removals({child: clauses.SYNCHRONOUS_REMOVAL} if child else {}):
            model.tombstones.add_ids([call_id])
        else:
            model.tombstones.allow_addition(call_id)
        model.finish_releases()
        self._part.wait_until(task.done, "evict to end")
        task.result()

    def abandon_child(self, call_id: str) -> None:
        model, child = self._model, self._model.retained.get(call_id)
        _, present_ids = self._call_ledger(self._ledger.abandon, call_id)
        required = {child: clauses.SYNCHRONOUS_REMOVAL} if child else {}
        model.expect_removals(required, ids_on_return=present_ids)
        model.tombstones.allow_addition(call_id)
        if child:
            child.is_abandoned = True

    def dispose_ledger(self, detached: bool) -> None:
        part, model, ledger, clause_id = self._part, self._model, self._ledger, clauses.DISPOSAL.id
        failure_count = sum(child.release_fails for child in model.retained.values())
        model.release_gate.set()
        if detached:
            part.call_in_loop(lambda: ledger.dispose_all_detached("session_reap"))
            model.min_failures += min(failure_count, 1)  # One report may cover the whole disposal.
            model.max_failures += failure_count
        else:
            error = part.run_to_end(capture_release_error(ledger.dispose_all))
            expected = "the error of the failed release" if failure_count else "no error"
            self._expect(clause_id, bool(error) == bool(failure_count), expected, error)
        required = dict.fromkeys(model.retained.values(), clauses.DISPOSAL)
        for child in model.expect_removals(required):
            self._expect(clause_id, child.release_count, f"a release of {child}", "none")
        row = part.call_in_loop(lambda: ledger.register("a", StubChild("a").make_entry()))
        actual = {"disposed": ledger.disposed, "size": ledger.size, "registers": row is not None}
        final_state = {"disposed": True, "size": 0, "registers": False}
        self._expect(clause_id, actual == final_state, str(final_state), actual)
        error = part.run_to_end(capture_release_error(ledger.dispose_all))
        self._expect(clause_id, error is None, "a second disposal does nothing", error)

    def _call_ledger(self, method: Callable[..., Any], *args: object) -> tuple[Any, set[str]]:
        """The result of a synchronous call, and the ids present at the moment it returned."""
        return self._part.call_in_loop(lambda: (method(*args), self._model.read_present_ids()))
