"""A fixture for each runtime component. Each wraps the reference, so it counts as a port."""

import functools

import pytest

from pytest_sema.reference import registry, repair, retain, retry, workflow


def make_fixture(component):
    return pytest.fixture(lambda: functools.partial(component))


sema_workflow_engine = make_fixture(workflow.WorkflowEngine)
sema_repair_loop = make_fixture(repair.run_repair_loop)
sema_repair_resume = make_fixture(repair.resume_repair_loop)
sema_auto_accept_guard = make_fixture(repair.isolation_permits_auto_accept)
sema_with_retry = make_fixture(retry.with_retry)
sema_retain_ledger = make_fixture(retain.SubagentRetainLedger)
sema_session_ledgers = make_fixture(retain.SessionRetainLedgers)
sema_registry = make_fixture(registry.AgentRegistry)
