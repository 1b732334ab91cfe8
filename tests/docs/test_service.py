"""The example service, through the options that its docstrings give."""

import shlex
import shutil

import psycopg
import pytest

from tests.support.paths import ROOT


@pytest.fixture
def options(project, postgres_dsn):
    shutil.copytree(ROOT / "docs/examples/service", project.path / "service")
    schemas = list_schemas(postgres_dsn)
    yield ["--sema-setup=service:migrate", f"--sema-option=dsn={postgres_dsn}", "--sema-seed=0"]
    assert list_schemas(postgres_dsn) == schemas


def list_schemas(dsn):
    with psycopg.connect(dsn) as connection:
        return set(connection.execute("SELECT nspname FROM pg_namespace"))


def test_both_stores_pass_with_no_wrapper(run, options):
    selection = "journal.claim.exclusive or runs.reap.keep or shared.reopen"
    result = run("--sema-store=service:Backend", *options, "-k", selection)
    assert result.ret == 0, result.text
    assert "service:Backend.journal" in result.text
    assert "service:Backend.runs" in result.text


def test_peer_shows_the_upgrade_bug_of_the_second_version(run, options):
    store = "--sema-store=service.version2:Backend.journal"
    result = run(store, "--sema-peer=service:Backend", *options, "-k", "interop.upgrade")
    assert result.parseoutcomes()["failed"] == 1, result.text
    assert "peer.resume_claim(" in result.text
    command = next(line for line in result.outlines if "--sema-replay=" in line)
    arguments = shlex.split(command[command.index("pytest ") :].replace('"$DSN"', "unset"))[1:]
    replayed = run(*arguments, options[1])
    assert replayed.ret == 1, replayed.text
    assert "journal.interop.upgrade" in replayed.text
