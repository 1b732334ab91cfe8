"""Each password here is made up, starts with `Zq7`, and belongs to no server."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.paths import EXEC_JOURNAL

CHECK = ("-m", "sema_examples", "-k", "result-type or sema_store_factory")
OUTPUTS = (
    "-v",
    "-rA",
    "--showlocals",
    "--junitxml=out/junit.xml",
    "-ojunit_logging=all",
    "-olog_cli=true",
    "--log-file=out/log.txt",
    "--sema-report=out/report.json",
    "--sema-report=out/report.md",
)
STORES = """
import logging, os, warnings
from pytest_sema.reference import InMemoryWorkflowRunStore

class Store(InMemoryWorkflowRunStore):
    def __init__(self, first="", settings=None, dsn="", password="Zq7default1", option=""):
        super().__init__()
        nested = settings["database"].password if settings else ""
        self.text = " ".join([first, nested, dsn, password, option, os.environ["PGPASSWORD"]])

    def reap(self, *args, **kwargs):
        warnings.warn(f"warned {self.text}" or "pg://me:Zq7source1@127.0.0.1")
        logging.getLogger("store").error("logged %s", self.text)
        raise RuntimeError(f"raised {self.text}" or dict(password="Zq7source2"))

def open_store(secret, settings, dsn, option):
    return Store(secret, settings, dsn, option=option, password="")

def postgres_store():
    return Store(dsn=os.environ["DATABASE_URL"], password="")
"""
CONFTEST = """
import functools, types, pytest, leaking

@pytest.fixture(params=["pg://me:Zq7first1@127.0.0.1", "pg://me:Zq7second2@127.0.0.1"])
def dsn(request):
    return request.param

@pytest.fixture
def sema_store_factory(dsn):
    return functools.partial(leaking.open_store, "Zq7positional1", dsn=dsn)

@pytest.fixture
def settings():
    return {"database": types.SimpleNamespace(password="Zq7nested1")}
"""


@pytest.fixture(autouse=True)
def leaking_store(project, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "Zq7environment1")
    project.makepyfile(leaking=STORES)


def assert_no_password(project, result):
    assert not [line for line in result.text.splitlines() if "Zq7" in line]
    for directory in ("out", ".sema", ".pytest_cache"):
        for path in (project.path / directory).rglob("*"):
            assert "Zq7" not in path.name
            assert path.is_dir() or b"Zq7" not in path.read_bytes(), path


@pytest.mark.parametrize("workers", [(), ("-n1",)])
def test_no_output_contains_a_password_from_any_source(run, project, workers):
    project.makeconftest(CONFTEST)
    arguments = ("--sema", "--sema-store=leaking:Store", "--sema-option=option=Zq7option!1")
    result = run(*arguments, *CHECK, *OUTPUTS, *workers, plugins=["xdist"])
    assert result.ret == 1
    assert "raised *** *** " in result.text
    assert "UserWarning: warned ***" in result.text
    assert workers or "logged ***" in result.text
    assert "[pg://me:***@127.0.0.1-0]" in result.text
    assert "[pg://me:***@127.0.0.1-1]" in result.text
    assert_no_password(project, result)


def test_a_masked_node_id_selects_its_check(run, project):
    project.makeconftest(CONFTEST)
    listed = run("--sema", "--collect-only", "-q", *CHECK)
    assert_no_password(project, listed)
    first, second = [line for line in listed.outlines if "::examples[" in line]
    selected = run("--sema", "--collect-only", "-q", second)
    assert second in selected.outlines
    assert first not in selected.outlines


@pytest.mark.parametrize(
    ("definition", "statement", "status"),
    [
        ("@pytest.fixture(autouse=True)\ndef server()", "raise OSError(text)", 1),
        ("@pytest.fixture(autouse=True)\ndef server()", "pytest.skip(text)", 0),
        ("def pytest_runtestloop()", "raise OSError(text)", 3),
        ("def pytest_runtestloop()", "raise pytest.UsageError(text)", 4),
        ("def pytest_runtestloop()", "pytest.exit(text)", 2),
    ],
)
def test_an_error_outside_a_check_is_masked(run, project, definition, statement, status):
    project.makeconftest(
        f"import os, pytest\n{definition}:\n"
        "    text = 'rejected ' + os.environ['PGPASSWORD']\n"
        "    truncated = 'x' * 109 + os.environ['PGPASSWORD'] + 'x' * 300\n"
        f"    {statement}"
    )
    result = run("--sema-store=runs=leaking:Store", *CHECK, *OUTPUTS)
    assert result.ret == status
    assert "rejected ***" in result.text
    assert_no_password(project, result)


def test_a_default_password_leaves_the_printed_program_runnable(run, project, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://postgres:postgres@127.0.0.1/postgres")
    result = run("--sema-store=leaking:postgres_store", *CHECK)
    assert "postgres://postgres:***@127.0.0.1/postgres" in result.text
    assert ":postgres@" not in result.text
    program = re.search(r"^from pytest_sema import.*?<- wrong", result.text, re.S | re.M)[0]
    executed = project.run(sys.executable, project.makepyfile(printed=program))
    assert "ContractViolation: runs." in executed.stderr.str()


def test_a_password_in_a_command_line_is_masked_and_the_failure_replays(run, project, monkeypatch):
    source = EXEC_JOURNAL.read_text()
    anchor = "        with self.db:\n"
    fault = "        if 'release' in method: raise OSError(f'rejected {sys.argv[2]}')\n"
    Path("child.py").write_text(source.replace(anchor, fault + anchor))
    target = f"journal=exec:{shlex.quote(sys.executable)} -S child.py --password Zq7command1"
    result = run(f"--sema-store={target}", *CHECK, *OUTPUTS)
    assert result.ret == 1
    assert "rejected ***" in result.text
    assert_no_password(project, result)

    command = re.search(r"replay: (pytest .*)", result.text)[1]
    monkeypatch.setenv("PASSWORD", "Zq7command1")
    arguments = shlex.split(os.path.expandvars(command))[1:]
    assert f"--sema-store={target}" in arguments
    assert run(*arguments).ret == 1
    incomplete = run(arguments[-1])
    assert incomplete.ret == 4
    assert "pass the full command with --sema-store" in incomplete.text
