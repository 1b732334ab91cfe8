"""The configuration and the results of a repair loop."""

import os
from collections.abc import Callable, Iterable

import attrs

from pytest_sema.reference.clock import Clock, SystemClock
from pytest_sema.reference.journal import TaskResult, TaskStats
from pytest_sema.reference.quantities import validate_optional_limit
from pytest_sema.reference.repair.bundle import RepairBundle
from pytest_sema.reference.repair.isolation import ExecutionEnv, IsolationClass
from pytest_sema.reference.repair.oracle import OracleResult, RepairOracle, RepairTerminal


@attrs.frozen
class RepairAttempt:
    attempt: int
    oracle: OracleResult
    terminal: RepairTerminal | None
    """Set if the loop ends with this attempt."""


def _convert_paths(paths: Iterable[str | os.PathLike[str]] | None) -> tuple[str, ...] | None:
    if isinstance(paths, str | os.PathLike):
        raise TypeError(f"immutable_oracle_paths must be a list of paths, such as [{paths!r}]")
    return None if paths is None else tuple(os.fspath(path) for path in paths)


@attrs.frozen(kw_only=True)
class RepairLoopConfig:
    oracle: RepairOracle
    grader_env: ExecutionEnv
    max_attempts: float = attrs.field(validator=attrs.validators.instance_of((int, float)))
    """Graded attempts, not counting the one clean restart."""
    worker_env: ExecutionEnv | None = None
    """If None, isolation is not checked and `on_warn` is called."""
    immutable_oracle_paths: tuple[str, ...] | None = attrs.field(
        default=None, converter=_convert_paths
    )
    """With `worker_env`, adds the write probe to the check that the envs are distinct."""
    resume_bundle: RepairBundle | None = None
    cost_ceiling_micro_usd: float | None = attrs.field(
        default=None, validator=validate_optional_limit
    )
    total_timeout_ms: float | None = attrs.field(default=None, validator=validate_optional_limit)
    """Limits active time. Like the other ceilings, it is checked only before a dispatch."""
    on_attempt: Callable[[RepairAttempt], object] | None = None
    on_warn: Callable[[Warning], object] | None = None
    clock: Clock = attrs.field(factory=SystemClock)


@attrs.frozen(kw_only=True)
class RepairResult:
    terminal: RepairTerminal
    status: str
    """The status of the last worker leg; `failed` if none ran."""
    bundle: RepairBundle
    """As of the last verdict, with the accounts of earlier calls included."""
    stats: TaskStats
    """Summed over the worker legs of this call."""
    oracle_cost_micro_usd: int
    """Summed over the verdicts of this call."""
    error_code: str | None = None
    error_message: str | None = None
    checkpoint_token: str | None = None
    isolation_class: IsolationClass | None = None
    """Set only if the full isolation check ran."""
    task_result: TaskResult | None = None
    verdict: OracleResult | None = None
