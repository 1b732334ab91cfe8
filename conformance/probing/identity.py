"""Building a store's first handle, and reading its kind, methods and declared limits."""

import inspect

import attrs

from pytest_sema.conformance.config.backends import split_attribute
from pytest_sema.conformance.config.own_code import OwnCode, get_installed_package
from pytest_sema.conformance.config.subject import StoreUnderTest, make_stated_limits
from pytest_sema.conformance.errors import UnreachableError, UnusableError
from pytest_sema.conformance.execution.caller import Caller, HangError
from pytest_sema.conformance.execution.instance import StoreInstance
from pytest_sema.conformance.handles.factory_description import FactoryDescription
from pytest_sema.conformance.handles.foreign import ForeignHandle, StoreDescription
from pytest_sema.conformance.handles.handle import Handle
from pytest_sema.conformance.handles.local import LocalHandle, NeedsLoopError
from pytest_sema.conformance.probing.backends import (
    is_store,
    read_public_attributes,
    reject_backend,
)
from pytest_sema.conformance.probing.interface import Interface
from pytest_sema.conformance.program import OPEN, Step


@attrs.frozen
class Identity:
    """Holds no reference to the store, which may release a lock or file only when collected."""

    description: StoreDescription | None  # of a foreign store
    declared_shared: object  # the value of its `shared` attribute
    has_destroy: bool  # or a setup whose clean-up replaces it


def probe_identity(instance: StoreInstance) -> Identity:
    subject, handle = instance.subject, _open_handle(instance)
    capabilities, interface = subject.capabilities, _get_interface(subject, handle)
    description = handle.description if isinstance(handle, ForeignHandle) else None
    foreign_factory = FactoryDescription.parse(description) if description else None
    if not is_store(subject.config, interface.store):
        reject_backend(
            subject,
            foreign_factory.create_member_stubs
            if foreign_factory
            else lambda: read_public_attributes(interface.store),
        )
    contract = capabilities.contract or interface.detect_contract(subject.config.contracts)
    methods = interface.validate_methods(contract)
    if not capabilities.on_loop and any(
        inspect.iscoroutinefunction(getattr(owner, name, None))
        for owner in (interface.store, interface.backend)
        for name in (*methods, "close", "destroy")
    ):
        raise NeedsLoopError

    def get_own_limit(name: str, minimum: int) -> int | None:
        """`None` if the attribute only repeats the factory's argument."""
        value = interface.get_number(name, minimum)
        return None if value == instance.arguments.get(name) else value

    slack_ms = interface.get_number("claim_ttl_slack_ms", 0) if contract.claims else None
    slack_ms = capabilities.slack_ms if slack_ms is None else slack_ms
    ttl_ms = get_own_limit("claim_ttl_ms", 1) if contract.claims else None
    subject.update_capabilities(
        contract=contract,
        methods=methods,
        attribute=foreign_factory.attribute if foreign_factory else None,
        is_class=description is not None and description.is_class,
        confined=not capabilities.on_loop and interface.get_property("thread_safe") is False,
        slack_ms=slack_ms,
        claim_limits=make_stated_limits(ttl_ms, slack_ms) if ttl_ms else None,
        size_cap=get_own_limit("max_result_bytes", 4096),
        own_code=_find_own_code(
            *type(interface.store).__mro__, split_attribute(subject.config.factory)[0]
        ),
    )
    has_destroy = callable(interface.get_property("destroy")) or instance.storage.has_cleanup
    return Identity(description, interface.get_property("shared"), has_destroy)


def _open_handle(instance: StoreInstance) -> Handle:
    caller = Caller(instance, instance.subject.settings.timeout)
    try:
        call = caller.run(instance.get_worker(0), caller.perform(Step(OPEN, {}), {}))
    except HangError as hang:
        raise UnreachableError(
            f"building the store took over {caller.timeout:g} s\n{hang.stack}\n"
            "Check that its server is reachable, or raise --sema-timeout."
        ) from None
    if not call.raised:
        return instance.get_handle(0)
    if not instance.subject.capabilities.on_loop and "event loop" in call.raised.summary:
        raise NeedsLoopError
    raise UnreachableError(
        f"building the store raised {call.raised.summary}\n{call.raised.traceback}\n"
        "Check the factory, its options, and that its server is reachable."
    )


def _get_interface(subject: StoreUnderTest, handle: Handle) -> Interface:
    if isinstance(handle, LocalHandle):
        return Interface(handle.store, backend=handle.backend)
    assert isinstance(handle, ForeignHandle) and handle.description  # noqa: PT018
    contract, translate_name = subject.capabilities.contract, subject.config.translate_name
    if handle.description.methods is None and contract is None:
        raise UnusableError("it lists no methods, so name its kind, as in --sema-store=KIND=exec:")
    methods = [translate_name(name) for name in contract.commands] if contract else []
    return Interface(handle.description.create_stub(methods), translate_name)


def _find_own_code(*definitions: object) -> OwnCode:
    """The installed packages that contain `definitions` count as the store's own code."""
    files = (getattr(inspect.getmodule(definition), "__file__", None) for definition in definitions)
    return OwnCode(filter(None, map(get_installed_package, filter(None, files))))
