"""Stores for the reports' tests, which copy this file into a project as `reported.py`."""

from pytest_sema.reference import InMemoryToolResultStore, InMemoryWorkflowJournalStore

MARKUP = "<img src=x.png onerror=alert(1)></pre><script>alert(2)</script>]]> &amp; a|b ``` [c](d)"
HOSTILE = f"{MARKUP} \x1b[31m\x00\ud83d\u202e\r"
ESCAPES = (r"\x1b[31m", r"\x00", r"\ud83d", r"\u202e")

Results = InMemoryToolResultStore


class Overwrites(Results):
    def __init__(self):
        self.texts = {}
        self.get = self.texts.get

    def put(self, ref, text):
        self.texts[ref] = text


class Hostile(Results):
    def get(self, ref):
        if (text := super().get(ref)) is None:
            raise RuntimeError(HOSTILE)
        return text


class ReleasesInTwoSteps(InMemoryWorkflowJournalStore):
    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        claim = self._claims.get((scope, source_run_id))
        if claim and claim.holder == new_run_id:
            with self._lock:
                self._claims.pop((scope, source_run_id), None)
