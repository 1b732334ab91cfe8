"""Growth that is bounded, or that a collection frees, is not a leak."""

import functools
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_sema import check_store
from tests.subjects.baseline.rows import ToolResults
from tests.subjects.faulty.generic.resources import LeakingADescriptorInEachListing

CLAUSE = "tool_results.volume.resources-bounded"


class Descriptor:
    def __init__(self, key=None):
        self.number = os.open(os.devnull, os.O_RDONLY)

    def __del__(self):
        os.close(self.number)


class CachingOpenFiles(ToolResults):
    def __init__(self):
        super().__init__()
        self.open_file = functools.lru_cache(256)(Descriptor)

    def read(self, key):
        for suffix in ("data", "index", "lock", "log"):
            self.open_file((key, suffix))
        return super().read(key)


class ConnectingOnEachThread(ToolResults):
    def __init__(self):
        super().__init__()
        self.local = threading.local()

    def read(self, key):
        self.local.connection = Descriptor()
        return super().read(key)


class LeavingGarbageCycles(ToolResults):
    def read(self, key):
        for descriptor in [Descriptor() for _ in range(50)]:
            descriptor.cycle = descriptor
        return super().read(key)


class UsingAThreadPool(ToolResults):
    def __init__(self):
        super().__init__()
        self.pool = ThreadPoolExecutor(32)
        self.close = self.pool.shutdown

    def read(self, key):
        return self.pool.submit(super().read, key).result()


@pytest.mark.parametrize(
    "factory", [CachingOpenFiles, ConnectingOnEachThread, LeavingGarbageCycles, UsingAThreadPool]
)
def test_bounded_growth_is_accepted(factory, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    verdict = check_store(factory, "tool_results", only=[CLAUSE], seed=0)
    assert verdict.clauses[CLAUSE].status == "held", str(verdict)


def test_failure_marks_the_call_that_leaks():
    only = ["runs.volume.resources-bounded"]
    [failure] = check_store(LeakingADescriptorInEachListing, "runs", only=only, seed=0).failures
    assert "list_by_scope" in failure.program[-1]
    assert "more descriptors" in failure.got
