"""Retaining the sessions of finished subagents for a limited time, so that they can be resumed."""

from pytest_sema.reference.retain.entry import (
    DeferredNotify,
    EvictionFailure,
    RetainEvictionTrigger,
    RetainLedgerHooks,
    SubagentRetainEntry,
)
from pytest_sema.reference.retain.ledger import RetainConfig, SubagentRetainLedger
from pytest_sema.reference.retain.resume import (
    SUBAGENT_RESUME_CAP,
    ResumedCycle,
    create_resume_prompt,
    resume_retained,
)
from pytest_sema.reference.retain.sessions import (
    MAX_SESSION_LEDGERS,
    SessionReaper,
    SessionRetainLedgers,
    ensure_session_reap_hook,
    get_or_create_session_retain_ledger,
    get_session_retain_ledger,
    release_session_retain_ledger,
)

__all__ = [
    "MAX_SESSION_LEDGERS",
    "SUBAGENT_RESUME_CAP",
    "DeferredNotify",
    "EvictionFailure",
    "ResumedCycle",
    "RetainConfig",
    "RetainEvictionTrigger",
    "RetainLedgerHooks",
    "SessionReaper",
    "SessionRetainLedgers",
    "SubagentRetainEntry",
    "SubagentRetainLedger",
    "create_resume_prompt",
    "ensure_session_reap_hook",
    "get_or_create_session_retain_ledger",
    "get_session_retain_ledger",
    "release_session_retain_ledger",
    "resume_retained",
]
