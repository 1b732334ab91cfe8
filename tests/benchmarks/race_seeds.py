"""Does the default profile catch every race on every seed, and how soon?

The time runs from loading the store to the shrunk report, and the kit gets only the marker.
Run it with `python -m tests.benchmarks.race_seeds [--seeds 20] [--match TEXT]`.
"""

import argparse
import statistics
import sys
import time

from tests.benchmarks.harness import run_servers
from tests.support.catalog import STORE_FAULTS

MARKERS = {"sema_race", "sema_process"}


def time_detections(fault, marker, seeds, get_fixture):
    for seed in range(seeds):
        start_time = time.perf_counter()
        if fault.run_check(get_fixture, only=[marker], seed=seed, profile="default").failures:
            yield time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--match", default="", help="only the faults whose name contains this")
    options = parser.parse_args()
    races = [f for f in STORE_FAULTS if f.marker in MARKERS and options.match in f.name]
    if not races or options.seeds < 1:
        parser.error("there is nothing to run")
    medians, miss_count = [], 0
    print(f"{'fault':<52}{'caught':>8}{'median s':>10}{'worst s':>10}")
    with run_servers() as get_fixture:
        for fault in races:
            times = list(time_detections(fault, fault.marker, options.seeds, get_fixture))
            miss_count += options.seeds - len(times)
            row = f"{fault.name:<52}{f'{len(times)}/{options.seeds}':>8}"
            if times:
                medians.append(statistics.median(times))
                row += f"{medians[-1]:>10.2f}{max(times):>10.2f}"
            print(row, flush=True)
    print(f"{len(races)} faults, {miss_count} misses in {len(races) * options.seeds} runs")
    if medians:
        print(f"median time to the failure: {statistics.median(medians):.2f} s")
    return bool(miss_count)


if __name__ == "__main__":
    sys.exit(main())
