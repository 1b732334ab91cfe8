"""Handles of the peer: another implementation on the store's data, always in child processes."""

import functools
from collections import deque
from collections.abc import Mapping
from typing import Any

import attrs

from pytest_sema.conformance.concurrency.clocks import StoreClock
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.handles.handle import Handle
from pytest_sema.conformance.handles.hosts import create_remote_handle
from pytest_sema.conformance.handles.process_pool import ProcessPool


@attrs.define
class PeerState:
    """`subject` is set once the probe has shown that calls on the peer are safe."""

    subject: StoreUnderTest | None = None
    idle_pools: deque[ProcessPool] = attrs.Factory(deque)

    def close(self) -> None:
        while self.idle_pools:
            self.idle_pools.pop().close()


def get_peer(subject: StoreUnderTest) -> StoreUnderTest | None:
    return subject.state.get_cache(PeerState).subject if subject.config.peer else None


def has_other_time_mode(subject: StoreUnderTest) -> bool:
    """Whether it has a peer that cannot share its clock, so that both must start at real time."""
    peer = get_peer(subject)
    return peer is not None and peer.capabilities.time_mode is not subject.capabilities.time_mode


class PeerLease:
    """The peer's processes, which one store instance at a time uses."""

    def __init__(self, subject: StoreUnderTest, clock: StoreClock) -> None:
        if (peer := get_peer(subject)) is None or subject.config.peer is None:
            raise UnusableError("this program calls a peer: pass --sema-peer, or `peer`.")
        # Fixtures may have been set up again since the probe.
        peer.config = attrs.evolve(peer.config, values=subject.config.peer.values)
        self._peer, self._state, self._clock = peer, subject.state.get_cache(PeerState), clock
        if has_other_time_mode(subject):
            self._clock = StoreClock(peer.capabilities.time_mode, start_now=True)
        try:
            self._pool = self._state.idle_pools.pop()
        except IndexError:
            self._pool = ProcessPool(peer)

    def create_handle(self, index: int, available_arguments: Mapping[str, Any]) -> Handle:
        arguments = self._peer.config.select_arguments(
            {**available_arguments, "clock": self._clock}
        )
        connect = functools.partial(self._pool.connect_peer, index)
        connect()  # so that start-up time does not count toward a call's timeout
        return create_remote_handle(self._peer, connect, arguments, self._clock, killable=False)

    def terminate(self) -> None:
        self._pool.close()

    def release(self) -> None:
        self._state.idle_pools.append(self._pool)
