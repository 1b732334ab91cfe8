"""The repair state that persists across a suspension, as plain JSON on a checkpoint."""

from typing import NotRequired, TypedDict

from pytest_sema.reference.checkpoints import Checkpoint
from pytest_sema.reference.journal import TaskResult
from pytest_sema.reference.quantities import require_amount
from pytest_sema.reference.repair.oracle import OracleTier
from pytest_sema.reference.tasks import total_cost

MAX_DIAGNOSTICS = 3


class RepairBundle(TypedDict):
    failureTrace: str
    diagnostics: list[str]
    rejectedHypotheses: list[str]
    attemptCount: int
    oracleTier: OracleTier
    spentMicroUsd: NotRequired[int]
    activeElapsedMs: NotRequired[int]


def seed_bundle(carried: RepairBundle | None) -> RepairBundle:
    """Return a copy of `carried` with both accounts present, or an empty bundle for None."""
    if carried is None:
        carried = {
            "failureTrace": "",
            "diagnostics": [],
            "rejectedHypotheses": [],
            "attemptCount": 0,
            "oracleTier": "none",
        }
    try:
        bundle: RepairBundle = {
            "failureTrace": carried["failureTrace"],
            "diagnostics": list(carried["diagnostics"])[-MAX_DIAGNOSTICS:],
            "rejectedHypotheses": list(carried["rejectedHypotheses"]),
            "attemptCount": carried["attemptCount"],
            "oracleTier": carried["oracleTier"],
            "spentMicroUsd": carried.get("spentMicroUsd") or 0,
            "activeElapsedMs": carried.get("activeElapsedMs") or 0,
        }
    except KeyError as error:
        raise ValueError(f"the repair bundle lacks {error}") from error
    for account in ("attemptCount", "spentMicroUsd", "activeElapsedMs"):
        require_amount(account, bundle[account])
    return bundle


def repair_bundle_from_checkpoint(checkpoint: Checkpoint) -> RepairBundle | None:
    """Return None if the task is not a repair, or suspended before its first verdict."""
    bundle: RepairBundle | None = checkpoint["state"].get("repairBundle")
    return bundle


def reseed_bundle(checkpoint: Checkpoint, resumed: TaskResult | None = None) -> RepairBundle:
    """Return a `resume_bundle` with all time and cost so far, even from a first attempt.

    `resumed` is what `runner.resume` returned for this checkpoint, if it was resumed.
    """
    state = checkpoint["state"]
    bundle = seed_bundle(repair_bundle_from_checkpoint(checkpoint))
    accounts = state.get("repairAccounts") or {}
    for account in ("spentMicroUsd", "activeElapsedMs"):
        bundle[account] = max(bundle[account], accounts.get(account) or 0)
    # After a resource gate, the resumed stats include the carried ones.
    uncounted_stats = resumed["stats"] if resumed else state.get("carriedStats")
    if uncounted_stats:
        bundle["spentMicroUsd"] += total_cost(uncounted_stats)
    return bundle
