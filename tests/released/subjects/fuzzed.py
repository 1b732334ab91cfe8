"""The store that `data/fuzz` belongs to."""

import json
from pathlib import Path

from pytest_sema.reference import FileWorkflowJournalStore


class Journal(FileWorkflowJournalStore):
    """It logs entries to `appended.jsonl`. While the file `faulty` exists, it never releases."""

    def append(self, run_id, scope, entry):
        with Path(__file__).with_name("appended.jsonl").open("a") as log_file:
            print(json.dumps(entry), file=log_file)
        super().append(run_id, scope, entry)

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        if not Path(__file__).with_name("faulty").exists():
            super().release_resume_claim(
                source_run_id=source_run_id, new_run_id=new_run_id, scope=scope
            )
