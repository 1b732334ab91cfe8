"""What the probe learned of a store."""

from typing import Literal

import attrs

from pytest_sema.conformance.config.own_code import OwnCode
from pytest_sema.conformance.config.time_mode import TimeMode
from pytest_sema.conformance.contract import Contract, Limits

NO_FIX_NEEDED = "none needed"


@attrs.frozen
class UnverifiedReason:
    """Why a clause was not verified, and the one change that would let it be."""

    reason: str
    fix: str = NO_FIX_NEEDED
    need: str | None = None

    @classmethod
    def blocked_by(cls, clause_id: str) -> UnverifiedReason:
        return cls(f"its check stopped at {clause_id}", "fix that first")


@attrs.frozen
class Capabilities:
    contract: Contract | None = None
    methods: frozenset[str] = frozenset()
    # Whether its kind and its storage are known, so that any call is safe.
    is_identified: bool = False
    has_probed_processes: bool = False

    on_loop: bool = False
    confined: bool = False  # to the thread that built the handle
    # These two are measured, so they may decide how cases are run, but never which.
    is_slow: bool = False
    call_seconds: float = 0
    own_code: OwnCode = attrs.Factory(lambda: OwnCode(()))
    drivers: tuple[str, ...] = ()  # the installed packages that its calls enter

    shared: bool | Literal["process"] = False
    persistent: bool = False  # its rows outlive a handle, whatever `path` and `namespace` are
    isolated: bool = False  # the probe row was readable in its own storage, and in no other
    private: bool = False  # the storage holds only the kit's rows, so names need no prefix
    has_database_file: bool = False  # one row took a whole page under its `path`
    can_destroy: bool = False
    can_clean_up: bool = False  # with the setup's clean-up, which then replaces `destroy()`
    probe_write_returned: bool = False

    time_mode: TimeMode = TimeMode.VIRTUAL
    slack_ms: int = 1000
    # Set only where the store has values of its own.
    claim_limits: Limits | None = None
    size_cap: int | None = None

    # For a store in another language.
    is_class: bool = False
    attribute: str | None = None  # of the backend that its factory builds
    honoured_parameters: frozenset[str] = frozenset()

    # The clauses that the probe itself exercised, once for each time.
    probed_clauses: tuple[str, ...] = ()
    unverified: frozendict[str, UnverifiedReason] = frozendict()  # by need
    notes: tuple[str, ...] = ()
