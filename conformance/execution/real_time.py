"""Running cases that wait in real time so that their waits overlap."""

import contextlib
import heapq
import math
import threading
import time
from collections.abc import Sequence

from pytest_sema.conformance.execution.execution import Execution
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.execution.instance import StoreInstance
from pytest_sema.conformance.execution.options import ExecutionOptions
from pytest_sema.conformance.program import Case, has_wait

# How close to its expiry a claim is when a call on it is paused.
REAL_TIME_MARGIN_MS = 50


def run_sharing_waits(
    executor: CaseExecutor,
    cases: Sequence[Case],
    options: ExecutionOptions,
    stagger_s: float,
    stopped: threading.Event | None = None,
    max_delay_s: float = math.inf,
) -> list[Execution]:
    """A case is undecided if it is cut short, by another's hang or by `stopped`.

    So is one whose wait ends more than `max_delay_s` late.
    """
    stopped = stopped or threading.Event()
    if any(has_wait(actor) for case in cases for actor in case.actors):
        # A claim expires during the race, so no other case may be running at that moment.
        stagger_s += 2 * REAL_TIME_MARGIN_MS / 1000 + 4 * options.blocked_timeout + 0.01
    executor.release_instance()
    with contextlib.ExitStack() as cleanup:

        def open_instance(case: Case) -> StoreInstance:
            return cleanup.enter_context(contextlib.closing(executor.open_instance(case)))

        # A torn write depends on the sizes of its files, so it needs an instance of its own.
        shared = open_instance(cases[0])
        executions = [
            executor.make_execution(open_instance(case), case, options)
            if case.has_schedule_action("tear")
            else executor.make_execution(shared, case, options.with_fresh_prefix())
            for case in cases
        ]
        start_time = time.monotonic()
        queue = [
            (start_time + index * stagger_s, index, execution.run_stages())
            for index, execution in enumerate(executions)
        ]
        while queue:
            if stopped.wait(max(0, queue[0][0] - time.monotonic())):
                break
            resume_time, index, stages = heapq.heappop(queue)
            execution = executions[index]
            if execution.calls and time.monotonic() - resume_time > max_delay_s:
                execution.undecided = True
            if resume_time := next(stages, 0):
                heapq.heappush(queue, (resume_time, index, stages))
            elif execution.instance is not shared:
                execution.instance.close_handles()
            if execution.instance.aborted:
                break
        for _, index, _ in queue:
            executions[index].undecided = True
    executor.processes.is_reusable &= not any(e.counterexample for e in executions)
    return executions
