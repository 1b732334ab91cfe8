"""The model of a ledger's bounded FIFO queue of tombstones."""

import itertools
from collections.abc import Collection, Iterable

MAX_TOMBSTONES = 2

type Queue = tuple[str, ...]


class TombstoneModel:
    """Every queue that a correct ledger may have, oldest id first.

    There are several because a port chooses whether an abandoned or unknown id gets a tombstone,
    whether a new child clears one, and in which order one sweep evicts.
    """

    def __init__(self) -> None:
        self.queues: set[Queue] = {()}

    def add_ids(self, call_ids: Collection[str]) -> None:
        orders = list(itertools.permutations(call_ids))
        self.queues = {_append_ids(queue, order) for queue in self.queues for order in orders}

    def allow_addition(self, call_id: str) -> None:
        self.queues |= {_append_ids(queue, [call_id]) for queue in self.queues}

    def allow_removal(self, call_id: str) -> None:
        self.queues |= {_remove_id(queue, call_id) for queue in self.queues}

    def narrow_queues(self, observed_ids: set[str]) -> bool:
        """Keep the queues that hold exactly `observed_ids`. If none does, only return False."""
        matching = {queue for queue in self.queues if set(queue) == observed_ids}
        self.queues = matching or self.queues
        return bool(matching)


def _remove_id(queue: Queue, call_id: str) -> Queue:
    return tuple(other_id for other_id in queue if other_id != call_id)


def _append_ids(queue: Queue, call_ids: Iterable[str]) -> Queue:
    for call_id in call_ids:
        queue = (*_remove_id(queue, call_id), call_id)[-MAX_TOMBSTONES:]
    return queue
