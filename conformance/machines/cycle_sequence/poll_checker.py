"""Checks the output of a cycle: poll details, and the refs of spilled results."""

import re
from collections import defaultdict
from typing import Any

import attrs

from pytest_sema.conformance.machines.cycle_sequence import cycle_clauses as clauses
from pytest_sema.conformance.machines.cycle_sequence.cycle_checker import get_outcome_fields
from pytest_sema.conformance.machines.registry.cluster import (
    CONFIG,
    OBSERVER_INDEX,
    Checker,
    Operation,
    ReplicaCluster,
)
from pytest_sema.conformance.machines.registry.entities import Agent, Replica, Run
from pytest_sema.conformance.machines.registry.hooks import Event, on
from pytest_sema.conformance.machines.registry.operations import make_access
from pytest_sema.conformance.machines.registry.store_model import TERMINAL_STATUSES, get_ownership
from pytest_sema.conformance.machines.support.fault_injection import NO_FAULT, StoreCall
from pytest_sema.reference.registry import PollDetails

_STORE_ID = re.compile(r"[A-Za-z0-9_-]+")
_MAX_REF_LENGTH = 64
_DETAIL_FIELDS = [field.name for field in attrs.fields(PollDetails)]


@attrs.define
class _SpillHistory:
    put_count: int = 0
    poll_count: int = 0
    has_overlap: bool = False
    returned_refs: list[str | None] = attrs.Factory(list)


class PollChecker(Checker):
    """Every replica reports the same details, and each cycle has its own stable spill ref."""

    def __init__(self, cluster: ReplicaCluster) -> None:
        super().__init__(cluster)
        self._histories_by_label = defaultdict[str, _SpillHistory](_SpillHistory)
        self._refs: set[str] = set()

    @on(Event.STORE_REQUEST)
    def check_spill_request(self, call: StoreCall) -> None:
        if (call.kind, call.method) != ("tool_results", "put"):
            return
        ref, text = call.args
        self._refs.add(ref)
        is_valid = _STORE_ID.fullmatch(ref) and len(ref) <= _MAX_REF_LENGTH
        self.expect(clauses.SPILL_REF, is_valid, "a valid store id", ref)
        if call.replica != OBSERVER_INDEX:
            for label in self._histories_by_label.keys() & _STORE_ID.findall(text):
                self._histories_by_label[label].put_count += 1

    def compare_polls(self, agent: Agent, owner: Replica, fault: str = NO_FAULT) -> None:
        """Poll `owner`, and compare its report with the row and with the observer's report."""
        poll = self.cluster.perform(self._poll_owner, agent, owner, fault)
        run, view, row = poll.run, poll.view, self.model.rows.get(agent.id)
        if not (self.cluster.is_quiescent and poll.result and view and run and row):
            return
        if agent.is_recreated or get_ownership(row) != run.ownership or view.status == "running":
            return
        if view.status in TERMINAL_STATUSES:
            expected, actual = get_outcome_fields(view.row), get_outcome_fields(row)
            message = f"a row with {expected}"
            self.expect(clauses.FIRST_OUTCOME_WINS, actual == expected, message, actual)
        if fault == NO_FAULT:
            stored_report = self.cluster.perform(self._poll_observer, agent, owner).result
            self._expect_same_details(run, view.status, poll.result.details, stored_report.details)

    def _expect_same_details(self, run: Run, status: str, live: Any, stored: Any) -> None:
        expected, actual = (status, run.seq), live and (live.status, live.seq)
        self.expect(clauses.SAME_DETAILS, actual == expected, f"status and seq {expected}", actual)
        names = [
            name for name in _DETAIL_FIELDS if getattr(live, name) != getattr(stored, name, None)
        ]
        live_fields = {name: getattr(live, name) for name in names}
        stored_fields = {name: getattr(stored, name, None) for name in names}
        message = f"as in the live poll: {live_fields!a}"
        self.expect(clauses.SAME_DETAILS, not names, message, stored_fields)

    async def _poll_observer(self, operation: Operation) -> Any:
        registry = self.cluster.observer.registry
        return await registry.poll(operation.agent.id, make_access(self.cluster))

    async def _poll_owner(self, operation: Operation) -> Any:
        run, view, access = operation.run, operation.view, make_access(self.cluster)
        text = view and view.status in TERMINAL_STATUSES and view.row.get("result")
        if run is None or not text or len(text) <= CONFIG.clip_chars:
            return await operation.registry.poll(operation.agent.id, access)
        history, clause = self._histories_by_label[run.label], clauses.SPILL_REF
        put_count, earlier_refs = history.put_count, list(history.returned_refs)
        # If polls overlap, the put of either one may determine the ref.
        history.has_overlap |= history.poll_count > len(earlier_refs)
        history.poll_count += 1
        report = await operation.registry.poll(operation.agent.id, access)
        ref = min(self._refs.intersection(_STORE_ID.findall(report.content)), default=None)
        history.returned_refs.append(ref)
        if report.details is None or report.details.seq != run.seq:
            return report
        if ref is not None:
            stored_text = await self.cluster.observer.stores["tool_results"].get(ref)
            holds = isinstance(stored_text, str) and text in stored_text
            self.expect(clause, holds, f"the ref to hold the result of {run.label}", stored_text)
        if history.has_overlap:
            return report
        if earlier_refs:
            first_ref = earlier_refs[0]
            self.expect(clause, ref == first_ref, f"the first poll's ref: {first_ref}", ref)
            is_retry = ref is None and history.put_count > put_count
            self.expect(clause, not is_retry, "no retry of a failed spill", "another put")
        elif operation.fault == NO_FAULT:
            self.expect(clause, ref, "a ref to the full text of a clipped result", report.content)
        return report
