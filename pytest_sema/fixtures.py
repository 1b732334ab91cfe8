"""Fixtures for users' own tests. Loaded in every run, so `fixture_support` has the logic."""

from collections.abc import Iterator
from typing import Any

import pytest

from pytest_sema import lazy_imports


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "_sema_sources" in metafunc.fixturenames:
        lazy_imports.fixture_support.parametrize_sources(metafunc)


@pytest.fixture
def _sema_sources(request: pytest.FixtureRequest) -> Any:
    return getattr(request, "param", [])


@pytest.fixture
def sema_store_factory(request: pytest.FixtureRequest, _sema_sources: Any) -> Any:
    """Each configured store's factory in turn. Override it to plug in a store, and pass --sema."""
    return lazy_imports.fixture_support.load_default_factory(request, _sema_sources)


@pytest.fixture
def _sema_instance(request: pytest.FixtureRequest, sema_store_factory: Any) -> Iterator[Any]:
    yield from lazy_imports.fixture_support.open_store(request)


@pytest.fixture
def sema_store(_sema_instance: Any) -> Any:
    """A store on fresh data, closed afterwards. An async one can be awaited from any loop."""
    return _sema_instance.store


@pytest.fixture
def sema_clock(_sema_instance: Any) -> Any:
    """`sema_store`'s time: call it for epoch ms, or `advance(ms)`. It has `claim_ttl_ms` too."""
    return _sema_instance.clock


@pytest.fixture
def claim_atomicity_machine(
    request: pytest.FixtureRequest, sema_store_factory: Any
) -> Iterator[Any]:
    """A machine class bound to the store: resume claims, workflow resume and parked claims."""
    yield from lazy_imports.fixture_support.open_machine(request)


@pytest.fixture
def attempt_count_machine(request: pytest.FixtureRequest, sema_store_factory: Any) -> Iterator[Any]:
    """A machine class bound to the store: the repair loop's counts across suspensions."""
    yield from lazy_imports.fixture_support.open_machine(request)


@pytest.fixture
def cycle_sequence_machine(
    request: pytest.FixtureRequest, sema_store_factory: Any
) -> Iterator[Any]:
    """A machine class bound to the store: background agents' cycles, across replicas."""
    yield from lazy_imports.fixture_support.open_machine(request)


@pytest.fixture
def ttl_eviction_machine(request: pytest.FixtureRequest, sema_store_factory: Any) -> Iterator[Any]:
    """A machine class bound to the store: claim expiry, retention and the retain ledger."""
    yield from lazy_imports.fixture_support.open_machine(request)


@pytest.fixture
def sema_workflow_engine() -> Any:
    """The reference workflow engine. Override it to check a port."""
    return lazy_imports.REFERENCE_COMPONENTS["workflow_engine"]


@pytest.fixture
def sema_repair_loop() -> Any:
    """The reference repair loop. Override it to check a port."""
    return lazy_imports.REFERENCE_COMPONENTS["repair_loop"]


@pytest.fixture
def sema_repair_resume() -> Any:
    """The reference `resume_repair_loop`. Override it to check a port."""
    return lazy_imports.REFERENCE_COMPONENTS["repair_resume"]


@pytest.fixture
def sema_auto_accept_guard() -> Any:
    """The reference `isolation_permits_auto_accept`. Override it to check a port."""
    return lazy_imports.REFERENCE_COMPONENTS["auto_accept_guard"]


@pytest.fixture
def sema_with_retry() -> Any:
    """The reference `with_retry`. Override it to check a port."""
    return lazy_imports.REFERENCE_COMPONENTS["with_retry"]


@pytest.fixture
def sema_retain_ledger() -> Any:
    """The reference retain ledger. Override it to check a port."""
    return lazy_imports.REFERENCE_COMPONENTS["retain_ledger"]


@pytest.fixture
def sema_session_ledgers() -> Any:
    """The reference table of sessions' ledgers. Override it to check a port."""
    return lazy_imports.REFERENCE_COMPONENTS["session_ledgers"]


@pytest.fixture
def sema_registry() -> Any:
    """The reference agent registry. Override it to check a port."""
    return lazy_imports.REFERENCE_COMPONENTS["registry"]
