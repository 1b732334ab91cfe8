"""The workflow journal in files: a directory per run, a file per entry and per claim."""

from collections.abc import Callable
from pathlib import Path

from pytest_sema.reference.clock import get_epoch_ms
from pytest_sema.reference.disk import Disk
from pytest_sema.reference.files.directory import (
    FieldTypes,
    JsonDirectory,
    hash_ids,
    validate_record,
)
from pytest_sema.reference.journal import (
    IN_MEMORY_RESUME_CLAIM_TTL_MS,
    MAX_JOURNAL_RESULT_BYTES,
    ClaimVerdict,
    JournalLimits,
    ResumeClaim,
    WorkflowJournalEntry,
    call_key_ordinal,
)

_ENTRY_FIELDS: FieldTypes = {"callKey": str, "result": dict}
_CLAIM_FIELDS: FieldTypes = {"holder": str, "expiresAt": int | float}


class FileWorkflowJournalStore(JournalLimits):
    def __init__(
        self,
        path: str | Path,
        clock: Callable[[], int] = get_epoch_ms,
        claim_ttl_ms: int = IN_MEMORY_RESUME_CLAIM_TTL_MS,
        max_result_bytes: int = MAX_JOURNAL_RESULT_BYTES,
        *,
        sync: bool = True,
    ) -> None:
        super().__init__(claim_ttl_ms, max_result_bytes)
        self._clock = clock
        self._directory = JsonDirectory(Path(path) / "journal", Disk(sync))

    def load(self, run_id: str, scope: str) -> list[WorkflowJournalEntry]:
        run_directory = _get_run_directory(run_id, scope)
        with self._directory.locked():
            entries = [
                self._directory.read(f"{run_directory}/{name}", _ENTRY_FIELDS)
                for name in self._directory.list_files(run_directory)
            ]
        return sorted(entries, key=_get_ordinal)

    def append(self, run_id: str, scope: str, entry: WorkflowJournalEntry) -> None:
        if self._is_oversize(entry):
            return
        validate_record(entry, _ENTRY_FIELDS)
        file = f"{_get_run_directory(run_id, scope)}/{_get_ordinal(entry)}.json"
        with self._directory.locked():
            self._directory.write(file, entry)

    def locator(self, run_id: str, scope: str) -> str:
        return str(self._directory.root / _get_run_directory(run_id, scope))

    def resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> ClaimVerdict:
        file = _get_claim_file(source_run_id, scope)
        with self._directory.locked():
            # Read the clock under the lock: an earlier reading would shorten the claim's TTL.
            now = self._clock()
            claim = self._read_claim(file)
            if claim and claim.excludes(new_run_id, now):
                return {"granted": False, "holder": claim.holder}
            self._directory.write(
                file, {"holder": new_run_id, "expiresAt": now + self.claim_ttl_ms}
            )
            return {"granted": True}

    def release_resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> None:
        file = _get_claim_file(source_run_id, scope)
        with self._directory.locked():
            claim = self._read_claim(file)
            if claim and claim.holder == new_run_id:
                self._directory.delete([file])

    def _read_claim(self, file: str) -> ResumeClaim | None:
        stored = self._directory.read(file, _CLAIM_FIELDS)
        return None if stored is None else ResumeClaim(stored["holder"], stored["expiresAt"])


def _get_ordinal(entry: WorkflowJournalEntry) -> int:
    return call_key_ordinal(entry["callKey"])


def _get_run_directory(run_id: str, scope: str) -> str:
    return f"entries/{hash_ids(scope, run_id)}"


def _get_claim_file(source_run_id: str, scope: str) -> str:
    return f"claims/{hash_ids(scope, source_run_id)}.json"
