"""Workflows: scripts that call agents, journaled so that a resume repeats none that finished."""

from pytest_sema.reference.workflow.admission import ClaimLease, ProcessGuard
from pytest_sema.reference.workflow.context import WorkflowContext
from pytest_sema.reference.workflow.engine import WorkflowEngine, WorkflowScript
from pytest_sema.reference.workflow.options import WorkflowOptions, WorkflowResult
from pytest_sema.reference.workflow.replay import Replay, ReplayStop, workflow_agent_call_key

__all__ = [
    "ClaimLease",
    "ProcessGuard",
    "Replay",
    "ReplayStop",
    "WorkflowContext",
    "WorkflowEngine",
    "WorkflowOptions",
    "WorkflowResult",
    "WorkflowScript",
    "workflow_agent_call_key",
]
