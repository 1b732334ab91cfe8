"""Removing, after a store's last check, the storage that was kept for reuse."""

import warnings

from pytest_sema.conformance.concurrency.interrupts import defer_interrupts
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.background import get_background_jobs
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.instance import StoreInstance
from pytest_sema.conformance.execution.peers import PeerState
from pytest_sema.conformance.execution.storage_pool import NAMESPACE_PREFIX, get_storage_pool

_MAX_LISTED_COUNT = 4


class LeftoverDataWarning(UserWarning):
    """The run could not remove data that a setup created."""


@defer_interrupts()
def tear_down_store(subject: StoreUnderTest) -> None:
    """A later check starts new processes, and runs the setup again."""
    pool = get_storage_pool(subject)
    try:
        get_background_jobs(subject).stop_jobs()
        if idle := pool.take_idle():
            with CaseExecutor(subject) as executor:
                workers, processes = executor.workers, executor.processes
                for storage in idle:
                    instance = StoreInstance(
                        subject, workers, storage.settings, processes, storage=storage
                    )
                    instance.close(is_last_use=True)
    finally:
        subject.close()
        subject.state.get_cache(PeerState).close()
        pool.release_global_setup(subject)
    leftovers, pool.leftovers = pool.leftovers, {}
    for cause, names in leftovers.items():
        data = ", ".join(names)
        if len(names) > _MAX_LISTED_COUNT:
            data = f"{len(names)} namespaces that start with {NAMESPACE_PREFIX}"
        message = subject.format_error(f"the run left {data}: {cause}.")
        warnings.warn(message, LeftoverDataWarning, stacklevel=1)
