"""The workflow run store in files: one per run, and an index of the runs in each scope.

An index entry is an empty file with the name of its row. It is created before the row and deleted
after it, so a crash can leave a stale entry, which is ignored, but no row without an entry.
"""

import logging
from pathlib import Path

from pytest_sema.reference.disk import Disk
from pytest_sema.reference.errors import DamagedDataError
from pytest_sema.reference.files.directory import (
    FieldTypes,
    JsonDirectory,
    hash_ids,
    validate_record,
)
from pytest_sema.reference.runs import (
    WorkflowRun,
    WorkflowRunStatus,
    WorkflowRunStoreError,
    WorkflowRunSummary,
    next_workflow_run_on_update,
    query_workflow_runs,
    select_runs_to_reap,
)

_RUN_FIELDS: FieldTypes = {"id": str, "scope": str, "status": str, "createdAt": int | float}

# Format 1 does not require a writer to maintain the index. One that does not uses `draft.tmp` as
# its temporary file, so its first write removes this marker, and the index is then rebuilt.
_INDEX_MARKER_FILE = "draft.tmp"
_INDEX_MARKER = "the index is complete"

_logger = logging.getLogger(__name__)


class FileWorkflowRunStore:
    def __init__(self, path: str | Path, *, sync: bool = True) -> None:
        self._directory = JsonDirectory(Path(path) / "runs", Disk(sync))
        with self._directory.locked():
            self._complete_index()

    def put(self, run_id: str, run: WorkflowRun) -> None:
        name = _get_file_name(run_id)
        run = {**run, "id": run_id}
        validate_record(run, _RUN_FIELDS)
        with self._directory.locked():
            if self.get(run_id) is not None:
                raise WorkflowRunStoreError.already_exists(run_id)
            if not self._has_index():
                self._complete_index()
            self._directory.create_empty([f"{_get_index_directory(run['scope'])}/{name}"])
            self._directory.write(f"rows/{name}", run)

    def get(self, run_id: str) -> WorkflowRun | None:
        return self._read_row(_get_file_name(run_id))

    def update(
        self, run_id: str, scope: str, run: WorkflowRun, *, expect_rev: int | None = None
    ) -> bool:
        with self._directory.locked():
            updated = next_workflow_run_on_update(
                self.get(run_id), run_id, scope, run, expect_rev=expect_rev
            )
            if updated is not None:
                validate_record(updated, _RUN_FIELDS)
                self._directory.write(f"rows/{_get_file_name(run_id)}", updated)
            return updated is not None

    def list_by_scope(
        self,
        scope: str,
        *,
        status: WorkflowRunStatus | None = None,
        limit: int | None = None,
        session: str | None = None,
    ) -> list[WorkflowRunSummary]:
        with self._directory.locked():
            runs = self._read_scope(scope)
        return query_workflow_runs(runs, scope, status=status, limit=limit, session=session)

    def reap(
        self, scope: str, now: int, *, max_age_ms: int | None = None, keep: int | None = None
    ) -> int:
        index = _get_index_directory(scope)
        with self._directory.locked():
            runs = self._read_scope(scope)
            expired = select_runs_to_reap(runs, scope, now, max_age_ms=max_age_ms, keep=keep)
            self._directory.delete([f"rows/{name}" for name in _get_file_names(expired)])
            kept_names = set(_get_file_names(runs)).difference(_get_file_names(expired))
            names = self._directory.list_files(index)
            self._directory.delete([f"{index}/{name}" for name in names if name not in kept_names])
            return len(expired)

    def _read_row(self, name: str) -> WorkflowRun | None:
        run: WorkflowRun | None = self._directory.read(f"rows/{name}", _RUN_FIELDS)
        return run

    def _read_scope(self, scope: str) -> list[WorkflowRun]:
        self._complete_index()
        runs = map(self._read_row, self._directory.list_files(_get_index_directory(scope)))
        return [run for run in runs if run is not None and run["scope"] == scope]

    def _has_index(self) -> bool:
        return (self._directory.root / "scopes").is_dir()

    def _complete_index(self) -> None:
        """Index every row, unless the marker is present. It is written last, so a crash is safe."""
        marker = self._directory.read_bytes(_INDEX_MARKER_FILE)
        if marker == f'"{_INDEX_MARKER}"'.encode() and self._has_index():
            return
        entries, is_complete = [], True
        for name in self._directory.list_files("rows"):
            try:
                if run := self._read_row(name):
                    entries.append(f"{_get_index_directory(run['scope'])}/{name}")
            except DamagedDataError as error:
                # Its scope is unknown, and raising would fail the listing of every scope.
                _logger.error("Cannot index a run: %s", error)
                is_complete = False
        if marker is not None:
            self._directory.delete([_INDEX_MARKER_FILE])
        (self._directory.root / "scopes").mkdir(exist_ok=True)
        self._directory.create_empty(entries)
        if is_complete:
            self._directory.write(_INDEX_MARKER_FILE, _INDEX_MARKER)


def _get_file_name(run_id: str) -> str:
    return f"{hash_ids(run_id)}.json"


def _get_file_names(runs: list[WorkflowRun]) -> list[str]:
    return [_get_file_name(run["id"]) for run in runs]


def _get_index_directory(scope: str) -> str:
    return f"scopes/{hash_ids(scope)}"
