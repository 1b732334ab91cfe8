"""The registry's limits and intervals. The declarations specify no defaults."""

from typing import Any

import attrs

from pytest_sema.reference.quantities import require_amount

DEFAULT_CLIP_CHARS = 30_000


def _int_field(minimum: int, default: int) -> Any:
    def validate(_config: object, field: attrs.Attribute[int], value: int) -> None:
        require_amount(field.name, value)
        if not isinstance(value, int) or value < minimum:
            raise ValueError(f"{field.name} must be an integer of {minimum} or more, not {value!r}")

    return attrs.field(default=default, validator=validate)


@attrs.frozen(kw_only=True)
class RegistryConfig:
    heartbeat_ms: int = _int_field(1, default=30_000)
    """The interval at which running rows are refreshed and failed writes are retried."""
    store_attempts: int = _int_field(1, default=3)
    """The maximum number of attempts per store operation."""
    retry_delay_ms: int = _int_field(0, default=50)
    """The delay after the first error, doubled after each further one. 0 sets no timer."""
    max_redrives: int = _int_field(1, default=20)
    """The number of consecutive failed heartbeats that poisons a lane."""
    max_pending_messages: int = _int_field(0, default=32)
    """The maximum number of messages buffered per agent until its channel accepts them."""
    clip_chars: int = _int_field(2, default=DEFAULT_CLIP_CHARS)
    """The maximum number of result characters in a poll report."""
    terminal_ttl_ms: int = _int_field(0, default=3_600_000)
    """How long a finished agent's handle stays in memory."""
    max_terminal_handles: int = _int_field(0, default=1_000)
    mailbox_timeout_ms: int = _int_field(0, default=5_000)
    """How long `reap` waits for a mailbox to be dropped."""
    orphan_grace_ms: int = _int_field(0, default=600_000)
    """The minimum age at which `reap` treats a transcript without a row as an orphan."""
