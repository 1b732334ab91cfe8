"""The checks as plain functions, for use without a pytest session."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from pytest_sema.conformance.catalog import list_clauses
from pytest_sema.conformance.checks.lookahead import run_with_lookahead
from pytest_sema.conformance.checks.pipeline import Check
from pytest_sema.conformance.checks.planning import plan_checks
from pytest_sema.conformance.checks.runtime import RuntimeCheck
from pytest_sema.conformance.concurrency.interrupts import interrupt_on_termination
from pytest_sema.conformance.config.loading import Factory
from pytest_sema.conformance.config.settings import (
    DEFAULT_TIMEOUT_S,
    Settings,
    make_settings,
    parse_requirements,
)
from pytest_sema.conformance.config.store_config import DEFAULT_ARGUMENTS, StoreConfig
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.contract import RUNTIME, Contract
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.contracts.interop import add_interop_clauses
from pytest_sema.conformance.errors import BackendError, UnusableError
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.teardown import tear_down_store
from pytest_sema.conformance.failures.rendering import render_failure
from pytest_sema.conformance.machines.catalog import RUNTIME_PARTS, list_runtime_clauses
from pytest_sema.conformance.machines.runtime_config import RuntimeConfig
from pytest_sema.conformance.probing.preparation import prepare_store
from pytest_sema.conformance.program import MAX_HANDLES, Case
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.conformance.results.verdict import Verdict
from pytest_sema.conformance.sandbox import Sandbox, open_sandbox


def load_store(
    target: Target, contracts: Sequence[Contract] = BUILT_IN, **settings: Any
) -> StoreUnderTest:
    """Load and probe `target`. `settings` are as for `check_store`."""
    if target.peer is not None:
        contracts = tuple(map(add_interop_clauses, contracts))
    run_settings = make_settings(list_clauses(contracts), **settings)
    return prepare_store(StoreConfig.load(target, contracts, run_settings))


@contextlib.contextmanager
def _tearing_down(subject: StoreUnderTest) -> Iterator[StoreUnderTest]:
    try:
        yield subject
    finally:
        tear_down_store(subject)


def make_verdict(
    name: str, contract: Contract | None, settings: Settings, require: list[str] | None = None
) -> Verdict:
    """With no `contract`, the verdict is on the runtime."""
    verdict = functools.partial(Verdict, name, xfail=settings.xfail, seed=settings.seed)
    if contract is None:
        return verdict(RUNTIME, list_runtime_clauses(), lists_all_clauses=False)
    return verdict(contract.kind, contract.clauses, contract.requirements, require)


@interrupt_on_termination()
def check_store(
    factory: Factory | str,
    kind: str | Contract | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    attribute: str | None = None,
    setup: Factory | str | None = None,
    peer: Factory | str | Target | None = None,
    only: Iterable[str] | None = None,
    fail_fast: bool = False,
    profile: str = "default",
    seed: int | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    disposable: bool = False,
    require: Iterable[str] | None = None,
    xfail: Iterable[str] = (),
    concurrency: int | None = None,
    restart: str | None = None,
    trace: Iterable[str] = (),
) -> Verdict:
    """Check a store, and return the verdict. Raises `UnusableError` if it cannot be checked.

    `attribute` names the store, if `factory` builds a backend. `only` names the checks or markers
    to run. The rest are as the `--sema-` options.
    """
    contracts = (kind,) if isinstance(kind, Contract) else BUILT_IN
    required = parse_requirements(_split_names(require), contracts)
    subject = load_store(
        Target(
            factory,
            kind.kind if isinstance(kind, Contract) else kind,
            options or {},
            attribute=attribute,
            setup=setup,
            peer=peer,
        ),
        contracts,
        profile=profile,
        seed=seed,
        timeout=timeout,
        disposable=disposable,
        xfail=_split_names(xfail) or (),
        concurrency=concurrency,
        restart=restart,
        trace=_split_names(trace) or (),
    )
    with _tearing_down(subject):
        checks = plan_checks(subject.contract, subject.settings.profile)
        if (names := _split_names(only)) is not None:
            checks = [check for check in checks if {check.name, *check.markers}.intersection(names)]
            if not checks:
                raise UnusableError(
                    f"this store has no check or marker named {' or '.join(names)}."
                )
        name = subject.config.target.name
        verdict = make_verdict(name, subject.contract, subject.settings, required)
        results = (run_with_lookahead(subject, checks[index:]) for index in range(len(checks)))
        return _collect_results(results, verdict, fail_fast=fail_fast)


@interrupt_on_termination()
def check_runtime(
    stores: Mapping[str, Factory | str | Target] | None = None,
    components: Mapping[str, Any] | None = None,
    *,
    only: Iterable[str] | None = None,
    **settings: Any,
) -> Verdict:
    """Drive the runtime over `stores`, by kind, and `components`, by name, and return the verdict.

    `only` names the parts or machines to run. `settings` are as for `check_store`.
    """
    names = _split_names(only)
    known = dict.fromkeys(name for part in RUNTIME_PARTS for name in (part.name, part.machine))
    if unknown := [name for name in names or () if name not in known]:
        raise UnusableError(f"there is no part or machine {unknown[0]!r}: use {', '.join(known)}.")
    with contextlib.ExitStack() as cleanup:
        subjects = {}
        for kind, store in (stores or {}).items():
            target = attrs.evolve(store if isinstance(store, Target) else Target(store), kind=kind)
            subjects[kind] = cleanup.enter_context(_tearing_down(load_store(target, **settings)))
        run_settings = make_settings(list_clauses(BUILT_IN), **settings)
        runtime = RuntimeConfig(subjects, components or {}, run_settings)
        checks = [
            RuntimeCheck(part)
            for part in RUNTIME_PARTS
            if runtime.reaches(part) and (names is None or {part.name, part.machine} & set(names))
        ]
        if not checks:
            raise UnusableError("no machine that was asked for calls these stores or components.")
        results = (check.run(runtime) for check in checks)
        return _collect_results(results, make_verdict(RUNTIME, None, run_settings))


def _collect_results(
    results: Iterable[CheckResult], verdict: Verdict, *, fail_fast: bool = False
) -> Verdict:
    try:
        for result in results:
            verdict.add_result(result)
            if fail_fast and verdict.failures:
                break
    except BackendError as outage:
        # No verdict is returned, so the traceback shows what was found before.
        for failure in verdict.total.failures:
            outage.add_note(f"\nFound before the outage: {render_failure(failure)}")
        raise
    return verdict


def _split_names(names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    return names.split(",") if isinstance(names, str) else list(names)


@interrupt_on_termination()
def workflow_run_store_contract(
    make: Factory, run_assertion: Callable[[str, Callable[[], None]], object] | None = None
) -> None:
    """Assert that `make` builds a correct run store.

    `run_assertion(name, check)` lets a harness label and run each check. They must run one at a
    time. By default the first violation raises `AssertionError`.
    """

    def assert_passes(check: Check[StoreUnderTest]) -> None:
        if failures := run_with_lookahead(subject, [check], is_self_contained=True).failures:
            raise AssertionError("\n\n".join(map(render_failure, failures)))

    with _tearing_down(load_store(Target(make, "runs"))) as subject:
        for check in plan_checks(subject.contract, subject.settings.profile):
            if run_assertion is None:
                assert_passes(check)
            else:
                run_assertion(check.name, functools.partial(assert_passes, check))


@contextlib.contextmanager
def sandbox(
    factory: Factory | str,
    kind: str | None = None,
    /,
    *,
    disposable: bool = False,
    processes: bool = False,
    setup: Factory | str | None = None,
    peer: Factory | str | None = None,
    **options: Any,
) -> Iterator[Sandbox]:
    """A store on fresh data, with every call checked. Printed programs run in one.

    `options` go to the factory. With `processes`, each handle gets a process of its own.
    """
    settings = {name: options.pop(name) for name in DEFAULT_ARGUMENTS if name in options}
    subject = load_store(
        Target(factory, kind, options, setup=setup, peer=peer), disposable=disposable
    )
    case = Case(settings=settings, remote=tuple(range(MAX_HANDLES)) if processes else ())
    with (
        interrupt_on_termination(),
        _tearing_down(subject),
        CaseExecutor(subject) as executor,
        open_sandbox(executor, case) as box,
    ):
        yield box
