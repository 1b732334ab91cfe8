"""JSON reports stay compatible in both directions."""

import jsonschema

from tests.released.project import DATA_DIRECTORY, install_saved_failure, load_json, run_with_report

RELEASED_REPORT = load_json("report.json")


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if isinstance(value, dict):
        return {prefix}.union(*(list_key_paths(value[key], f"{prefix}/{key}") for key in value))
    return {prefix}


def test_current_schema_accepts_the_released_report(pytestconfig):
    schema = load_json(pytestconfig.rootpath / "docs" / "report.schema.json")
    jsonschema.validate(RELEASED_REPORT, schema)


def test_current_report_has_the_released_keys_and_fits_the_released_schema(project):
    labels = [store["name"] for store in RELEASED_REPORT["stores"]]
    for label in labels:
        path = DATA_DIRECTORY / "replays" / "stores" / f"{label.rpartition(':')[2]}.json"
        install_saved_failure(project, label, path)
    options = [f"--sema-store={label}" for label in labels]
    _, report = run_with_report(project, *options, "-k", "saved-")
    assert list_key_paths(RELEASED_REPORT) <= list_key_paths(report)
    jsonschema.validate(report, load_json("report.schema.json"))


def test_released_counterexample_program_raises(project):
    [counterexample] = RELEASED_REPORT["stores"][0]["counterexamples"]
    result = project.runpython_c("\n".join(counterexample["program"]))
    assert result.ret == 1
    assert counterexample["clause"] in result.stderr.str()
