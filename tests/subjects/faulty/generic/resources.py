"""Stores that leak a resource, or evict from a full table."""

import contextlib
import os
import socket
import threading

from tests.subjects.baseline.rows import Agents, Checkpoints, MemoryRows, ToolResults
from tests.subjects.baseline.sequential import Journal, Runs
from tests.subjects.faulty.generic.mixins import register_mixin_fault
from tests.support.faults import register_store_fault

CLAUSE = "volume.resources-bounded"


class ReleasingOnClose(MemoryRows):
    """Whatever it leaks is released with the handle, so that no later test is affected."""

    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()

    def open_descriptor(self):
        self.cleanup.callback(os.close, os.open(os.devnull, os.O_RDONLY))

    def close(self):
        self.cleanup.close()


@register_mixin_fault(CLAUSE, [ToolResults])
class KeepingEachThreadsConnection(ReleasingOnClose):
    def __init__(self):
        super().__init__()
        self.local = threading.local()
        self.server = self.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))

    def read(self, key):
        if not hasattr(self.local, "connection"):
            self.local.connection = socket.create_connection(self.server.getsockname())
            self.cleanup.enter_context(self.local.connection)
        return super().read(key)


@register_mixin_fault(CLAUSE, [Checkpoints])
class LeakingDescriptorsOnAConflict(ReleasingOnClose):
    def create(self, key, value):
        if not (is_created := super().create(key, value)):
            for _ in range(3):  # a lock file and a pipe
                self.open_descriptor()
        return is_created


@register_mixin_fault(CLAUSE, [Agents])
class LeakingAThreadInEachSweep(ReleasingOnClose):
    def settle_stale(self, *args):
        closed = threading.Event()
        self.cleanup.callback(closed.set)
        threading.Thread(target=closed.wait).start()
        super().settle_stale(*args)


@register_store_fault(f"journal.{CLAUSE}")
class KeepingEachRunsFileOpen(Journal):
    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        super().__init__(clock, claim_ttl_ms, max_result_bytes)
        self.descriptors = {}

    def get_entries(self, run_id, scope):
        if (run_id, scope) not in self.descriptors:
            self.descriptors[run_id, scope] = os.open(os.devnull, os.O_RDONLY)
        return super().get_entries(run_id, scope)

    def close(self):
        while self.descriptors:
            os.close(self.descriptors.popitem()[1])


@register_store_fault(f"runs.{CLAUSE}")
class LeakingADescriptorInEachListing(Runs):
    def __init__(self):
        super().__init__()
        self.resources = ReleasingOnClose()
        self.close = self.resources.close

    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        self.resources.open_descriptor()
        return super().list_by_scope(scope, status=status, limit=limit, session=session)


@register_store_fault("journal.volume.many-rows", check="capacity")
class EvictingALiveClaim(Journal):
    def grant_claim(self, key, caller):
        if key not in self.claims and len(self.claims) >= 10_000:
            del self.claims[next(iter(self.claims))]
        return super().grant_claim(key, caller)


@register_mixin_fault("volume.many-rows", [ToolResults], check="capacity")
class EvictingPast10240Rows(MemoryRows):
    def write(self, key, value):
        super().write(key, value)
        if len(self.rows) > 10_240:
            self.remove(next(iter(self.rows)))
