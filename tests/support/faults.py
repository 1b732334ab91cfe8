"""Records of faulty subjects, and the functions that register them. Read them from `catalog`."""

from collections.abc import Callable

import attrs

from pytest_sema.conformance.config.settings import DEFAULT_TIMEOUT_S
from tests.support.paths import FAULTY_JAVASCRIPT

# Child processes import this module with a faulty store, and use none of these.
lazy from pytest_sema import Target, check_runtime, check_store
lazy from pytest_sema.conformance.checks.planning import plan_checks
lazy from pytest_sema.conformance.config.profiles import PROFILES
lazy from pytest_sema.conformance.contracts import BUILT_IN
lazy from pytest_sema.conformance.machines.catalog import RUNTIME_PARTS
lazy from tests.support.servers import get_server_options

REGISTERED_FAULTS = []


@attrs.frozen
class StoreFault:
    """A faulty store that `check` must reject under `clause`, which is also the default check.

    `field_row` numbers a fault that is known from public bug reports. A store that hangs sets a
    short `timeout`.
    """

    name: str
    factory: Callable | str
    clause: str
    check: str = attrs.Factory(lambda self: self.clause, takes_self=True)
    field_row: int | None = None
    profile: str = "default"
    timeout: float = DEFAULT_TIMEOUT_S

    @property
    def kind(self):
        return self.clause.partition(".")[0]

    @property
    def marker(self):
        """The most specific marker of `check`."""
        [marker] = [check.markers[-1] for check in self.list_checks() if check.name == self.check]
        return marker

    def list_checks(self):
        [contract] = [contract for contract in BUILT_IN if contract.kind == self.kind]
        return plan_checks(contract, PROFILES[self.profile])

    def run_check(self, get_fixture, **overrides):
        settings = {"only": [self.check], "seed": 0, "profile": self.profile}
        settings["timeout"] = self.timeout
        if callable(self.factory):
            settings["options"] = get_server_options(self.factory, get_fixture)
        return check_store(self.factory, self.kind, **{"fail_fast": True} | settings | overrides)


@attrs.frozen
class JavaScriptFault(StoreFault):
    @property
    def export(self):
        return self.factory.rpartition(":")[2]


@attrs.frozen
class ComponentFault:
    """A faulty `component`, or a faulty store of `kind`, that a machine rejects under `clause`."""

    name: str
    factory: Callable
    clause: str
    component: str | None
    kind: str | None
    part_name: str | None

    @property
    def part(self):
        """The part named `part_name`, or else the first that uses the subject and has `clause`."""
        if self.part_name:
            return next(part for part in RUNTIME_PARTS if part.name == self.part_name)
        role = self.component or self.kind
        parts = [part for part in RUNTIME_PARTS if role in part.components + part.kinds]
        owners = (part for part in parts if self.clause in {clause.id for clause in part.clauses})
        return next(owners, parts[0])

    def run_check(self, get_fixture, **overrides):
        settings = {"only": [self.part.name], "seed": 0} | overrides
        if self.component:
            return check_runtime(components={self.component: self.factory}, **settings)
        target = Target(self.factory, options=get_server_options(self.factory, get_fixture))
        return check_runtime({self.kind: target}, **settings)


def register_store_fault(clause, **fields):
    """A decorator for a store factory. `fields` are those of `StoreFault`."""

    def register(factory):
        name = _format_name(factory)
        if name.startswith("generic."):  # so that `-k KIND` selects it
            name += f"-{clause.partition('.')[0]}"
        REGISTERED_FAULTS.append(StoreFault(name, factory, clause, **fields))
        return factory

    return register


def register_javascript_fault(export, clause, *, timeout=20, **fields):
    name, target = (
        f"javascript.{export}-{clause.partition('.')[0]}",
        f"{FAULTY_JAVASCRIPT}:{export}",
    )
    REGISTERED_FAULTS.append(JavaScriptFault(name, target, clause, timeout=timeout, **fields))


def register_component_fault(clause, *, component=None, kind=None, part=None):
    """A decorator for a `component`, such as "repair_loop", or for a store factory of `kind`.

    `part` names the part to run, for a clause that several parts share.
    """
    if (component is None) == (kind is None):
        raise TypeError("pass exactly one of `component` and `kind`")

    def register(factory):
        name = _format_name(factory)
        REGISTERED_FAULTS.append(ComponentFault(name, factory, clause, component, kind, part))
        return factory

    return register


def _format_name(factory):
    """The test id, such as `journal.claims.LastCallerWins`."""
    return f"{factory.__module__.removeprefix('tests.subjects.faulty.')}.{factory.__name__}"
