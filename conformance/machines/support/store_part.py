"""The base of the parts that call one store directly. Its contract checks each call."""

from typing import ClassVar

from pytest_sema.conformance.contract import Contract
from pytest_sema.conformance.machines.support.base import Part
from pytest_sema.conformance.program import Case
from pytest_sema.conformance.sandbox import CheckedStore, Sandbox, open_sandbox


class StorePart(Part):
    requires: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        super().__init__()
        self._sandboxes: dict[str, tuple[Sandbox, list[CheckedStore]]] = {}

    @classmethod
    def needs(cls, contract: Contract) -> tuple[str, ...] | None:
        return cls.requires if contract.kind in cls.kinds else None

    def _open_store(self, kind: str) -> tuple[Sandbox, list[CheckedStore]]:
        if kind not in self._sandboxes:
            executor = self.context.get_executor(kind)
            settings = {"claim_ttl_ms": 2000} if executor.subject.uses_real_time else {}
            box = self.cleanup.enter_context(open_sandbox(executor, Case(settings=settings)))
            self._sandboxes[kind] = (
                box,
                [box.open() for _ in range(2 if executor.subject.capabilities.shared else 1)],
            )
        return self._sandboxes[kind]

    def box(self, kind: str) -> Sandbox:
        return self._open_store(kind)[0]

    def store(self, kind: str, replica: int = 0) -> CheckedStore:
        """Each replica has a handle of its own, if the store is shared."""
        handles = self._open_store(kind)[1]
        return handles[replica % len(handles)]
