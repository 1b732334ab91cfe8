"""A released replay file fails under its clause on a faulty subject, and passes on a correct one.

Most are installed as saved fuzzing failures, so that one pytest run replays many.
"""

import re

from tests.released.project import (
    DATA_DIRECTORY,
    install_saved_failure,
    list_violated_clauses,
    load_json,
    run_pytest,
    run_with_report,
)
from tests.released.subjects.stores import INTERFACES

REPLAY_DIRECTORY = DATA_DIRECTORY / "replays"
RUNTIME_LABEL = "runtime on ports"
MULTIPROCESS_FAULTS = ("process", "kill", "tear")


def list_replays(pattern):
    paths = sorted(REPLAY_DIRECTORY.glob(f"{pattern}.json"))
    assert paths, f"no replay file matches {pattern!r}"
    return paths


def run_saved_failures(project, paths_by_label):
    """The outcome of each file's item by file stem, and the JSON report."""
    for label, paths in paths_by_label.items():
        for path in paths:
            install_saved_failure(project, label, path)
    options = [f"--sema-store={label}" for label in paths_by_label if label != RUNTIME_LABEL]
    result, report = run_with_report(project, "--sema", *options, "-v", "-k", "saved-")
    outcomes = {
        path.stem: re.findall(rf"::saved-{path.stem}\S* ([A-Z]+)", result.stdout.str())
        for paths in paths_by_label.values()
        for path in paths
    }
    return outcomes, report


def test_store_replays_fail_on_the_faulty_stores(project):
    paths = {load_json(path)["store"]: [path] for path in list_replays("stores/*")}
    outcomes, report = run_saved_failures(project, paths)
    assert outcomes == {stem: ["FAILED"] for stem in outcomes}
    violated = {store["name"]: list_violated_clauses(store) for store in report["stores"]}
    for label, [path] in paths.items():
        assert violated[label] == [load_json(path)["clause"]]


def test_single_process_replays_pass_on_correct_stores(project):
    paths = {}
    for kind, (interface, _) in INTERFACES.items():
        paths[f"{kind}=stores:{kind}_correct_async"] = list_replays(f"stores/{kind}_cancel")
        paths[f"{kind}=pytest_sema.reference:InMemory{interface}Store"] = [
            path
            for path in list_replays(f"stores/{kind}_*")
            if not path.stem.endswith(("cancel", *MULTIPROCESS_FAULTS))
        ]
    outcomes, _ = run_saved_failures(project, paths)
    for kind in INTERFACES:
        # A race with no schedule that does not recur is inconclusive, which is no pass.
        assert outcomes.pop(f"{kind}_free_race") == ["FAILED"]
    assert outcomes == {stem: ["PASSED"] for stem in outcomes}


def test_multiprocess_replays_pass_on_a_correct_store(project):
    """Only for one kind: a replay that passes starts a process for every pause point."""
    paths = [REPLAY_DIRECTORY / f"stores/tool_results_{name}.json" for name in MULTIPROCESS_FAULTS]
    outcomes, _ = run_saved_failures(project, {"tool_results=stores:tool_results_correct": paths})
    assert outcomes == {stem: ["PASSED"] for stem in outcomes}


def test_replay_option_loads_the_store_that_the_file_names(project):
    path = REPLAY_DIRECTORY / "stores" / "journal_ttl.json"
    result, report = run_with_report(project, f"--sema-replay={path}")
    assert result.ret == 1
    assert list_violated_clauses(report["stores"][0]) == [load_json(path)["clause"]]
    result = run_pytest(project, f"--sema-replay={path}", "--sema-store=stores:journal_correct")
    result.assert_outcomes(passed=1)


def test_runtime_replays_pass_on_correct_ports(project):
    project.path.joinpath("ports.py").rename(project.path / "conftest.py")
    paths = list_replays("runtime/*") + list_replays("faulty_ports/*")
    outcomes, _ = run_saved_failures(project, {RUNTIME_LABEL: paths})
    assert outcomes == {stem: ["PASSED"] for stem in outcomes}


def test_runtime_replays_fail_on_the_faulty_ports(project):
    project.path.joinpath("faulty_ports.py").rename(project.path / "conftest.py")
    paths = list_replays("faulty_ports/*")
    outcomes, report = run_saved_failures(project, {RUNTIME_LABEL: paths})
    assert outcomes == {stem: ["FAILED"] for stem in outcomes}
    violated = {clause for store in report["stores"] for clause in list_violated_clauses(store)}
    assert violated == {load_json(path)["clause"] for path in paths}
