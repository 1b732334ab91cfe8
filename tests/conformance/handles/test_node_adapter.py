"""Module loading, result encoding and internal errors in the Node adapter."""

import pytest

from pytest_sema import UnusableError, check_store
from pytest_sema.conformance.config import external_commands
from pytest_sema.conformance.errors import InternalError
from tests.support.paths import ROOT, write_javascript_store

pytestmark = pytest.mark.usefixtures("node")

RESULT_TYPE = "tool_results.call.result-type"
NEEDS_TSX = {
    "enum": "enum Mode { Fast }",
    "parameter property": "class Pool { constructor(private size: number) {} }",
    "no extension": "import { size } from './helper'; void size;",
    "js extension": "import { size } from './helper.js'; void size;",
    "type as value": "import { Size } from './helper.ts'; let size: Size;",
}


def check_typescript(directory, source):
    (directory / "package.json").write_text('{"type": "module"}')
    (directory / "helper.ts").write_text("export type Size = number; export const size = 1;")
    target = write_javascript_store(
        directory, f"{source}\nexport const Store = ToolResults;", "store.ts"
    )
    return check_store(target, "tool_results", only=[RESULT_TYPE]).clauses[RESULT_TYPE].status


@pytest.fixture(autouse=True)
def _hide_global_packages(monkeypatch):
    monkeypatch.delenv("NODE_PATH", raising=False)


def test_typescript_loads_natively(tmp_path):
    assert check_typescript(tmp_path, "import { size, type Size } from './helper.ts';") == "held"


@pytest.mark.parametrize("source", NEEDS_TSX.values(), ids=NEEDS_TSX)
def test_typescript_that_needs_tsx_says_to_install_it(source, tmp_path):
    with pytest.raises(UnusableError, match="npm install -D tsx"):
        check_typescript(tmp_path, source)


@pytest.mark.parametrize("source", ["import './absent';", "import 'absent';", "class {"])
def test_an_error_that_tsx_would_not_fix_does_not_suggest_it(source, tmp_path):
    with pytest.raises(UnusableError) as caught:
        check_typescript(tmp_path, source)
    assert "npm install" not in str(caught.value)


@pytest.mark.usefixtures("tsx")
def test_the_projects_tsx_is_used(tmp_path):
    (tmp_path / "node_modules").symlink_to(ROOT / "node_modules")
    assert check_typescript(tmp_path, NEEDS_TSX["enum"] + NEEDS_TSX["js extension"]) == "held"


@pytest.mark.parametrize(
    "statements",
    [
        "const value = {}; value.left = value.right = value;",
        "let value = []; for (let depth = 0; depth < 50000; depth++) value = [value];",
        "const value = 10n ** 5000n;",
    ],
    ids=["cyclic", "deep", "BigInt"],
)
def test_a_malformed_result_is_a_wrong_result(statements, tmp_path):
    source = f"export class Store extends ToolResults {{ get() {{ {statements} return value; }} }}"
    verdict = check_store(
        write_javascript_store(tmp_path, source), "tool_results", only=[RESULT_TYPE]
    )
    assert [failure.clause for failure in verdict.failures] == [RESULT_TYPE]


def test_temporal_now_moves_with_date(tmp_path):
    source = """const { Now } = Temporal;
        const readings = [
            () => Now.instant(),
            () => Now.zonedDateTimeISO(),
            () => Now.plainDateTimeISO("UTC").toZonedDateTime("UTC"),
        ];
        const clock = () => Math.min(...readings.map((read) => read().epochMilliseconds));
        export const Store = () => new Journal({ clock, claimTtlMs: 3_600_000 });"""
    clause = "journal.claim.expires"
    assert (
        check_store(write_javascript_store(tmp_path, source), only=[clause]).clauses[clause].status
        == "held"
    )


@pytest.mark.parametrize("statement", ["watch.total += 1;", "seen.add(converted);"])
def test_a_bug_in_the_adapter_is_an_internal_error(statement, tmp_path, monkeypatch):
    adapter = external_commands._ADAPTER.read_text()
    assert statement in adapter
    broken = tmp_path / "adapter.mjs"
    broken.write_text(adapter.replace(statement, "throw new Error('injected bug');"))
    monkeypatch.setattr(external_commands, "_ADAPTER", broken)
    source = """export class Store extends ToolResults { async put(...args) {
        try { await fs.promises.stat("."); } catch {}
        return super.put(...args); } }"""
    with pytest.raises(InternalError, match="injected bug"):
        check_store(
            write_javascript_store(tmp_path, source),
            "tool_results",
            only=["sema_race"],
            profile="quick",
        )
