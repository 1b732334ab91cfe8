"""What the kit catches, and how that compares with fixed examples and a conventional machine.

    python -m tests.benchmarks.detection faults [--seeds 5] [--sample N] [--match TEXT] [--slow]
    python -m tests.benchmarks.detection baselines [--sample 40]
    python -m tests.benchmarks.detection false-alarms [--quick 200] [--default 100]
    python -m tests.benchmarks.detection driver-alarms [--default 100]

With no name it runs all four. The kit gets only the marker of the check that detects a fault,
and stops at its first failure. `--slow` adds 20 ms to each call of the faulty classes.
"""

import argparse
import functools
import itertools
import os
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import attrs

from pytest_sema import Target, check_runtime, check_store
from pytest_sema.conformance.api import load_store
from tests.benchmarks import stores
from tests.benchmarks.conventional import MACHINES, ConventionalSearch
from tests.benchmarks.harness import run_servers
from tests.subjects.correct import drivers
from tests.support.catalog import COMPONENT_FAULTS, CORRECT_STORES, JAVASCRIPT_FAULTS, STORE_FAULTS
from tests.support.dedicated_servers import run_dedicated_redis_server
from tests.support.faults import StoreFault
from tests.support.paths import DRIVERS_JAVASCRIPT
from tests.support.servers import get_server_options

NAMES = ["faults", "baselines", "false-alarms", "driver-alarms"]
MIN_BASELINE_S = 2.0
FAULTS_BY_NAME = {f.name: f for f in [*STORE_FAULTS, *JAVASCRIPT_FAULTS, *COMPONENT_FAULTS]}
CORRECT_FACTORIES = [(store.factory, store.kind) for store in CORRECT_STORES]
random.Random(0).shuffle(CORRECT_FACTORIES)


def time_detection(fault, get_fixture, seed, only=None):
    """Returns the seconds to the first failure and its length in calls, or `None` for a miss."""
    overrides = {"seed": seed}
    if isinstance(fault, StoreFault):
        overrides["only"] = only or [fault.marker]
    start_time = time.perf_counter()
    failures = fault.run_check(get_fixture, **overrides).failures
    if not failures:
        return None
    case = failures[0].case
    length = len([*case["steps"], *itertools.chain(*case["actors"]), *case["after"]])
    return time.perf_counter() - start_time, length


def time_seeds(seeds, get_fixture, is_slow, fault_name):
    fault = FAULTS_BY_NAME[fault_name]
    if is_slow:
        fault = attrs.evolve(fault, factory=getattr(stores, stores.get_slow_name(fault)))
    return [time_detection(fault, get_fixture, seed) for seed in range(seeds)]


def measure_faults(faults, seeds, get_fixture, *, is_slow=False, map_jobs=map):
    """Prints a line for each fault, and returns how many runs missed."""
    times, lengths, miss_count = [], [], 0
    job = functools.partial(time_seeds, seeds, get_fixture, is_slow)
    for fault, results in zip(faults, map_jobs(job, [f.name for f in faults]), strict=True):
        detections = list(filter(None, results))
        miss_count += seeds - len(detections)
        row = f"{fault.name:<64}{len(detections)}/{seeds}"
        if detections:
            seconds, length = (
                statistics.median(column) for column in zip(*detections, strict=True)
            )
            times.append(seconds)
            lengths.append(length)
            row += f"{seconds:>8.2f} s{length:>4.0f} calls"
        print(row, flush=True)
    print(f"{len(faults)} faults, {miss_count} misses in {len(faults) * seeds} runs")
    if times:
        print(f"median {statistics.median(times):.2f} s to a shrunk failure", end=", ")
        print(f"{statistics.median(lengths):.0f} calls long; the longest is {max(lengths):.0f}")
    return miss_count


def measure_baselines(faults, get_fixture):
    """The examples are those that make their calls in order, as other store kits do."""
    totals = dict.fromkeys(["kit", "fixed examples", "conventional machine"], 0)
    for fault in faults:
        kit_result = time_detection(fault, get_fixture, 0)
        sequential_markers = {"sema_examples", "sema_volume", "sema_ttl"}
        example_names = [
            check.name
            for check in fault.list_checks()
            if "sema_examples" in check.markers and check.markers[-1] in sequential_markers
        ]
        target = Target(fault.factory, fault.kind, get_server_options(fault.factory, get_fixture))
        seconds = max(kit_result[0] if kit_result else 0, MIN_BASELINE_S)
        # The conventional machine has no timeout, so a store that hangs counts as caught.
        hangs = fault.clause.endswith("call.returns")
        search = None if hangs else ConventionalSearch(load_store(target), seconds, 0, shrink=False)
        results = [
            kit_result,
            time_detection(fault, get_fixture, 0, example_names),
            hangs or search.failure_time,
        ]
        for name, result in zip(totals, results, strict=True):
            totals[name] += bool(result)
        print(
            f"{fault.name:<64}",
            *("caught" if result else "-     " for result in results),
            flush=True,
        )
    print(", ".join(f"{name}: {count} of {len(faults)}" for name, count in totals.items()))
    return len(faults) - totals["kit"]


def check_correct_store(get_fixture, seed, profile):
    """Runs the store checks and the machines. Returns whether they passed, and a line to print."""
    factory, kind = CORRECT_FACTORIES[seed % len(CORRECT_FACTORIES)]
    target = Target(factory, kind, get_server_options(factory, get_fixture))
    verdict = check_store(factory, kind, options=target.options, profile=profile, seed=seed)
    if verdict.passed:
        verdict = check_runtime({verdict.kind: target}, profile=profile, seed=seed)
    summary = "passed" if verdict.passed else verdict
    return verdict.passed, f"{profile:<8}seed {seed:<5}{factory.__name__:<36}{summary}"


def measure_false_alarms(runs, get_fixture):
    """Uses more processes than there are cores, so that every run is under load."""
    profiles = [profile for profile, count in runs.items() for _ in range(count)]
    alarm_count, check = 0, functools.partial(check_correct_store, get_fixture)
    with ProcessPoolExecutor(os.cpu_count() + 1) as pool:
        for passed, line in pool.map(check, itertools.count(), profiles):
            alarm_count += not passed
            print(line, flush=True)
    print(f"{alarm_count} false alarms in {len(profiles)} runs of {len(CORRECT_FACTORIES)} stores")
    return alarm_count


def check_driver(store, seed):
    factory, options = store
    verdict = check_store(factory, "tool_results", options=options, only=["sema_fault"], seed=seed)
    is_held = verdict.clauses["tool_results.fault.recovery"].status == "held"
    return verdict.passed and is_held, f"seed {seed}, {factory}: {verdict}"


def measure_driver_alarms(run_count, get_fixture):
    """Fault injection on pools, retries, TLS, Unix sockets, background threads and Node."""
    with run_dedicated_redis_server() as urls, ProcessPoolExecutor(os.cpu_count() + 1) as pool:
        targets = [
            (factory, get_server_options(factory, get_fixture))
            for factory in drivers.POOLED_AND_THREADED
        ]
        targets += [(drivers.RetryingRedisResults, {"url": url}) for url in urls.values()]
        targets += [(f"{DRIVERS_JAVASCRIPT}:{name}Results", {}) for name in ("File", "Sqlite")]
        results = pool.map(check_driver, itertools.cycle(targets), range(run_count))
        alarms = [line for passed, line in results if not passed]
    print(
        *alarms,
        f"{len(alarms)} false alarms in {run_count} runs of {len(targets)} stores",
        sep="\n",
    )
    return len(alarms)


def sample_faults(faults, size, match=""):
    faults = [fault for fault in faults if match in fault.name]
    return random.Random(0).sample(faults, size) if size and size < len(faults) else faults


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", choices=NAMES)
    for name, default in {"seeds": 5, "sample": 0, "quick": 200, "default": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--match", default="")
    parser.add_argument("--slow", action="store_true")
    arguments = parser.parse_args()
    names, error_count = arguments.names or NAMES, 0
    with run_servers() as get_fixture:
        if "faults" in names:
            faults = list(FAULTS_BY_NAME.values())
            if arguments.slow:
                faults = [fault for fault in STORE_FAULTS if isinstance(fault.factory, type)]
            faults = sample_faults(faults, arguments.sample, arguments.match)
            with ProcessPoolExecutor(2 * os.cpu_count()) as pool:
                error_count += measure_faults(
                    faults, arguments.seeds, get_fixture, is_slow=arguments.slow, map_jobs=pool.map
                )
        if "baselines" in names:
            faults = [fault for fault in STORE_FAULTS if fault.kind in MACHINES]
            faults = sample_faults(faults, arguments.sample or 40, arguments.match)
            error_count += measure_baselines(faults, get_fixture)
        if "false-alarms" in names:
            run_counts = {"default": arguments.default, "quick": arguments.quick}
            error_count += measure_false_alarms(run_counts, get_fixture)
        if "driver-alarms" in names:
            error_count += measure_driver_alarms(arguments.default, get_fixture)
    return error_count


if __name__ == "__main__":
    sys.exit(bool(main()))
