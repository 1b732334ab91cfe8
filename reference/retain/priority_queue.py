"""A priority queue of keys that supports removal."""

import heapq
import itertools


class PriorityQueue:
    """A heap with lazy deletion, compacted when removed items outnumber the live ones."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, str]] = []
        self._live: dict[str, tuple[float, int, str]] = {}
        self._sequence = itertools.count()

    def put(self, key: str, rank: float) -> None:
        self._live[key] = (rank, next(self._sequence), key)
        heapq.heappush(self._heap, self._live[key])

    def discard(self, key: str) -> None:
        self._live.pop(key, None)
        if len(self._heap) > 2 * len(self._live):
            self._heap = list(self._live.values())
            heapq.heapify(self._heap)

    def peek(self) -> str | None:
        """Return the key with the lowest rank; of equal ranks, the one inserted first."""
        while self._heap:
            item = self._heap[0]
            if self._live.get(item[2]) is item:
                return item[2]
            heapq.heappop(self._heap)
        return None
