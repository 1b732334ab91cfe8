"""`--sema-fuzz`: replacing the selected checks with shards that report progress."""

import contextlib
import functools
import itertools
import random
import time
from collections.abc import Iterator, Sequence

import attrs
import pytest

from pytest_sema.artifacts import load_saved_inputs
from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.checks.runtime import RuntimeCheck
from pytest_sema.conformance.fuzzing.fuzzer import CHECK_NAME, Progress, fuzz_store
from pytest_sema.conformance.fuzzing.targets import MARKERS
from pytest_sema.conformance.machines.catalog import RUNTIME_PARTS
from pytest_sema.conformance.results.check_result import CheckResult
from pytest_sema.items import PROGRESS_PHASE, ItemSpec, StoreChecks, Suite, make_items
from pytest_sema.running import make_runtime_config, measure_store_coverage
from pytest_sema.sources import get_parameter_suffix

# The machines are far slower than the fuzzer, so a set of them gets less time than a store.
_RUNTIME_SHARE = 0.2
_PROGRAMS_PER_SLICE = 6


def make_shards(selected: Sequence[pytest.Item]) -> list[pytest.Item]:
    """Return one item per worker for each store that has a selected check."""
    checks: dict[StoreChecks, list[pytest.Item]] = {}
    for item in selected:
        is_fuzzable = any(map(item.get_closest_marker, MARKERS))
        if isinstance(item.parent, StoreChecks) and (is_fuzzable or item.parent.suite.is_runtime):
            checks.setdefault(item.parent, []).append(item)
    if selected and not checks:
        raise pytest.UsageError(
            f"pytest-sema: none of the selected checks can be fuzzed. "
            f"Select one of {', '.join(MARKERS)}."
        )
    shares: dict[pytest.Item, float] = {}
    for node, items in checks.items():
        suite, worker_count = (
            node.suite,
            getattr(node.config, "workerinput", {}).get("workercount", 1),
        )
        run = functools.partial(_run_shard, suite, items, shares, worker_count)
        names = (
            [CHECK_NAME]
            if worker_count == 1
            else [f"{CHECK_NAME}-{n + 1}" for n in range(worker_count)]
        )
        variants = set(map(get_parameter_suffix, items))
        for shard in make_items(
            attrs.evolve(suite, tests=[ItemSpec(name, (), run) for name in names])
        ):
            if get_parameter_suffix(shard) in variants:
                shares[shard] = _RUNTIME_SHARE if suite.is_runtime else 1
    # xdist distributes consecutive items, so each batch should contain one shard of every store.
    return sorted(shares, key=lambda shard: shard.name)


_DEADLINE = pytest.StashKey[float]()


def _run_shard(
    suite: Suite,
    checks: Sequence[pytest.Item],
    shares: dict[pytest.Item, float],
    worker_count: int,
    request: pytest.FixtureRequest,
) -> CheckResult:
    config, item, plugin_config = request.config, request.node, get_plugin_config(request.config)
    deadline = config.stash.setdefault(_DEADLINE, time.monotonic() + plugin_config.fuzz_seconds)
    share = plugin_config.fuzz_seconds * worker_count * shares[item] / sum(shares.values())
    seconds = max(min(share, deadline - time.monotonic()), min(share, 1))
    seed = random.Random(f"{plugin_config.settings.seed} {item.name}").getrandbits(64)
    with contextlib.ExitStack() as cleanup:
        if suite.is_runtime:
            steps = _fuzz_machines(request, suite, checks, seconds, seed)
        else:
            subject = suite.sources[0].get_subject(request)
            cleanup.enter_context(measure_store_coverage(request, subject))
            markers = {mark.name for check in checks for mark in check.iter_markers()}
            steps = fuzz_store(
                subject, markers, seconds, seed, load_saved_inputs(config, suite.label)
            )
        summary = CheckResult()
        for progress in cleanup.enter_context(contextlib.closing(steps)):  # type: ignore[type-var]
            _send_progress(suite, item, progress)
            summary.kind, summary.check = progress.result.kind, progress.result.check
            summary.skipped = progress.result.skipped
            summary.recurred += [failure.clause for failure in progress.result.failures]
    return summary


def _send_progress(suite: Suite, item: pytest.Item, progress: Progress) -> None:
    """Send `progress` immediately, so that it survives an interrupt or a kill."""
    result = suite.make_result(item, progress.result)
    result = attrs.evolve(result, inputs=progress.inputs, features=progress.features)
    report = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, PROGRESS_PHASE)  # type: ignore[arg-type]
    result.attach_to(report)
    item.ihook.pytest_runtest_logreport(report=report)


def _fuzz_machines(
    request: pytest.FixtureRequest,
    suite: Suite,
    checks: Sequence[pytest.Item],
    seconds: float,
    seed: int,
) -> Iterator[Progress]:
    deadline = time.monotonic() + seconds
    runtime = make_runtime_config(request, suite.sources)
    names = {check.name.removesuffix(get_parameter_suffix(check)) for check in checks}
    parts = [part for part in RUNTIME_PARTS if part.name in names]
    reached = [part for part in parts if runtime.reaches(part)]
    for iteration, part in enumerate(itertools.cycle(reached) if reached else parts[:1]):
        if iteration and time.monotonic() > deadline:
            return
        profile = attrs.evolve(runtime.settings.profile, machine_program_count=_PROGRAMS_PER_SLICE)
        settings = attrs.evolve(runtime.settings, seed=seed + 1000 * iteration, profile=profile)
        result = RuntimeCheck(part).run(attrs.evolve(runtime, settings=settings))
        result.notes = result.notes if iteration < len(parts) else []
        yield Progress(result)
        if result.skipped:
            return
