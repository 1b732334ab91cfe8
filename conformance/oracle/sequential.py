"""Checking sequential calls against a model, with the common rules for errors and unusual names."""

from collections import Counter
from collections.abc import Sequence

import attrs

from pytest_sema.conformance.contract import (
    Contract,
    Limits,
    Ruling,
    State,
    UndecidedError,
    Violation,
)
from pytest_sema.conformance.contracts.common import ARGUMENTS_UNCHANGED, NO_UNNAMED_ERROR
from pytest_sema.conformance.history import Call, is_backend_failure
from pytest_sema.conformance.literals import format_value
from pytest_sema.conformance.oracle.faults import require_change
from pytest_sema.conformance.shapes import Role
from pytest_sema.conformance.values import ABSENT
from pytest_sema.strategies.names import is_ordinary_id, is_ordinary_scope

_MAX_STATES = 512


class SequentialChecker:
    """Tracks the set of states that the store may be in after each call."""

    def __init__(self, contract: Contract, limits: Limits) -> None:
        self.contract, self.limits = contract, limits
        self.states: Sequence[State] = [contract.initial]
        self.history: list[Call] = []
        self._exercised = Counter[str]()
        self._uncounted_clauses: list[str] = []  # counting them at once is faster
        self._has_rejected_name = self._assumes_rejections_committed = False

    @property
    def exercised(self) -> Counter[str]:
        self._exercised.update(self._uncounted_clauses)
        self._uncounted_clauses.clear()
        return self._exercised

    def accept(self, call: Call) -> None:
        self.history.append(call)
        try:
            if len(self.states) == 1:
                ruling = self.rule(self.states[0], call)
            else:
                ruling = self._apply_to_all_states(call)
        except Violation:
            if self._has_rejected_name and (states := self._replay_with_rejections_committed()):
                self.states, self._assumes_rejections_committed = states, True
                return
            if self._assumes_rejections_committed:  # only a subset of those writes may be committed
                raise UndecidedError from None
            raise
        self.states = ruling.states
        self._uncounted_clauses += ruling.clauses
        if call.argument_change:
            path, before, after = call.argument_change
            before_text, after_text = (
                "absent" if value is ABSENT else format_value(value) for value in (before, after)
            )
            raise Violation(
                self.contract.get_clause_id(ARGUMENTS_UNCHANGED),
                f"arguments{path} unchanged: {before_text}",
                f"{after_text} after the call",
            )

    def rule(self, state: State, call: Call) -> Ruling:
        command = self.contract.commands.get(call.step.op)
        if call.faulted and (call.blind or (self.contract.is_sweep(call.step) and not call.raised)):
            unknown = attrs.evolve(call, blind=True, faulted=False, raised=None, result=None)
            ruling = self.rule(state, unknown)
            # A sweep's count may be low, but one above 0 means that it deleted something.
            return ruling if call.blind else require_change(self.contract, ruling, state)
        if call.raised is None:
            if command is None:
                return Ruling([state])
            ruling = command.judge(state, call, self.limits)
            return Ruling(ruling.states) if call.blind else ruling
        default_clause_id = self.contract.get_clause_id(NO_UNNAMED_ERROR)
        if command is None:
            raise Violation(default_clause_id, "no exception")
        try:
            if command.error_code is not None and call.raised.code == command.error_code:
                return command.judge(state, call, self.limits)
            ruling = command.judge(state, _make_blind(call), self.limits)
            if ruling.may_raise:
                return Ruling(ruling.states)
            clauses = ruling.clauses
            if clauses and command.error_code:
                raise Violation(clauses[0], f"no error, or one with code {command.error_code!r}")
            raise Violation(clauses[0] if clauses else default_clause_id, "no exception")
        except Violation:
            # A connection or disk error is not a rejection of the name.
            if is_backend_failure(call.raised) or not self._has_unusual_name(call):
                raise
        self._has_rejected_name = True
        return Ruling([state])

    def _apply_to_all_states(self, call: Call) -> Ruling:
        rulings, violations = [], []
        for state in self.states:
            try:
                rulings.append(self.rule(state, call))
            except Violation as violation:
                violations.append(violation)
        if not rulings:
            raise violations[0]
        states: list[State] = []
        for ruling in rulings:
            states += [state for state in ruling.states if state not in states]
        if len(states) > _MAX_STATES:
            raise UndecidedError
        common_clauses = [
            clause
            for clause in rulings[0].clauses
            if all(clause in ruling.clauses for ruling in rulings)
        ]
        return Ruling(states, common_clauses)

    def _has_unusual_name(self, call: Call) -> bool:
        return not all(
            is_ordinary_id(name) if role is Role.ID else is_ordinary_scope(name)
            for role, name in self.contract.list_names(attrs.evolve(call.step, args=call.args))
        )

    def _replay_with_rejections_committed(self) -> Sequence[State]:
        """A store may raise on an unusual name, and no clause requires it to roll back."""
        checker = SequentialChecker(self.contract, self.limits)
        try:
            for call in self.history:
                checker.accept(
                    _make_blind(call) if call.raised and self._has_unusual_name(call) else call
                )
        except Violation:
            return []
        return checker.states


def _make_blind(call: Call) -> Call:
    return attrs.evolve(call, blind=True, raised=None)
