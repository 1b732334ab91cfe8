"""A mapping for model states: immutable, with cheap updates even when it is large."""

from collections.abc import ItemsView, Mapping
from typing import Any

_EMPTY: dict[Any, Any] = {}  # shared, since no table mutates its dicts


class Table[K, V]:
    """A small overlay of recent writes on a large shared base, merged as the overlay grows."""

    __slots__ = ("_base", "_overlay")

    def __init__(self, base: dict[K, V] = _EMPTY, overlay: dict[K, V] = _EMPTY) -> None:
        if len(overlay) > 32 and len(overlay) ** 2 > len(base):
            base, overlay = base | overlay, _EMPTY
        self._base, self._overlay = base, overlay

    def get(self, key: K) -> V | None:
        return self._overlay.get(key) or self._base.get(key)

    def put(self, key: K, value: V) -> Table[K, V]:
        overlay = self._overlay.copy()
        overlay[key] = value
        return Table(self._base, overlay)

    def put_all(self, changes: Mapping[K, V]) -> Table[K, V]:
        return Table(self._base, {**self._overlay, **changes})

    def items(self) -> ItemsView[K, V]:
        return (self._base | self._overlay if self._base else self._overlay).items()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self.items() == other.items()
