import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BASELINE_JAVASCRIPT = ROOT / "tests/subjects/baseline/memory.mjs"
UNUSUAL_JAVASCRIPT = ROOT / "tests/subjects/correct/unusual.mjs"
FAULTY_JAVASCRIPT = ROOT / "tests/subjects/faulty/javascript/stores.mjs"
TYPESCRIPT = ROOT / "docs/examples/file_stores.ts"
EXEC_JOURNAL = ROOT / "docs/examples/exec_journal.py"


def format_python_target(*arguments):
    return "exec:" + shlex.join([sys.executable, "-S", *map(str, arguments)])


def write_javascript_store(directory, source, name="store.mjs"):
    """Writes a module that imports the baseline stores. Returns the target of its `Store`."""
    imports = f"import {{ Journal, Runs, ToolResults }} from {BASELINE_JAVASCRIPT.as_uri()!r};"
    (directory / name).write_text(f"{imports}\nimport fs from 'node:fs';\n{source}\n")
    return f"{directory / name}:Store"


DRIVERS_JAVASCRIPT = ROOT / "tests/subjects/correct/drivers.mjs"
RELEASED_COMMIT = "c7532cf"
