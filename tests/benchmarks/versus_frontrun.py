"""Time to the first race, compared with frontrun, on the same stores and the same two calls.

Each tool is given the racing calls, warms up once, and is timed up to the last call of its first
failing run. Neither shrinks, explains or replays inside that time. frontrun runs under its own
launcher, keeps its connections between executions, and is run with both of its
strategies. Its invariant is that the results are those of one of the two sequential orders.
The stores are sync, and no race here needs a clock to move during a call.

In an environment of its own: `pip install -e '.[dev]' 'frontrun[sql]==0.8.*'`, then
`python -m tests.benchmarks.versus_frontrun [--repeats 5]`.
"""

import argparse
import copy
import functools
import inspect
import json
import math
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_sema import Target
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.config.store_config import DEFAULT_ARGUMENTS
from pytest_sema.conformance.contracts.journal.claims import claim, release
from pytest_sema.conformance.contracts.journal.entries import append, load
from pytest_sema.conformance.contracts.runs.contract import get, put, reap, update
from pytest_sema.conformance.execution.dry_run import record_dry_run
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import REUSING, ExecutionOptions
from pytest_sema.conformance.execution.plans import search_plan
from pytest_sema.conformance.execution.schedules import ScheduleEnumerator
from pytest_sema.conformance.program import ADVANCE, Case, advance
from tests.benchmarks.harness import run_servers
from tests.subjects.faulty.journal.file_stores import EmptyClaimTakenForDead, RenameOverwritesAClaim
from tests.subjects.faulty.journal.memory_stores import (
    CheckThenSetWithoutCalls,
    RaceInsideOneLine,
    ReleaseComparesThenDeletes,
    TakeoverByTwo,
)
from tests.subjects.faulty.journal.redis_stores import GetThenSet
from tests.subjects.faulty.journal.sql_stores import SqliteClaimInAutocommit
from tests.subjects.faulty.runs.file_stores import LockBelongsToTheHandle, ReadDuringARewrite
from tests.subjects.faulty.runs.memory_stores import (
    PutChecksThenSets,
    ReapsARunThatRestarted,
    RevComparedOutsideTheLock,
)
from tests.subjects.faulty.runs.redis_stores import MultiWithoutWatch
from tests.subjects.faulty.runs.sql_stores import (
    PostgresPutSelectsThenInserts,
    PostgresReapSelectsThenDeletes,
    PostgresUpdateWithoutForUpdate,
    SqliteReapSelectsThenDeletes,
    SqliteUpdateInAutocommit,
)
from tests.support.servers import get_server_options

TOOLS = ("pytest-sema", "frontrun")
TIMEOUT_S = 10
EXPIRED = [claim("h"), advance(2 * DEFAULT_ARGUMENTS["claim_ttl_ms"])]
RESTART = update(expect=0, status="running")

# The setup steps, two racing calls, and the calls that read the final state.
CLAIMS = [], claim("x"), claim("y"), [claim("z")]
TAKEOVERS = EXPIRED, claim("x"), claim("y"), [claim("z")]
RELEASE = EXPIRED, release("h"), claim("x"), [claim("z")]
APPENDS = [], append("0:x"), append("1:x"), [load()]
PUTS = [], put(name="one"), put(name="other"), [get()]
UPDATES = [put(), get()], update(expect=0, name="one"), update(expect=0, name="other"), [get()]
REAP = [put(), get()], reap(keep=0), RESTART, [get()]
READ = [put(), get()], RESTART, get(), [get()]

IN_MEMORY = {
    CheckThenSetWithoutCalls: CLAIMS,
    RaceInsideOneLine: APPENDS,
    TakeoverByTwo: TAKEOVERS,
    ReleaseComparesThenDeletes: RELEASE,
    PutChecksThenSets: PUTS,
    RevComparedOutsideTheLock: UPDATES,
    ReapsARunThatRestarted: REAP,
}
IN_FILES = {
    EmptyClaimTakenForDead: CLAIMS,
    RenameOverwritesAClaim: CLAIMS,
    LockBelongsToTheHandle: UPDATES,
    ReadDuringARewrite: READ,
}
CONNECTED = {
    SqliteClaimInAutocommit: CLAIMS,
    SqliteUpdateInAutocommit: UPDATES,
    SqliteReapSelectsThenDeletes: REAP,
    PostgresPutSelectsThenInserts: PUTS,
    PostgresUpdateWithoutForUpdate: UPDATES,
    PostgresReapSelectsThenDeletes: REAP,
    GetThenSet: CLAIMS,
    MultiWithoutWatch: UPDATES,
}
RACES = IN_MEMORY | IN_FILES | CONNECTED
CLEANUP_STEPS = [update(), reap(keep=0), *map(release, "hxyz")]


def make_case(factory):
    start, first, second, after = RACES[factory]
    return Case(start, [[first], [second.with_handle(int(factory not in IN_MEMORY))]], after)


def time_sema(factory, options, seed):
    case = make_case(factory)
    with CaseExecutor(load_store(Target(factory, options=options), seed=seed)) as executor:
        search_plan(executor, record_dry_run(executor.subject, case, REUSING))
        start_time = time.perf_counter()
        options = ExecutionOptions(reuse_instance=True, blocked_timeout=0)
        enumerator = ScheduleEnumerator(executor.subject, case, options, seconds=TIMEOUT_S)
        counterexample = search_plan(executor, enumerator.enumerate_schedules()).counterexample
    return (
        max(call.end_time for call in counterexample.calls) - start_time
        if counterexample
        else math.inf
    )


class RaceState:
    """One store's handles as frontrun's state. Connections are kept, and their rows deleted."""

    def __init__(self, factory, options, directory):
        self.factory, self.options, self.directory = factory, options, directory
        self.case = make_case(factory)
        self.handles, self.results, self.now = [], {}, 0

    def open(self):
        parameters = inspect.signature(self.factory).parameters
        available = DEFAULT_ARGUMENTS | self.options
        available |= {"namespace": f"sema_{secrets.token_hex(8)}", "clock": lambda: self.now}
        if "path" in parameters:
            available["path"] = Path(tempfile.mkdtemp(dir=self.directory))
        arguments = {name: available[name] for name in parameters}
        return [self.factory(**arguments) for _ in range(1 if self.factory in IN_MEMORY else 2)]

    def setup(self):
        if self.handles and self.factory in CONNECTED:
            for step in CLEANUP_STEPS:
                if hasattr(self.handles[0], step.op):
                    self.bind(step)()
        else:
            self.handles = self.open()
        for step in self.case.steps:
            if step.op == ADVANCE:
                self.now += step.args["ms"]
            else:
                self.bind(step)()
        self.calls = [self.bind(step) for [step] in self.case.actors]
        self.results = {}
        return self

    def bind(self, step):
        """Binds the arguments in advance, so that frontrun traces almost none of the harness."""
        method, args = getattr(self.handles[step.handle], step.op), copy.deepcopy(step.args)
        return functools.partial(method, **args)

    def run_actor(self, actor):
        try:
            self.results[actor] = self.calls[actor]()
        except Exception as error:
            self.results[actor] = getattr(error, "code", type(error))

    def read_outcome(self):
        return self.results, [self.bind(step)() for step in self.case.after]

    def run_in_order(self, order):
        self.setup()
        for actor in order:
            self.run_actor(actor)
        return self.read_outcome()


def time_frontrun(state, strategy, seed):
    import frontrun

    legal_outcomes, failure_times = [], []

    def setup():
        # Its patches are in place only now, and connections must be opened under them.
        nonlocal start_time
        if not legal_outcomes:
            legal_outcomes.extend(map(state.run_in_order, [(0, 1), (1, 0)]))
            start_time = time.perf_counter()
        return state.setup()

    def invariant(state):
        if state.read_outcome() not in legal_outcomes:
            failure_times.append(time.perf_counter())
        return not failure_times

    start_time, state.handles = None, []
    frontrun.explore(
        setup=setup,
        workers=[lambda state: state.run_actor(0), lambda state: state.run_actor(1)],
        invariant=invariant,
        strategy=strategy,
        reproduce_on_failure=0,
        total_timeout=TIMEOUT_S,
        warn_nondeterministic_sql=False,
        **({"seed": seed} if strategy == "random" else {}),
    )
    return failure_times[0] - start_time if failure_times else math.inf


def run_frontrun_job(name, options, strategy, repeats):
    [factory] = [factory for factory in RACES if factory.__name__ == name]
    with tempfile.TemporaryDirectory() as directory:
        state = RaceState(factory, options, directory)
        times = [time_frontrun(state, strategy, seed) for seed in range(repeats + 1)]
    print(json.dumps(times[1:]))


def launch_frontrun(factory, options, strategy, repeats):
    job = json.dumps([factory.__name__, options, strategy, repeats])
    launcher = Path(sys.executable).with_name("frontrun")
    command = [launcher, sys.executable, "-m", __spec__.name, "--frontrun-job", job]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"frontrun failed on {factory.__name__}:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def format_cell(times):
    found_count = sum(map(math.isfinite, times))
    median = statistics.median(times)
    milliseconds = f"{median * 1000:.1f}" if math.isfinite(median) else "-"
    return f"{milliseconds:>10} ({found_count}/{len(times)})"


def print_summary(medians, tools_by_race):
    """`medians` holds, for each store, the times of the kit, of DPOR and of random search."""
    for strategy, pick in {"DPOR, its default": lambda t: t[0], "its better strategy": min}.items():
        ratios = [pick(frontrun_times) / kit_time for kit_time, *frontrun_times in medians]
        if ratios := [ratio for ratio in ratios if 0 < ratio < math.inf]:
            ratio = statistics.median(ratios)
            print(f"frontrun ({strategy}) / pytest-sema: median {ratio:.1f} on {len(ratios)} races")
    for tool in TOOLS:
        exclusive_races = [name for name, found_by in tools_by_race.items() if found_by == [tool]]
        print(f"only {tool} finds: {', '.join(exclusive_races) or 'none'}")


def compare_tools(factories, repeats):
    medians, tools_by_race = [], {}
    print(f"{'median ms (found)':<34}{'pytest-sema':>16}{'frontrun dpor':>16}{'random':>16}")
    with run_servers() as get_fixture:
        for factory in factories:
            name, options = factory.__name__, get_server_options(factory, get_fixture)
            kit_times = [time_sema(factory, options, seed) for seed in range(repeats + 1)][1:]
            dpor, random = (
                launch_frontrun(factory, options, s, repeats) for s in ("dpor", "random")
            )
            print(
                f"{name:<34}{format_cell(kit_times)}{format_cell(dpor)}{format_cell(random)}",
                flush=True,
            )
            medians.append([statistics.median(times) for times in (kit_times, dpor, random)])
            best = dict(zip(TOOLS, (min(kit_times), min(dpor + random)), strict=True))
            tools_by_race[name] = [tool for tool in TOOLS if best[tool] < math.inf]
    print_summary(medians, tools_by_race)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--match", default="", help="only the stores whose name contains this")
    parser.add_argument("--frontrun-job", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    factories = [factory for factory in RACES if arguments.match in factory.__name__]
    if arguments.frontrun_job:
        run_frontrun_job(*arguments.frontrun_job)
    elif factories and arguments.repeats > 0:
        compare_tools(factories, arguments.repeats)
    else:
        parser.error("there is nothing to run")


if __name__ == "__main__":
    main()
