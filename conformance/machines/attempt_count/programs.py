"""The programs that run one combination of a repair loop's or a retry policy's options."""

from typing import Any

from pytest_sema.conformance.program import Step, step

_MAX_GRADED_ATTEMPTS = 12


def build_repair_program(
    max_attempts: int | str,
    cost_ceiling: int | None,
    time_limit_ms: int | None,
    gate: str | None,
    **attempt: Any,
) -> list[Step]:
    """Repeat `attempt` up to the restart, with a suspension at `gate` after the first.

    The options concern only the loop, so the program does not open the user's store.
    """
    limits = {"cost_ceiling": cost_ceiling, "time_limit_ms": time_limit_ms}
    grade = step("attempt_is_graded", **attempt)
    suspension = [step("attempt_suspends", gate=gate), step("resume_repair")] if gate else []
    repeat_count = min(max_attempts, _MAX_GRADED_ATTEMPTS) if isinstance(max_attempts, int) else 1
    return [
        step("begin_repair", max_attempts=max_attempts, in_memory=True, **limits),
        *(grade, *suspension, *[grade] * repeat_count),
        step("attempt_is_graded", verdict="passes"),
    ]


def build_resume_program(gate: str, cost: int, ms: int, **limits: int | None) -> list[Step]:
    suspend = step("attempt_suspends_and_resumes", gate=gate, cost=cost, ms=ms)
    grade = step("resumable_attempt_is_graded", cost=cost, ms=ms)
    return [step("begin_resumable_repair", **limits), suspend, grade, suspend, grade]


def build_probe_program(paths: list[str], worker: str, **options: bool) -> list[Step]:
    if not paths and worker in ("is killed", "has no shell"):
        return []  # Whether a loop calls the env when it has no path to probe is unspecified.
    return [step("oracle_is_probed", paths=paths, worker=worker, **options)]


def build_retry_program(**options: Any) -> list[Step]:
    return [step("operation_is_retried", **options)]
