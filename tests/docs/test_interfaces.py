import shlex
import subprocess

import pytest

from docs.spec import generate, interfaces
from pytest_sema import Target, check_store
from pytest_sema.__main__ import run_command
from pytest_sema.conformance.contracts import BUILT_IN
from tests.support.paths import ROOT

each_contract = pytest.mark.parametrize("contract", BUILT_IN, ids=lambda contract: contract.kind)


def test_committed_declarations_match_the_generator():
    expected = interfaces.render_declarations(generate.COMMAND)
    assert generate.DECLARATIONS_PATH.read_text() == expected, f"run `{generate.COMMAND}`"


@each_contract
def test_page_opens_with_every_method_and_error_code(contract):
    page = (generate.SPEC_DIRECTORY / f"{contract.kind}.md").read_text()
    first_screen = "\n".join(page.splitlines()[:45])
    for name, command in contract.commands.items():
        assert f"def {name}(" in first_screen
        assert (command.error_code or "") in first_screen


@each_contract
def test_declared_records_have_the_fields_that_the_checks_send(contract):
    for method in interfaces.list_methods(contract):
        for name, record in method.positional.items():
            if record in interfaces.list_named_types(contract):
                assert method.command.shape[name].keys() <= interfaces.get_fields(record).keys()


def test_typescript_starters_compile(tsc, tmp_path):
    for contract in BUILT_IN:
        run_command(["init", contract.kind, "--typescript", f"--output-directory={tmp_path}"])
    (tmp_path / "invalid.ts").write_text(
        'import type { ToolResultStore } from "./sema.d.ts";\n'
        "// @ts-expect-error\n"
        "export const store: ToolResultStore = { put() {}, get: () => 1 };\n"
    )
    options = ["--noEmit", "--strict", "--erasableSyntaxOnly", "--target", "esnext"]
    command = [tsc, *options, *tmp_path.glob("*.ts")]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@each_contract
def test_typescript_starter_passes(node, contract, tmp_path, capsys):
    run_command(["init", contract.kind, "--typescript", f"--output-directory={tmp_path}/my src"])
    [option] = shlex.split(capsys.readouterr().out.rpartition("with: pytest")[2])
    only = [c.id for c in contract.clauses.values() if c.marker in ("sema_examples", "sema_ttl")]
    target = Target.parse(option.removeprefix("--sema-store="), tmp_path)
    verdict = check_store(target.factory, target.kind, profile="quick", only=only)
    assert (verdict.passed, verdict.kind) == (True, contract.kind), str(verdict)


def test_init_does_not_overwrite_a_modified_file(tmp_path, capsys):
    (tmp_path / "sema.d.ts").write_text("modified")
    with pytest.raises(SystemExit):
        run_command(["init", "runs", "--typescript", f"--output-directory={tmp_path}"])
    assert "sema.d.ts exists with different contents" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["modified"]


def test_init_writes_the_python_starter_by_default(tmp_path):
    run_command(["init", "runs", f"--output-directory={tmp_path}"])
    [path] = tmp_path.iterdir()
    assert path.read_text() == (ROOT / "docs/examples/starters/runs.py").read_text()
