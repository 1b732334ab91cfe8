import threading

import pytest

from pytest_sema import UnusableError, check_store, sandbox, workflow_run_store_contract
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.catalog import list_clauses
from pytest_sema.conformance.checks.replay import make_replay_check
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.explain import explain_topic
from pytest_sema.conformance.failures.replay_files import Replay
from pytest_sema.conformance.literals import format_literal
from pytest_sema.conformance.program import Case, step
from pytest_sema.conformance.support.redaction import Redactor
from pytest_sema.reference import (
    InMemoryWorkflowRunStore,
    SqliteWorkflowJournalStore,
    create_workflow_run,
)
from tests.plugin.stores import Journal, ListsAThousand, ReleasesAnyone


def test_check_store_returns_the_verdict_and_leaves_no_thread():
    threads = set(threading.enumerate())
    verdict = check_store(ReleasesAnyone, kind="journal", only=["sema_examples"], profile="quick")
    assert not verdict.passed
    assert verdict.clauses["journal.release.foreign-ignored"].status == "violated"
    assert verdict.clauses["journal.claim.exclusive"].status == "held"
    assert set(threading.enumerate()) <= threads


def test_a_clause_that_no_check_exercised_is_not_held():
    verdict = check_store(Journal, only=["journal.load.unknown-empty"])
    held = [name for name, each in verdict.clauses.items() if each.status == "held"]
    assert held == ["journal.load.unknown-empty"]


def test_one_seed_gives_one_run():
    def exercised(seed):
        return check_store(ReleasesAnyone, only=["sequence"], seed=seed).total.exercised

    assert exercised(1) == exercised(1)


def test_check_store_refuses_what_it_cannot_check():
    with pytest.raises(UnusableError, match="needs 'dsn'"):
        check_store(lambda dsn: Journal())
    with pytest.raises(UnusableError, match="no check or marker named sema_typo"):
        check_store(Journal, only=["sema_typo"])


def test_the_declared_run_store_contract_asserts_or_hands_over_its_cases():
    with pytest.raises(AssertionError, match=r"runs\.volume\.many-rows"):
        workflow_run_store_contract(ListsAThousand)
    cases = {}
    workflow_run_store_contract(InMemoryWorkflowRunStore, cases.__setitem__)
    assert cases["runs.reap.keep"]() is None


def test_sandbox_checks_each_call_and_returns_allowed_errors():
    with sandbox(InMemoryWorkflowRunStore) as box:
        store, run = box.open(), create_workflow_run(id="a")
        run.pop("rev", None)
        store.put("a", run)
        assert store.put("a", run).code == "workflow_run.already_exists"
    with sandbox(SqliteWorkflowJournalStore, processes=True) as box:
        first, second = box.open(), box.open()
        first.resume_claim(source_run_id="a", new_run_id="h", scope="s")
        assert second.resume_claim(source_run_id="a", new_run_id="x", scope="s")["holder"] == "h"


def test_every_clause_is_explained_with_an_example():
    for name, clause in list_clauses(BUILT_IN).items():
        assert clause.statement.endswith(".")
        example = explain_topic(name, BUILT_IN).partition("Its example:")[2]
        assert "(" in example or name.startswith("runtime."), name


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("postgresql://me:p%40ss-w0rd@db/x", "bad password p@ss-w0rd"),
        ("host=db password='p@ss-w0rd' user=me", "password: p@ss-w0rd."),
        ("redis://:p@ss-w0rd@db", "AUTH p@ss-w0rd failed"),
        ("https://db/x?token=p@ss-w0rd&y=1", "token p@ss-w0rd expired"),
        ("p@ss-w0rd", "'p@ss-w0rd'"),
    ],
)
def test_a_password_is_masked_however_it_was_written(value, message):
    assert Redactor({"server": value})(message) == message.replace("p@ss-w0rd", "***")


def test_a_replay_is_skipped_on_a_store_that_turns_out_to_be_of_another_kind():
    replay = Replay("", "journal", "journal.load.unknown-empty", Case([step("load")]))
    result = make_replay_check(replay).run(load_store(Target(InMemoryWorkflowRunStore)))
    assert result.skipped.reason == "a runs store has no such check"
    assert not result.exercised


def test_a_printed_list_is_shortened_only_if_its_items_are_the_same():
    assert format_literal([1] * 5) == "[1 for _ in range(5)]"
    assert format_literal([1, 1, 1, 1, True]) == "[1, 1, 1, 1, True]"
