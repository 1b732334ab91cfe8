"""File stores that mishandle a failed system call."""

import asyncio
import contextlib
import logging
import os

from tests.subjects.baseline.common import flock_path
from tests.subjects.baseline.files import FlockJournal
from tests.subjects.baseline.rows import Agents, Checkpoints, FileRows, ToolResults
from tests.subjects.correct.drivers import BackgroundWriterResults, FileResults
from tests.support.faults import register_store_fault


@register_store_fault("journal.fault.success", check="faults")
class FailedAppendIsLogged(FlockJournal):
    def add_entry(self, key, entry):
        try:
            super().add_entry(key, entry)
        except OSError as error:
            logging.getLogger(__name__).debug("append failed: %s", error)


@register_store_fault("checkpoints.fault.read", check="faults")
class GlobHidesAnError(FileRows, Checkpoints):
    def decode_rows(self):
        return [self.decode(file.read_text()) for file in self.path.glob("*.row")]


@register_store_fault("tool_results.fault.read", check="faults")
class ReadErrorMeansAbsent(FileResults):
    def get(self, ref):
        with contextlib.suppress(OSError):
            return super().get(ref)


@register_store_fault("tool_results.fault.success", check="faults")
class UnreadableRowIsOverwritten(FileResults):
    def create(self, key, value):
        with self.acquire_lock():
            try:
                self.read_existing(key)
            except OSError:
                self.write(key, value)

    def read_existing(self, key):
        return self.get_path(key).read_text()


@register_store_fault("tool_results.fault.success", check="faults")
class ShortWriteIsIgnored(FileResults):
    def encode(self, value):
        return value

    def decode(self, text):
        return text

    def write(self, key, value):
        temporary_path = self.make_temporary_path()
        with temporary_path.open("wb", buffering=0) as file:
            file.write(self.encode(value).encode())
        os.replace(temporary_path, self.get_path(key))


@register_store_fault("tool_results.fault.recovery", check="faults", timeout=1)
class ErrorLeavesTheMutexLocked(FileResults):
    @contextlib.contextmanager
    def acquire_lock(self):
        if not self.lock.acquire(timeout=0.1):
            raise TimeoutError("timed out waiting for the mutex")
        with flock_path(self.path):
            yield
        self.lock.release()


@register_store_fault("tool_results.fault.atomic", check="faults")
class FailedPutIsRememberedAsDone(FileResults):
    """A retry of the failed put returns without writing."""

    def __init__(self, path):
        super().__init__(path)
        self.written_refs = set()

    def put(self, ref, text):
        if ref not in self.written_refs:
            self.written_refs.add(ref)
            super().put(ref, text)


@register_store_fault("tool_results.fault.open", check="faults")
def open_with_fallback_to_memory(path):
    try:
        (path / "rows").mkdir(exist_ok=True)
    except OSError:
        return ToolResults()
    return FileResults(path / "rows")


@register_store_fault("agents.fault.success", check="faults")
class SweepRemovesUnreadableRows(FileRows, Agents):
    def decode_rows(self):
        return [self.decode(file.read_text()) for file in self.list_row_files()]

    def list_row_files(self):
        return [file for file in self.path.iterdir() if file.suffix == ".row"]

    def delete_reapable(self, *args):
        for file in self.list_row_files():
            try:
                file.read_text()
            except OSError:
                file.unlink()
        return super().delete_reapable(*args)


@register_store_fault("tool_results.fault.success", check="faults")
class BackgroundErrorIsNeverRaised(BackgroundWriterResults):
    def put(self, ref, text):
        self.submit_put(ref, text).exception()


@register_store_fault("tool_results.fault.success", check="faults")
class GatherReturnsTheException(FileResults):
    async def put(self, ref, text):
        await asyncio.gather(asyncio.to_thread(super().put, ref, text), return_exceptions=True)
