"""Each kind's reference store as sync, async and slow, under names such as `slow_journal`.

A faulty class of the catalogue is slow under the name that `get_slow_name` returns.
"""

import asyncio
import functools
import inspect
import time

from pytest_sema import reference
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.machines.catalog import REFERENCE_STORES
lazy from tests.support.catalog import STORE_FAULTS

LATENCY_S = 0.02


def _make_async(method):
    async def call(*args, **kwargs):
        await asyncio.sleep(0)
        return method(*args, **kwargs)

    return call


def _add_latency(method):
    @functools.wraps(method)
    def call(*args, **kwargs):
        time.sleep(LATENCY_S)
        return method(*args, **kwargs)

    @functools.wraps(method)
    async def call_async(*args, **kwargs):
        await asyncio.sleep(LATENCY_S)
        return await method(*args, **kwargs)

    return call_async if inspect.iscoroutinefunction(method) else call


def _define_store(name, base, methods, wrap):
    members = {
        method_name: wrap(getattr(base, method_name))
        for method_name in methods
        if hasattr(base, method_name)
    }
    globals()[name] = type(name, (base,), members | {"__module__": __name__})


def get_slow_name(fault):
    return f"slow_fault_{STORE_FAULTS.index(fault)}"


def __getattr__(name):
    """Defines a slow faulty store when it is asked for, as a child process does by name."""
    if not name.startswith("slow_fault_"):
        raise AttributeError(name)
    fault = STORE_FAULTS[int(name.rpartition("_")[2])]
    [contract] = [contract for contract in BUILT_IN if contract.kind == fault.kind]
    _define_store(name, fault.factory, contract.commands, _add_latency)
    return globals()[name]


for contract in BUILT_IN:
    in_memory = REFERENCE_STORES[contract.kind]
    sqlite = getattr(reference, in_memory.__name__.replace("InMemory", "Sqlite"))
    _define_store(f"sync_{contract.kind}", in_memory, (), None)
    _define_store(f"async_{contract.kind}", in_memory, contract.commands, _make_async)
    _define_store(f"slow_{contract.kind}", sqlite, contract.commands, _add_latency)
