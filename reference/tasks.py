"""Task specs and the runner interface, which the declarations use without declaring."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, Protocol, Self

import attrs

from pytest_sema.reference.abort import AbortSignal
from pytest_sema.reference.journal import TaskResult, TaskStats
from pytest_sema.reference.quantities import require_amount


def random_id(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


def canonical_json(value: object) -> str:
    """Serialize `value` with sorted keys, so that equal values give equal text."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


class FrozenExtras(Mapping[str, Any]):
    """A deeply immutable JSON object: every lookup returns a copy."""

    def __init__(self, extras: Mapping[str, Any]) -> None:
        try:
            self._extras: dict[str, Any] = json.loads(canonical_json(dict(extras)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"a task's extras must be a JSON object: {error}") from error

    def __getitem__(self, key: str) -> Any:
        return deepcopy(self._extras[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._extras)

    def __len__(self) -> int:
        return len(self._extras)

    def __repr__(self) -> str:
        return repr(self._extras)


@attrs.frozen
class TaskSpec:
    objective: str = attrs.field(validator=attrs.validators.instance_of(str))
    session_id: str | None = None
    """The session to continue; None starts a new one."""
    one_shot: bool = False
    extras: FrozenExtras = attrs.field(default=FrozenExtras({}), converter=FrozenExtras, hash=False)

    def to_record(self) -> dict[str, Any]:
        return {
            "objective": self.objective,
            "sessionId": self.session_id,
            "oneShot": self.one_shot,
            "extras": dict(self.extras),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["objective"], record["sessionId"], record["oneShot"], record["extras"])


@attrs.frozen(kw_only=True)
class RunInternals:
    """Trusted parameters from the runtime to a runner. Unlike a spec, never model-written."""

    signal: AbortSignal | None = None
    parent_tool_call_id: str | None = None
    cycle_seq: int | None = None
    repair_bundle: Mapping[str, Any] | None = None
    """To be checkpointed if the task suspends."""
    repair_accounts: Mapping[str, Any] | None = None
    """`spentMicroUsd` and `activeElapsedMs`, which exist before there is a bundle."""


class Runner(Protocol):
    async def run_task(self, spec: TaskSpec, internals: RunInternals | None = None) -> TaskResult:
        """Run until the task completes, fails or is `suspended` with a `checkpointToken`."""

    async def resume(
        self, token: str, decision: dict[str, Any], internals: RunInternals | None = None
    ) -> TaskResult:
        """Continue from a pending checkpoint. At most one caller succeeds."""


def sum_stats(legs: Iterable[TaskStats]) -> TaskStats:
    """Sum tokens and cost, with nested usage kept separate. A missing field counts as 0."""
    own = list(legs)
    nested = [leg.get("nested") or {} for leg in own]
    return {
        "tokens": _sum_field("tokens", own),
        "costMicroUsd": _sum_field("costMicroUsd", own),
        "nested": {
            "tokens": _sum_field("tokens", nested),
            "costMicroUsd": _sum_field("costMicroUsd", nested),
        },
    }


def total_cost(stats: TaskStats) -> int:
    """Return own plus nested cost, in micro-USD."""
    return _sum_field("costMicroUsd", [stats, stats.get("nested") or {}])


def _sum_field(field: str, records: Iterable[Mapping[str, Any]]) -> int:
    amounts = [record.get(field) or 0 for record in records]
    for amount in amounts:
        require_amount(field, amount)
    return sum(amounts)
