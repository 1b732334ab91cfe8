import json
import random

import attrs
import pytest

from pytest_sema.conformance.catalog import list_clauses
from pytest_sema.conformance.contract import Limits
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.failures.decoding import MAX_VALUE_COUNT
from pytest_sema.conformance.failures.replay_files import parse_replay
from pytest_sema.conformance.fuzzing.corpus import Corpus
from pytest_sema.conformance.machines.catalog import RUNTIME_PARTS
from pytest_sema.conformance.program import Case, ScheduleEntry, Step, step
from pytest_sema.reference import create_workflow_run
from pytest_sema.strategies.dice import Dice, decode_cast


def encode_replay(kind, case, clause="call.returns"):
    data = {"format": 1, "store": "stores:Store", "kind": kind, "clause": f"{kind}.{clause}"}
    return json.dumps(data | {"case": attrs.asdict(case)})


def parse_text(text, encoding="utf-8"):
    return parse_replay(text.encode(encoding), "replay.json", BUILT_IN, list_clauses(BUILT_IN))


RESULT = {"taskId": "t", "sessionId": "s", "status": "completed", "stats": {"tokens": 1}}
JOURNAL = encode_replay(
    "journal",
    Case([step("append", run_id="a", scope="s", entry={"callKey": "0:a", "result": RESULT})]),
)
RUN = create_workflow_run(id="a", scope="s") | {"createdAt": 5, "status": "running"}
RUNS = encode_replay(
    "runs", Case([step("put", run_id="a", run=RUN), step("reap", scope="s", now=9, keep=2)])
)
RUNTIME = encode_replay("runtime", Case([step("advance", ms=1)]))
RACE = encode_replay("runs", Case(actors=[[step("get", run_id="a")]], schedule=(ScheduleEntry(0),)))

DAMAGED_FILES = {
    "nested over 200 levels": JOURNAL.replace('"t"', "[" * 2500 + "]" * 2500),
    "over 1,000,000 values": "[" + "{}," * MAX_VALUE_COUNT + "0]",
    "Unterminated string": '"' + '\\"' * 100_000,
    "its content is [], not an object": "[]",
    "callKey is not in the form <number>:<id>": JOURNAL.replace("0:a", "a"),
    "args.entry.callKey is not in the form": JOURNAL.replace("0:a", "9" * 5000 + ":a"),
    "args.entry.result.taskId is missing": JOURNAL.replace("taskId", "task"),
    "tokens is '1', not a number": JOURNAL.replace('"tokens": 1', '"tokens": "1"'),
    "createdAt is None, not a number": RUNS.replace('"createdAt": 5', '"createdAt": null'),
    "a number is NaN": RUNS.replace('"createdAt": 5', '"createdAt": NaN'),
    "status is 'done', not 'completed' or": RUNS.replace('"running"', '"done"'),
    "keep is True": RUNS.replace('"keep": 2', '"keep": true'),
    "keep is -2": RUNS.replace('"keep": 2', '"keep": -2'),
    "keep is 2.5, not a whole number": RUNS.replace('"keep": 2', '"keep": 2.5'),
    "case.remote[0] is '0'": RUNS.replace('"remote": []', '"remote": ["0"]'),
    "ignore_result is 'no'": RUNS.replace('"ignore_result": false', '"ignore_result": "no"'),
    "store is None": RUNS.replace('"stores:Store"', "null"),
    "is missing or unknown": RUNS.replace('"reap"', f'"{"x" * 5000}"'),
    "case.steps[0].op is 7, not a string": RUNTIME.replace('"advance"', "7"),
    "case.steps[0].args is [], not an object": RUNTIME.replace('{"ms": 1}', "[]"),
    "case.after is missing": RUNS.replace('"after"', '"later"'),
    "case.after is '', not an array": RUNS.replace('"after": []', '"after": ""'),
    "case.after[0] is 0, not an object": RUNS.replace('"after": []', '"after": [0, 0]'),
    "case.settings is [], not an object": RUNS.replace('"settings": {}', '"settings": []'),
    "case.steps[0].op is missing": RUNS.replace('"op": "put", ', ""),
    "case.steps[0].round is unknown": RUNS.replace('"rounds"', '"round"'),
    "case.steps[0].handle is False": RUNS.replace('"handle": 0', '"handle": false'),
    "case.actors[0][0].rounds is 1.0": RACE.replace('"rounds": 0', '"rounds": 1.0'),
    "case.schedule[0].nth is '1'": RACE.replace('"nth": 1', '"nth": "1"'),
    "case.schedule[0].then is not one of": RACE.replace('"pause"', '"kill"'),
    "case.schedule[0] has actor": RACE.replace('"actor": 0', '"actor": 1'),
    "a runtime case has only steps": RUNTIME.replace('"rounds": 0', '"rounds": 3'),
}


@pytest.mark.parametrize("expected", DAMAGED_FILES)
def test_a_damaged_file_gets_a_short_error_that_names_the_cause(expected):
    with pytest.raises(UnusableError) as error:
        parse_text(DAMAGED_FILES[expected])
    assert expected in str(error.value)
    assert len(str(error.value)) < 400


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_opens(encoding):
    assert parse_text(RUNS.replace(", ", ",\r\n"), encoding) == parse_text(RUNS)


def test_punctuation_inside_strings_counts_towards_no_limit():
    text = json.dumps('\\"[{,' * MAX_VALUE_COUNT)
    assert parse_text(JOURNAL.replace('"t"', text)).kind == "journal"


@pytest.mark.parametrize("contract", BUILT_IN, ids=lambda contract: contract.kind)
def test_every_generated_case_opens(contract):
    generator, limits = random.Random(1), Limits(max_result_bytes=2**16)
    cases = [case for clause in contract.clauses.values() for case in clause.build_cases(limits)]
    cases += [Case(contract.bulk(251_000)), *contract.race_cases]
    for _ in range(300):
        dice, cast = Dice(generator.getrandbits(512)), decode_cast(generator.randbytes(16), [1])
        cases.append(Case(Step(c.name, c.roll(dice, cast)) for c in contract.commands.values()))
    for case in cases:
        assert parse_text(encode_replay(contract.kind, case)).case.actors == case.actors


def test_every_runtime_example_opens():
    for clause in (clause for part in RUNTIME_PARTS for clause in part.clauses):
        if not callable(clause.example):
            replay = parse_text(encode_replay("runtime", Case(clause.example)))
            assert len(replay.case.steps) == len(clause.example)


def test_the_corpus_ignores_dotfiles_and_directories(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_sema.conformance.fuzzing.corpus.MAX_INPUTS", 1)
    corpus = Corpus(tmp_path, "store")
    (corpus.inputs / "directory.input").mkdir(parents=True)
    (corpus.inputs / ".#a.input").symlink_to("absent")
    corpus.add([("target", b"1"), ("target", b"2")])
    assert len(list(corpus.inputs.iterdir())) == 3
