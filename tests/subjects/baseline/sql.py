"""Correct SQL stores that read and then write, inside BEGIN IMMEDIATE or under FOR UPDATE."""

from pytest_sema.reference import (
    PostgresWorkflowJournalStore,
    PostgresWorkflowRunStore,
    SqliteWorkflowJournalStore,
    SqliteWorkflowRunStore,
)
from tests.subjects.baseline.common import get_refusal

CLAIM_CONDITION = "scope = :scope AND source_run_id = :source"


class ReadThenWriteRuns:
    row_lock = "{for_update}"

    def open_transaction(self):
        return self._db.transaction()

    def update(self, run_id, scope, run, *, expect_rev=None):
        with self.open_transaction():
            select = "SELECT rev FROM {ns}_runs WHERE id = :id " + self.row_lock
            revs = [rev for (rev,) in self._db.execute(select, id=run_id)]
            if not revs or expect_rev not in (None, *revs):
                return False
            return super().update(run_id, scope, run)


class ReadThenWriteClaims:
    """A free claim is a row that has expired, so that there is always a row to lock."""

    row_lock = "{for_update}"

    def open_transaction(self):
        return self._db.transaction()

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        key = {"scope": scope, "source": source_run_id}
        with self.open_transaction():
            self._db.execute(
                """INSERT INTO {ns}_journal_claims VALUES (:scope, :source, '', 0)
                ON CONFLICT DO NOTHING""",
                **key,
            )
            if refusal := get_refusal(self.read_claim(key), new_run_id, self.clock()):
                return refusal
            self.write_claim(key, new_run_id, self.clock() + self.claim_ttl_ms)
            return {"granted": True}

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        key = {"scope": scope, "source": source_run_id}
        with self.open_transaction():
            claim = self.read_claim(key)
            if claim and claim["holder"] == new_run_id:
                self.write_claim(key, "", 0)

    def read_claim(self, key):
        select = "SELECT holder, expires_at FROM {ns}_journal_claims WHERE "
        rows = self._db.execute(f"{select}{CLAIM_CONDITION} {self.row_lock}", **key)
        return {"holder": rows[0][0], "until": rows[0][1]} if rows else None

    def write_claim(self, key, holder, until):
        update = "UPDATE {ns}_journal_claims SET holder = :holder, expires_at = :until WHERE "
        self._db.execute(update + CLAIM_CONDITION, holder=holder, until=until, **key)


class ImmediateRuns(ReadThenWriteRuns, SqliteWorkflowRunStore):
    pass


class ForUpdateRuns(ReadThenWriteRuns, PostgresWorkflowRunStore):
    pass


class ImmediateJournal(ReadThenWriteClaims, SqliteWorkflowJournalStore):
    def __init__(self, path, clock, claim_ttl_ms, max_result_bytes):
        super().__init__(path, clock, claim_ttl_ms, max_result_bytes, sync=False)
        self.clock = clock


class ForUpdateJournal(ReadThenWriteClaims, PostgresWorkflowJournalStore):
    def __init__(self, dsn, namespace, clock, claim_ttl_ms, max_result_bytes):
        super().__init__(dsn, namespace, claim_ttl_ms, max_result_bytes)
        self.clock = clock
