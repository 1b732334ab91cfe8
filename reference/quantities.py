"""Validators for limits and amounts. They reject NaN, which fails every comparison."""

import math
from typing import Any

import attrs


def require_limit(name: str, value: object) -> None:
    """Validate a limit or duration: 0 or more, where infinity means unlimited."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"{name} must be a number that is 0 or more, not {value!r}")


def require_amount(name: str, value: float) -> None:
    """Validate a consumed amount: 0 or more, and finite."""
    require_limit(name, value)
    if math.isinf(value):
        raise ValueError(f"{name} must be finite, not {value!r}")


def validate_optional_limit(_instance: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not None:
        require_limit(field.name, value)
