"""An oracle's verdict, and the terminal state that it implies."""

from collections.abc import Awaitable, Callable
from typing import Literal, get_args

import attrs

from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.journal import TaskResult
from pytest_sema.reference.quantities import require_amount
from pytest_sema.reference.repair.isolation import ExecutionEnv

type OracleTier = Literal[
    "trusted_hidden", "trusted_visible", "property_harness_weak", "l3_judge_advisory", "none"
]

# The loop never yields `fixed` or `conflict`. They are reserved for its callers.
type RepairTerminal = Literal[
    "fixed", "candidate_only", "needs_human_oracle", "gave_up", "conflict", "oracle.unprotected"
]


@attrs.frozen
class OracleResult:
    tier: OracleTier = attrs.field(validator=attrs.validators.in_(get_args(OracleTier.__value__)))
    passed: bool = attrs.field(validator=attrs.validators.instance_of(bool))
    trace: str | None = None
    """The failure output, which the next fix turn receives verbatim."""
    flaky: bool = False
    retries: int = 0
    cost_micro_usd: int | None = None

    def __attrs_post_init__(self) -> None:
        require_amount("cost_micro_usd", self.cost_micro_usd or 0)


type RepairOracle = Callable[[ExecutionEnv, str | None], Awaitable[OracleResult]]
"""Takes the grader's env and the text from `format_evidence`."""


def format_evidence(leg: TaskResult) -> str | None:
    """Return the worker's `result`, or else its `structuredOutput` as JSON."""
    text, structured_output = leg.get("result"), leg.get("structuredOutput")
    return text if text or structured_output is None else compact_json(structured_output)


def terminal_for_tier(oracle: OracleResult) -> RepairTerminal | None:
    """Return None if the loop continues. A pass yields only a candidate for human review."""
    if oracle.tier == "none":
        return "needs_human_oracle"
    return "candidate_only" if oracle.passed else None
