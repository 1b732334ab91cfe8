"""The example `exec:` journal, answering one method's SQLite errors with a default result.

Usage: python exec_journal.py METHOD
"""

import runpy
import sqlite3
import sys
from pathlib import Path

DEFAULT_RESULTS = {"resumeClaim": {"granted": True}, "load": []}


def main(faulty_method):
    example = runpy.run_path(Path(__file__).parents[4] / "docs/examples/exec_journal.py")
    call_method = example["Journal"].call

    def call_with_default(self, method, *args):
        try:
            return call_method(self, method, *args)
        except sqlite3.Error:
            if method != faulty_method:
                raise
            return DEFAULT_RESULTS[method]

    example["Journal"].call = call_with_default
    example["main"]()


if __name__ == "__main__":
    main(sys.argv[1])
