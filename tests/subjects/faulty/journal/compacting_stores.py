"""Journals whose race is only in a rare maintenance step."""

import json
import threading

from pytest_sema.reference import InMemoryWorkflowJournalStore
from tests.support.faults import register_store_fault


def _make_compacting_journal(period):
    class CompactingJournal:
        def __init__(self):
            self.lock, self.log = threading.Lock(), []

        def append(self, run_id, scope, entry):
            line = (run_id, scope, json.dumps(entry))
            with self.lock:
                self.log.append(line)
                is_due = len(self.log) % period == 0
            if is_due:
                self.compact()

        def compact(self):
            with self.lock:
                snapshot = list(self.log)
            with self.lock:
                self.log = snapshot

        def load(self, run_id, scope):
            journal = InMemoryWorkflowJournalStore()
            with self.lock:
                for *key, entry in self.log:
                    if key == [run_id, scope]:
                        journal.append(run_id, scope, json.loads(entry))
            return journal.load(run_id, scope)

    return CompactingJournal


@register_store_fault("journal.append.concurrent", check="aged-schedules")
class CompactsAStaleSnapshot(_make_compacting_journal(500)):
    pass


@register_store_fault("journal.append.concurrent", check="aged-schedules")
class RotatesAStaleSnapshot(_make_compacting_journal(1024)):
    pass
