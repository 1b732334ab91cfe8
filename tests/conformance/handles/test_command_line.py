import re
import shlex

import pytest

from pytest_sema import check_store
from tests.plugin.test_fuzzing import SEQUENCES, fuzz_until, saved
from tests.support.paths import BASELINE_JAVASCRIPT, FAULTY_JAVASCRIPT, write_javascript_store

pytestmark = pytest.mark.usefixtures("node")


def test_a_failure_replays_with_its_options_and_keeps_their_secrets(run, project):
    source = """export class Store extends Runs {
        constructor(options) { super(); this.dsn = options.dsn; }
        async reap() { throw new Error(`cannot reach ${this.dsn}`); } }"""
    write_javascript_store(project.path, source)
    option = "--sema-option=dsn=db://me:hunter2@host"
    result = run("--sema-store=store.mjs:Store", option, "-k", "result-type")
    assert result.ret == 1
    assert "await store.reap(" in result.text
    assert "cannot reach ***" in result.text
    assert "dsn: process.env.DSN" in result.text
    assert "hunter2" not in result.text

    command = shlex.split(re.search(r"replay: pytest (.*)", result.text)[1])
    assert "--sema-option=dsn=$DSN" in command
    assert run(*command).ret == 1


def test_fuzzing_finds_a_fault(project):
    def list_failures():
        return saved(project, "runs.*")

    output = fuzz_until(
        project, list_failures, f"--sema-store={FAULTY_JAVASCRIPT}:RevivesDates", *SEQUENCES
    )
    assert list_failures()
    assert "await store.listByScope(" in output


def test_a_users_own_test_can_call_the_store(run, project):
    project.makepyfile(
        test_mine="""
        def test_mine(sema_store, sema_clock):
            claim = {"source_run_id": "a", "scope": "s"}
            assert sema_store.resume_claim(new_run_id="h", **claim)["granted"]
            assert not sema_store.resume_claim(new_run_id="x", **claim)["granted"]
            sema_clock.advance(sema_clock.claim_ttl_ms + 1)
            assert sema_store.resume_claim(new_run_id="x", **claim)["granted"]
        """
    )
    run(f"--sema-store={BASELINE_JAVASCRIPT}:Journal", "-k", "test_mine").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("name", "source", "export"),
    [
        ("a.cjs", "Object.assign(module.exports, { ['St' + 'ore']: make })", ":Store"),
        ("b.js", "module.exports = make", ""),
        ("c.mjs", "export const A = { make, async open() { return this.make() } }", ":A.open"),
    ],
)
def test_each_form_of_export_loads(name, source, export, tmp_path):
    make = """const make = (_, rows = new Map()) => ({
        put: (ref, text) => void rows.set(ref, rows.get(ref) ?? text),
        get: (ref) => rows.get(ref) });"""
    (tmp_path / name).write_text(f"{make}\n{source}")
    only = ["tool_results.call.result-type"]
    verdict = check_store(f"{tmp_path / name}{export}", "tool_results", only=only)
    assert verdict.clauses[only[0]].status == "held"
