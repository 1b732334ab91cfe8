"""How many mechanical mutants of the reference do the conformance checks reject?

    python -m tests.benchmarks.mutation [stores] [runtime] [--sample 0] [--size 200] [--match TEXT]

It needs cosmic-ray, which the extra `mutation` installs. A survivor is either a gap in the checks
or listed under permitted/, with the reason why the contract allows it. A mutant is caught if it is
rejected, is refused as unusable, or exceeds its CPU time limit.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.mutation import runner
from tests.benchmarks.mutation.sampling import REFERENCE, draw_sample
from tests.support.servers import run_postgres_server

MUTANT_TIMEOUT_S = 400
FILES = sorted(path.relative_to(REFERENCE).as_posix() for path in REFERENCE.rglob("*.py"))
GROUPS = {
    "stores": [file for file in FILES if file in runner.STORES],
    "runtime": [file for file in FILES if file not in runner.STORES],
}


def load_permitted():
    files = (Path(__file__).parent / "permitted").glob("*.toml")
    reasons = (
        reason for file in files for reason in tomllib.loads(file.read_text("utf-8"))["reason"]
    )
    return {name for reason in reasons for name in reason["mutants"]}


def run_mutant(mutant, package, dsn):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)  # a write probe runs in it as another user
        copy = Path(shutil.copytree(package, Path(directory, package.name)))
        path = copy / "reference" / mutant.file
        path.write_text(mutant.source, encoding="utf-8")
        try:
            process = subprocess.run(
                [sys.executable, "-P", runner.__file__, mutant.file, dsn],
                cwd=directory,
                env=os.environ | {"PYTHONPATH": directory, "TMPDIR": directory},
                capture_output=True,
                text=True,
                timeout=MUTANT_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            return "undecided"
    if process.returncode == -signal.SIGKILL:
        return "timeout"
    return "undecided" if process.returncode else process.stdout.splitlines()[-1]


def measure_group(group, mutants, run_one, jobs):
    """Prints a line for each mutant, and returns the number of survivors that are not permitted."""
    permitted, counts = load_permitted(), Counter()
    with ThreadPoolExecutor(jobs) as pool:
        for mutant, result in zip(mutants, pool.map(run_one, mutants), strict=True):
            if result == "survived" and mutant.name in permitted:
                result = "permitted"
            counts[result.split()[0]] += 1
            print(f"{result:<48} {mutant.name}", flush=True)
            if result in ("survived", "undecided"):
                print(f"{f'  line {mutant.line} was':<48} {mutant.original_line}", flush=True)
    caught = counts["rejected"] + counts["unusable"] + counts["timeout"]
    non_permitted_count = len(mutants) - counts["permitted"]
    print(f"{group}: {', '.join(f'{count} {name}' for name, count in counts.most_common())}")
    print(f"{group}: caught {caught} of {len(mutants)}, and of {non_permitted_count} not permitted")
    return non_permitted_count - caught


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("groups", nargs="*", metavar="stores | runtime")
    for name, default in {"sample": 0, "size": 200, "jobs": os.cpu_count()}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--match", action="append", help="only mutants whose name contains this")
    arguments = parser.parse_args()
    if not set(arguments.groups) <= GROUPS.keys():
        parser.error("the groups are stores and runtime")
    miss_count = 0
    with run_postgres_server() as dsn, tempfile.TemporaryDirectory() as directory:
        # Copied once, so that an edit during the run does not affect it.
        package = Path(
            shutil.copytree(REFERENCE.parent / "pytest_sema", f"{directory}/pytest_sema")
        )
        subprocess.run([sys.executable, "-m", "compileall", "-q", package], check=True)
        for group in arguments.groups or GROUPS:
            mutants, total_count = draw_sample(GROUPS[group], arguments.sample, arguments.size)
            print(
                f"{group}: sample {arguments.sample} holds {len(mutants)} of {total_count} mutants"
            )
            selected = [
                mutant
                for mutant in mutants
                if any(text in mutant.name for text in arguments.match or [""])
            ]
            miss_count += measure_group(
                group, selected, lambda mutant: run_mutant(mutant, package, dsn), arguments.jobs
            )
    return miss_count


if __name__ == "__main__":
    sys.exit(bool(main()))
