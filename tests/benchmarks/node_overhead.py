"""How long the default run of an in-memory Node store takes, relative to the Python reference.

Run it with `python -m tests.benchmarks.node_overhead [repeats]`. The runs alternate, so that
load affects both equally, and the medians are printed.
"""

import statistics
import sys
import time
from pathlib import Path

from pytest_sema import check_store
from pytest_sema.reference import InMemoryWorkflowJournalStore, InMemoryWorkflowRunStore

NODE_MODULE = Path(__file__).parents[1] / "subjects/baseline/memory.mjs"
PYTHON_STORES = {"Journal": InMemoryWorkflowJournalStore, "Runs": InMemoryWorkflowRunStore}


def time_check(factory):
    start_time = time.perf_counter()
    verdict = check_store(factory, seed=0)
    assert verdict, str(verdict)
    return time.perf_counter() - start_time, verdict.total.call_count


def main(repeats=3):
    for export, python_store in PYTHON_STORES.items():
        runs = [
            (time_check(f"{NODE_MODULE}:{export}"), time_check(python_store))
            for _ in range(repeats)
        ]
        node, python = (
            [statistics.median(column) for column in zip(*side, strict=True)]
            for side in zip(*runs, strict=True)
        )
        print(
            f"{export}: Node {node[0]:.1f} s ({node[1]:,.0f} calls), "
            f"Python {python[0]:.1f} s ({python[1]:,.0f} calls), ratio {node[0] / python[0]:.2f}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
