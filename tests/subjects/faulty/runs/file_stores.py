"""File-backed run stores that fail under concurrent threads, processes or crashes."""

import fcntl
import json
from contextlib import contextmanager

from pytest_sema.reference.runs import (
    WorkflowRunStoreError,
)
from tests.subjects.baseline.common import flock_path
from tests.subjects.baseline.files import FlockRuns
from tests.subjects.faulty.generic.directories import (
    PROCESS_LOCK,
    ExclusiveTemporaryPathDirectory,
    FixedTemporaryPathDirectory,
    HashNamedDirectory,
    InPlaceDirectory,
    UnlinkThenRenameDirectory,
    WriteTextDirectory,
)
from tests.support.faults import register_store_fault


@register_store_fault("runs.race.whole-reads", field_row=15)
class ReadDuringARewrite(FlockRuns):
    directory_class = InPlaceDirectory


@register_store_fault("runs.race.independent-keys", field_row=16)
class OneDraftForEveryRun(FlockRuns):
    """A put locks only its own id, but every put writes through the same temporary file."""

    directory_class = FixedTemporaryPathDirectory

    def put(self, run_id, run):
        lock_path = self.rows.get_path(run_id).with_suffix(".lock")
        lock_path.touch()
        with flock_path(lock_path):
            if run_id in self.rows:
                raise WorkflowRunStoreError.already_exists(run_id)
            self.rows[run_id] = run


@register_store_fault("runs.put.atomic")
class LockBelongsToTheHandle(FlockRuns):
    def acquire_lock(self):
        return self.lock


@register_store_fault("runs.put.atomic")
class FlockOnASharedDescriptor(FlockRuns):
    """`flock` excludes other handles, but not the threads that share this one's descriptor."""

    def __init__(self, path):
        super().__init__(path)
        self.lock_file = (path / "lock").open("w")

    @contextmanager
    def acquire_lock(self):
        fcntl.flock(self.lock_file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self.lock_file, fcntl.LOCK_UN)

    def close(self):
        self.lock_file.close()


@register_store_fault("runs.race.whole-reads", check="schedules")
class ListsAFileThatWasReaped(FlockRuns):
    def read_all_rows(self):
        return [json.loads(file.read_text()) for file in self.rows.directory.glob("*.json")]


@register_store_fault("runs.race.whole-reads", field_row=15)
class ReadInsideWriteText(FlockRuns):
    """The file is empty only in the middle of one call to the standard library."""

    directory_class = WriteTextDirectory


@register_store_fault("runs.update.atomic", field_row=16)
class UpdatesShareADraft(FlockRuns):
    """The new body is written before the lock is taken, to a path derived from the run id."""

    def update(self, run_id, scope, run, *, expect_rev=None):
        file = self.rows.get_path(run_id)
        while True:
            snapshot = self.rows.get(run_id)
            if (row := self.build_next_row(run_id, scope, run, expect_rev)) is None:
                return False
            file.with_suffix(".tmp").write_text(json.dumps(row))
            with self.acquire_lock():
                if self.rows.get(run_id) == snapshot:
                    file.with_suffix(".tmp").replace(file)
                    return True


@register_store_fault("runs.process.atomic")
class RunsWithAThreadLock(FlockRuns):
    def acquire_lock(self):
        return PROCESS_LOCK


@register_store_fault("runs.process.visible")
class RunFileNamedByHash(FlockRuns):
    directory_class = HashNamedDirectory


class LockedReads(FlockRuns):
    """No read overlaps a write, so only a crash exposes a partial write."""

    def get(self, run_id):
        with self.acquire_lock():
            return super().get(run_id)


@register_store_fault("runs.crash.rows-whole", check="crashes", field_row=15)
class RunTruncatedThenRewritten(LockedReads):
    directory_class = InPlaceDirectory


@register_store_fault("runs.crash.rows-whole", check="crashes")
class RunUnlinkedBeforeTheRename(LockedReads):
    directory_class = UnlinkThenRenameDirectory


@register_store_fault("runs.crash.later-calls-work")
class LeftoverDraftBlocksWrites(FlockRuns):
    directory_class = ExclusiveTemporaryPathDirectory
