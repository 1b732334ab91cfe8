import fcntl

from pytest_sema import check_store
from pytest_sema.reference import InMemoryToolResultStore

_STORES = {}


def open_single_process_store(path):
    """Handles of one process share their data, and a POSIX lock excludes other processes."""
    if path not in _STORES:
        lock = open(path / "lock", "w")  # noqa: SIM115
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _STORES[path] = InMemoryToolResultStore(), lock
    return _STORES[path][0]


def test_a_backend_that_one_process_locks_gets_the_shared_attribute_suggested():
    try:
        verdict = check_store(
            open_single_process_store, "tool_results", only=["tool_results.process.visible"]
        )
    finally:
        for _, lock in _STORES.values():
            lock.close()
    [failure] = verdict.failures
    assert 'shared = "process"' in failure.remark
