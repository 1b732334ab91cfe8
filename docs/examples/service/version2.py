"""A second version with an upgrade bug: it keeps a claim's expiry in seconds, not milliseconds.

It passes by itself. Beside the first version it does not, which `--sema-peer` shows:

pytest --sema-store=service.version2:Backend \
    --sema-peer=service:Backend --sema-setup=service:migrate \
    --sema-option dsn=postgresql://... -m sema_interop
"""

from collections.abc import Callable

from service import backend, journal


class Journal(journal.Journal):
    def _to_timestamp(self, epoch_ms: int) -> int:
        return epoch_ms // 1000


class Backend(backend.Backend):
    def __init__(
        self,
        dsn: str,
        namespace: str,
        clock: Callable[[], int] = backend.get_epoch_ms,
        claim_ttl_ms: int = 3_600_000,
        max_result_bytes: int = 1_048_576,
    ) -> None:
        super().__init__(dsn, namespace, clock, claim_ttl_ms, max_result_bytes)
        self.journal = Journal(self.engine, clock, claim_ttl_ms, max_result_bytes)
