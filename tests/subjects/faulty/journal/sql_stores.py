"""SQL journal stores with missing or incomplete transactions."""

from contextlib import nullcontext

from pytest_sema.reference import (
    SqliteWorkflowJournalStore,
)
from pytest_sema.reference.journal import call_key_ordinal
from tests.subjects.baseline.sql import ForUpdateJournal, ImmediateJournal
from tests.support.faults import register_store_fault


@register_store_fault("journal.claim.atomic")
class SqliteClaimInAutocommit(ImmediateJournal):
    def open_transaction(self):
        return nullcontext()


@register_store_fault("journal.claim.atomic", check="schedules")
class PostgresTakeoverWithoutForUpdate(ForUpdateJournal):
    """The insert serialises first claims, so only a takeover races."""

    row_lock = ""


@register_store_fault("journal.crash.rows-whole", check="crashes")
class DeleteCommittedBeforeTheInsert(SqliteWorkflowJournalStore):
    def append(self, run_id, scope, entry):
        if not self._is_oversize(entry):
            self._db.execute(
                """DELETE FROM {ns}_journal_entries
                WHERE scope = :scope AND run_id = :run_id AND ordinal = :ordinal""",
                scope=scope,
                run_id=run_id,
                ordinal=call_key_ordinal(entry["callKey"]),
            )
            super().append(run_id, scope, entry)
