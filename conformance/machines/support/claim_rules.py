"""The rules that claim and release, which two machines share."""

import functools

from hypothesis import strategies as st

from pytest_sema.conformance.contracts.journal.claims import RELEASE
from pytest_sema.conformance.machines.support.base import rule
from pytest_sema.conformance.machines.support.store_part import StorePart
from pytest_sema.conformance.program import Step
from pytest_sema.conformance.sandbox import CheckedStore

# Mostly one key, so that calls meet.
SOURCES = st.sampled_from("aaab")
RUNS = st.sampled_from("hxy")
SCOPES = st.sampled_from("ssst")
REPLICAS = st.integers(0, 1)


class ClaimRules(StorePart):
    kinds = ("journal",)

    @functools.cached_property
    def journal(self) -> CheckedStore:
        return self.store("journal")

    @rule(source=SOURCES, run=RUNS, scope=SCOPES, replica=REPLICAS)
    def claim(self, source: str, run: str, scope: str, replica: int) -> None:
        """`run` claims the right to resume `source`."""
        journal = self.store("journal", replica)
        journal.resume_claim(source_run_id=source, new_run_id=run, scope=scope)

    @rule(source=SOURCES, run=RUNS, scope=SCOPES, replica=REPLICAS)
    def release(self, source: str, run: str, scope: str, replica: int) -> None:
        """`run` releases its claim on `source`, which it may not hold."""
        if self.box("journal").offers(RELEASE):
            journal = self.store("journal", replica)
            journal.release_resume_claim(source_run_id=source, new_run_id=run, scope=scope)

    def _call_alternately(self, *steps: Step) -> None:
        """Make these calls by both replicas in turn, as far as the store has their methods."""
        for turn, step in enumerate(steps):
            if self.box("journal").offers(step.op):
                getattr(self.store("journal", turn), step.op)(**step.args)
