"""The user's stores and components, with the reference for all the others."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from pytest_sema.conformance.config.profiles import PROFILES
from pytest_sema.conformance.config.settings import Settings
from pytest_sema.conformance.config.store_config import StoreConfig
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.machines.catalog import REFERENCE_COMPONENTS, REFERENCE_STORES
from pytest_sema.conformance.machines.support.base import MachineContext, Part
from pytest_sema.conformance.probing.preparation import prepare_store


@attrs.frozen
class RuntimeConfig:
    """The user's stores by kind, and their components. The reference supplies the rest."""

    subjects: Mapping[str, StoreUnderTest]
    components: Mapping[str, Any]
    settings: Settings

    def __attrs_post_init__(self) -> None:
        for name, component in self.components.items():
            if name not in REFERENCE_COMPONENTS:
                known = ", ".join(REFERENCE_COMPONENTS)
                raise UnusableError(f"there is no component {name!r}: use {known}.")
            if not callable(component):
                raise UnusableError(
                    f"the component {name} is a {type(component).__name__}: give a class or a "
                    f"function that is called like {REFERENCE_COMPONENTS[name].__name__}."
                )

    def list_ported(self, part: type[Part]) -> list[str]:
        return [
            name
            for name in part.components
            if self.components.get(name, REFERENCE_COMPONENTS[name])
            is not REFERENCE_COMPONENTS[name]
        ]

    def reaches(self, part: type[Part]) -> bool:
        return bool(self.list_ported(part) or self.subjects.keys() & part.kinds)

    @contextlib.contextmanager
    def open_context(self) -> Iterator[MachineContext]:
        executors: dict[str, CaseExecutor] = {}
        with contextlib.ExitStack() as cleanup:

            def get_executor(kind: str) -> CaseExecutor:
                if kind not in executors:
                    subject = self.subjects.get(kind) or _get_reference_subject(kind)
                    executors[kind] = cleanup.enter_context(CaseExecutor(subject))
                return executors[kind]

            yield MachineContext(get_executor, {**REFERENCE_COMPONENTS, **self.components})

    def redact(self, text: str) -> str:
        for subject in self.subjects.values():
            text = subject.config.make_redactor()(text)
        return text


@functools.cache
def _get_reference_subject(kind: str) -> StoreUnderTest:
    target = Target(REFERENCE_STORES[kind], kind)
    return prepare_store(StoreConfig.load(target, BUILT_IN, Settings(PROFILES["default"])))
