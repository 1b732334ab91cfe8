"""How long whole runs take, with the interpreter's start-up.

    python -m tests.benchmarks.run_times [interfaces] [profiles] [release] [workers] [slow]

With no names it measures them all. Run it on an idle machine.
"""

import shutil
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pytest_sema.conformance.config.profiles import PROFILES
from pytest_sema.conformance.contracts import BUILT_IN
from tests.benchmarks import stores
from tests.benchmarks.harness import (
    EXAMPLES,
    run_benchmarks,
    run_pytest,
    run_python,
)
from tests.support.paths import RELEASED_COMMIT, ROOT

REPEAT_COUNT = 5
KINDS = [contract.kind for contract in BUILT_IN]
CONFTEST = """
import pytest, pytest_sema, {module}

@pytest.fixture
def sema_store_factory():
    return pytest_sema.Target({module}.{name}, {kind!r})
"""
SCRIPT = """
import pytest_sema

assert pytest_sema.check_store("{module}:{name}", {kind!r}, seed=0)
assert pytest_sema.check_runtime({{{kind!r}: "{module}:{name}"}}, seed=0)
"""


def run_by_option(directory, kind, name, *args):
    return run_pytest(
        directory, f"--sema-store={kind}={stores.__name__}:{name}", "--sema-seed=0", *args
    )


def run_by_fixture(directory, kind, name):
    conftest = Path(directory, "conftest.py")
    conftest.write_text(CONFTEST.format(module=stores.__name__, name=name, kind=kind))
    try:
        return run_pytest(directory, "--sema", "--sema-seed=0")
    finally:
        conftest.unlink()


def run_by_function(directory, kind, name):
    return run_python(directory, "-c", SCRIPT.format(module=stores.__name__, name=name, kind=kind))


def measure_interfaces(get_fixture):
    with tempfile.TemporaryDirectory() as directory:
        for kind in KINDS:
            for name in (f"sync_{kind}", f"async_{kind}"):
                runners = (run_by_option, run_by_fixture, run_by_function)
                times = (
                    f"{runner.__name__} {runner(directory, kind, name)[1]:.1f} s"
                    for runner in runners
                )
                print(f"{name}: {', '.join(times)}", flush=True)


def measure_profiles(get_fixture):
    with tempfile.TemporaryDirectory() as directory:
        for profile in PROFILES:
            _, seconds = run_by_option(
                directory, "journal", "sync_journal", f"--sema-profile={profile}"
            )
            print(f"a journal, {profile}: {seconds:.1f} s", flush=True)


def list_backend_arguments(get_fixture, package="pytest_sema.reference"):
    dsn = f"--sema-option=dsn={get_fixture('postgres_dsn')}"
    url = f"--sema-option=url={get_fixture('redis_url')}"
    return {
        "SQLite runs": [f"--sema-store={package}:SqliteWorkflowRunStore"],
        "psycopg journal": [f"--sema-store={package}:PostgresWorkflowJournalStore", dsn],
        "asyncpg runs": [f"--sema-store={EXAMPLES}/asyncpg_runs.py:open_runs", dsn],
        "Redis journal": [f"--sema-store={EXAMPLES}/redis_journal.py:RedisJournal", url],
    }


def compare_runs(name, run_baseline, run_other):
    """Alternates the two, and returns the ratio of their median times."""
    pairs = [(run_baseline(seed)[1], run_other(seed)[1]) for seed in range(REPEAT_COUNT)]
    baseline, other = map(statistics.median, zip(*pairs, strict=True))
    print(f"{name}: {baseline:.1f} s against {other:.1f} s, {baseline / other:.2f}x", flush=True)
    return baseline / other


def measure_release(get_fixture):
    """Both kits get a copy of this checkout's reference stores, under another package name."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=source, check=True)
        for file in shutil.copytree(ROOT / "reference", Path(directory, "stores")).rglob("*.py"):
            file.write_text(file.read_text().replace("pytest_sema.reference", "stores"))

        def make_runner(root, args):
            # The release's name prefixes sometimes collide, which it reports as a violation.
            options = {"path": (root, directory), "max_status": int(root == source)}
            return lambda seed: run_pytest(directory, *args, f"--sema-seed={seed}", **options)

        ratios = [
            compare_runs(name, make_runner(source, args), make_runner(ROOT, args))
            for name, args in list_backend_arguments(get_fixture, "stores").items()
        ]
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x the release")


def measure_workers(get_fixture):
    args = list_backend_arguments(get_fixture)["asyncpg runs"]
    with tempfile.TemporaryDirectory() as directory:
        compare_runs(
            "asyncpg runs, alone and with -n 2",
            lambda seed: run_pytest(directory, *args, f"--sema-seed={seed}"),
            lambda seed: run_pytest(directory, *args, f"--sema-seed={seed}", "-n2"),
        )


def measure_slow(get_fixture):
    """Runs the kinds concurrently, since they mostly sleep."""

    def run_kind(kind):
        with tempfile.TemporaryDirectory() as directory:
            return run_by_option(directory, kind, f"slow_{kind}")

    with ThreadPoolExecutor(len(KINDS)) as pool:
        for kind, (_, seconds) in zip(KINDS, pool.map(run_kind, KINDS), strict=True):
            print(
                f"{kind} with {stores.LATENCY_S * 1000:.0f} ms a call: {seconds:.0f} s", flush=True
            )


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        measure_interfaces,
        measure_profiles,
        measure_release,
        measure_workers,
        measure_slow,
    )
