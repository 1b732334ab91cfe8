"""The order and the retention rule that run stores and agent stores share."""

from collections.abc import Iterable, Mapping
from typing import Any


def newest_first[Row: Mapping[str, Any]](rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["createdAt"], reverse=True)


def select_expired_rows[Row: Mapping[str, Any]](
    terminal_rows: Iterable[Row],
    now: int,
    *,
    max_age_ms: int | None = None,
    keep: int | None = None,
) -> list[Row]:
    """Return the rows that exceed `max_age_ms` or `keep`; none if both are None."""
    require_non_negative(max_age_ms=max_age_ms, keep=keep)
    return [
        row
        for index, row in enumerate(newest_first(terminal_rows))
        if (keep is not None and index >= keep)
        or (max_age_ms is not None and _get_end_time(row) < now - max_age_ms)
    ]


def require_non_negative(**bounds: int | None) -> None:
    """Reject negative bounds, to which slices and SQL would give an unintended meaning."""
    for name, bound in bounds.items():
        if bound is not None and bound < 0:
            raise ValueError(f"{name} must be 0 or more, not {bound}")


def _get_end_time(row: Mapping[str, Any]) -> int:
    ended_at: int | None = row.get("endedAt")
    return row["createdAt"] if ended_at is None else ended_at
