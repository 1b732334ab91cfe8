"""What a foreign child reports about its factory, under the attribute `$factory`."""

from typing import Self

import attrs
import cattrs

from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.handles.foreign import StoreDescription


@attrs.frozen
class FactoryDescription:
    """`attribute` is set if the store is that attribute of a backend.

    `members` lists the methods of each object attribute of what was built. `arguments` are those
    that the factory read, if that is known.
    """

    attribute: str | None = None
    members: dict[str, list[str]] = attrs.Factory(dict)
    cleanup: bool = True
    arguments: list[str] | None = None

    @classmethod
    def parse(cls, description: StoreDescription) -> Self:
        try:
            return cattrs.structure(description.attributes.get("$factory") or {}, cls)
        except cattrs.BaseValidationError:
            raise UnusableError("its `$factory` attribute does not follow the protocol.") from None

    def create_member_stubs(self) -> dict[str, object]:
        return {
            name: StoreDescription(methods, {}, (), is_class=False).create_stub(())
            for name, methods in self.members.items()
        }
