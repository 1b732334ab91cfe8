"""Correct checkpoint, agent and tool-result stores pass."""

import pytest
from hypothesis import given, settings

from pytest_sema import reference
from pytest_sema.strategies import agent_records, checkpoints
from tests.detection.assertions import assert_store_passes, list_clauses
from tests.support.catalog import RUNTIME_KIND_STORES
from tests.support.servers import get_server_options


@pytest.mark.parametrize("store", RUNTIME_KIND_STORES, ids=lambda store: store.name)
def test_correct_store_holds_every_applicable_clause(store, request):
    options = get_server_options(store.factory, request.getfixturevalue)
    # The examples cover every clause. The SQL stores share their code with the shipped journals
    # and run stores, which get every check.
    is_sql = store.factory.__module__.startswith("pytest_sema.reference.sql")
    only = ["sema_examples", "sequence"] if is_sql else None
    verdict = assert_store_passes(store.factory, store.kind, options=options, only=only)
    expected = {*store.unverified_clauses, "fault.restart"}
    if "shared.visible" in expected:
        expected |= {"fault.success", "fault.read", "fault.atomic", "fault.recovery"}
    if not is_sql:
        expected.add("fault.open")  # the other factories do no I/O
    if "dsn" not in options:  # only the PostgreSQL stores take a namespace
        expected.add("namespace.destroy-isolated")
        if store.kind == "agents":
            expected.add("namespace.sweep-isolated")
    assert list_clauses(verdict, "not verified") == expected, str(verdict)
    assert len(list_clauses(verdict, "held")) == len(verdict.clauses) - len(expected), str(verdict)


@settings(max_examples=20, deadline=None, database=None)
@given(checkpoints())
def test_generated_checkpoint_can_be_put_and_is_pending(checkpoint):
    store = reference.InMemoryCheckpointStore()
    store.put(checkpoint["token"], checkpoint)
    assert store.expire(checkpoint["token"], checkpoint["scope"])


@settings(max_examples=20, deadline=None, database=None)
@given(agent_records())
def test_generated_agent_record_can_be_put(record):
    store = reference.InMemoryBackgroundAgentStore()
    store.put(record)
    assert store.list_by_scope(record["scope"]) == [record | {"rev": 0}]
