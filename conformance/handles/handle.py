"""The interface of local, subprocess and foreign handles."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from pytest_sema.conformance.concurrency.tracer import CallTracer
from pytest_sema.conformance.values import Json


class Handle(Protocol):
    is_open: bool
    on_loop: bool

    async def open(self, tracer: CallTracer | None = None) -> None: ...

    async def call(
        self,
        method: str,
        args: Sequence[Json],
        kwargs: Mapping[str, Json],
        tracer: CallTracer | None = None,
        scrambled: Sequence[str] = (),
    ) -> Any:
        """`scrambled` names what the caller mutates afterwards: "arguments", "result" or both.

        A handle that passes copies to its store may mutate those copies in the same way.
        """

    async def close(self, *, destroy: bool = False) -> None: ...

    def read_stderr_tail(self) -> str:
        """Diagnostic text for a hung call whose stack is in another process."""
