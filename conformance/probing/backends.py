"""Finding the stores among the public attributes of a backend."""

import inspect
from collections.abc import Callable, Mapping

import attrs

from pytest_sema.conformance.config.backends import split_attribute
from pytest_sema.conformance.config.store_config import StoreConfig
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.probing.declared_types import (
    infer_attribute_classes,
    infer_result_class,
)
from pytest_sema.conformance.probing.interface import Interface


class StoreTargets(list[Target]):
    """The stores that the probe found among the attributes of what a subject's factory built."""


def read_public_attributes(backend: object) -> dict[str, object]:
    attributes = {}
    for name in dir(backend):
        try:
            value = None if name.startswith("_") else getattr(backend, name)
        except Exception:  # a property that is unrelated to any store may raise
            continue
        if not (value is None or inspect.isclass(value) or inspect.isroutine(value)):
            attributes[name] = value
    return attributes


def is_store(config: StoreConfig, store: object) -> bool:
    interface = Interface(store, config.translate_name)
    if config.contract is not None:
        return interface.implements(config.contract)
    return bool(interface.find_matching_contracts(config.contracts))


def list_store_targets(config: StoreConfig, attributes: Mapping[str, object]) -> list[Target]:
    """An attribute that is named after a kind, such as `tool_results`, has that kind."""
    targets = []
    for name, value in attributes.items():
        contract = _get_named_contract(config, name, value)
        if name.startswith("_") or not (contract or is_store(config, value)):
            continue
        if config.contract is None or _detect_contract(config, name, value) in (
            config.contract,
            None,
        ):
            must_name_kind = contract is not None and contract.requires_explicit_kind
            kind = contract.kind if contract and must_name_kind else config.target.kind
            targets.append(attrs.evolve(config.target, attribute=name, kind=kind))
    return targets


def reject_backend(subject: StoreUnderTest, read: Callable[[], Mapping[str, object]]) -> None:
    """Raises if `read` returns attributes that are stores, and saves them as `StoreTargets`."""
    if subject.config.target.attribute or split_attribute(subject.config.factory)[1]:
        return
    if targets := list_store_targets(subject.config, read()):
        subject.state.get_cache(StoreTargets)[:] = targets
        names = ", ".join(str(target.attribute) for target in targets)
        raise UnusableError(
            f"it is a backend with the stores {names}: name one, as in {targets[0].name}."
        )


def infer_store_targets(config: StoreConfig) -> list[Target]:
    """The stores that the source code of a backend declares. Empty if it is not a backend."""
    factory, attribute = split_attribute(config.factory)
    if attribute or not (built := infer_result_class(factory)) or is_store(config, built):
        return []
    return list_store_targets(config, infer_attribute_classes(built))


def infer_contract(config: StoreConfig) -> Contract | None:
    """The kind that the source code of the factory declares, if it is unambiguous."""
    factory, attribute = split_attribute(config.factory)
    built = infer_result_class(factory)
    if built and attribute:
        built = infer_attribute_classes(built).get(attribute)
    return _detect_contract(config, attribute or "", built) if built else None


def _get_named_contract(config: StoreConfig, name: str, store: object) -> Contract | None:
    interface = Interface(store, config.translate_name)
    named = (each for each in config.contracts if config.translate_name(each.kind) == name)
    return next(filter(interface.implements, named), None)


def _detect_contract(config: StoreConfig, name: str, store: object) -> Contract | None:
    matches = Interface(store, config.translate_name).find_matching_contracts(config.contracts)
    return matches[0] if len(matches) == 1 else _get_named_contract(config, name, store)
