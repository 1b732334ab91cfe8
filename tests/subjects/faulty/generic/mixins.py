"""Applies one faulty mixin to the baseline store of several kinds."""

import sys

from tests.subjects.baseline.rows import Agents, Checkpoints, ToolResults
from tests.support.faults import register_store_fault

RECORD_KINDS = (Checkpoints, Agents)
KINDS = (*RECORD_KINDS, ToolResults)


def register_mixin_fault(clause, kinds=KINDS, **options):
    """A decorator that combines a mixin with each class in `kinds`, and registers the result."""

    def register(mixin):
        for base in kinds:
            name = base.__name__ + mixin.__name__
            store = type(name, (mixin, base), {"__module__": mixin.__module__})
            # A child process finds a store by its module and name.
            setattr(sys.modules[mixin.__module__], name, store)
            register_store_fault(f"{base.kind}.{clause}", **options)(store)
        return mixin

    return register


def map_leaves(value, transform):
    if isinstance(value, dict):
        return {key: map_leaves(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, transform) for item in value]
    return transform(value)
