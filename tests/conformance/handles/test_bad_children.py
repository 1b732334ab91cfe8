import os
import signal
import subprocess
import sys
import time

import pytest

from pytest_sema import check_store
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.handles import channel
from tests.support.paths import (
    BASELINE_JAVASCRIPT,
    FAULTY_JAVASCRIPT,
    format_python_target,
    write_javascript_store,
)

RESULT_TYPE_ONLY = ["tool_results.call.result-type"]
_CHILD_TEMPLATE = """
import json, sys
print('{{"hello": 1}}', flush=True)
for request in map(json.loads, sys.stdin):
    print("about to answer", file=sys.stderr, flush=True)
    reply = {reply} if request["op"] == "call" else {{}}
    print(reply if type(reply) is str else json.dumps({{"id": request["id"]}} | reply), flush=True)
"""


def get_usage_error(target, kind="tool_results", **settings):
    with pytest.raises(UnusableError) as caught:
        check_store(target, kind, only=RESULT_TYPE_ONLY, **settings)
    assert len(str(caught.value).splitlines()) <= 8
    return str(caught.value)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ("'a log line'", "sent 'a log line', which is not a valid protocol message"),
        ("'[]'", "not a valid protocol message"),
        ("{'id': 999}", "not a valid protocol message"),
        ("{'error': 'boom'}", "not a valid protocol message"),
        ("{'error': {'message': 'boom', 'code': 7}}", "not a valid protocol message"),
        ("{'paused': 3}", "not a valid protocol message"),
        ("{'result': 'x' * 5000}", "exceeds the limit of 4,096 bytes"),
        ("sys.exit(3)", "exited"),
    ],
)
def test_a_bad_reply_is_a_usage_error(reply, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "MAX_LINE_BYTES", 4096)
    (tmp_path / "child.py").write_text(_CHILD_TEMPLATE.format(reply=reply))
    message = get_usage_error(format_python_target(tmp_path / "child.py"))
    assert cause in message
    assert message.endswith("about to answer")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("exec:", "has no command"),
        ("exec:./absent", "cannot run ./absent"),
        ("exec:echo hi", "sent 'hi'"),
        ("""exec:echo '{"hello": 2}'""", "does not support protocol version 1"),
        ("exec:sh -c 'echo no config >&2'", "exited: no config"),
        ("exec:sh -c 'echo connecting >&2; sleep 60'", 'sent no "hello" message within 0.9 s'),
        ("absent.mjs:Store", "there is no file"),
    ],
)
def test_a_program_that_does_not_start_reports_the_cause(target, cause):
    assert cause in get_usage_error(target, timeout=0.3 if "sleep" in target else 20)


def test_a_program_that_lists_no_methods_must_have_its_kind_named(tmp_path):
    (tmp_path / "child.py").write_text(_CHILD_TEMPLATE.format(reply="{}"))
    assert "name its kind" in get_usage_error(format_python_target(tmp_path / "child.py"), None)


def test_a_missing_node_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs Node 26 or later" in get_usage_error(f"{BASELINE_JAVASCRIPT}:ToolResults")


@pytest.mark.usefixtures("node")
@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("export class {", None, "SyntaxError"),
        ("import 'absent-package'", None, "absent-package"),
        ("export class Other {}", None, "no class or function Store, only: Other"),
        ("export const Store = () => { throw new Error('no DSN') }", None, "Error: no DSN"),
        ("export const Store = () => {}", "runs", "lacks get, listByScope, put, update, reap"),
        (
            "export const Store = () => ({ load() {}, append() {}, resume_claim() {} })",
            None,
            "it has resume_claim but no resumeClaim",
        ),
        (
            "export class Store extends ToolResults { get = () => new Promise(() => "
            "setImmediate(() => { throw new RangeError('late') })) }",
            "tool_results",
            "uncaught RangeError: late",
        ),
    ],
)
def test_a_module_that_cannot_be_used_reports_the_cause(source, kind, cause, tmp_path):
    assert cause in get_usage_error(write_javascript_store(tmp_path, source), kind)


@pytest.mark.usefixtures("node")
def test_a_store_that_ignores_path_and_namespace_is_refused_and_not_destroyed(tmp_path):
    source = f"""const sharedStore = new ToolResults();
        sharedStore.destroy = () => fs.writeFileSync({str(tmp_path / "destroyed")!r}, "");
        export const Store = () => sharedStore;"""
    target = write_javascript_store(tmp_path, source)
    assert "--sema-disposable" in get_usage_error(target)
    assert check_store(target, "tool_results", only=RESULT_TYPE_ONLY, disposable=True)
    assert not (tmp_path / "destroyed").exists()


@pytest.mark.usefixtures("node")
@pytest.mark.parametrize(("key", "destroyed"), [("namespace", True), ("Math.random()", False)])
def test_only_a_store_that_honours_its_namespace_is_destroyed(key, destroyed, tmp_path):
    source = f"""const all = {{}};
        const destroy = () => fs.writeFileSync({str(tmp_path / "destroyed")!r}, "");
        export const Store = ({{ namespace }}) =>
          (all[{key}] ??= Object.assign(new ToolResults(), {{ destroy }}));"""
    assert check_store(
        write_javascript_store(tmp_path, source), "tool_results", only=RESULT_TYPE_ONLY
    )
    assert (tmp_path / "destroyed").exists() == destroyed


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.usefixtures("node")
def test_no_child_outlives_a_check(tmp_path):
    source = f"""fs.appendFileSync({str(tmp_path / "pids")!r}, `${{process.pid}} `);
        setInterval(() => {{}}, 1000);
        export {{ WritesInPlace as Store }} from {FAULTY_JAVASCRIPT.as_uri()!r};"""
    check_store(
        write_javascript_store(tmp_path, source),
        "tool_results",
        only=["tool_results.crash.rows-whole"],
    )
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) > 3
    assert not any(map(is_running, pids))


@pytest.mark.usefixtures("node")
def test_a_child_in_an_infinite_loop_ends_when_the_kit_is_killed(tmp_path):
    file = tmp_path / "pid"
    source = f"""export class Store extends ToolResults {{
        get() {{ fs.writeFileSync({str(file)!r}, `${{process.pid}}`); for (;;); }} }}"""
    script = "import sys, pytest_sema; pytest_sema.check_store(*sys.argv[1:])"
    command = [
        sys.executable,
        "-c",
        script,
        write_javascript_store(tmp_path, source),
        "tool_results",
    ]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as kit:
        wait_until(lambda: file.exists() and file.read_text())
        kit.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_running(file.read_text()))
