"""Every faulty JavaScript store is rejected under its clause, with a program that reproduces it."""

import re
import subprocess

import pytest

from pytest_sema import check_store
from tests.support.catalog import JAVASCRIPT_FAULTS
from tests.support.paths import FAULTY_JAVASCRIPT

pytestmark = pytest.mark.usefixtures("node")

FAULTS_BY_EXPORT = {fault.export: fault for fault in JAVASCRIPT_FAULTS}


def get_failure(fault, request):
    verdict = fault.run_check(request.getfixturevalue, fail_fast=False)
    assert [failure.clause for failure in verdict.failures] == [fault.clause], str(verdict)
    return verdict.failures[0]


@pytest.mark.parametrize("fault", JAVASCRIPT_FAULTS, ids=lambda fault: fault.name)
def test_faulty_store_is_rejected(fault, request):
    failure = get_failure(fault, request)
    assert any(f"import {{ {fault.export} }}" in line for line in failure.program)
    if fault.export == "NeverSettles":
        assert "waiting for the pool" in failure.traceback


def test_every_export_is_registered():
    exports = set(re.findall(r"^export \w+ (\w+)", FAULTY_JAVASCRIPT.read_text(), re.MULTILINE))
    assert exports == {*FAULTS_BY_EXPORT, "claimsNeverExpire"}


def test_claim_that_never_expires_does_not_pass():
    verdict = check_store(f"{FAULTY_JAVASCRIPT}:claimsNeverExpire", only=["sema_ttl"])
    assert not verdict
    assert "honour the `clock` or `claimTtlMs`" in verdict.unmet["ttl"].fix


@pytest.mark.parametrize(
    ("export", "expected_output"),
    [
        ("TakesAKeyForAValue", "TypeError"),
        ("SpreadsForACopy", "scrambled"),
        ("MeasuresInCodeUnits", "callKey"),
    ],
)
def test_printed_program_reproduces_the_fault_in_node(export, expected_output, tmp_path, request):
    failure = get_failure(FAULTS_BY_EXPORT[export], request)
    lines = [
        re.sub(r"^(.*)  // <- wrong", r"console.log(JSON.stringify(\1))", line)
        for line in failure.program
    ]
    source = "\n".join(lines).replace("/tmp/sema-", f"{tmp_path}/")
    command = ["node", "--input-type=module"]
    process = subprocess.run(command, input=source, capture_output=True, text=True)
    assert expected_output in process.stdout + process.stderr
    assert "SyntaxError" not in process.stderr
    if failure.traceback:
        assert re.match(r"at .*javascript/stores\.mjs:\d+", failure.traceback)
