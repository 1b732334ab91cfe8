"""The SQLite journal with one plausible mistake, for the kit to find.

pytest --sema-store=docs/examples/sqlite_journal_broken.py:BrokenJournal
"""

from sqlite_journal import SqliteJournal


class BrokenJournal(SqliteJournal):
    def release_resume_claim(self, *, source_run_id: str, new_run_id: str, scope: str) -> None:
        # The mistake: nothing checks the holder. A run that stalled past its claim's lifetime
        # then frees its successor's claim, and a third resume can start beside the second.
        with self.transaction() as db:
            db.execute(
                "DELETE FROM claims WHERE scope = ? AND source_run_id = ?", (scope, source_run_id)
            )
