"""Correct uses of real drivers pass fault injection, and a restart rejects the faulty ones."""

import shlex
import sys

import attrs
import pytest

from pytest_sema import check_store
from pytest_sema.conformance.config.profiles import PROFILES
from tests.detection.assertions import assert_store_passes, list_clauses
from tests.subjects.baseline.redis import WatchRuns
from tests.subjects.correct import drivers, recovery
from tests.subjects.faulty.error_handling.redis_stores import ScriptLoadedOnce
from tests.subjects.faulty.error_handling.sql_stores import UnloggedTable
from tests.support import dedicated_servers
from tests.support.paths import DRIVERS_JAVASCRIPT
from tests.support.servers import get_server_options, require_server, run_postgres_server

RESTART_CLAUSE = "tool_results.fault.restart"


@pytest.fixture(scope="module")
def redis_urls():
    yield from require_server(dedicated_servers.run_dedicated_redis_server)


@pytest.fixture(scope="module")
def dedicated_dsn():
    yield from require_server(run_postgres_server)


@pytest.fixture(autouse=True)
def skip_shrinking(monkeypatch):
    """Each candidate of a failed restart would restart the server again."""
    monkeypatch.setitem(PROFILES, "default", attrs.evolve(PROFILES["default"], shrink_seconds=0))


def assert_faults_are_handled(factory, options=None):
    verdict = assert_store_passes(factory, "tool_results", options=options, only=["faults"])
    assert list_clauses(verdict, "held") >= {"fault.success", "fault.read", "fault.recovery"}


@pytest.mark.parametrize("factory", drivers.POOLED_AND_THREADED)
def test_correct_store_passes_fault_injection(factory, request):
    assert_faults_are_handled(factory, get_server_options(factory, request.getfixturevalue))


def test_a_guarded_lock_takeover_passes_the_crash_check():
    assert_store_passes(recovery.PidFileResults, "tool_results", only=["crashes"])


def test_discarding_a_cancelled_connection_passes_the_schedules():
    verdict = assert_store_passes(recovery.SocketResults, "tool_results", only=["schedules"])
    assert "race.cancel" in list_clauses(verdict, "held")


@pytest.mark.usefixtures("node")
@pytest.mark.parametrize("export", ["FileResults", "SqliteResults"])
def test_correct_javascript_store_passes_fault_injection(export):
    assert_faults_are_handled(f"{DRIVERS_JAVASCRIPT}:{export}")


@pytest.mark.parametrize("transport", ["tcp", "tls", "unix"])
def test_retrying_client_passes_on_each_transport(transport, redis_urls):
    assert_faults_are_handled(drivers.RetryingRedisResults, {"url": redis_urls[transport]})


def check_restart(factory, **options):
    """`options` holds the server's address."""
    command = shlex.join([sys.executable, dedicated_servers.RESTART_SCRIPT, *options.values()])
    verdict = check_store(
        factory, "tool_results", options=options, only=[RESTART_CLAUSE], restart=command, timeout=2
    )
    return verdict.clauses[RESTART_CLAUSE].status


@pytest.mark.parametrize(
    ("factory", "status"), [(drivers.PooledPostgresResults, "held"), (UnloggedTable, "violated")]
)
def test_unclean_postgres_restart(factory, status, dedicated_dsn):
    assert check_restart(factory, dsn=dedicated_dsn) == status


@pytest.mark.parametrize(
    ("factory", "status"), [(drivers.RetryingRedisResults, "held"), (ScriptLoadedOnce, "violated")]
)
def test_redis_restart(factory, status, redis_urls):
    assert check_restart(factory, url=redis_urls["tcp"]) == status


def test_open_fault_does_not_apply_to_a_client_that_connects_on_first_use(redis_url):
    verdict = check_store(WatchRuns, options={"url": redis_url}, only=["runs.fault.open"])
    assert "do no I/O" in verdict.clauses["runs.fault.open"].unverified_reason.reason
