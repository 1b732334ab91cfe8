"""Registers the exports of `stores.mjs`, and the variants of `exec_journal.py`."""

from pathlib import Path

from tests.support.faults import REGISTERED_FAULTS, StoreFault
from tests.support.paths import format_python_target

_DIRECTORY = Path(__file__).parent

for export, clause in {
    "RejectionMeansAbsent": "tool_results.fault.read",
    "AnyLinkErrorMeansDuplicate": "tool_results.fault.success",
    "IgnoresTheCountOfWriteSync": "tool_results.fault.success",
    "AnySqliteErrorMeansDuplicate": "tool_results.fault.success",
}.items():
    target = f"{_DIRECTORY / 'stores.mjs'}:{export}"
    name = f"error_handling.javascript.{export}"
    REGISTERED_FAULTS.append(StoreFault(name, target, clause, check="faults"))

for method, clause in {
    "resumeClaim": "journal.fault.success",
    "load": "journal.fault.read",
}.items():
    target = format_python_target(_DIRECTORY / "exec_journal.py", method)
    name = f"error_handling.exec.{method}"
    REGISTERED_FAULTS.append(StoreFault(name, target, clause, check="faults"))
