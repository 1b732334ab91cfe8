import json
import re
import shlex
import sys
import xml.etree.ElementTree as ElementTree

import pytest

from pytest_sema.conformance.fuzzing.corpus import Corpus

FOREIGN = "journal.release.foreign-ignored"
EXAMPLES = ("-m", "sema_examples and not sema_race")


def test_a_correct_store_gets_a_verdict_for_each_clause_with_no_test_file(run):
    result = run("--sema-store=stores:Journal", "-Werror", "-v")
    assert result.ret == 0, result.text
    result.stdout.fnmatch_lines(
        [
            "*= stores:Journal (journal), seed *",
            "held *journal.claim.holder-regranted *stated *x",
            "not verified *journal.shared.visible *derived",
            "  reason: its data belongs to one handle; fix: give its factory a `path`*",
            "* held, 0 violated, * not verified; * calls checked",
        ]
    )


def test_one_bug_is_shown_once_on_one_screen(run):
    result = run("--sema-store=stores:ReleasesAnyone")
    assert result.ret == 1
    assert result.text.count("<- wrong") == result.parseoutcomes()["failed"] == 1
    failure = result.text.partition("FAILURES")[2].partition("replay: ")[0]
    assert len(failure.splitlines()) < 20
    assert "A release by a run that does not hold the claim leaves it held." in failure
    assert len(re.findall(r"store\.\w+\(", failure)) == 3
    result.stdout.fnmatch_lines(["expected: a refusal*", "got: *True*", f"violated *{FOREIGN}*"])


@pytest.mark.parametrize(
    ("store", "check"),
    [
        ("ReleasesAnyone", "foreign-ignored"),
        ("KeepsItsArgument", "alias.arguments"),
        ("ListsAThousand", "many-rows"),
    ],
)
def test_the_printed_program_runs_and_fails_only_on_the_broken_store(run, project, store, check):
    text = run(f"--sema-store=stores:{store}", "-k", check).text
    program = text[text.index("from pytest_sema import") : text.index("expected:")]
    broken = project.run(sys.executable, "-c", program)
    assert broken.ret == 1
    assert "ContractViolation" in broken.stderr.str()
    mended = program.replace(store, "Runs" if "Lists" in store else "Journal")
    assert project.run(sys.executable, "-c", mended).ret == 0


@pytest.mark.parametrize(
    "case", [("ReleasesAnyone", FOREIGN), ("Unlocked", "journal.claim.atomic")]
)
def test_the_printed_command_replays_the_failure_until_it_is_fixed(run, project, case):
    store, clause = case
    project.makepyfile(test_other="def test_other(): assert False")
    text = run(f"--sema-store=stores:{store}", "-k", clause).text
    command = shlex.split(re.search("replay: pytest (.*)", text)[1])
    again = run(*command)
    again.assert_outcomes(failed=1, deselected=1)
    assert f"{clause} (stated)" in again.text
    assert run(command[-1]).ret == 1  # the file names its store
    assert run("--sema-store=stores:Journal", command[-1]).ret == 0


def test_a_replay_file_of_format_1_opens_also_as_a_windows_editor_saves_it(run, project):
    def step(op, holder):
        args = {"source_run_id": "a", "new_run_id": holder, "scope": "s"}
        flags = {"scramble_arguments": False, "scramble_result": False, "ignore_result": False}
        return {"op": op, "args": args, "handle": 0, "rounds": 0, **flags}

    steps = [
        step("resume_claim", "h"),
        step("release_resume_claim", "x"),
        step("resume_claim", "z"),
    ]
    case = {
        "steps": steps,
        "actors": [],
        "after": [],
        "schedule": None,
        "remote": [],
        "settings": {},
    }
    saved = {"format": 1, "store": "stores:ReleasesAnyone", "kind": "journal", "clause": FOREIGN}
    text = json.dumps(saved | {"case": case}, indent=1).replace("\n", "\r\n")
    (project.path / "saved.json").write_bytes(text.encode("utf-8-sig"))
    run("--sema-replay=saved.json").stdout.fnmatch_lines([f"{FOREIGN} (stated)", "*1 failed*"])


def test_a_store_that_raises_shows_its_own_traceback_and_none_of_ours(run):
    text = run("--sema-store=stores:RaisesOnAMissingClaim", "-k", "missing-is-noop").text
    assert "got:      raised KeyError" in text
    assert re.findall(r'File ".*/(\w+\.py)"', text) == ["stores.py"]


def test_a_call_that_hangs_is_a_violation_and_the_run_ends(run):
    result = run("--sema-store=stores:HangsOnASecondClaim", "--sema-timeout=1")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*threading.Event().wait()", "violated *journal.call.returns*"])


def test_a_class_of_stubs_fails(run):
    assert run("--sema-store=stores:Stubs", *EXAMPLES).ret == 1


def test_a_claim_that_may_never_expire_fails_unless_nothing_is_required(run):
    result = run("--sema-store=stores:NeverExpires", *EXAMPLES)
    result.stdout.fnmatch_lines(["ttl is required but not verified*", "*1 failed*"])
    assert result.ret == 1
    assert run("--sema-store=stores:NeverExpires", "--sema-require=none", *EXAMPLES).ret == 0


@pytest.mark.parametrize(("require", "status"), [("claims, ttl", 0), ("shared", 1), ("all", 1)])
def test_what_is_required_must_be_verified(run, require, status):
    assert run("--sema-store=stores:Journal", f"--sema-require={require}", *EXAMPLES).ret == status


def test_a_known_deviation_is_reported_and_does_not_fail_the_run(run):
    result = run(
        "--sema-store=stores:ReleasesAnyone", f"--sema-xfail={FOREIGN}", "-k", "foreign-ign"
    )
    assert result.ret == 0
    result.stdout.fnmatch_lines([f"known deviation *{FOREIGN}*", "*1 xfailed*"])


def test_a_known_deviation_hides_no_other_clause(run):
    result = run(
        "--sema-store=stores:AlsoFoldsCase", f"--sema-xfail={FOREIGN}", "-k", "ids.distinct"
    )
    assert result.ret == 1
    result.stdout.fnmatch_lines(["violated *journal.ids.distinct*"])


def test_unexpected_pass_fails_the_run(run):
    result = run("--sema-store=stores:Journal", f"--sema-xfail={FOREIGN}", *EXAMPLES)
    assert result.ret == 1
    assert f"{FOREIGN} no longer occurs" in result.text


def test_a_secret_appears_in_no_output_test_id_or_file(run, project):
    dsn = "postgresql://me:hunter2pw@db.invalid/x"
    options = [f"--sema-option=dsn={dsn}", "--sema-option=flavour=mild"]
    result = run("--sema-store=stores:leaks", *options, "-v", "-rA", "--junitxml=j.xml", *EXAMPLES)
    assert result.ret == 1
    assert r"lost *** \x1b[31m\x00\ud83d" in result.text
    assert '--sema-option=dsn="$DSN" --sema-option=flavour=mild' in result.text
    files = [path for path in project.path.rglob("*") if path.is_file()]
    assert any(path.parent.name == ".sema" for path in files)
    assert not [path for path in files if b"hunter2pw" in path.read_bytes()]


def test_the_seed_is_fresh_unless_it_is_given_or_ci_is_set(run, monkeypatch):
    def seed(*args):
        return re.search(r"seed (\d+)", run("--sema-store=stores:Journal", "--co", *args).text)[1]

    assert seed() != seed()
    assert seed("--sema-seed=7") == "7"
    monkeypatch.setenv("CI", "true")
    assert seed() == "0"


def test_selection_and_reruns_work_as_for_any_test(run, project):
    store = "--sema-store=stores:ReleasesAnyone"
    listed = run(store, "--collect-only", "-q", "-m", "sema_sequence")
    listed.stdout.fnmatch_lines(["stores:ReleasesAnyone::sequence", "1/* tests collected*"])
    assert run(store, "-x", "--junitxml=j.xml").parseoutcomes()["failed"] == 1
    failed = ElementTree.parse(project.path / "j.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in failed] == [FOREIGN]
    assert "<- wrong" in failed[0].find("failure").text
    rerun = run(store, "--lf").parseoutcomes()
    assert (rerun["failed"], rerun.get("passed")) == (1, None)


def test_workers_merge_into_one_verdict_beside_the_usual_plugins(run, project):
    project.makeini("[pytest]\nasyncio_mode = auto\nasyncio_default_fixture_loop_scope = function")
    stores = ["--sema-store=stores:ReleasesAnyone", "--sema-store=stores:AsyncJournal"]
    plugins = ("asyncio", "anyio", "xdist", "pytest_cov", "hypothesispytest")
    result = run(*stores, "-n2", "--cov=stores", plugins=plugins)
    assert result.ret == 1
    assert result.text.count("<- wrong") == 1
    result.stdout.fnmatch_lines(["*= stores:AsyncJournal (journal)*", "* held, 0 violated*"])
    assert int(re.search(r"stores\.py +\d+ +\d+ +(\d+)%", result.text)[1]) > 50


def test_explain_prints_a_clause_and_its_example(run):
    result = run("--sema-explain=journal.claim.holder-regranted")
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        ["journal.claim.holder-regranted (stated)", "*store.resume_claim(*"]
    )


def test_an_outage_gives_one_message_after_the_violations_that_came_before(run, project):
    project.makepyfile(
        failing="""
        import stores

        class Journal(stores.ReleasesAnyone):
            is_down = False

            def append(self, run_id, scope, entry):
                Journal.is_down |= len(str(entry)) > 100_000
                if Journal.is_down:
                    raise ConnectionRefusedError
                super().append(run_id, scope, entry)
        """
    )
    checks = [f"failing:Journal::{name}" for name in (FOREIGN, "journal.volume.large-values")]
    result = run("--sema-store=failing:Journal", *checks, "failing:Journal::sequence")
    assert result.ret == 4, result.text
    assert result.text.count("its backend or this machine failed") == 1
    assert result.text.count("<- wrong") == 1
    assert f"{FOREIGN} (stated)" in result.text


def test_a_replay_that_cannot_force_its_schedule_is_inconclusive(run, project):
    run("--sema-store=stores:Unlocked", "-k", "journal.claim.atomic")
    [path] = project.path.glob(".sema/*.json")
    saved = json.loads(path.read_text())
    saved["case"]["schedule"] = None
    path.write_text(json.dumps(saved))
    result = run("--sema-store=stores:Journal", f"--sema-replay={path}")
    assert result.ret == 1
    assert "The replay is inconclusive" in result.text

    failures = Corpus(project.path / ".sema", "stores:Journal").failures
    failures.mkdir(parents=True)
    path = path.rename(failures / path.name)
    result = run("--sema-store=stores:Journal", "-k", "saved")
    assert result.ret == 1
    assert f"delete this file:\n{path.relative_to(project.path)}" in result.text
