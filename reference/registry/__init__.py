"""The background-agent registry: tracks agents across the processes that share a store.

`AgentRegistry` is assembled from parts that can be read one at a time, in this order:

    rows, access, handle, core     the data, and the state that the parts share
    lifecycle                      register, settle, abort, collect
    gateway, lane, durability      writing in-memory state to the store
    revival                        running a finished agent again
    parking, reconciliation        waiting on a checkpoint, and interrupted resumes
    reaping                        retention for rows, transcripts and mailboxes
    addressing, delivery           finding an agent and messaging it
    output, spilling, polling      status reports
    stopping                       a stop, and its race against an approval
"""

from pytest_sema.reference.registry.access import Access, can_access
from pytest_sema.reference.registry.addressing import (
    NameAmbiguous,
    NameFound,
    NameNotFound,
    RunningFooter,
    not_found_tail,
)
from pytest_sema.reference.registry.config import RegistryConfig
from pytest_sema.reference.registry.core import Refused, RegistryWarning
from pytest_sema.reference.registry.delivery import Delivered
from pytest_sema.reference.registry.handle import AgentSpec, AgentView, Notify, ResolveStop
from pytest_sema.reference.registry.lane import WriteLane
from pytest_sema.reference.registry.mailbox import InMemoryMailbox, Mailbox
from pytest_sema.reference.registry.output import (
    AgentState,
    PollDetails,
    PollFacts,
    TaskReport,
    agent_state_of,
    build_poll_details,
    clip,
    serve_row,
)
from pytest_sema.reference.registry.parking import ParkedClaimTicket, Reserved
from pytest_sema.reference.registry.reaping import ReapReport
from pytest_sema.reference.registry.reconciliation import ReconcileReport
from pytest_sema.reference.registry.registry import AgentRegistry
from pytest_sema.reference.registry.revival import Revived
from pytest_sema.reference.registry.rows import REAP_STOP_ERROR, Outcome
from pytest_sema.reference.registry.spilling import SPILL_FAILED_NOTE, SPILL_NOTE
from pytest_sema.reference.registry.transcripts import (
    InMemoryTranscriptStore,
    PlacedSession,
    TranscriptSessions,
)

__all__ = [
    "REAP_STOP_ERROR",
    "SPILL_FAILED_NOTE",
    "SPILL_NOTE",
    "Access",
    "AgentRegistry",
    "AgentSpec",
    "AgentState",
    "AgentView",
    "Delivered",
    "InMemoryMailbox",
    "InMemoryTranscriptStore",
    "Mailbox",
    "NameAmbiguous",
    "NameFound",
    "NameNotFound",
    "Notify",
    "Outcome",
    "ParkedClaimTicket",
    "PlacedSession",
    "PollDetails",
    "PollFacts",
    "ReapReport",
    "ReconcileReport",
    "Refused",
    "RegistryConfig",
    "RegistryWarning",
    "Reserved",
    "ResolveStop",
    "Revived",
    "RunningFooter",
    "TaskReport",
    "TranscriptSessions",
    "WriteLane",
    "agent_state_of",
    "build_poll_details",
    "can_access",
    "clip",
    "not_found_tail",
    "serve_row",
]
