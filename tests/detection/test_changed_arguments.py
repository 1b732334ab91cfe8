"""A store that changes an argument violates one clause, and is still checked for the others."""

from pytest_sema import check_store
from tests.detection.assertions import list_clauses
from tests.subjects.faulty.generic.arguments import AssigningTheRev

CLAUSE = "agents.call.arguments-unchanged"


def test_failure_names_the_changed_field():
    [failure] = check_store(AssigningTheRev, "agents", only=[CLAUSE], seed=0).failures
    assert failure.expected == "arguments['record']['rev'] unchanged: absent"
    assert failure.got == "1 after the call"


def test_known_deviation_blocks_no_other_clause():
    others = ["agents.call.result-type", "agents.alias.arguments", "agents.payload.round-trip"]
    verdict = check_store(AssigningTheRev, "agents", only=[CLAUSE, *others], xfail=[CLAUSE], seed=0)
    assert verdict.passed, str(verdict)
    assert {f"agents.{name}" for name in list_clauses(verdict, "held")} >= set(others)
