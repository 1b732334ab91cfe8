"""A violation as it was observed, before it is shrunk or described."""

from collections.abc import Sequence

import attrs

from pytest_sema.conformance.contract import Violation
from pytest_sema.conformance.history import Call, Pause
from pytest_sema.conformance.oracle.linearizability import RejectedPrefix
from pytest_sema.conformance.program import FAULTS, Case


@attrs.frozen
class Counterexample:
    """`rejected_prefixes` is set if the calls are not linearizable, and `stack` if one hung."""

    case: Case
    violation: Violation
    failing_call: Call
    calls: Sequence[Call]
    pauses: Sequence[Pause] = ()
    rejected_prefixes: Sequence[RejectedPrefix] = ()
    stack: str | None = None
    on_reused_data: bool = False

    @property
    def is_hang(self) -> bool:
        return self.stack is not None

    @property
    def has_fault(self) -> bool:
        return any(pause.then in FAULTS for pause in self.pauses)

    @property
    def has_timed_out(self) -> bool:
        """Whether a call hung, or raised on every retry after a fault."""
        return self.is_hang or (self.has_fault and self.failing_call.raised is not None)

    @property
    def is_concurrent(self) -> bool:
        return any(call.actor is not None for call in self.calls)
