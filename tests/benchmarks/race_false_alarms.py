"""Does `sema_race` ever fail a correct store while every core is busy?

Run it with `python -m tests.benchmarks.race_false_alarms [--runs 200] [--profile default]`.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext

from pytest_sema import check_store
from tests.benchmarks.harness import run_servers
from tests.support.catalog import BASELINE_STORES, SHIPPED_STORES
from tests.support.servers import get_server_options

# Exits after ten minutes, or when its parent exits.
BUSY_LOOP = """
import os, sys, time
end = time.monotonic() + 600
while os.getppid() == int(sys.argv[1]) and time.monotonic() < end:
    sum(range(100_000))
"""


@contextmanager
def saturate_cores():
    with ExitStack() as cleanup:
        for _ in os.sched_getaffinity(0):
            process = subprocess.Popen([sys.executable, "-c", BUSY_LOOP, str(os.getpid())])
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--profile", default="default")
    parser.add_argument("--match", default="", help="only the stores whose name contains this")
    parser.add_argument("--already-busy", action="store_true", help="start no busy loops")
    options = parser.parse_args()
    stores = [
        store for store in (*BASELINE_STORES, *SHIPPED_STORES) if options.match in store.__name__
    ]
    if not stores or options.runs < 1:
        parser.error("there is nothing to run")
    alarm_count = call_count = 0
    with run_servers() as get_fixture:
        for seed, factory in zip(range(options.runs), itertools.cycle(stores)):
            start_time, server_options = (
                time.perf_counter(),
                get_server_options(factory, get_fixture),
            )
            with nullcontext() if options.already_busy else saturate_cores():
                verdict = check_store(
                    factory,
                    options=server_options,
                    only=["sema_race"],
                    profile=options.profile,
                    seed=seed,
                )
            alarm_count, call_count = (
                alarm_count + bool(verdict.failures),
                call_count + verdict.total.call_count,
            )
            seconds = time.perf_counter() - start_time
            summary = f"ALARM\n{verdict}" if verdict.failures else "passed"
            print(f"seed {seed:<4}{factory.__name__:<32}{seconds:>6.1f} s  {summary}", flush=True)
    print(f"{alarm_count} false alarms in {options.runs} runs, {call_count:,} calls checked")
    return bool(alarm_count)


if __name__ == "__main__":
    sys.exit(main())
