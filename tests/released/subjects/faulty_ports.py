"""Fixtures for four runtime components with one fault each."""

import pytest

from pytest_sema.reference.registry import AgentRegistry
from pytest_sema.reference.retain import SubagentRetainLedger


class LedgerWithoutTombstones(SubagentRetainLedger):
    def was_evicted(self, call_id):
        return False


class RegistryWithoutLabels(AgentRegistry):
    def running_labels(self, *args, **kwargs):
        return []


async def call_once(operation, policy, sleep=None):
    return await operation(1)


@pytest.fixture
def sema_retain_ledger():
    return LedgerWithoutTombstones


@pytest.fixture
def sema_registry():
    return RegistryWithoutLabels


@pytest.fixture
def sema_with_retry():
    return call_once


@pytest.fixture
def sema_auto_accept_guard():
    return lambda verdict: True
