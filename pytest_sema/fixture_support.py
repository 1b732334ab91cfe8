"""The fixtures' logic: binding a store, its clock or a machine to a user's test."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import hypothesis
import pytest

from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.concurrency.clocks import StoreClock
from pytest_sema.conformance.concurrency.workers import EventLoopThread, run_synchronously
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.failures.rendering import render_failure
from pytest_sema.conformance.handles.handle import Handle
from pytest_sema.conformance.handles.local import LocalHandle
from pytest_sema.conformance.history import RemoteError
from pytest_sema.conformance.machines.catalog import (
    MACHINES,
    REFERENCE_COMPONENTS,
    RUNTIME_PARTS,
    STORE_PARTS,
)
from pytest_sema.conformance.machines.runtime_config import RuntimeConfig
from pytest_sema.conformance.machines.support.base import Part, bind_machine
from pytest_sema.conformance.machines.support.violations import StoreRaisedError
from pytest_sema.conformance.program import Case
from pytest_sema.running import get_components
from pytest_sema.sources import FACTORY_FIXTURE, Source, combine_sources, get_configured_sources

_DEFAULT_FACTORY = pytest.StashKey[tuple[object, Sequence[Source]]]()
_REAL_TIME_EXAMPLES = 5


def parametrize_sources(metafunc: pytest.Metafunc) -> None:
    """Generate one test per store or, for a machine, per combination of stores."""
    names = set(metafunc.fixturenames)
    is_combined = "_sema_instance" not in names and not names.isdisjoint(MACHINES)
    if sources := get_configured_sources(metafunc.config):
        groups = combine_sources(sources) if is_combined else [[source] for source in sources]
        if kinds := _get_marked_kinds(metafunc.definition):
            # If no store matches, one test remains, and is skipped with the reason.
            groups = [g for g in groups if any(s.kind in (None, *kinds) for s in g)] or groups[:1]
        labels = [" + ".join(source.label for source in group) for group in groups]
        metafunc.parametrize("_sema_sources", groups, ids=labels, indirect=True)


def _get_marked_kinds(node: pytest.Item) -> tuple[object, ...] | None:
    marker = node.get_closest_marker("sema_kind")
    return marker.args if marker else None


def _skip_other_kinds(request: pytest.FixtureRequest, subjects: Sequence[StoreUnderTest]) -> None:
    if (kinds := _get_marked_kinds(request.node)) is None:
        return
    known_kinds = [contract.kind for contract in get_plugin_config(request.config).contracts]
    if not kinds or any(kind not in known_kinds for kind in kinds):
        raise UnusableError(f"sema_kind got {kinds!r}: pass some of {', '.join(known_kinds)}.")
    if subjects and not any(subject.contract.kind in kinds for subject in subjects):
        pytest.skip(f"no store of kind {' or '.join(map(str, kinds))}")


def load_default_factory(request: pytest.FixtureRequest, sources: Sequence[Source]) -> object:
    factory = sources[0].target.load() if sources and sources[0].target else None
    request.node.stash[_DEFAULT_FACTORY] = factory, sources
    return factory


@contextlib.contextmanager
def _as_test_failure() -> Iterator[None]:
    try:
        yield
    except UnusableError as error:
        raise pytest.fail.Exception(f"pytest-sema: {error}", pytrace=False) from None


def _get_subjects(request: pytest.FixtureRequest) -> list[StoreUnderTest]:
    default, sources = request.node.stash.get(_DEFAULT_FACTORY, (None, ()))
    if request.getfixturevalue(FACTORY_FIXTURE) is not default:
        sources = [Source(FACTORY_FIXTURE)]
    subjects = [source.get_subject(request) for source in sources]
    for subject in subjects:
        if subject.probe_failure:  # the test could delete pre-existing rows
            pytest.fail(render_failure(subject.probe_failure), pytrace=False)
    _skip_other_kinds(request, subjects)
    return subjects


def _make_no_store_error() -> UnusableError:
    return UnusableError(f"no store is set: pass --sema-store, or override {FACTORY_FIXTURE}.")


@attrs.frozen
class SemaClock:
    """`claim_ttl_ms` is the lifetime of the store's claims. In real time, `advance` sleeps."""

    _clock: StoreClock
    claim_ttl_ms: int

    def __call__(self) -> int:
        return self._clock()

    def advance(self, ms: int) -> None:
        self._clock.advance(ms)


@attrs.frozen
class _EventLoopProxy:
    """Forwards calls to an async handle's event loop, which may differ from the test's."""

    _handle: LocalHandle
    _worker: EventLoopThread

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._handle.store, name)
        if not callable(member):
            return member

        async def run_on_loop(function: Callable[[], Any], *, wait: bool) -> Any:
            with self._handle.bind_variables():
                return await function() if wait else function()

        async def await_result(function: Callable[[], Any]) -> Any:
            return await asyncio.wrap_future(self._worker.start(run_on_loop(function, wait=True)))

        def call(*args: Any, **kwargs: Any) -> Any:
            function = functools.partial(member, *args, **kwargs)
            if inspect.iscoroutinefunction(member):
                return await_result(function)
            result = self._worker.start(run_on_loop(function, wait=False)).result()
            return await_result(lambda: result) if inspect.isawaitable(result) else result

        return call


@attrs.frozen
class SubprocessProxy:
    """Exposes a store in another language through sync methods."""

    _handle: Handle
    _methods: frozenset[str]

    def __getattr__(self, name: str) -> Any:
        if name not in self._methods:
            raise AttributeError(f"the store has no {name}")

        def call(*args: Any, **kwargs: Any) -> Any:
            keywords = {key: value for key, value in kwargs.items() if value is not None}
            try:
                return run_synchronously(self._handle.call(name, args, keywords))
            except RemoteError as error:
                raise StoreRaisedError(error.raised) from None

        return call


@attrs.frozen
class OpenStore:
    store: Any
    clock: SemaClock


def open_store(request: pytest.FixtureRequest) -> Iterator[OpenStore]:
    with _as_test_failure():
        if not (subjects := _get_subjects(request)):
            raise _make_no_store_error()
    subject = subjects[0]
    settings = {"claim_ttl_ms": 2000} if subject.uses_real_time else {}
    with (
        CaseExecutor(subject) as executor,
        contextlib.closing(executor.open_instance(Case(settings=settings))) as instance,
    ):
        handle = instance.get_handle(0)

        def run_to_completion(coroutine: Any) -> None:
            if handle.on_loop:
                executor.workers.get_loop().start(coroutine).result()
            else:  # a sync store belongs to the test's own thread
                run_synchronously(coroutine)

        run_to_completion(handle.open())
        store: Any = SubprocessProxy(handle, subject.capabilities.methods)
        variables: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if isinstance(handle, LocalHandle):
            store = (
                _EventLoopProxy(handle, executor.workers.get_loop())
                if handle.on_loop
                else handle.store
            )
            variables = handle.bind_variables()
        with variables:
            yield OpenStore(store, SemaClock(instance.clock, instance.limits.ttl_ms))
        run_to_completion(handle.close(destroy=subject.capabilities.can_destroy))


def open_machine(request: pytest.FixtureRequest) -> Iterator[type[Part]]:
    """Yield the requesting fixture's machine class, with the parts that reach user code."""
    name = request.fixturename or ""
    components = get_components(request)
    with _as_test_failure():
        subjects = {subject.contract.kind: subject for subject in _get_subjects(request)}
        if not subjects and components == REFERENCE_COMPONENTS:
            raise _make_no_store_error()
    runtime = RuntimeConfig(subjects, components, get_plugin_config(request.config).settings)
    parts: list[type[Part]] = [p for p in RUNTIME_PARTS if p.machine == name and runtime.reaches(p)]
    reason = "it calls no store of this kind"
    for part in STORE_PARTS:
        if part.machine == name and (subject := subjects.get(part.kinds[0])):
            if unverified_reason := subject.get_unverified_reason(part.requires):
                reason = unverified_reason.reason
            else:
                parts.append(part)
    if not parts:
        pytest.skip(f"{name} is not verified: {reason}")
    with runtime.open_context() as context:
        machine_class = bind_machine(MACHINES[name], context, parts)
        if name == "ttl_eviction_machine" and any(s.uses_real_time for s in subjects.values()):
            inherited = machine_class.TestCase.settings
            machine_class.TestCase.settings = hypothesis.settings(
                inherited, max_examples=_REAL_TIME_EXAMPLES
            )
        yield machine_class
