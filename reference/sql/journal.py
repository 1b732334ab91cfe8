"""The workflow journal in SQL."""

from collections.abc import Mapping
from typing import ClassVar

from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.journal import (
    ClaimVerdict,
    JournalLimits,
    ResumeClaim,
    WorkflowJournalEntry,
    call_key_ordinal,
)
from pytest_sema.reference.sql.database import SqlStore

# Locks the claim's row, first inserting an expired one if there is none. RETURNING reads the clock
# after any wait for the lock: an earlier reading would shorten the claim's TTL.
_LOCK_CLAIM = """
    INSERT INTO {ns}_journal_claims AS claim (scope, source_run_id, holder, expires_at)
    VALUES (:scope, :source_run_id, :new_run_id, 0)
    ON CONFLICT (scope, source_run_id) DO UPDATE SET holder = claim.holder
    RETURNING holder, expires_at, {now}
"""


class SqlWorkflowJournalStore(SqlStore, JournalLimits):
    KIND = "journal"
    TABLES: ClassVar[Mapping[str, str]] = {
        "journal_entries": """
            scope TEXT NOT NULL, run_id TEXT NOT NULL, ordinal BIGINT NOT NULL, entry TEXT NOT NULL,
            PRIMARY KEY (scope, run_id, ordinal)""",
        "journal_claims": """
            scope TEXT NOT NULL, source_run_id TEXT NOT NULL,
            holder TEXT NOT NULL, expires_at BIGINT NOT NULL,
            PRIMARY KEY (scope, source_run_id)""",
    }

    def load(self, run_id: str, scope: str) -> list[WorkflowJournalEntry]:
        rows = self._db.execute(
            """SELECT entry FROM {ns}_journal_entries
            WHERE scope = :scope AND run_id = :run_id ORDER BY ordinal""",
            scope=scope,
            run_id=run_id,
        )
        return [self._decode(entry, dict, run_id) for (entry,) in rows]

    def append(self, run_id: str, scope: str, entry: WorkflowJournalEntry) -> None:
        if self._is_oversize(entry):
            return
        self._db.execute(
            """INSERT INTO {ns}_journal_entries (scope, run_id, ordinal, entry)
            VALUES (:scope, :run_id, :ordinal, :entry)
            ON CONFLICT (scope, run_id, ordinal) DO UPDATE SET entry = excluded.entry""",
            scope=scope,
            run_id=run_id,
            ordinal=call_key_ordinal(entry["callKey"]),
            entry=compact_json(entry),
        )

    def resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> ClaimVerdict:
        values = {"scope": scope, "source_run_id": source_run_id, "new_run_id": new_run_id}
        with self._db.transaction():
            [(holder, expires_at, now)] = self._db.execute(_LOCK_CLAIM, **values)
            if ResumeClaim(holder, expires_at).excludes(new_run_id, now):
                return {"granted": False, "holder": holder}
            self._db.execute(
                """UPDATE {ns}_journal_claims SET holder = :new_run_id, expires_at = :expires_at
                WHERE scope = :scope AND source_run_id = :source_run_id""",
                expires_at=now + self.claim_ttl_ms,
                **values,
            )
        return {"granted": True}

    def release_resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> None:
        self._db.execute(
            """DELETE FROM {ns}_journal_claims
            WHERE scope = :scope AND source_run_id = :source_run_id AND holder = :new_run_id""",
            scope=scope,
            source_run_id=source_run_id,
            new_run_id=new_run_id,
        )
