"""Printed programs are executed: they show the fault, and run to the end on a correct store."""

import contextlib
import re
import subprocess

import pytest

from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.failures.description import describe_counterexample
from pytest_sema.conformance.program import Case, Step, advance, close, step
from pytest_sema.conformance.sandbox import ContractViolation

# Both stores fail in the same way: `load` of the run "lost" returns nothing, and a claim on it
# never expires. The correct variants have no such run.
PYTHON_STORE = """
import copy, collections

DATA = collections.defaultdict(lambda: (collections.defaultdict(dict), {}))

class Correct:
    shared = "process"
    faulty_run = None

    def __init__(self, path, clock, claim_ttl_ms):
        (self.runs, self.claims), self.clock, self.ttl_ms = DATA[path], clock, claim_ttl_ms

    def append(self, run_id, scope, entry):
        self.runs[run_id, scope][int(entry["callKey"].split(":")[0])] = copy.deepcopy(entry)

    def load(self, run_id, scope):
        entries = [entry for _, entry in sorted(self.runs[run_id, scope].items())]
        return [] if run_id == self.faulty_run else copy.deepcopy(entries)

    def resume_claim(self, *, source_run_id, new_run_id, scope):
        holder, deadline = self.claims.get((source_run_id, scope), (new_run_id, 0))
        if holder != new_run_id and (self.clock() < deadline or source_run_id == self.faulty_run):
            return {"granted": False}
        self.claims[source_run_id, scope] = new_run_id, self.clock() + self.ttl_ms
        return {"granted": True}

    def release_resume_claim(self, *, source_run_id, new_run_id, scope):
        if self.claims.get((source_run_id, scope), [None])[0] == new_run_id:
            del self.claims[source_run_id, scope]

class Faulty(Correct):
    faulty_run = "lost"
"""
JAVASCRIPT_STORE = """
import fs from "node:fs";

export class Correct {
  faultyRun;
  constructor(options) { this.options = options; }
  getPath(...key) { return `${this.options.path}/${Buffer.from(key.join(0)).toString("hex")}`; }
  read(path) { return fs.existsSync(path) ? JSON.parse(fs.readFileSync(path, "utf8")) : {}; }
  append(runId, scope, entry) {
    const path = this.getPath("run", runId, scope);
    const entries = { ...this.read(path), [parseInt(entry.callKey)]: entry };
    fs.writeFileSync(path, JSON.stringify(entries));
  }
  load(runId, scope) {
    if (runId === this.faultyRun) return [];
    return Object.values(this.read(this.getPath("run", runId, scope)));
  }
  resumeClaim({ sourceRunId, newRunId, scope }) {
    const path = this.getPath("claim", sourceRunId, scope), now = this.options.clock();
    const { holder = newRunId, deadline } = this.read(path);
    if (holder !== newRunId && (now < deadline || sourceRunId === this.faultyRun))
      return { granted: false };
    const claim = { holder: newRunId, deadline: now + this.options.claimTtlMs };
    fs.writeFileSync(path, JSON.stringify(claim));
    return { granted: true };
  }
  releaseResumeClaim({ sourceRunId, newRunId, scope }) {
    const path = this.getPath("claim", sourceRunId, scope);
    if (this.read(path).holder === newRunId) fs.rmSync(path);
  }
}

export class Faulty extends Correct { faultyRun = "lost"; }
"""


def make_append(run_id="lost", ordinal="0", payload=None, **options):
    result = {"taskId": "t", "sessionId": "s", "status": "completed", "stats": {}, "x": payload}
    entry = {"callKey": f"{ordinal}:a", "result": result}
    return Step("append", {"run_id": run_id, "scope": "s", "entry": entry}, **options)


def make_load(run_id="lost", **options):
    return Step("load", {"run_id": run_id, "scope": "s"}, **options)


def make_claim(holder):
    return step("resume_claim", source_run_id="lost", new_run_id=holder, scope="s")


PAYLOAD = [[[{"a": "]"}] * 5] * 6, "\U0010ffff\U0001f600", "x" * 50, None, True]
CASES = {
    "sequential": Case([make_append(), make_load()]),
    "two handles": Case([make_append(), make_load(handle=1)]),
    "reopen": Case([make_append(), close(), make_load()]),
    "ttl": Case([make_claim("a"), advance(700_000), make_claim("b")]),
    "loop": Case([make_append(ordinal="$i", rounds=3), make_load()]),
    "payload": Case([make_append(payload=PAYLOAD), make_load()]),
    "aliasing": Case(
        [make_append(scramble_arguments=True), make_load("b", scramble_result=True), make_load()]
    ),
    "long": Case([make_append(), *(make_load(f"r{n}") for n in range(40)), make_load()]),
    "elided": Case([*(make_load(f"r{n}") for n in range(120)), make_append(), make_load(handle=1)]),
    "after a race": Case(
        actors=[[make_load("a")], [make_load("b", handle=1)]],
        after=[make_append(scramble_arguments=True), make_load(handle=2)],
    ),
}


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    directory, cache = tmp_path_factory.mktemp("printed"), {}
    (directory / "printed_store.py").write_text(PYTHON_STORE)
    (directory / "printed_store.mjs").write_text(JAVASCRIPT_STORE)
    typed = JAVASCRIPT_STORE.replace("  faultyRun;", "  faultyRun?: string;")
    (directory / "printed_store.ts").write_text(typed)
    (directory / "package.json").write_text('{"type": "module"}')

    def get_subject(suffix):
        if suffix not in cache:
            target = Target(f"{directory}/printed_store.{suffix}:Faulty", "journal", {}, directory)
            cache[suffix] = cleanup.enter_context(contextlib.closing(load_store(target)))
        return cache[suffix]

    with contextlib.ExitStack() as cleanup:
        yield get_subject


def format_program(subject, case, *, reuse_instance):
    with CaseExecutor(subject) as executor:
        instance = executor.open_instance(case)
        if reuse_instance:
            assert (
                not executor.make_execution(
                    instance, Case([make_load("a", handle=n) for n in range(3)])
                )
                .run()
                .counterexample
            )
        counterexample = executor.make_execution(instance, case).run().counterexample
    failure = describe_counterexample(subject, counterexample, counterexample.violation.clause)
    indent = "" if subject.config.external_command else "    "
    race_lines = [indent + event.text for event in failure.race if event.what == "call"]
    return "\n".join([*failure.program, *race_lines, *failure.aftermath])


@pytest.mark.parametrize("reuse_instance", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_python_program_fails_only_on_the_faulty_store(subjects, name, reuse_instance):
    program = format_program(subjects("py"), CASES[name], reuse_instance=reuse_instance)
    assert ("earlier calls" in program) == (name == "elided")
    with pytest.raises(ContractViolation):
        exec(program, {})
    exec(program.replace("Faulty", "Correct"), {})


@pytest.mark.usefixtures("node")
@pytest.mark.parametrize(("suffix", "reuse_instance"), [("mjs", False), ("ts", True)])
@pytest.mark.parametrize("name", CASES)
def test_a_node_program_prints_the_incorrect_result(
    subjects, name, suffix, reuse_instance, tmp_path
):
    subject = subjects(suffix)
    program = format_program(subject, CASES[name], reuse_instance=reuse_instance)
    program = re.sub(r"(?m)^(.*)  // <- wrong", r"console.log(JSON.stringify(\1))", program)
    program = program.replace("/tmp/sema-", f"{tmp_path}/")
    for export in ("Faulty", "Correct"):
        path = subject.config.target.directory / f"{export}.{suffix}"
        path.write_text(program.replace("Faulty", export))
    entry_point = f"await import('./Faulty.{suffix}'); await import('./Correct.{suffix}')"
    command = ["node", "--input-type=module", "--eval", entry_point]
    process = subprocess.run(
        command, cwd=subject.config.target.directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    faulty, correct = process.stdout.splitlines()
    assert faulty == ('{"granted":false}' if name == "ttl" else "[]")
    assert ('"granted":true' if name == "ttl" else '"callKey":"0:a"') in correct
    if name == "payload":
        assert correct.count('{"a":"]"}') == 30
        assert "\U0010ffff\U0001f600" in correct


@pytest.mark.usefixtures("node")
def test_a_node_program_prints_an_optional_none_as_undefined(subjects):
    append = make_append()
    append.args["entry"]["result"]["stats"]["nested"] = None
    program = format_program(subjects("mjs"), Case([append, make_load()]), reuse_instance=False)
    assert "stats: {nested: undefined}, x: null" in program
