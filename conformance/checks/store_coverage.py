"""Measuring which lines and branches of a store the checks do not execute."""

import contextlib
import inspect
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs
import coverage

from pytest_sema.conformance.config.backends import split_attribute
from pytest_sema.conformance.config.own_code import OwnCode, get_installed_package
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.options import UNCHECKED
from pytest_sema.conformance.program import OPEN, Case, Step

# By file. For Python, the executed arcs. For Node, (line, 1) if a line ran and (line, 0) if not.
type Arcs = dict[str, list[tuple[int, int]]]


def _list_own_files(subject: StoreUnderTest) -> list[str]:
    """The factory's file, and each file of the store's own that a tour of its methods enters."""
    factory = inspect.unwrap(split_attribute(subject.config.factory)[0])
    files, entered_files = {getattr(inspect.getmodule(factory), "__file__", "")}, set[str]()
    with (
        CaseExecutor(subject) as executor,
        executor.start_execution(Case(), UNCHECKED) as execution,
    ):
        for step in [Step(OPEN, {}), *subject.filter_offered(subject.contract.tour)]:
            call = execution.trace_step(step)
            entered_files.update(point.file for point in call.points)
            if execution.has_stopped:
                break
        store = getattr(execution.instance.get_handle(0), "store", None)
        files.update(getattr(inspect.getmodule(cls), "__file__", "") for cls in type(store).__mro__)
    # The scheduler also traces a driver's small packages, which are not the user's to test.
    packages = filter(None, map(get_installed_package, files))
    own_code = OwnCode([*packages, *subject.settings.traced_packages])
    files |= entered_files
    return sorted(
        {os.path.realpath(file) for file in files if file.endswith(".py") and own_code[file]}
    )


def merge_arcs(total: Arcs, arcs: Arcs) -> None:
    for file, pairs in arcs.items():
        total[file] = list({*total.get(file, ()), *((first, second) for first, second in pairs)})


def measure_coverage(
    subject: StoreUnderTest, arcs: Arcs
) -> contextlib.AbstractContextManager[None]:
    """Fills `arcs` with what runs in the block, in the checks' threads and child processes."""
    command = subject.config.external_command
    return (_measure_node if command and command.export else _measure_python)(subject, arcs)


@contextlib.contextmanager
def _measure_node(subject: StoreUnderTest, arcs: Arcs) -> Iterator[None]:
    """A Node process measures from its start and saves at its exit, so the shared one restarts."""
    subject.close()
    with tempfile.TemporaryDirectory(prefix="sema-") as directory:
        subject.state.coverage_directory = directory
        try:
            yield
        finally:
            subject.state.coverage_directory = None
            subject.close()
            for path in Path(directory).glob("*.json"):
                merge_arcs(arcs, json.loads(path.read_bytes()))


@contextlib.contextmanager
def _measure_python(subject: StoreUnderTest, arcs: Arcs) -> Iterator[None]:
    state = subject.state
    if state.covered_files is None:
        is_measurable = not (state.halted or subject.config.external_command)
        state.covered_files = _list_own_files(subject) if is_measurable else []
    if not state.covered_files:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="sema-") as directory:
        state.coverage_directory = directory
        collector = _make_coverage(directory, state.covered_files)
        collector.start()
        try:
            yield
        finally:
            state.coverage_directory = None
            collector.stop()
            collector.combine([directory])
            data = collector.get_data()
            arcs.update({file: data.arcs(file) or [] for file in state.covered_files})


def _make_coverage(directory: str, include: list[str] | None = None) -> coverage.Coverage:
    collector = coverage.Coverage(
        f"{directory}/.coverage", branch=True, config_file=False, include=include
    )
    collector.set_option("run:disable_warnings", ["no-data-collected", "trace-changed"])
    return collector


@attrs.frozen
class FileCoverage:
    """The unexecuted code of one file's functions. Module-level code is excluded.

    `branches` is `None` if only lines were measured.
    """

    file: str
    statement_count: int
    lines: list[int]
    branches: list[tuple[int, int]] | None

    def describe(self) -> str:
        runs = itertools.groupby(enumerate(self.lines), lambda pair: pair[1] - pair[0])
        spans = ([line for _, line in run] for _, run in runs)
        lines = [str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans]
        branches = [f"{start}->{end if end > 0 else 'exit'}" for start, end in self.branches or ()]
        missed = {"lines": lines, "branches": branches}
        parts = [f"{label} {', '.join(items)}" for label, items in missed.items() if items]
        reached = (
            f"{self.statement_count - len(self.lines)} of {self.statement_count} lines reached"
        )
        if parts:
            return f"{reached}; missed {'; '.join(parts)}"
        return reached if self.branches is None else f"{reached}, and every branch"


def summarize_coverage(arcs: Arcs) -> list[FileCoverage]:
    arcs = {file: pairs for file, pairs in sorted(arcs.items()) if os.path.exists(file)}
    python_arcs = {file: pairs for file, pairs in arcs.items() if file.endswith(".py")}
    node_files = [_summarize_node_file(f, arcs[f]) for f in arcs if f not in python_arcs]
    return _summarize_python_files(python_arcs) + node_files


def _summarize_node_file(file: str, pairs: list[tuple[int, int]]) -> FileCoverage:
    lines = {line for line, _ in pairs}
    missed_lines = sorted(lines - {line for line, has_run in pairs if has_run})
    path = Path(file)
    name = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return FileCoverage(str(name), len(lines), missed_lines, None)


def _summarize_python_files(arcs: Arcs) -> list[FileCoverage]:
    if not arcs:
        return []
    with tempfile.TemporaryDirectory(prefix="sema-") as directory:
        collector, report = _make_coverage(directory), Path(directory, "report.json")
        # `arcs` may have been serialized, which turns its tuples into lists.
        pairs_by_file = {file: [(start, end) for start, end in arcs[file]] for file in arcs}
        collector.get_data().add_arcs(pairs_by_file)
        collector.json_report(list(arcs), outfile=str(report))
        files = json.loads(report.read_bytes())["files"]
    results = []
    for file, details in files.items():
        functions = [region for name, region in details["functions"].items() if name]
        lines = sorted(*region["missing_lines"] for region in functions)
        branches = [
            (start, end) for region in functions for start, end in region["missing_branches"]
        ]
        statement_count = sum(region["summary"]["num_statements"] for region in functions)
        partial_branches = sorted(
            branch for branch in branches if not set(branch).intersection(lines)
        )
        results.append(FileCoverage(file, statement_count, lines, partial_branches))
    return results
