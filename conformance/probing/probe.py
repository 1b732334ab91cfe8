"""The steps of the probe, which determines a store's capabilities before any check."""

import inspect
from contextlib import closing

from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.handles.foreign import StoreDescription
from pytest_sema.conformance.handles.local import NeedsLoopError, has_async_methods
from pytest_sema.conformance.probing.foreign_parameters import discover_parameters
from pytest_sema.conformance.probing.identity import probe_identity
from pytest_sema.conformance.probing.isolation import (
    probe_isolation,
)
from pytest_sema.conformance.probing.storage import note_leftover_data, probe_storage
from pytest_sema.conformance.probing.threads import probe_helper_packages, probe_thread_confinement
from pytest_sema.conformance.probing.ttl import probe_ttl
from pytest_sema.conformance.probing.unmet_needs import find_unmet_needs
from pytest_sema.conformance.program import Case


def probe_store(executor: CaseExecutor) -> None:
    subject, factory = executor.subject, executor.subject.config.factory
    is_async_class = inspect.isclass(factory) and has_async_methods(factory)
    try:
        description = _probe_instances(executor, on_loop=is_async_class)
    except NeedsLoopError:
        subject.state.cleanup_error = ""  # an async `close` cannot run without a loop
        description = _probe_instances(executor, on_loop=True)
    subject.update_capabilities(is_identified=True)
    if description is None:
        probe_thread_confinement(executor)
        probe_helper_packages(executor)
    else:
        discover_parameters(executor, description)
    probe_ttl(executor)
    unmet_needs = dict(find_unmet_needs(subject))
    subject.update_capabilities(unverified=subject.capabilities.unverified | unmet_needs)


def _probe_instances(executor: CaseExecutor, *, on_loop: bool) -> StoreDescription | None:
    """Determine the kind and the storage. Returns the description of a foreign store."""
    subject = executor.subject
    subject.update_capabilities(on_loop=on_loop, can_destroy=False)
    with closing(executor.open_instance(Case())) as first:
        identity = probe_identity(first)
        with closing(executor.open_instance(Case())) as second:
            probe_storage(executor, first, second, identity.declared_shared)
            probe_isolation(executor, second, first, has_destroy=identity.has_destroy)
    if first.storage.has_cleanup:
        subject.update_capabilities(
            can_clean_up=subject.capabilities.can_destroy, can_destroy=False
        )
    note_leftover_data(subject, has_destroy=identity.has_destroy)
    return identity.description
