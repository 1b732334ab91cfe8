"""Test doubles and helpers for running the runtime in virtual time."""

import asyncio
import functools


def async_test(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 20))

    return run


async def quiesce():
    """Let every task run until it waits for the test or the virtual clock."""
    for _ in range(100):
        await asyncio.sleep(0)


async def block_forever(*args, **kwargs):
    await asyncio.Event().wait()


async def raise_store_error(*args, **kwargs):
    raise OSError("store is down")


def raise_observer_error(*args):
    raise RuntimeError("broken observer")


class AsyncStoreAdapter:
    """A sync store's methods as coroutines. Assign to one to replace it, or None to remove it."""

    def __init__(self, store, **replaced):
        self.store = store
        self.calls = []
        vars(self).update(replaced)

    def __getattr__(self, name):
        member = getattr(self.store, name)

        async def call(*args, **kwargs):
            self.calls.append(name)
            return member(*args, **kwargs)

        return call if callable(member) else member
