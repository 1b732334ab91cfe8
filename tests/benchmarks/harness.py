"""Timing, servers, subprocesses and the command line, shared by the benchmarks."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

from pytest_sema import Target
from tests.support.paths import ROOT
from tests.support.servers import get_server_options, run_postgres_server, run_redis_server

EXAMPLES = ROOT / "docs/examples"


def time_call(function, *args, **kwargs):
    """Returns the result of `function` and its duration in seconds."""
    start_time = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start_time


@contextmanager
def run_servers():
    """Starts PostgreSQL and Redis, and yields a substitute for pytest's `getfixturevalue`."""
    with run_postgres_server() as dsn, run_redis_server() as url:
        yield {"postgres_dsn": dsn, "redis_url": url}.__getitem__


def list_server_targets(get_fixture):
    names = [
        "pytest_sema.reference:PostgresWorkflowJournalStore",
        f"{EXAMPLES}/redis_journal.py:RedisJournal",
        f"{EXAMPLES}/asyncpg_runs.py:open_runs",
    ]
    return [
        Target(name, options=get_server_options(Target(name).load(), get_fixture)) for name in names
    ]


def run_python(directory, *args, path=(ROOT,), max_status=0):
    """Returns the process's stdout and its duration in seconds. Exits if the process fails."""
    process, seconds = time_call(
        subprocess.run,
        [sys.executable, *args],
        cwd=directory,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(map(str, path)), "PYTHONDONTWRITEBYTECODE": ""},
        capture_output=True,
        text=True,
    )
    if not 0 <= process.returncode <= max_status:
        sys.exit(process.stdout + process.stderr)
    return process.stdout, seconds


def run_pytest(directory, *args, **options):
    return run_python(directory, "-m", "pytest", "-q", "-pno:asyncio", *args, **options)


def run_benchmarks(usage, *functions):
    """Runs those of the `measure_<name>` functions that the command line names, or else all."""
    benchmarks = {
        function.__name__.removeprefix("measure_").replace("_", "-"): function
        for function in functions
    }
    if not set(sys.argv[1:]) <= benchmarks.keys():
        sys.exit(usage)
    with run_servers() as get_fixture:
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name](get_fixture)
